"""Every use of a model on pretend GPUs, against the CPU's results and plain transformers passes.

The other tests hold the CPU's results to independent answers.
"""

import gc
import io
import json
import re
from contextlib import redirect_stderr
from functools import cache, partial
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from distributed import LocalCluster
from peft import LoraConfig, get_peft_model
from pretend_gpu import TOTAL_MEMORY, PretendGpus, real_gpu
from reference import assert_matches_plain_passes, assert_sites_match_plain_hooks
from transformers import AutoModelForCausalLM

import fcdb
from fcdb.errors import ModelError
from fcdb.model import fingerprint, source, tree_attention
from fcdb.model.attention import MaskRule

pytestmark = pytest.mark.slow

QUERIES = [
    dict(id=name, prompt=prompt, contrast_prompt=contrast, correct=correct, incorrect=incorrect)
    for name, prompt, contrast, correct, incorrect in [
        ("long", "It is the one in the bank and it", "It is the one in a bank or it", "is", "in"),
        ("short", "It is in the", "It is in a", "bank", "one"),
    ]
]
TEXTS = ["The dose is", "It is the one in the bank and it is"]
VECTOR = np.random.default_rng(0).normal(size=32)
SITES = "resid,attn_out,mlp_out,mlp_act,head_out"
SWEEPS = [
    dict(sweep="contrast", site="pattern"),
    dict(sweep="attribution", site="mlp", check=1),
    dict(sweep="path", to="2.0:v"),
    dict(sweep="mean", site="mlp"),
    dict(sweep="direction", direction=VECTOR, reverse=False, readout="end"),
    dict(sweep="trace", positions="1:3"),
]
EDITS = ["head_out 1 mean heads=1", "k 1 noise positions=2:", "resid_mid 0 zero units=3:9"]
# Independent of the order in which rows were written.
RESULTS = {
    "patching": "select sweep, query_id, metric, layer, head, position, patched from patching",
    "edges": "select method, sender, receiver, effect from edges",
    "faithfulness": "select method, n_edges, value from faithfulness",
    "interventions": "select query_id, run, position, logprob, kl, random_kl from interventions",
    "steering": "select steer, query_id, scale, logit_diff, response from steering",
}


@pytest.fixture(autouse=True)
def _no_summaries(monkeypatch):
    """They take longer than the passes, and never use the model."""
    monkeypatch.setattr(fcdb.Experiment, "analyze", lambda *_, **__: [])


def load(folder, **options):
    options = dict(dtype=torch.float32, attn_implementation="eager", use_kernels=False) | options
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def device_map(*places):
    """Put a tiny Llama's three blocks in these places, and its ends beside their blocks."""
    first, last = ("model.embed_tokens", "model.rotary_emb"), ("model.norm", "lm_head")
    blocks = {f"model.layers.{n}": place for n, place in enumerate(places)}
    return dict.fromkeys(first, places[0]) | blocks | dict.fromkeys(last, places[-1])


def table(exp, name):
    return exp.sql(f"{RESULTS[name]} order by all").df()


def edits_of(family):
    return EDITS[:2] if family == "gpt_neox" else EDITS  # Its parallel blocks have no `resid_mid`.


def use_in_every_way(db, model, tokenizer=None, sweeps=SWEEPS[:2], edits=EDITS, **device):
    """Ingest, patch, find a circuit, steer, intervene and generate. Return the results, by name.

    Each step must say that it uses the tree runner.
    """
    given = device | ({} if tokenizer is None else {"model": model})
    with redirect_stderr(io.StringIO()) as said:
        exp = db.ingest(model, QUERIES, tokenizer=tokenizer, name="e", sites=SITES, **device)
        for sweep in sweeps:
            exp.patch(**sweep, **given)
        exp.circuit(steps=1, sizes=[30], **given)
        exp.steer(VECTOR, 1, 2, generate=3, tokenizer=tokenizer, name="edit", **given)
        exp.intervene(edits, **given)
        db.generate(model, TEXTS, tokenizer=tokenizer, name="free", max_new_tokens=3, **device)
    assert re.findall(r"^Runner +([\w ]+):", said.getvalue(), re.M) == ["tree"] * (len(sweeps) + 5)
    generated = db["free"].sql("select query_id, position, token_id from tokens order by all").df()
    return {name: table(exp, name) for name in RESULTS} | {"generated": generated}


def assert_same(got, expected):
    assert len(expected)
    pd.testing.assert_frame_equal(got, expected, rtol=1e-3, atol=1e-3)


def assert_same_results(got, expected):
    for name in expected:
        assert_same(got[name], expected[name])


def commits(exp, field):
    return {json.loads(file.read_text())[field] for file in exp.path.glob("commits/*.json")}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Return a family's folder. The weights are exact in bfloat16, and are saved in it."""

    @cache
    def save(family="llama"):
        model, tokenizer = tiny.make_model(family, tie_word_embeddings=family == "gemma2")
        return tiny.save(tmp_path_factory.mktemp(family), model.to(torch.bfloat16), tokenizer)

    return save


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory, saved):
    @cache
    def results(family="llama", n_sweeps=2):
        db = fcdb.open(tmp_path_factory.mktemp("cpu") / "db")
        options = dict(sweeps=SWEEPS[:n_sweeps], edits=edits_of(family), device="cpu")
        return use_in_every_way(db, saved(family), **options)

    return results


def assert_stored_as_plain_passes(exp, model, tokenizer):
    assert (commits(exp, "method"), commits(exp, "device")) == ({"tree"}, {"cuda"})
    assert_matches_plain_passes(exp, model, tokenizer, QUERIES)
    assert_sites_match_plain_hooks(exp, model)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "family", ["llama", *map(exhaustive, ["gemma2", "qwen2", "gpt2", "gpt_neox"])]
)
def test_one_gpu_gives_the_cpus_results(db, saved, on_cpu, family):
    with PretendGpus(1) as gpus:
        results = use_in_every_way(db, saved(family), sweeps=SWEEPS, edits=edits_of(family))
    assert all(gpus.peak.values())
    assert_same_results(results, on_cpu(family, len(SWEEPS)))
    tokenizer = tiny.make_tokenizer(family in tiny.SENTENCEPIECE)
    assert_stored_as_plain_passes(db["e"], load(saved(family)), tokenizer)


@pytest.mark.parametrize("gpu", [PretendGpus, pytest.param(real_gpu, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", ["mixtral", "bert"])
def test_a_gpu_captures_further_sites_under_edits(db, tmp_path, family, gpu):
    make, own = (tiny.make_encoder, []) if family == "bert" else (tiny.make_model, ["router"])
    folder, sites = tiny.save(tmp_path / "m", *make(family)), ["mlp_in", "resid_mid", *"qkv", *own]
    options = dict(sites=sites, edits=EDITS, quiet=True)
    expected = db.ingest(folder, TEXTS, name="cpu", device="cpu", **options)
    with gpu():
        got = db.ingest(folder, TEXTS, name="gpu", **options)
    assert commits(got, "device") == {"cuda"}
    for site in sites:
        states = (exp.token_states(2, site=site) for exp in (got, expected))
        np.testing.assert_allclose(*states, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_real_gpu_gives_the_cpus_results(db, saved, on_cpu, family):
    with real_gpu():
        results = use_in_every_way(db, saved(family), sweeps=SWEEPS)
    assert commits(db["e"], "device") == {"cuda"}
    assert_same_results(results, on_cpu(family, len(SWEEPS)))


@pytest.mark.parametrize("dtype", [torch.float32, exhaustive(torch.bfloat16)])
def test_two_gpus_give_the_cpus_results(db, llama, saved, on_cpu, dtype):
    with PretendGpus(2) as gpus:
        model = load(saved(), dtype=dtype, device_map=device_map(0, 1, 1))
        gc.collect()
        of_weights = dict(gpus.used)
        gc.disable()  # No tensor may wait for the garbage collector to free its memory.
        try:
            results = use_in_every_way(db, model, llama[1], SWEEPS)
        finally:
            gc.enable()
        assert gpus.used == pytest.approx(of_weights, abs=1000) and all(of_weights.values())
    assert_same_results(results, on_cpu("llama", len(SWEEPS)))
    assert_stored_as_plain_passes(db["e"], load(saved()), llama[1])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_two_gpus_is_read_where_each_layer_is(db, llama, saved):
    def adapted(**placing):
        model, layers = load(saved(), **placing), ["q_proj", "o_proj", "lm_head"]
        torch.manual_seed(0)
        config = LoraConfig(r=2, init_lora_weights=False, target_modules=layers)
        return get_peft_model(model, config).eval()

    with PretendGpus(2):
        model = adapted(device_map=device_map(0, 1, 1))
        exp = db.ingest(model, QUERIES, tokenizer=llama[1], sites=SITES)
        exp.circuit(steps=1, sizes=[], model=model)
    assert_stored_as_plain_passes(exp, adapted(), llama[1])


@pytest.mark.usefixtures("checked_anew")
@pytest.mark.parametrize("device", ["cuda", *map(exhaustive, ["cpu", "loaded"])])
def test_cuda_may_be_torchs_default_device(db, llama, saved, on_cpu, monkeypatch, device):
    # A model's rounding is otherwise remembered from an earlier test, and not measured.
    monkeypatch.setattr("fcdb.model.fingerprint._rounding", fingerprint._rounding.__wrapped__)
    with PretendGpus(1):
        torch.set_default_device("cuda")
        try:
            if device == "loaded":
                model = load(saved(), dtype=torch.bfloat16)
                results = use_in_every_way(db, model, llama[1], SWEEPS)
            else:
                results = use_in_every_way(db, saved(), sweeps=SWEEPS, device=device)
        finally:
            torch.set_default_device(None)
    assert_same_results(results, on_cpu("llama", len(SWEEPS)))


class TestOffloadedLayers:
    @pytest.mark.parametrize(
        ("places", "dtype"),
        [
            ((0, "cpu", "disk"), torch.bfloat16),
            (("disk", 0, 0), torch.float32),
            exhaustive(("cpu", "disk", "disk"), torch.bfloat16),
        ],
    )
    def test_a_loaded_model_gives_the_cpus_results(
        self, db, tmp_path, llama, saved, on_cpu, places, dtype
    ):
        offloading = dict(device_map=device_map(*places), offload_folder=tmp_path / "offloaded")
        with PretendGpus(1):
            model = load(saved(), dtype=dtype, **offloading)
            before = [(name, w.dtype, w.is_meta) for name, w in model.named_parameters()]
            assert any(is_meta for *_, is_meta in before)
            results = use_in_every_way(db, model, llama[1])
            assert [(name, w.dtype, w.is_meta) for name, w in model.named_parameters()] == before
        assert_same_results(results, on_cpu())
        assert_matches_plain_passes(db["e"], load(saved()), llama[1], QUERIES)
        # The same weights in memory are the same model, and neither counts as changed.
        whole = db.ingest(load(saved(), dtype=dtype), TEXTS, tokenizer=llama[1], name="whole")
        assert whole.manifest.settings.revision == db["e"].manifest.settings.revision
        assert db["e"].info()["model"] == f"./{saved().name}"

    @pytest.mark.filterwarnings("ignore::UserWarning:peft")
    @pytest.mark.parametrize(("free_per_weight", "in_half"), [(0.8, True), exhaustive(1.6, False)])
    def test_device_map_auto_keeps_what_does_not_fit_on_the_host(
        self, db, tmp_path, monkeypatch, free_per_weight, in_half
    ):
        model, tokenizer = tiny.make_model("llama", num_hidden_layers=4, intermediate_size=2048)
        base = tiny.save(tmp_path / "base", model.to(torch.bfloat16), tokenizer)
        config = LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "o_proj"])
        (adapted := get_peft_model(load(base), config).eval()).save_pretrained(tmp_path / "tuned")
        if in_half:
            monkeypatch.setattr(source, "weight_budget", lambda _: 1.5 * model.num_parameters())
        with PretendGpus(2) as gpus, pytest.warns(UserWarning, match="kept in the host's memory"):
            # Only the reported memory is small, since a tiny model's passes outweigh its layers.
            free = int(free_per_weight * model.num_parameters())
            with mock.patch.object(torch.cuda, "mem_get_info", lambda _: (free, TOTAL_MEMORY)):
                exp = db.ingest(tmp_path / "tuned", QUERIES, sites=SITES, device_map="auto")
        assert all(peak > model.num_parameters() / 4 for peak in gpus.peak.values())
        assert_stored_as_plain_passes(exp, adapted, tokenizer)

    def test_device_map_auto_leaves_nothing_on_disk(self, db, saved, monkeypatch):
        monkeypatch.setattr(source, "memory_to_offer", lambda _: {0: 200_000, "cpu": 1})
        with PretendGpus(1), pytest.raises(ModelError, match="GPUs and the host together"):
            db.ingest(saved(), TEXTS, device_map="auto")

    def test_a_model_without_weights_is_refused(self, db, llama):
        with pytest.raises(ModelError, match="meta device, and have no values"):
            db.ingest(tiny.make_model()[0].to("meta"), TEXTS, tokenizer=llama[1])


class TestRunningOutOfMemory:
    """Each call needs several times the memory that is free, unless it splits its work."""

    MANY = tuple(
        dict(
            id=f"q{n}",
            prompt=f"{n} is the one in the bank and it is the dose in the",
            contrast_prompt=f"{n} is the one in a bank and it is the dose in the",
            correct="car",
            incorrect="loan",
        )
        for n in range(10, 58)
    )

    @pytest.fixture
    def with_little_memory(self, llama, saved, capsys):
        """Return a function that makes a call on a model whose GPU has this much memory free."""

        def call(n_bytes, function):
            with PretendGpus(1) as gpus:
                model = load(saved(), device_map="cuda")
                gpus.leave_free(n_bytes)
                capsys.readouterr()
                result = function(model=model)
            said = capsys.readouterr().err
            assert gpus.n_refused and "Out of memory" in said and "tree: " in said, said
            sizes = re.findall(r"trying ([\d,]+) tokens", said)
            assert all(int(size.replace(",", "")) >= 32 for size in sizes)
            return result, said

        return call

    @pytest.fixture
    def twins(self, db, saved):
        """Two equal experiments: one to use on the CPU, and one on a small GPU."""
        return [db.ingest(saved(), self.MANY, name=name, attention="none") for name in "ab"]

    @pytest.mark.parametrize("store_dtype", ["float32", exhaustive("float16")])
    def test_results_that_do_not_fit_are_collected_on_the_host(
        self, db, llama, saved, with_little_memory, store_dtype
    ):
        options = dict(sites=SITES, tokens="all,mean", store_dtype=store_dtype)
        ingest = partial(db.ingest, queries=self.MANY, tokenizer=llama[1], **options)
        exp, said = with_little_memory(1_200_000, ingest)
        [(n_tokens,)] = exp.sql("select sum(n_tokens) from runs where run = 'query'").fetchall()
        assert n_tokens * 4 * (4 * 32 + 3 * (3 * 32 + 48)) > 1_200_000
        assert "collected on the host" in said
        assert_matches_plain_passes(exp, load(saved()), llama[1], self.MANY[::16], 2e-3)
        expected = db.ingest(saved(), self.MANY, name="cpu", **options)
        for site in SITES.split(","):
            got, wanted = (e.states("mean", site=site) for e in (exp, expected))
            np.testing.assert_allclose(got, wanted, rtol=2e-3, atol=2e-3)

    def test_a_pass_that_does_not_fit_is_made_smaller(self, db, llama, saved, with_little_memory):
        options = dict(layers=3, tokens="last", attention="none")
        ingest = partial(db.ingest, queries=self.MANY, tokenizer=llama[1], **options)
        exp, said = with_little_memory(700_000, ingest)
        assert "collected on the host" not in said
        expected = db.ingest(saved(), self.MANY, name="cpu", **options)
        np.testing.assert_allclose(exp.states("last"), expected.states("last"), atol=1e-3)

    @pytest.mark.parametrize("sweep", ["mean", "attribution"])
    def test_patching_loads_fewer_queries(self, twins, with_little_memory, sweep):
        options = dict(site="mlp") | ({"check": 0} if sweep == "attribution" else {})
        twins[0].patch(sweep, **options)
        with_little_memory(500_000, partial(twins[1].patch, sweep, **options))
        assert_same(*(table(exp, "patching") for exp in twins))

    def test_steering_generates_for_fewer_prompts(self, llama, twins, with_little_memory):
        edit = dict(direction=VECTOR, layer=1, scale=2, generate=3, name="edit")
        twins[0].steer(**edit)
        with_little_memory(700_000, partial(twins[1].steer, tokenizer=llama[1], **edit))
        assert_same(*(table(exp, "steering") for exp in twins))

    def test_generate_takes_fewer_prompts(self, db, llama, saved, with_little_memory):
        options = dict(template="raw", max_new_tokens=3, tokens="last", attention="none")
        texts = [query["prompt"] for query in self.MANY] + TEXTS
        db.generate(saved(), texts, name="cpu", **options)
        generate = partial(db.generate, queries=texts, tokenizer=llama[1], name="gpu", **options)
        _, said = with_little_memory(700_000, generate)
        assert said.index("Out of memory") < said.index("Generating: done")
        tokens = "select query_id, position, token_id from tokens order by all"
        assert_same(*(db[name].sql(tokens).df() for name in ("gpu", "cpu")))

    def test_a_device_too_small_for_one_query_gives_a_clear_error(self, db, llama, saved):
        exp = db.ingest(saved(), QUERIES)
        with PretendGpus(1) as gpus:
            given = dict(model=load(saved(), device_map="cuda"))
            gpus.leave_free(20_000)
            for call in (
                partial(db.ingest, queries=TEXTS, tokenizer=llama[1], name="new"),
                partial(db.generate, queries=TEXTS, tokenizer=llama[1]),
                partial(exp.steer, VECTOR, 1),
                partial(exp.patch, "mlp"),
            ):
                with pytest.raises(ModelError, match="ran out of memory on a single query"):
                    call(**given)


class TestSlowerRunners:
    @staticmethod
    def calls(db, model, tokenizer):
        """Yield an ingest, a patch and a steer, in that order."""
        yield partial(db.ingest, model, QUERIES, tokenizer=tokenizer, name="e")
        yield partial(db["e"].patch, "contrast", site="residual", model=model)
        yield partial(db["e"].steer, VECTOR, 1, model=model)

    @pytest.mark.usefixtures("checked_anew")
    def test_a_device_fault_in_the_tree_runner_is_reported_as_one(
        self, db, llama, saved, monkeypatch, capsys
    ):
        gathered = tree_attention._Inputs.gathered

        def with_the_values_left_on_the_cpu(*given):
            *others, values = gathered(*given)
            return *others, values.cpu()

        monkeypatch.setattr(tree_attention._Inputs, "gathered", with_the_values_left_on_the_cpu)
        with PretendGpus(1):
            for call in self.calls(db, load(saved(), device_map="cuda"), llama[1]):
                with pytest.warns(UserWarning, match="tree method fails on this device.*bug in"):
                    call()
                said = capsys.readouterr().err
                assert re.search(r"Runner +batched: .*tree fails on this device \(.*cpu and", said)
                assert "in this model" not in said
        assert_matches_plain_passes(db["e"], load(saved()), llama[1], QUERIES)

    @pytest.mark.parametrize(
        ("family", "is_hooked", "reason"),
        [
            ("bloom", False, "batched: .*because this model's attention cannot be replaced"),
            ("llama", True, "plain: the model has a hook on model.norm"),
            exhaustive("lfm2", False, "batched: .*because some blocks mix tokens without"),
        ],
    )
    def test_every_call_says_why_the_tree_is_not_used(self, db, capsys, family, is_hooked, reason):
        model, tokenizer = tiny.make_model(family)
        if is_hooked:
            model.model.norm.register_forward_hook(lambda *_: None)
        for call in self.calls(db, model, tokenizer):
            call()
            assert re.search(f"Runner +{reason}", capsys.readouterr().err)

    @pytest.mark.usefixtures("checked_anew")
    def test_a_models_own_fault_gives_no_warning(self, db, llama, monkeypatch, capsys):
        # As in a model that treats its mask as a tensor. A warning would fail this test.
        monkeypatch.setattr(MaskRule, "mask", lambda rule, *_: rule.device)
        db.ingest(llama[0], QUERIES, tokenizer=llama[1])
        assert "tree fails in this model (AttributeError" in capsys.readouterr().err


def test_partitions_are_sized_for_the_workers(db, tmp_path):
    # The model is wide enough for a GPU's partitions to be longer than a CPU's.
    model = tiny.save(tmp_path / "wide", *tiny.make_model("llama", intermediate_size=8192))
    texts = [f"{n} " + "is the dose " * 30 for n in range(60)]

    def n_partitions(**options):
        return len(db.plan(model, texts, sites="mlp_act", **options).work)

    with LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster:
        address = dict(scheduler=cluster.scheduler_address)
        for_cpu = n_partitions(device="cpu")
        assert n_partitions(**address) == for_cpu
        told = n_partitions(device="cuda", **address)  # This machine has no such device.
        # The workers are threads, so they see these devices too.
        with PretendGpus(1), mock.patch("fcdb.model.hardware._fault_of", lambda _: None):
            for_gpu = n_partitions()
            assert told == n_partitions(**address) == for_gpu < for_cpu
            assert n_partitions(device="cpu", **address) == for_cpu
    with LocalCluster(n_workers=0, processes=False, dashboard_address=None) as queued:
        assert n_partitions(scheduler=queued.scheduler_address) == for_gpu
