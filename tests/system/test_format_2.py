"""A database that 0.2.0 wrote is read, resumed and grown, through the public API alone.

So are the experiments in which 0.1.0 stored number columns as text. `formats/make_archive.py`
describes both archives.
"""

import csv
import hashlib
import json
import re
import shutil
import tarfile
from collections import defaultdict
from contextlib import nullcontext
from functools import cache
from os.path import commonprefix
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import saes
import torch
from formats.checks import CLOSE, file_states, load_plain, stored_files
from formats.make_archive import EXPERIMENTS, HEADER, N_NEW_TOKENS, NUMBERS_AS_TEXT, WIDTH, ingest
from reference import assert_sites_match_plain_hooks, expected_tokens, plain_pass, plain_sites

import fcdb

TESTS = Path(__file__).parents[1]
# Add a table here when the reference gains one that 0.2.0 did not have.
LATER_TABLES = {
    *("predictions", "divergences", "label_history", "probe_predictions", "probe_baselines"),
    *(f"surprise_{name}" for name in ("words", "scores", "pairs", "effects")),
    *(f"warning_{name}" for name in ("findings", "scores", "layers", "aurocs", "differences")),
    *("warning_abstention", "experts", "head_scores", "interventions"),
}
ARRAYS = {"resid": "hidden"}
EVERY = [("format-2", name) for name in EXPERIMENTS]
EVERY += [("format-1-prices", name) for name in ("prices", "prices-interrupted")]
INTERRUPTED = [case for case in EVERY if "interrupted" in case[1]]
FINISHED = [case for case in EVERY if case not in INTERRUPTED]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """Return a function that gives an archive's folder, for tests that only read."""

    @cache
    def unpack(archive):
        with tarfile.open(TESTS / "formats" / f"{archive}.tar.xz") as tar:
            tar.extractall(folder := tmp_path_factory.mktemp(archive), filter="data")
        return folder

    return unpack


@pytest.fixture
def folder(unpacked, archive, tmp_path):
    """A copy of the archive's folder, for a test that changes it."""
    return shutil.copytree(unpacked(archive), tmp_path / "copy")


def recorded(folder):
    return json.loads((folder / "recorded.json").read_text())


def expected_states(folder, name):
    """0.2.0 averaged positions over prompts of two lengths, and left out a probe's intercept."""
    outdated = {"pairs": ["patch_curves", "findings"], "texts": ["projections"]}.get(name, [])
    return recorded(folder)[name]["results"] | dict.fromkeys(outdated, "stale")


def assert_rows_as_recorded(exp, table, record, *, is_current=True):
    """Compare the recorded columns exactly, in any order of rows."""
    # Whether these columns read as text or as numbers is left to each release.
    columns = [name for name in record["columns"] if name not in NUMBERS_AS_TEXT]
    places = [record["columns"].index(name) for name in columns]
    selected = ", ".join(f'"{name}"' for name in columns)
    with nullcontext() if is_current else pytest.warns(UserWarning, match=table):
        got = exp.sql(f"select {selected} from {table}").fetchall()
    expected = ([row[place] for place in places] for row in record["rows"])
    assert sorted(map(json.dumps, got)) == sorted(map(json.dumps, expected)), table


def committed_files(exp):
    """An interrupted ingest committed only its first partition, and may write the rest again."""
    if exp.info()["status"] == "complete":
        return stored_files(exp)
    return file_states(exp, "commits/000000.json", "plan/*/*", "activations.zarr/*/c/0/0/0")


def input_rows(folder, name, inputs):
    file = folder / inputs / EXPERIMENTS[name][0]
    lines = file.read_text().splitlines()
    return list(csv.DictReader(lines) if file.suffix == ".csv" else map(json.loads, lines))


def expected_runs(kind, row, model, tokenizer):
    """Return a row's token ids by run, from transformers alone."""

    def encode(text):
        return tokenizer(text).input_ids

    if kind == "pairs":
        return expected_tokens(tokenizer, row)
    if kind == "choices":
        runs = [encode(f"{row['question']} {choice}") for choice in row["choices"]]
        return {"query": commonprefix(runs)} | {f"choice_{n}": run for n, run in enumerate(runs)}
    if kind == "hinted":
        return {"alone": encode(row["text"]), "hinted": encode(f"Yes. {row['text']}")}
    if kind == "chats":
        turns = [{"role": "system", "content": HEADER}, *row["messages"]]
        is_open = turns[-1]["role"] != "assistant"
        return {
            "text": tokenizer.apply_chat_template(turns, add_generation_prompt=is_open).input_ids
        }
    if kind == "statements":
        return {"statement": encode(row["statement"])}
    if kind == "texts":
        return {"text": encode(row["text"])}
    prompt = torch.tensor([encode(row["prompt" if kind == "generated" else "text"])])
    [ids] = model.generate(prompt, max_new_tokens=N_NEW_TOKENS, do_sample=False).tolist()
    if kind == "continuations":
        return {"text": ids}
    # A labelled response is stored as its text, tokenised again.
    return {"statement": encode(tokenizer.decode(ids, skip_special_tokens=True))}


def assert_holds(folder, name, rows):
    """These rows are stored, with their own tokens and with the values of plain passes."""
    exp, (model, tokenizer) = fcdb.open(folder / "db")[name], load_plain(folder / "model")
    info, tokens = exp.info(), defaultdict(dict)
    listed = "select query_id, run, list(token_id order by position) from tokens group by all"
    for query_id, run, ids in exp.sql(listed).fetchall():
        tokens[query_id][run] = ids
    in_order = exp.sql("select query_id from queries order by ordinal").fetchall()
    assert info["n_stored"] == len(in_order) == len(rows)
    for (query_id,), row in zip(in_order, rows, strict=True):
        got = {run: ids[:-1] if run == "control" else ids for run, ids in tokens[query_id].items()}
        assert got == expected_runs(info["kind"], row, model, tokenizer)
    check = assert_every_token if "all" in info["tokens"] else assert_readouts
    check(exp, info, model, tokens)
    if "price" in rows[0]:
        prices = exp.sql("select cast(price as double) from queries order by ordinal").fetchall()
        assert prices == [(float(row["price"]),) for row in rows]


def assert_every_token(exp, info, model, tokens):
    stored, last = exp.dataset().compute(), exp.states("last").compute()
    for query_id, runs in tokens.items():
        for run, ids in runs.items():
            one, n = stored.sel(query=query_id, run=run), len(ids)
            expected = plain_sites(model, ids)
            for site in info["sites"]:
                wanted = np.stack(list(expected[site].values()))
                got = one[ARRAYS.get(site, site)].sel(layer=list(expected[site])).values[:, :n]
                np.testing.assert_allclose(got.reshape(wanted.shape), wanted, **CLOSE)
            final = [states[-1] for states in expected["resid"].values()]
            np.testing.assert_allclose(last.sel(query=query_id, run=run), final, **CLOSE)
            if info["attention"] != "none":
                got = one.attention.sel(readout="end") if "readout" in one.dims else one.attention
                weights = plain_pass(model, ids)[1]
                if info["attention"] == "all":
                    np.testing.assert_allclose(got.values[..., :n, :n], weights, **CLOSE)
                else:
                    np.testing.assert_allclose(got.values[..., :n], weights[:, :, -1], **CLOSE)


def assert_readouts(exp, info, model, tokens):
    close = {"rtol": 2e-3, "atol": 1e-4} if info["store_dtype"] == "float16" else CLOSE
    layers = EXPERIMENTS[exp.name][1].get("layers", slice(None))
    for readout in info["tokens"]:
        states = exp.states(readout).compute()
        # The positions to average. `mean` leaves out the BOS token.
        positions = {
            "last": "[max(position)]",
            "mean": "list(position) filter (position > 0)",
            "subject": "[max(position) filter (span = 'subject')]",
        }[readout]
        chosen = exp.sql(f"select query_id, run, {positions} from tokens group by all").fetchall()
        for query_id, run, at in chosen:
            expected = plain_pass(model, tokens[query_id][run])[0][layers][:, at].mean(axis=1)
            np.testing.assert_allclose(states.sel(query=query_id, run=run), expected, **close)


@pytest.mark.parametrize("archive", ["format-2", "format-1-prices"])
def test_it_opens_and_verifies_whole(unpacked, archive):
    db = fcdb.open(unpacked(archive) / "db")
    assert set(db.experiments) == {name for source, name in EVERY if source == archive}
    assert db.verify(quiet=True) == []


def test_it_has_rows_of_every_table_in_the_reference(unpacked):
    reference = (TESTS.parent / "docs/reference/tables.md").read_text()
    records = recorded(unpacked("format-2")).values()
    filled = {name for each in records for name, table in each["tables"].items() if table["rows"]}
    assert set(re.findall(r"^## (\w+)$", reference, re.MULTILINE)) - filled == LATER_TABLES


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_tables_and_result_states_are_as_the_release_recorded_them(unpacked, name):
    folder = unpacked("format-2")
    exp, record = fcdb.open(folder / "db")[name], recorded(folder)[name]
    info, states = exp.info(), expected_states(folder, name)
    assert info["results"] == states
    assert all(list(info["coverage"][table]) == n for table, n in record["coverage"].items())
    for table, rows in record["tables"].items():
        is_current = states.get(table, "current") == "current"
        assert_rows_as_recorded(exp, table, rows, is_current=is_current)


@pytest.mark.parametrize(("archive", "name"), EVERY)
def test_stored_states_are_those_of_plain_passes(unpacked, archive, name):
    folder = unpacked(archive)
    queries, rows = recorded(folder)[name]["tables"]["queries"], input_rows(folder, name, "inputs")
    ordinals = sorted(row[queries["columns"].index("ordinal")] for row in queries["rows"])
    assert_holds(folder, name, [rows[ordinal] for ordinal in ordinals])


def test_stored_lenses_probes_and_features_can_still_be_used(unpacked):
    folder = unpacked("format-2")
    exp, (model, tokenizer) = fcdb.open(folder / "db")["texts"], load_plain(folder / "model")
    hidden, _, logits = plain_pass(model, tokenizer("The car is high").input_ids)
    states, first = exp.run("q001").hidden, "query_id = 'q001'"
    np.testing.assert_allclose(exp.lens(states.sel(layer=2)), logits, atol=1e-4)

    maps = exp.sql("select weights, bias from lens_maps where layer = 1 order by unit").df()
    mapped = torch.tensor(hidden[1] @ np.stack(maps.weights).T + maps.bias.values).float()
    fitted = model.lm_head(model.model.norm(mapped)).detach()
    np.testing.assert_allclose(exp.lens(states.sel(layer=1), fitted=True), fitted, atol=1e-4)

    [(weights,)] = exp.sql(
        "select weights from directions where probe = 'size' and layer = 1"
    ).fetchall()
    [best] = exp.top("probe:size", 1, k=1, where=first).position
    assert best == 1 + np.argmax(hidden[1, 1:] @ weights)

    features = saes.standard(saes.weights(width=WIDTH, n_features=12), hidden[1, 1:])
    [score] = exp.top(f"feature:sae:{features.max(axis=0).argmax()}", k=1, where=first).score
    assert score == pytest.approx(features.max(), rel=1e-4)


@pytest.mark.parametrize(("archive", "name"), FINISHED)
def test_the_same_command_stores_nothing_more(folder, name):
    before = stored_files(fcdb.open(folder / "db")[name])
    exp = ingest(folder, name)
    assert before and stored_files(exp) == before
    assert exp.info()["results"] == expected_states(folder, name)


@pytest.mark.parametrize("archive", ["format-2"])
def test_analyze_renews_the_summaries_that_pooled_prompt_lengths(folder):
    exp = fcdb.open(folder / "db")["pairs"]
    exp.analyze(quiet=True)
    assert exp.info()["results"] == recorded(folder)["pairs"]["results"]
    counts = exp.sql("select max(n) from patch_curves where sweep = 'contrast_mlp'")
    assert counts.fetchall() == [(4,)]  # Four of the six prompts have the commonest length.


@pytest.mark.parametrize("archive", ["format-2"])
def test_only_the_projection_that_lacks_an_intercept_needs_renewing(folder):
    exp = fcdb.open(folder / "db")["texts"]
    with pytest.warns(UserWarning, match="projections.* is stale"):
        old = exp.sql("from projections where projection = 'probe:level' order by all").df()
    new = exp.project("probe:level", 1).order("all").df()
    [(intercept,)] = exp.sql(
        "select intercept from directions where probe = 'level' and layer = 1 order by class desc"
    ).fetchall()[:1]
    assert abs(intercept) > 0.01
    np.testing.assert_allclose(new.score - old.score, intercept, atol=1e-3)
    assert exp.info()["results"]["projections"] == "current"  # That includes 0.2.0's of a unit.


@pytest.mark.parametrize("archive", ["format-2"])
@pytest.mark.parametrize(
    ("name", "site", "state"),
    [("mine", "resid", "stale"), ("mine", "mlp_act", "current"), ("v.npy", "resid", "current")],
)
def test_a_named_projection_is_stale_if_it_may_be_a_probes(folder, name, site, state):
    """0.2.0's record of one projection is given each name, and the other projection is deleted."""
    first, second = (folder / "db/texts/results/projections").iterdir()
    rows, key = pq.read_table(first), json.dumps({"projection": name, "site": site, "layer": 1})
    record = json.loads(pq.read_metadata(first).metadata[b"fcdb"])
    record["parameters"]["part"] = key
    first.unlink(), second.unlink()
    renamed = first.with_stem(hashlib.sha256(key.encode()).hexdigest()[:16])
    pq.write_table(rows.replace_schema_metadata({"fcdb": json.dumps(record)}), renamed)
    assert fcdb.open(folder / "db")["texts"].info()["results"]["projections"] == state


@pytest.mark.parametrize(("archive", "name"), INTERRUPTED)
def test_an_interrupted_ingest_resumes(folder, name):
    exp = fcdb.open(folder / "db")[name]
    assert exp.info()["status"] == "partial"
    before = committed_files(exp)
    assert ingest(folder, name).info()["status"] == "complete"
    assert before.items() < stored_files(exp).items()
    assert fcdb.open(folder / "db").verify([name], quiet=True) == []
    assert_holds(folder, name, input_rows(folder, name, "inputs"))


@pytest.mark.parametrize(("archive", "name"), EVERY)
def test_it_grows_and_no_stored_shard_is_rewritten(folder, name):
    exp = fcdb.open(folder / "db")[name]
    before = committed_files(exp)
    assert ingest(folder, name, "longer").info()["status"] == "complete"
    assert before and before.items() < stored_files(exp).items()
    assert fcdb.open(folder / "db").verify([name], quiet=True) == []
    assert_holds(folder, name, input_rows(folder, name, "longer"))


@pytest.mark.parametrize("archive", ["format-2"])
@pytest.mark.parametrize("name", ["pairs", "interrupted", "readouts", "chats", "choices"])
def test_new_rows_are_appended_with_the_recorded_options(folder, name):
    rows, n_stored = input_rows(folder, name, "longer"), len(input_rows(folder, name, "inputs"))
    db = fcdb.open(folder / "db")
    db.ingest(folder / "model", rows[n_stored:], name=name, append=True, quiet=True)
    assert_holds(folder, name, rows)


@pytest.mark.parametrize(("archive", "name"), [("format-2", "pairs")])
def test_stored_patches_and_steering_are_continued_and_not_computed_again(folder, name):
    exp, tables = fcdb.open(folder / "db")[name], recorded(folder)[name]["tables"]
    options = {"model": folder / "model", "quiet": True}
    assert exp.patch("mlp", **options) == 0
    steering = {"generate": 2, "probe": "truth"} | options
    exp.steer("probe:truth", 1, [-2, 2], where="ordinal < 6", **steering)
    for table in ("patching", "steering", "steers"):
        assert_rows_as_recorded(exp, table, tables[table])
    exp.steer("probe:truth", 1, [-2, 2], where="ordinal < 7", **steering)
    counted = "select count(distinct steer), count(*) from steering"
    assert exp.sql(counted).fetchall() == [(2, 2 * 3 * 7)]  # With a random control, and scale 0.


# The calls with which `make_archive` stored its results. `db` and `folder` are the archive's.
STORING_CALLS = [
    "db['pairs'].patch('direction', where='ordinal < 6', model=folder / 'model')",
    "db['pairs'].circuit(where='ordinal < 12', steps=2, sizes=[2, 5], model=folder / 'model')",
    "db['pairs'].attribution()",
    "db['pairs'].probe('run', name='truth')",
    "db.transfer('pairs', 'statements')",
    "db['statements'].analyze()",
    "db['responses'].analyze()",
    "db['choices'].analyze('choice_accuracy')",
    "db['texts'].probe('level', permutations=19)",
    "db['texts'].probe('topic', permutations=19)",
    "db['texts'].probe('size', permutations=19)",
    "db['texts'].project('probe:level', 1)",
    "db['texts'].project(unit=3, layer=0, site='mlp_act')",
    "db['texts'].encode(folder / 'sae')",
    "db['texts'].fit_lens()",
    "db.compare('texts', 'readouts', readout='last')",
]


@pytest.mark.parametrize("archive", ["format-2"])
def test_the_calls_that_stored_the_results_do_not_compute_them_again(folder):
    db = fcdb.open(folder / "db")
    db["pairs"].analyze(quiet=True)  # See `expected_states`.

    def results():
        return {k: v for exp in db.select() for k, v in file_states(exp, "results/*/*").items()}

    rewritten = {}
    for call in STORING_CALLS:
        before = results()
        eval(call, {"db": db, "folder": folder})  # A warning about a replacement fails the test.
        if changed := {file.parent.name for file, _ in before.items() ^ results().items()}:
            rewritten[call] = changed
    # 0.2.0 did not record the probes that these two used, and left out a probe's intercept.
    assert rewritten == {
        "db.transfer('pairs', 'statements')": {"cross_transfer", "findings"},
        "db['texts'].project('probe:level', 1)": {"projections"},
    }


@pytest.mark.parametrize("archive", ["format-2"])
def test_an_earlier_probe_gains_predictions_and_a_calibration_when_replaced(folder, capsys):
    exp = fcdb.open(folder / "db")["texts"]
    old = exp.probe("level", permutations=19)
    assert "replace=True" in capsys.readouterr().err
    new = exp.probe("level", permutations=19, replace=True)
    np.testing.assert_allclose(new.score, old.score)
    assert len(exp.sql("FROM probe_predictions")) == new.n * len(new.layer)
    calibrated = "SELECT DISTINCT probe FROM directions WHERE calibration_scale IS NOT NULL"
    assert exp.sql(calibrated).fetchall() == [("level",)]


@pytest.mark.parametrize(("archive", "name"), [("format-2", "texts"), ("format-2", "pairs")])
def test_it_can_be_extended_and_annotated(folder, name):
    exp, (model, _) = fcdb.open(folder / "db")[name], load_plain(folder / "model")
    results = exp.info()["results"]
    exp.extend(layers=":", sites="resid,attn_out", model=folder / "model", quiet=True)
    assert_sites_match_plain_hooks(exp, model)
    exp.annotate(exp.sql("SELECT query_id, ordinal % 2 AS is_odd FROM queries"))
    assert exp.states().is_odd.values[:3].tolist() == [0, 1, 0]
    assert exp.info()["results"] == results and "current" in results.values()
    # That release did not record which columns a result read.
    column = {"texts": "topic", "pairs": "domain"}[name]
    exp.annotate(
        exp.sql(f"SELECT query_id, 'other' AS {column} FROM queries LIMIT 1"), replace=True
    )
    probes = {"texts": "column_probes", "pairs": "probes"}[name]
    assert (results[probes], exp.info()["results"][probes]) == ("current", "stale")
