"""Planning, resuming, growing and refusing."""

import json
import shutil

import pytest
import tiny
import torch
import xarray as xr
from reference import assert_matches_plain_passes
from transformers import AutoConfig, AutoModelForCausalLM

from fcdb import errors
from fcdb.ingest import pipeline, plan
from fcdb.store.arrays import Activations
from fcdb.store.files import atomic_write, folder_bytes
from fcdb.store.folder import ExperimentFolder

SMALL = dict(name="tiny", partition_tokens=64)


def assert_same_data(first, second):
    xr.testing.assert_identical(first.dataset().compute(), second.dataset().compute())


def test_a_plan_loads_no_weights_writes_nothing_and_knows_the_size(db, llama_folder, tmp_path):
    weightless = shutil.copytree(llama_folder, tmp_path / "weightless")
    (weightless / "model.safetensors").unlink()
    planned = db.plan(weightless, limit=100, template="raw").n_bytes
    assert not db.path.exists()
    db.ingest(llama_folder, limit=100, template="raw")
    assert 0.75 * planned < folder_bytes(db.path) < 1.05 * planned


def test_a_disk_that_is_too_small_is_refused(db, llama_folder, monkeypatch):
    monkeypatch.setattr(plan, "free_bytes", lambda _: 10_000)
    with pytest.raises(errors.StoreError, match=r"has 10\.0 kB free.*`limit`"):
        db.ingest(llama_folder, tiny.QUERIES)
    assert not db.path.exists()


def test_an_interrupted_ingest_shows_only_commits_and_resumes(
    db, stored, llama_folder, monkeypatch
):
    write = Activations.write

    def failing_after_writing(self, partition, values, *to):
        if partition.number == 0:
            return write(self, partition, values, *to)
        write(self, partition, {variable: array + 1 for variable, array in values.items()}, *to)
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Activations, "write", failing_after_writing)
        with pytest.raises(errors.StoreError, match=r"No space left.*resume"):
            db.ingest(llama_folder, tiny.QUERIES, **SMALL)
    exp = db["tiny"]
    assert exp.info()["status"] == "partial"
    assert exp.states()["query"].values.tolist() == ["capital", "short"]
    for table in ("runs", "tokens", "queries where status = 'ok'"):
        assert set(db.sql(f"select query_id from {table}").df().query_id) == {"capital", "short"}
    with pytest.raises(errors.NotFoundError, match="not stored yet"):
        exp.run("drug", "query")

    first_commit = (exp.path / "commits/000000.json").stat().st_mtime_ns
    db.ingest(llama_folder, tiny.QUERIES, **SMALL)
    assert (exp.path / "commits/000000.json").stat().st_mtime_ns == first_commit
    assert exp.info()["status"] == "complete"
    assert_same_data(exp, stored["tiny"])


def test_a_finished_ingest_loads_no_model_and_changes_nothing(
    stored, llama_folder, snapshot, monkeypatch
):
    before = snapshot(stored.path)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    stored.ingest(llama_folder, tiny.QUERIES, name="tiny")
    stored.ingest(llama_folder, tiny.QUERIES, name="tiny", limit=2, bos="yes")
    assert snapshot(stored.path) == before


@pytest.mark.slow
def test_a_longer_set_is_appended_and_makes_results_stale(db, stored, llama, llama_folder):
    exp = db.ingest(llama_folder, tiny.QUERIES, limit=2, **SMALL)
    exp.analyze()
    db.ingest(llama_folder, tiny.QUERIES, limit=4, **SMALL)
    assert set(exp.info()["results"].values()) == {"stale"}
    with pytest.warns(UserWarning, match="geometry .* is stale"):
        db.sql("from geometry")
    db.ingest(llama_folder, tiny.QUERIES, **SMALL)
    assert_matches_plain_passes(exp, *llama, tiny.RUNNABLE)
    tokens = "select * from tokens order by all"
    assert db.sql(tokens).fetchall() == stored.sql(tokens).fetchall()
    assert exp.states()["query"].values.tolist() == [query["id"] for query in tiny.RUNNABLE]
    exp.analyze("behaviour")
    assert db.sql("select count(*) from behaviour").fetchall() == [(len(tiny.RUNNABLE),)]


def test_appending_only_a_query_that_cannot_run(db, llama_folder):
    db.ingest(llama_folder, tiny.QUERIES, limit=3, **SMALL)
    info = db.ingest(llama_folder, tiny.QUERIES, limit=4, **SMALL).info()
    assert (info["n_stored"], info["n_skipped"], info["status"]) == (3, 1, "complete")


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "bfloat16"},
        {"bos": "no"},
        {"template": "chat"},
        {"join": "\n"},
        {"control": False},
        {"seed": 1},
        {"attention": "none"},
    ],
    ids=str,
)
def test_other_settings_are_refused(stored, llama_folder, snapshot, change):
    before = snapshot(stored.path)
    with pytest.raises(errors.SettingsMismatchError, match=f"{next(iter(change))} .*`name`"):
        stored.ingest(llama_folder, tiny.QUERIES, name="tiny", **change)
    assert snapshot(stored.path) == before


def test_a_model_is_known_by_its_weights_and_not_by_its_path(db, tmp_path):
    folder = tiny.save(tmp_path / "model", *tiny.make_model(seed=0))
    db.ingest(folder, tiny.QUERIES, limit=1, name="tiny")
    folder = folder.rename(tmp_path / "moved")
    assert db.ingest(folder, tiny.QUERIES, limit=2, name="tiny").info()["n_stored"] == 2
    tiny.save(folder, *tiny.make_model(seed=1))
    with pytest.raises(errors.SettingsMismatchError):
        db.ingest(folder, tiny.QUERIES, name="tiny")


def test_a_loaded_model_that_was_trained_since_is_refused(db):
    model, tokenizer = tiny.make_model()
    db.ingest(model, tiny.QUERIES, tokenizer=tokenizer, limit=1)
    db.ingest(model, tiny.QUERIES, tokenizer=tokenizer, limit=2)
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[0, 0] += 1e-3
    with pytest.raises(errors.SettingsMismatchError, match="revision"):
        db.ingest(model, tiny.QUERIES, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ([tiny.QUERIES[0] | {"correct": "Nice."}], "another query under the id 'capital'"),
        ([tiny.QUERIES[0] | {"domain": "other"}], "another query under the id 'capital'"),
        ([tiny.QUERIES[0] | {"id": "new"}], "another query set"),
    ],
)
def test_other_queries_are_refused(stored, llama_folder, queries, message):
    with pytest.raises(errors.SettingsMismatchError, match=message):
        stored.ingest(llama_folder, queries, name="tiny")


def test_a_second_writer_is_refused(db, llama_folder):
    with (
        ExperimentFolder(db.path, "tiny").lock(),
        pytest.raises(errors.StoreError, match="Another"),
    ):
        db.ingest(llama_folder, tiny.QUERIES, name="tiny")


def test_a_plan_that_another_ingest_overtook_is_refused(db, llama_folder):
    overtaken = db.plan(llama_folder, tiny.QUERIES, name="tiny")
    db.ingest(llama_folder, tiny.QUERIES, name="tiny", limit=1)
    with pytest.raises(errors.StoreError, match="just written"):
        pipeline.execute(overtaken, pipeline.Reporter(quiet=True))


@pytest.mark.parametrize("name", ["..", "../x", "/tmp/x", "a/b", "", "lenses", ".locks", "a'b"])
def test_a_name_cannot_point_elsewhere(db, llama_folder, name):
    with pytest.raises(errors.UsageError, match="cannot name an experiment"):
        db.ingest(llama_folder, tiny.QUERIES, name=name)


def test_a_folder_of_the_users_is_never_taken_over(db, llama_folder):
    (db.path / "notes").mkdir(parents=True)
    with pytest.raises(errors.StoreError, match="not an experiment"):
        db.ingest(llama_folder, tiny.QUERIES, name="notes")


def test_a_non_finite_state_names_the_layer(db):
    model, tokenizer = tiny.make_model()
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight[0, 0] = torch.inf
    with pytest.raises(errors.NonFiniteError, match=r"Layer 2 .*float32"):
        db.ingest(model, tiny.QUERIES, tokenizer=tokenizer)
    assert db.experiments == []


def test_a_non_finite_state_in_one_query_is_never_committed(db):
    model, tokenizer = tiny.make_model("mistral")
    with torch.no_grad():
        model.model.embed_tokens.weight[tokenizer.convert_tokens_to_ids("<0xF0>")] = torch.nan
    queries = [tiny.QUERIES[0], tiny.QUERIES[1], tiny.QUERIES[4]]
    with pytest.raises(errors.NonFiniteError, match=r"Layer 0 .* 'newline'"):
        db.ingest(model, queries, tokenizer=tokenizer, control=False, **SMALL)
    assert db["tiny"].states()["query"].values.tolist() == ["capital", "short"]


def test_an_over_long_prompt_is_refused(db, llama_folder):
    long = dict(id="long", prompt="word " * 600, correct="a", incorrect="b")
    with pytest.raises(errors.QuerySetError, match=r"(?s)'long' is too long.*at most 512 tokens"):
        db.ingest(llama_folder, [*tiny.QUERIES, long])
    assert not db.path.exists()


@pytest.mark.parametrize(
    ("kind", "message"),
    [("bart", "an encoder-decoder"), ("vit", "not a causal")],
)
def test_other_models_than_decoders_and_text_encoders_are_refused(db, tmp_path, kind, message):
    AutoConfig.for_model(kind).save_pretrained(tmp_path / kind)
    with pytest.raises(errors.ModelError, match=f"{message}.*decoder-only"):
        db.ingest(tmp_path / kind, tiny.QUERIES)


def test_a_checkpoint_without_its_head_is_refused(db, tmp_path):
    model, tokenizer = tiny.make_model("mistral")
    with pytest.raises(errors.ModelError, match=r"lm_head\.weight, which would be random"):
        db.ingest(tiny.save(tmp_path / "base", model.model, tokenizer), tiny.QUERIES)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2"])
def test_a_folder_without_a_tokenizer_is_refused(db, tmp_path, family):
    tiny.make_model(family)[0].save_pretrained(tmp_path / "model")
    with pytest.raises(errors.ModelError, match="tokenizer"):
        db.ingest(tmp_path / "model", tiny.QUERIES)


def test_a_models_own_code_runs_only_when_trusted(db, tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(errors.ModelError, match="trust_remote_code=True"):
        db.ingest(tmp_path, tiny.QUERIES)
    assert not (tmp_path / "ran").exists()


def test_weights_of_another_shape_are_refused_and_unused_ones_reported(db, llama_folder, tmp_path):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 40}))
    with pytest.raises(errors.ModelError, match="another shape"):
        db.ingest(folder, tiny.QUERIES)
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.warns(UserWarning, match=r"not used, such as model\.layers\.2"):
        db.ingest(folder, tiny.QUERIES)


def test_a_resumed_ingest_computes_only_what_its_limit_asks_for(db, stored, llama_folder):
    shutil.copytree(stored.path, db.path, ignore=shutil.ignore_patterns("0*.json"))
    assert db.ingest(llama_folder, tiny.QUERIES, limit=1, **SMALL).info()["n_stored"] == 2


def test_an_experiment_copied_without_its_lens_gets_it_back(db, stored, llama_folder):
    shutil.copytree(stored["tiny"].path, db.path / "tiny")
    with pytest.raises(errors.DamagedError, match="ingest again"):
        db["tiny"].load_lens()
    lens = db.ingest(llama_folder, tiny.QUERIES, **SMALL).load_lens()
    assert lens.fingerprint == stored["tiny"].manifest.lens


def test_a_dead_writers_drafts_are_removed_and_a_live_ones_are_not(db, llama_folder):
    abandoned = db.path / "lenses" / ".draft-dead" / "unpublished"
    abandoned.mkdir(parents=True)
    with atomic_write(db.path / "other.txt") as live:
        live.write_text("kept")
        db.ingest(llama_folder, tiny.QUERIES, limit=1)
    assert (db.path / "other.txt").read_text() == "kept"
    assert not abandoned.parent.exists()


def test_an_old_handle_follows_an_experiment_that_was_made_again(db):
    def ingest(seed):
        model, tokenizer = tiny.make_model(seed=seed)
        return db.ingest(model, tiny.QUERIES, tokenizer=tokenizer, name="x")

    old = ingest(0)
    shutil.rmtree(old.path)
    with pytest.raises(errors.NotFoundError, match="no longer"):
        old.states()
    assert ingest(1).manifest.lens == old.load_lens().fingerprint
