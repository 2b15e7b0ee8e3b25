"""A probe that watches the user's own passes, against the scores of the stored states."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from planted import imported
from pretend_gpu import PretendGpus, real_gpu
from transformers import AutoModelForCausalLM

import fcdb
from fcdb import errors

pytestmark = pytest.mark.slow

ROWS = [
    {"id": f"q{n:02d}", "text": f"{n} is {'the one in ' * (n % 4)}a bank", "odd": n % 2, "n": n % 3}
    for n in range(18)
]
SITES = ["resid", "attn_out", "mlp_out", "mlp_act", "head_out", "mlp_in", "resid_mid", *"qkv"]
FIT = dict(permutations=0, quiet=True)
GREEDY = dict(max_new_tokens=4, do_sample=False, eos_token_id=None, pad_token_id=0)
IDS = torch.tensor([[1, 40, 50, 60], [1, 70, 80, 90]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Return a family's folder."""
    return cache(lambda name: tiny.save(tmp_path_factory.mktemp(name), *tiny.make_model(name)))


@pytest.fixture(scope="module")
def exp(tmp_path_factory, folder):
    db = fcdb.open(tmp_path_factory.mktemp("watched") / "db")
    exp = db.ingest(folder("llama"), ROWS, name="e", sites=SITES, quiet=True)
    for site in SITES:
        exp.probe("odd", site=site, readout="mean", **FIT)
    return exp


@pytest.fixture(scope="module")
def probe(exp, tmp_path_factory):
    file = tmp_path_factory.mktemp("probe") / "odd.safetensors"
    return fcdb.load_probe(exp.load_probe("odd", layer=2).save(file))


@pytest.fixture
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder("llama"))


def left_padded(exp, where="true"):
    """Return the stored tokens of every run as one batch."""
    listed = f"SELECT list(token_id ORDER BY position) FROM tokens WHERE {where} GROUP BY query_id"
    rows = [ids for (ids,) in exp.sql(f"{listed} ORDER BY query_id").fetchall()]
    gaps = [max(map(len, rows)) - len(ids) for ids in rows]
    assert max(gaps) > 0
    input_ids = torch.tensor([[0] * gap + ids for gap, ids in zip(gaps, rows, strict=True)])
    mask = torch.arange(input_ids.shape[1]) >= torch.tensor(gaps)[:, None]
    return {"input_ids": input_ids, "attention_mask": mask.long()}


def projected(exp, name, **place):
    rows = exp.project(f"probe:{name}", skip_first=False, save=False, **place)
    return rows.order("query_id, position").df()


def watched(probe, model, ids=IDS, **options):
    with probe.watch(model, **options) as scores:
        model(ids)
    [only] = scores
    return only


def hooks(model):
    """Return the hooks that fcdb could leave. transformers adds its own as it records outputs."""
    tables = (t for m in model.modules() for t in (m._forward_hooks, m._forward_pre_hooks))
    return [h for table in tables for h in table.values() if "transformers" not in h.__module__]


def assert_close(got, expected, tolerance=1e-4):
    np.testing.assert_allclose(got, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("layer", [0, 1, -1])
@pytest.mark.parametrize("site", SITES)
def test_a_left_padded_pass_has_the_stored_scores(exp, model, site, layer):
    batch, probe = left_padded(exp), exp.load_probe("odd", layer, site=site)
    if site in ("q", "k"):  # Unlike the other sites, they change if every position is shifted.
        with pytest.raises(errors.UsageError, match="position_ids"), probe.watch(model):
            model(**batch)
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with probe.watch(model) as scores:
        model(**batch)
    assert [each.shape for each in scores] == [batch["input_ids"].shape]
    stored = projected(exp, "odd", site=site, layer=layer).score
    assert_close(scores[0][batch["attention_mask"] == 1], stored)
    assert_close(probe.score(exp.token_states(layer, site=site)), stored)


def families():
    usual = ("llama", "gemma2", "gpt2")
    return [
        name if name in usual else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in tiny.FAMILIES | tiny.OTHERS
    ]


@pytest.mark.parametrize("family", families())
def test_generating_has_the_scores_of_the_stored_responses(db, folder, family):
    model = AutoModelForCausalLM.from_pretrained(folder(family))
    exp = db.generate(folder(family), ROWS, template="raw", max_new_tokens=4, quiet=True)
    exp.probe("odd", readout="mean", **FIT)
    batch = left_padded(exp, "span IS DISTINCT FROM 'generated'")
    lengths = exp.sql("SELECT n_tokens FROM runs ORDER BY query_id").df().n_tokens
    for layer in (0, 1, 3):
        with exp.load_probe("odd", layer).watch(model) as scores:
            # No pass reads the last token, so one more is needed.
            model.generate(**batch, **GREEDY | {"max_new_tokens": 5})
        assert [each.shape[1] for each in scores] == [batch["input_ids"].shape[1], 1, 1, 1, 1]
        gaps = (batch["attention_mask"] == 0).sum(1)
        rows = zip(np.concatenate(scores, 1), gaps, lengths, strict=True)
        got = np.concatenate([row[gap : gap + length] for row, gap, length in rows])
        assert_close(got, projected(exp, "odd", layer=layer).score)


def test_scores_and_probabilities_are_those_of_a_test_experiment(db, folder, model):
    rows = [row | {"text": row["text"] + " too", "id": f"t{row['id']}"} for row in ROWS]
    train, test = (
        db.ingest(folder("llama"), given, name=name, layers=2, quiet=True)
        for name, given in {"train": ROWS, "test": rows}.items()
    )
    train.probe("odd", test=test, **FIT)
    probe, stored = train.load_probe("odd"), train.sql("FROM probe_predictions ORDER BY query_id")
    with probe.watch(model) as scores:
        model(**left_padded(test))
    assert_close(scores[0][:, -1], stored.df().score)
    assert_close(probe.calibrate(scores[0][:, -1]), stored.df().probability)


@pytest.mark.parametrize("column", ["odd", "n"])
@pytest.mark.parametrize("readout", ["mean", "max"])
def test_pooled_scores_are_the_stored_ones(exp, model, column, readout):
    name, batch = f"{column}_{readout}", left_padded(exp)
    exp.probe(column, name=name, layers=2, readout=readout, **FIT)
    probe, mask = exp.load_probe(name), batch["attention_mask"].cumsum(1) > 1
    expected = probe.score(exp.states(readout).sel(layer=2)).squeeze().values
    with probe.watch(model) as scores:
        states = model(**batch, output_hidden_states=True).hidden_states[2]
    assert_close(probe.score(probe.pool(states, mask)), expected)
    assert np.isnan(probe.pool(states, 0 * mask[0])).all()
    with pytest.raises(errors.UsageError, match="one value for each token"):
        probe.pool(states, mask[:, 1:])
    if readout == "mean":
        assert_close(scores.pooled(mask), expected)
    else:
        with pytest.raises(errors.NotApplicableError, match="maximum"):
            scores.pooled(mask)


def test_each_of_three_classes_is_scored(exp, model):
    exp.probe("n", layers=1, **FIT)
    probe = exp.load_probe("n")
    expected = probe.score(model(IDS, output_hidden_states=True).hidden_states[1]).detach()
    assert expected.shape == (2, 4, 3)
    assert_close(watched(probe, model), expected.numpy())
    with pytest.raises(errors.NotApplicableError, match="nothing to pool"):
        probe.pool(np.zeros((4, 32)), np.ones(4))


def test_a_multimodal_model_is_watched(db):
    model, tokenizer = tiny.make_multimodal("gemma3")
    exp = db.ingest(model, ROWS, tokenizer=tokenizer, layers=2, quiet=True)
    exp.probe("odd", **FIT)
    batch = left_padded(exp)
    with exp.load_probe("odd").watch(model) as scores:
        model.generate(**batch, **GREEDY)
    assert_close(scores[0][batch["attention_mask"] == 1], projected(exp, "odd").score)


def test_a_score_is_there_in_time_to_stop_generating(probe, model):
    with probe.watch(model) as scores:
        output = model.generate(
            IDS, stopping_criteria=[lambda *_, **__: torch.tensor(len(scores) == 2)], **GREEDY
        )
    assert output.shape == (2, 6)


def test_the_model_and_its_samples_are_unchanged(probe, model):
    def sample():
        return model.generate(IDS, **GREEDY | {"do_sample": True, "max_new_tokens": 12})

    model.train()
    settings, weights = model.config.to_dict(), copy.deepcopy(model.state_dict())
    torch.manual_seed(0)
    expected = sample()
    torch.manual_seed(0)
    with probe.watch(model):
        assert torch.equal(sample(), expected)
    assert model.training and model.config._attn_implementation == "sdpa"
    assert model.config.to_dict() == settings
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_no_hook_is_left_and_the_model_is_not_kept(probe, folder):
    model = AutoModelForCausalLM.from_pretrained(folder("llama"))
    with probe.watch(model) as scores:
        assert hooks(model)
        with pytest.raises(IndexError):
            model(IDS + 10**6)
        model(IDS)
    with pytest.raises(KeyboardInterrupt), probe.watch(model):
        raise KeyboardInterrupt
    model(IDS)
    assert hooks(model) == [] and len(scores) == 1
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_other_ways_to_run_a_model(exp, probe, model):
    with torch.inference_mode():
        expected = watched(probe, model)
    with probe.watch(model) as scores, exp.load_probe("odd", 1, site="mlp_act").watch(model):
        model(inputs_embeds=model.get_input_embeddings()(IDS))
        model.model(IDS)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(model, IDS).result()
        model.train().gradient_checkpointing_enable()
        model(IDS, labels=IDS, use_cache=False).loss.backward()
    assert_close(scores, [expected] * 4)


def test_a_model_is_checked_once_while_it_is_unchanged(probe, model, monkeypatch):
    watched(probe, model)
    monkeypatch.setattr("fcdb.model.watching.dissect", lambda _: pytest.fail("checked again"))
    watched(probe, model)


def train(model):
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()


def edit_data(model):
    model.model.layers[0].mlp.up_proj.weight.data *= 1.05


def adapt(model):
    get_peft_model(model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", [train, edit_data, adapt])
def test_a_changed_model_is_refused_unless_allowed(probe, folder, change, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder("llama"), dtype=dtype)
    watched(probe, model)
    change(model)
    with pytest.raises(errors.SettingsMismatchError, match=r"another model.*allow_other_model"):
        watched(probe, model)
    assert hooks(model) == []
    expected = probe.score(model(IDS, output_hidden_states=True).hidden_states[2])
    assert_close(watched(probe, model, allow_other_model=True), expected.detach().numpy())


def test_another_model_is_refused_and_another_shape_always(exp, probe):
    with pytest.raises(errors.SettingsMismatchError, match="states at layer 0 differ"):
        watched(probe, tiny.make_model(seed=1)[0])
    for changes in ({"hidden_size": 16}, {"num_hidden_layers": 1}):
        for each in (probe, exp.load_probe("odd", 2, site="mlp_out")):
            with pytest.raises(errors.ModelError, match="reads 32 units"):
                watched(each, tiny.make_model(**changes)[0], allow_other_model=True)
    with pytest.raises(errors.UsageError, match="not its name"):
        watched(probe, "gpt2")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_same_checkpoint_in_half_precision_is_accepted(probe, model, folder, dtype):
    expected = watched(probe, model)
    loaded = AutoModelForCausalLM.from_pretrained(folder("llama"), dtype=dtype)
    with torch.inference_mode():
        assert_close(watched(probe, loaded), expected, 0.1)
    assert_close(watched(probe, model.to(dtype)), expected, 0.1)
    assert {weight.dtype for weight in model.parameters()} == {dtype}


@pytest.mark.parametrize(
    "gpu", [partial(PretendGpus, 1), pytest.param(real_gpu, marks=pytest.mark.cuda)]
)
def test_a_gpu_gives_the_cpus_scores(probe, model, folder, gpu):
    expected = watched(probe, model)
    with gpu():
        on_gpu = AutoModelForCausalLM.from_pretrained(
            folder("llama"), device_map="cuda", attn_implementation="eager", use_kernels=False
        )
        assert_close(watched(probe, on_gpu, IDS.to("cuda")), expected, 1e-3)


def test_a_disabled_adapter_is_the_same_model(probe, model):
    expected = watched(probe, model)
    wrapped = get_peft_model(model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    with wrapped.disable_adapter():
        assert_close(watched(probe, wrapped), expected)
    with pytest.raises(errors.SettingsMismatchError):
        watched(probe, wrapped)


def test_a_users_hook_may_read_but_not_edit(probe, model):
    expected, seen, block = watched(probe, copy.deepcopy(model)), [], model.model.layers[0]
    with block.register_forward_hook(lambda *call: seen.append(call)):
        assert_close(watched(probe, model), expected)
        assert len(seen) == len(hooks(model)) == 1
    with block.register_forward_hook(lambda _, __, output: output + 1):
        with pytest.raises(errors.SettingsMismatchError, match=r"hook on model\.layers\.0"):
            watched(probe, model)
        assert abs(watched(probe, model, allow_other_model=True) - expected).max() > 0.01
        assert len(hooks(model)) == 1


def test_a_probe_of_imported_states_cannot_check_its_model(db, model):
    exp = imported(db, np.random.default_rng(0).normal(size=(20, 2, 32)), odd=[0, 1] * 10)
    exp.probe("odd", layers=1, **FIT)
    probe = exp.load_probe("odd")
    with pytest.raises(errors.SettingsMismatchError, match="cannot be checked"):
        watched(probe, model)
    expected = probe.score(model(IDS, output_hidden_states=True).hidden_states[1])
    assert_close(watched(probe, model, allow_other_model=True), expected.detach().numpy())
