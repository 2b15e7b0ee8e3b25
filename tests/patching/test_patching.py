"""Every sweep against one whole pass per patch, and against published figures."""

import json
import shutil
from functools import cache, partial

import naive_patching as naive
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM
from variants import with_exhaustive

import fcdb
from fcdb import analysis, errors
from fcdb.model.attention import MaskRule
from fcdb.model.tree_attention import TreeAttention
from fcdb.model.tree_runner import TreeRunner
from fcdb.patching import batch, pipeline
from fcdb.patching.options import PatchOptions
from fcdb.patching.sweeps import Sweep, choose_sweeps

SWEEPS = ["residual", "attn", "mlp", "head", "span", "direction", "resample", "contrast"]
CONTRASTED = {
    "id": "contrast",
    "prompt": "It is the one in the bank and it is",
    "contrast_prompt": "It is the one in a bank or it is",
    "correct": "his",
    "incorrect": "not",
}
QUERIES = [*tiny.QUERIES, CONTRASTED]
SOME = "query_id in ('capital', 'alike', 'contrast')"


def token_ids(exp):
    listed = "select query_id, run, list(token_id order by position) from tokens group by all"
    return {(query_id, run): ids for query_id, run, ids in exp.sql(listed).fetchall()}


def held_out_probes(exp):
    """By query, readout and layer, the stored probe that never saw the query."""
    rows = exp.sql(
        """select query_id, readout, layer, weights, mean_difference from probe_directions
           join probe_scores using (readout, scheme, layer, fold)
           where scheme = (select any_value(scheme) from probes where headline)
             and run = 'correct'"""
    ).fetchall()
    return {row[:3]: row[3:] for row in rows}


def naive_row(model, unpatched, ids, probes, row, vector):
    """Logits of the source, the target and the patched run, and the last two's states."""
    n_stem, contrast = len(ids[row.query_id, "query"]), row.sweep.startswith("contrast")
    names = ("incorrect", "correct") if row.reverse else ("correct", "incorrect")
    names = (
        ("query", "contrast")
        if contrast
        else ("correct",) * 2
        if row.sweep == "resample"
        else names
    )
    owners = (row.donor if row.sweep == "resample" else row.query_id, row.query_id)
    source, target = (
        ids[owner, name][
            : None if contrast or row.readout == "end" else len(ids[owner, "query"]) + 1
        ]
        for owner, name in zip(owners, names, strict=True)
    )
    assert contrast or row.position == len(target) - 1 >= n_stem
    site = {"resample": row.variant, "direction": "residual"}.get(
        row.sweep, row.sweep.split("_")[-1]
    )
    places, options = [(site, row.layer)], {"head": None if pd.isna(row.head) else int(row.head)}
    if row.sweep == "span":
        places = [(s, row.layer + n) for s in ("attn", "mlp") for n in range(int(row.variant[-1]))]
    if row.sweep == "direction":
        if not row.variant.startswith("vector"):
            stored = probes[row.query_id, row.readout, row.layer]
            vector = stored[row.variant.startswith("mean")]
        unit = torch.tensor(vector / np.linalg.norm(vector), dtype=torch.float32)
        keep = row.variant.endswith("swap")
        options["combine"] = lambda own, given: own + (keep * given - own) @ unit * unit
    positions = slice(None) if pd.isna(row.position) else int(row.position) - len(target)
    patched = naive.patch(model, source, target, places, positions, **options)
    return unpatched(tuple(source)), unpatched(tuple(target)), patched


def assert_matches_naive(exp, model, vector=None, sample=60):
    ids, rows = token_ids(exp), exp.sql("from patching order by all").df()
    rows = rows[~rows.variant.str.startswith("random") & rows.patched.notna()]
    probes = held_out_probes(exp) if "direction" in set(rows.sweep) else None
    unpatched, n_layers = cache(partial(naive.run, model)), exp.manifest.shape.n_layers
    for _, group in rows.groupby("sweep"):
        for row in group.sample(min(sample, len(group)), random_state=0).itertuples():
            n_stem = len(ids[row.query_id, "query"])
            plus, minus = (ids[row.query_id, run][n_stem] for run in ("correct", "incorrect"))
            results = naive_row(model, unpatched, ids, probes, row, vector)
            expected = [
                float(x[plus] - (row.metric == "logit_diff") * x[minus]) for x, _ in results
            ]
            if row.sweep == "resample":
                expected[0] = np.nan
            np.testing.assert_allclose([row.source, row.target, row.patched], expected, atol=1e-3)
            if row.source != row.target:
                ratio = (row.patched - row.target) / (row.source - row.target)
                np.testing.assert_allclose(row.recovery, ratio)
            if row.sweep == "direction":
                weights = probes[row.query_id, row.readout, n_layers][0]
                change = (results[2][1] - results[1][1]).numpy() @ weights
                assert row.probe_change == pytest.approx(change, abs=1e-3)
    return set(rows.sweep)


@pytest.fixture
def runners_used(monkeypatch):
    used, rows = set(), batch.PatchBatch.rows

    def recording(self, *arguments):
        used.add(self._loaded.backend._runner.name)
        return rows(self, *arguments)

    monkeypatch.setattr(batch.PatchBatch, "rows", recording)
    return used


def patch_together(exp, where, sweeps, readouts, **options):
    """Run many sweeps in one call, as the default ones do, and leave them unsummarised."""
    asked = [
        PatchOptions(sweep=sweep, readout=readout, width=2 if sweep == "span" else None)
        for sweep in sweeps
        for readout in readouts
    ]

    def choose_all(setup, runs, _, *others):
        chosen = (choose_sweeps(setup, runs, each, *others) for each in asked)
        return {sweep: ids for some in chosen for sweep, ids in some.items()}

    headline = analysis.headline_scheme(exp.states()).scheme
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fcdb.studies.forced_completion.measures.probes.N_SWAPS", 2)
        patch.setattr("fcdb.studies.forced_completion.per_layer.SCHEMES", [headline])
        exp.analyze("probes")
        patch.setattr(type(exp), "analyze", lambda *_, **__: [])
        patch.setattr(pipeline, "choose_sweeps", choose_all)
        exp.patch("direction", where=where, device="cpu", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    with_exhaustive(
        [*tiny.FAMILIES, "gpt2", "gpt_neox", "olmo2", "bloom"], "mistral", "stablelm", "qwen2"
    ),
)
def test_every_sweep_matches_one_pass_per_patch(db, tmp_path, family, runners_used):
    model, tokenizer = tiny.make_model(family)
    exp = db.ingest(tiny.save(tmp_path / family, model, tokenizer), QUERIES, partition_tokens=64)
    # `end` has the longer runs, so it serves for the families that are not tried at both.
    readouts = ("answer", "end") if family in ("llama", "bloom") else ("end",)
    patch_together(exp, SOME, SWEEPS, readouts)
    if "answer" not in readouts:
        patch_together(exp, SOME, ["residual"], ["answer"])
    vector = np.random.default_rng(0).normal(size=exp.manifest.shape.n_units)
    # Where a direction comes from does not depend on the model.
    for direction in ("mean_difference", vector) if "answer" in readouts else ():
        patch_together(exp, SOME, ["direction"], readouts, direction=direction)
    assert len(assert_matches_naive(exp, model, vector, sample=12)) == 11
    assert runners_used == {"batched" if family == "bloom" else "tree"}
    at_answer = exp.sql("from patching where sweep = 'residual' and readout = 'answer'").df()
    assert set(at_answer.layer) == {0, 1, 2} and at_answer.self_test.all()
    np.testing.assert_allclose(at_answer.patched, at_answer.source, atol=1e-4)


@pytest.mark.hub
def test_gpt2_matches_the_published_values(db, public_data):
    exp = db.ingest("gpt2", public_data("ioi.jsonl"), bos="yes")
    for site in ("residual", "head"):
        exp.patch("contrast", site=site)
    curves = exp.sql("from patch_curves where metric = 'logit_diff' and subset = 'all'").df()
    residual = curves[curves.sweep == "contrast_residual"].set_index(["layer", "position"]).recovery
    heads = curves[curves.sweep == "contrast_head"].set_index(["layer", "head"]).recovery
    measured = [residual[0, 10], residual[9, 14], heads[10, 7]]
    np.testing.assert_allclose(measured, [1.0, 0.938, -0.480], atol=0.005)


@pytest.mark.hub
@pytest.mark.exhaustive
def test_gpt2_matches_naive_passes(db, public_data):
    exp = db.ingest("gpt2", public_data("ioi.jsonl"), bos="yes")
    for site in ("residual", "head"):
        exp.patch("contrast", site=site, where="query_id = 'ioi2'")
    patch_together(exp, "query_id = 'ioi2'", SWEEPS[:-1], ["answer"])
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    assert len(assert_matches_naive(exp, model, sample=2)) == 9


@pytest.fixture(scope="module")
def ingested(tmp_path_factory, llama_folder):
    database = fcdb.open(tmp_path_factory.mktemp("ingested") / "db")
    database.ingest(llama_folder, QUERIES, name="tiny", partition_tokens=64)
    return database


@pytest.fixture
def exp(ingested, tmp_path):
    return fcdb.open(shutil.copytree(ingested.path, tmp_path / "db"))["tiny"]


@pytest.fixture
def no_summaries(monkeypatch):
    monkeypatch.setattr(fcdb.Experiment, "analyze", lambda *_, **__: [])


def rows_of(exp, where="true"):
    return exp.sql(f"from patching where {where} order by all").df()


@pytest.mark.slow
@pytest.mark.parametrize("sweep", ["residual", "attn", "mlp", "head", "span", "contrast"])
def test_patching_a_run_with_itself_changes_nothing(exp, monkeypatch, sweep):
    monkeypatch.setattr(Sweep, "runs", property(lambda self: ("correct", "correct")))
    monkeypatch.setattr(batch.PatchBatch, "_first_change", lambda self, task: 0)
    readout = None if sweep == "contrast" else "end"
    exp.patch(sweep, readout=readout, where="query_id = 'contrast'", reverse=False)
    rows = rows_of(exp)
    np.testing.assert_allclose(rows.patched, rows.target, atol=1e-4)
    assert rows.recovery.isna().all()


@pytest.mark.slow
def test_the_default_sweeps(exp, cli):
    code, _, err = cli("patch", "--db", exp.path.parent)
    assert code == 0
    assert err.index("patches on") < err.index("Patching")
    assert "1 of 2 queries cannot be patched by position" in err and "alike (" in err
    ran = "select sweep, readout, reverse, list(distinct query_id) from patching group by all"
    ran = {key[:3]: set(key[3]) for key in exp.sql(ran).fetchall()}
    long = "select distinct query_id from runs where run like '%correct' and n_tokens > n_stem + 1"
    long, everyone = set(exp.sql(long).df().query_id), set(exp.states()["query"].values)
    assert long < everyone
    assert ran == {
        **{("residual", "end", reverse): long for reverse in (False, True)},
        **{(s, "answer", r): everyone for s in ("attn", "mlp") for r in (False, True)},
        **{(f"contrast_{s}", "answer", False): {"contrast"} for s in SWEEPS[:4]},
    }
    assert json.loads(
        cli("sql", "--saved", "table6", "--format", "json", "--db", exp.path.parent)[1]
    )


def test_a_sweep_between_answers_points_to_the_contrast_sweep_where_that_can_run(exp, stored, cli):
    def said(exp, sweep):
        nothing = ("--where", "false", "--db", exp.path.parent)
        return cli("patch", exp.name, "--sweep", sweep, *nothing)[2]

    assert "--sweep contrast --site head" in said(exp, "head")
    assert "--sweep contrast" not in said(exp, "contrast")
    assert "--sweep contrast" not in said(stored["tiny"], "head")  # Its prompts' lengths differ.


@pytest.mark.slow
def test_the_random_direction_is_a_seeded_control(exp, tmp_path):
    np.save(tmp_path / "mine.npy", np.ones((3, 32)))
    exp.patch("direction", direction=str(tmp_path / "mine.npy"), mode="swap", reverse=False)
    first = rows_of(exp, "variant = 'random_swap'")
    assert rows_of(exp).variant.nunique() == 2 and (first.patched != first.target).all()
    shutil.rmtree(exp.path / "results" / "patching")
    exp.patch("direction", mode="swap", reverse=False, where="query_id = 'drug'")
    again = rows_of(exp, "variant = 'random_swap'")
    np.testing.assert_allclose(again.patched, first.patched[first.query_id == "drug"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("no_summaries")
def test_a_failed_sweep_keeps_its_commits_removes_its_hooks_and_resumes(db, monkeypatch):
    model, tokenizer = tiny.make_model("mistral")
    exp, unbroken = (db.ingest(model, QUERIES, tokenizer=tokenizer, name=name) for name in "ab")
    monkeypatch.setattr(pipeline, "COMMIT_TOKENS", 12)
    unbroken.patch("mlp", model=model)

    def interrupt(*arguments, run=TreeAttention.__call__):
        if len(list(exp.path.glob("results/patching/*.parquet"))) == 2:
            raise KeyboardInterrupt
        return run(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TreeAttention, "__call__", interrupt)
        exp.patch("mlp", model=model)
    assert not any(
        m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in model.modules()
    )
    assert model.config._attn_implementation == "eager"
    n_kept = len(rows_of(exp))
    assert 0 < n_kept == len(rows_of(unbroken)) - exp.patch("mlp", model=model)
    pd.testing.assert_frame_equal(*(rows_of(e).drop(columns="experiment") for e in (exp, unbroken)))
    assert exp.patch("mlp") == 0  # With nothing left to do, no model is needed.


@pytest.mark.usefixtures("no_summaries", "checked_anew")
def test_a_wrong_tree_is_caught_and_whole_passes_take_over(db, monkeypatch, runners_used):
    model, tokenizer = tiny.make_model("mistral")
    exp = db.ingest(model, QUERIES, tokenizer=tokenizer)
    mask, causal = MaskRule.mask, MaskRule(lambda _, __, token, source: source <= token)
    monkeypatch.setattr(MaskRule, "mask", lambda _, *places: mask(causal, *places))
    exp.patch("attn", model=model, where=SOME)
    assert runners_used == {"batched"}
    assert_matches_naive(exp, model, sample=10)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral", "bloom"])
@pytest.mark.parametrize(
    "stored", [{}, {"layers": 1, "tokens": "last"}, {"store_dtype": "float16"}], ids=str
)
@pytest.mark.usefixtures("no_summaries")
def test_patching_after_a_shared_prefix_whatever_is_stored(db, family, stored):
    model, tokenizer = tiny.make_model(family)
    queries = [query | {"prompt": tiny.HEADER + query["prompt"]} for query in tiny.RUNNABLE[:3]]
    exp = db.ingest(model, queries, tokenizer=tokenizer, partition_tokens=32, **stored)
    assert exp.sql("select count(*) from runs where stem_start is null").fetchall()[0][0]
    whole = db.ingest(model, queries, tokenizer=tokenizer, name="whole")
    for sweep in ("residual", "mlp"):
        exp.patch(sweep, readout="end", model=model, reverse=False)
    shutil.copytree(exp.path / "results/patching", whole.path / "results/patching")
    assert_matches_naive(whole, model, sample=10)


@pytest.mark.usefixtures("no_summaries")
def test_running_out_of_memory_shrinks_the_pass(exp, llama, monkeypatch):
    forward = TreeRunner._forward

    def small_device(self, collector, nodes, *others):
        if len(nodes) > 5:
            raise torch.OutOfMemoryError
        return forward(self, collector, nodes, *others)

    monkeypatch.setattr(TreeRunner, "_forward", small_device)
    exp.patch("head", where=SOME)
    assert_matches_naive(exp, llama[0], sample=10)


def test_half_precision_is_patched_in_half_precision(db, llama, llama_folder, runners_used):
    exp = db.ingest(llama_folder, QUERIES, dtype="float16")
    exp.patch("residual", readout="answer")
    rows = rows_of(exp)
    np.testing.assert_allclose(rows.patched, rows.source, atol=0.05)
    assert runners_used == {"tree"}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granite", "lfm2"])
def test_unusual_blocks(db, family, capsys):
    model, tokenizer = tiny.make_model(family)
    exp = db.ingest(model, QUERIES, tokenizer=tokenizer)
    exp.patch(model=model, where=SOME)
    swept = set(rows_of(exp).sweep)
    assert {"residual", "contrast_residual", "contrast_head"} <= swept
    assert ("mlp" in swept) == (family == "lfm2")
    if family == "granite":
        assert "does not simply add" in capsys.readouterr().err
        assert_matches_naive(exp, model, sample=10)
        with pytest.raises(errors.ModelError, match="span sweep cannot run"):
            exp.patch("span", model=model)


def test_another_model_is_refused(db, tmp_path):
    folder = tiny.save(tmp_path / "model", *tiny.make_model(seed=0))
    exp = db.ingest(folder, QUERIES)
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(errors.ModelError, match="give it with `model`"):
        exp.patch("mlp")
    with pytest.raises(errors.SettingsMismatchError, match="captured from revision"):
        exp.patch("mlp", model=tiny.save(folder, *tiny.make_model(seed=1)))
    with pytest.raises(errors.SettingsMismatchError, match="differs from the stored states"):
        exp.patch("mlp", model=tiny.make_model(seed=1)[0])
    with pytest.raises(errors.SettingsMismatchError, match="other sizes"):
        exp.patch("mlp", model=tiny.make_model(num_hidden_layers=2)[0])
    assert not (exp.path / "results").exists()
    assert exp.patch("mlp", model=moved) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sweep": "everything"}, "sweep must be one of"),
        ({"sweep": "mlp", "width": 2}, "width goes with the sweep span"),
        ({"sweep": "span", "width": 4}, "from 1 to the model's 3 blocks"),
        ({"sweep": "direction", "direction": np.ones(5)}, r"of shape \(32,\)"),
        ({"sweep": "direction", "direction": "absent.npy"}, "cannot be read"),
        ({"sweep": "contrast", "where": "query_id = 'drug'"}, "no contrast_prompt"),
        (
            {"sweep": "contrast", "where": "query_id = 'alike'"},
            "differ in token length",
        ),
        ({"where": "false"}, "nothing to patch"),
    ],
)
def test_unusable_options(exp, options, message):
    with pytest.raises(fcdb.FcdbError, match=message):
        exp.patch(**options)
