"""One model per experiment: what is refused under an existing name, and what is still accepted."""

import shutil
import threading
from contextlib import nullcontext

import pytest
import tiny
import torch
from distributed import LocalCluster
from peft import LoraConfig, get_peft_model
from reference import assert_matches_plain_passes
from transformers import AutoModelForCausalLM

import fcdb
from fcdb.errors import FcdbError, ModelError, SettingsMismatchError
from fcdb.ingest.capturer import Capturer
from fcdb.model import source
from fcdb.store.folder import ExperimentFolder

FIRST, MORE = tiny.RUNNABLE[:2], tiny.RUNNABLE[:4]


def steer(model, strength=1.0):
    vector = strength * torch.linspace(-1, 1, model.config.hidden_size)
    return model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output + vector)


def ingest(db, llama, queries, name="e"):
    return db.ingest(llama[0], queries, tokenizer=llama[1], name=name, quiet=True)


def forget_fingerprint(exp):
    """Leave the experiment as the first release wrote it."""
    (exp.path / "model.json").unlink(missing_ok=True)


@pytest.fixture
def llama():
    return tiny.make_model("llama")


@pytest.fixture
def llama_folder(tmp_path, llama):
    return tiny.save(tmp_path / "llama", *llama)


def scale_attention(model):
    model.model.layers[2].self_attn.scaling *= 1.5


def replace_forward(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda states, forward=mlp.forward: 0.5 * forward(states)


def steer_logits(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.roll(1, -1))


@pytest.mark.slow
@pytest.mark.parametrize("has_fingerprint", [True, False])
@pytest.mark.parametrize("change", [steer, scale_attention, replace_forward, steer_logits])
def test_a_changed_model_can_neither_append_nor_be_told_that_all_is_stored(
    db, llama, snapshot, change, has_fingerprint
):
    exp = ingest(db, llama, FIRST)
    if not has_fingerprint:
        forget_fingerprint(exp)
    before = snapshot(exp.path)
    change(llama[0])
    for queries in (MORE, FIRST):
        with pytest.raises(SettingsMismatchError, match=r"not the model.*another `name`"):
            ingest(db, llama, queries)
    assert snapshot(exp.path) == before


@pytest.mark.slow
@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_a_hook_that_only_reads_is_accepted(db, llama, has_fingerprint):
    exp = ingest(db, llama, FIRST)
    if not has_fingerprint:
        forget_fingerprint(exp)
    llama[0].model.layers[1].register_forward_hook(lambda *_: None)
    assert_matches_plain_passes(ingest(db, llama, MORE), *llama, MORE)


def test_a_steered_experiment_is_named_so_and_takes_only_the_same_steering(db, llama):
    with steer(llama[0]):
        assert "hook on model.layers.1.mlp" in ingest(db, llama, FIRST).info()["model"]
    for other in (nullcontext, lambda: steer(llama[0], 1.05)):
        with other(), pytest.raises(SettingsMismatchError, match="not the model"):
            ingest(db, llama, MORE)
    with steer(llama[0]):
        assert_matches_plain_passes(ingest(db, llama, MORE), *llama, MORE)


def test_a_hook_that_acts_only_on_a_new_query_is_refused(db, llama):
    model, tokenizer = llama
    ingest(db, llama, FIRST)
    rare = tokenizer("🙂").input_ids[-1]
    model.model.embed_tokens.register_forward_hook(
        lambda _, args, output: output + (args[0] == rare)[..., None]
    )
    with pytest.raises(SettingsMismatchError, match=r"hook on model\.embed_tokens"):
        ingest(db, llama, MORE)
    assert db["e"].info()["n_stored"] == len(FIRST)


def test_a_hook_on_the_last_position_is_refused(db, llama):
    def at_the_end(_, __, output):
        output[:, -1] += 1

    llama[0].model.layers[0].mlp.register_forward_hook(at_the_end)
    with pytest.raises(ModelError, match="depends on more than the tokens up to it"):
        ingest(db, llama, FIRST)


def test_a_disabled_adapter_is_another_model(db, llama):
    settings = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    adapted = get_peft_model(llama[0], settings).eval(), llama[1]
    assert "adapter 'default'" in ingest(db, adapted, FIRST).info()["model"]
    with adapted[0].disable_adapter(), pytest.raises(SettingsMismatchError, match="adapters"):
        ingest(db, adapted, MORE)
    assert_matches_plain_passes(ingest(db, adapted, MORE), *adapted, MORE)


def test_generate_reuses_responses_only_for_the_same_model(db, llama):
    def generate(queries):
        return db.generate(llama[0], queries, tokenizer=llama[1], max_new_tokens=3, quiet=True)

    counts = generate(FIRST).counts
    for queries in (FIRST, MORE):
        with steer(llama[0]), pytest.raises(SettingsMismatchError, match="not the model"):
            generate(queries)
    assert generate(FIRST).counts == counts


def test_patch_checks_the_model_even_when_the_patches_are_stored(db, llama, llama_folder, tmp_path):
    exp = db.ingest(llama_folder, FIRST, quiet=True)
    exp.patch("mlp", model=llama[0], quiet=True)
    other = tiny.save(tmp_path / "other", *tiny.make_model("llama", seed=1))
    with pytest.raises(SettingsMismatchError):
        exp.patch("mlp", model=other, quiet=True)
    for sweep in ("mlp", "attn"):
        with steer(llama[0], 0.001), pytest.raises(SettingsMismatchError, match="not the model"):
            exp.patch(sweep, model=llama[0], quiet=True)


@pytest.mark.slow
@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_transfer_needs_models_that_compute_alike(db, llama, llama_folder, has_fingerprint):
    def make(name, model):
        exp = db.ingest(
            model, tokenizer=llama[1], limit=9, template="raw", name=name, attention="none"
        )
        if not has_fingerprint:
            forget_fingerprint(exp)

    make("plain", llama[0])
    make("saved", llama_folder)
    with steer(llama[0]):
        make("steered", llama[0])
    for train in ("plain", "saved"):
        with pytest.raises(SettingsMismatchError, match="different models"):
            db.transfer(train, "steered", quiet=True)
    assert len(db.transfer("plain", "saved", quiet=True))


@pytest.fixture
def scheduler():
    settings = dict(n_workers=1, threads_per_worker=2, processes=False, dashboard_address=None)
    with LocalCluster(**settings) as cluster:
        yield cluster.scheduler_address


def test_a_worker_whose_model_computes_differently_is_refused(
    db, llama_folder, scheduler, monkeypatch
):
    load = AutoModelForCausalLM.from_pretrained

    def differently_on_workers(*arguments, **options):
        model, report = load(*arguments, **options)
        if threading.current_thread() is not threading.main_thread():
            scale_attention(model)
        return model, report

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", differently_on_workers)
    with pytest.raises(SettingsMismatchError, match="not the model"):
        db.ingest(llama_folder, FIRST, scheduler=scheduler, name="e")
    assert not list(db["e"].path.glob("commits/*.json"))


@pytest.mark.slow
def test_an_ingest_that_ends_leaves_another_on_the_same_cluster_alone(
    db, llama, tmp_path, scheduler, monkeypatch
):
    # Half-precision weights, which compute in float32 only while the set-up lasts.
    folder = tiny.save(tmp_path / "half", llama[0].to(torch.bfloat16), llama[1])
    monkeypatch.setattr(source, "weight_budget", lambda _: 3 * llama[0].num_parameters())
    first_is_ending, second_is_computing, first_has_ended = (threading.Event() for _ in range(3))
    compute, real_commit = Capturer.compute, ExperimentFolder.commit

    def commit(folder, *arguments):
        real_commit(folder, *arguments)
        if folder.name == "first":
            first_is_ending.set()
            second_is_computing.wait(60)

    def slow_compute(capturer, folder, partition):
        if folder.name == "second":
            second_is_computing.set()
            first_has_ended.wait(2)
        return compute(capturer, folder, partition)

    def first():
        db.ingest(folder, FIRST, scheduler=scheduler, name="first")
        first_has_ended.set()

    monkeypatch.setattr(ExperimentFolder, "commit", commit)
    monkeypatch.setattr(Capturer, "compute", slow_compute)
    (thread := threading.Thread(target=first)).start()
    assert first_is_ending.wait(60)
    db.ingest(folder, FIRST, scheduler=scheduler, name="second")
    thread.join()
    exact = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    for name in ("first", "second"):
        assert_matches_plain_passes(db[name], exact, llama[1], FIRST)


@pytest.mark.slow
@pytest.mark.parametrize("is_loaded", [False, True], ids=["folder", "loaded"])
def test_a_database_does_not_hold_the_models_path_but_finds_it(db, llama, tmp_path, is_loaded):
    folder = tiny.save(tmp_path / "secret-project" / "checkpoint", *llama)
    model = AutoModelForCausalLM.from_pretrained(folder) if is_loaded else folder
    exp = ingest(db, (model, llama[1]), FIRST)
    assert exp.info()["model"] == "./checkpoint"
    for file in exp.path.rglob("*"):
        assert file.is_dir() or b"secret-project" not in file.read_bytes(), file

    moved = fcdb.open(shutil.move(db.path, tmp_path / "far" / "away"))
    ingest(moved, (model, llama[1]), MORE).patch("mlp", quiet=True)
    renamed = folder.rename(tmp_path / "renamed")
    with pytest.raises(FcdbError, match="If the model has moved, give it with `model`"):
        moved["e"].patch("attn", quiet=True)
    moved["e"].patch("attn", model=renamed, quiet=True)
    assert moved.sql("select count(distinct (sweep, query_id)) from patching").fetchall() == [(8,)]


def test_saving_a_loaded_model_does_not_make_it_another(db, llama, tmp_path):
    ingest(db, llama, FIRST)
    llama[0].save_pretrained(tmp_path / "saved")
    exp = ingest(db, llama, MORE)
    assert exp.info()["n_stored"] == len(MORE) and exp.patch("mlp", model=llama[0])


def test_an_edited_folder_is_said_to_have_changed(db, llama_folder):
    db.ingest(llama_folder, FIRST)
    config = llama_folder / "config.json"
    config.write_text(config.read_text().replace("silu", "gelu"))
    with pytest.raises(SettingsMismatchError, match="other weights or configuration than"):
        db.ingest(llama_folder, MORE)


def test_a_weight_that_was_edited_in_place_is_noticed_and_so_is_its_undoing(db, llama_folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama_folder), tiny.make_tokenizer()

    def described():
        found = db.plan(model, FIRST, tokenizer=tokenizer).source
        return found.revision, found.describe_weights()

    revision, notes = described()
    # torch counts no change that is made through NumPy, and no pass would show one so small.
    weights = model.model.layers[2].mlp.up_proj.weight.detach().numpy().view("int32")
    weights[-1, -1] += 1
    edited, edited_notes = described()
    assert edited != revision and (notes, edited_notes) == ([], ["changed weights"])
    weights[-1, -1] -= 1
    assert described() == (revision, [])
    tiny.save(llama_folder, *tiny.make_model("llama", seed=1))
    assert described()[1] == ["changed weights"]


def test_a_tokenizer_that_was_edited_in_place_is_noticed(db, llama):
    ingest(db, llama, FIRST)
    llama[1].add_tokens(["<new>"])
    with pytest.raises(SettingsMismatchError, match="tokenizer"):
        ingest(db, llama, MORE)
    assert "<new>" in ingest(db, llama, FIRST, name="other").load_lens().vocabulary
