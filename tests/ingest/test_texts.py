"""Plain texts, and the choice of sites, layers and tokens."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import xarray as xr
from reference import assert_matches_plain_passes, plain_pass, plain_sites, relative_error

import fcdb
from fcdb import analysis, errors
from fcdb.ingest import plan, tokenising
from fcdb.ingest.capturer import Capturer
from fcdb.store import gather

OWN = ["The loan is due on the first day.", "a", "Is aspirin safe with warfarin?", "It is"]
TEXTS = [OWN[0], tiny.HEADER + OWN[0], OWN[1], tiny.HEADER + OWN[2], tiny.HEADER + OWN[0], OWN[3]]
ROWS = [dict(text=text, year=1900 + n, layer=f"of {n}") for n, text in enumerate(TEXTS)]


@pytest.fixture
def ingest(db, llama):
    def run(rows=ROWS, **options):
        defaults = {"tokenizer": llama[1], "partition_tokens": 32, "quiet": True}
        return db.ingest(llama[0], rows, **defaults | options)

    return run


def plain(llama, site, layer):
    """Each text's values (token, unit)."""
    return [plain_sites(llama[0], llama[1](text).input_ids)[site][layer] for text in TEXTS]


def test_by_default_every_layer_and_token_of_resid_is_kept_and_nothing_else(ingest, llama):
    exp = ingest(TEXTS)
    assert [capture.name for capture in exp.manifest.captures] == ["hidden"]
    assert exp.sql("select text from queries").df().text.tolist() == TEXTS
    for n, text in enumerate(TEXTS, start=1):
        run = exp.run(f"q{n:03d}")
        assert relative_error(run.hidden, plain_pass(llama[0], llama[1](text).input_ids)[0]) < 1e-4
    assert exp.analyze() == [] and exp.states().readout == "last"


@pytest.mark.parametrize("tokens", ["all", "mean,last", "all,mean"])
@pytest.mark.parametrize("site", ["resid", "head_out"])
def test_last_and_mean_whether_stored_or_derived(ingest, llama, monkeypatch, tokens, site):
    monkeypatch.setattr(gather, "LAZY_CHUNK_BYTES", 700)
    exp, values = ingest(tokens=tokens, sites=site, layers=[1, 2]), plain(llama, site, 2)
    for readout, expected in (
        ("last", [v[-1] for v in values]),
        ("mean", [v[1:].mean(0) for v in values]),
    ):
        states = exp.states(readout, site=site).sel(run="text", layer=2)
        assert states.dims == ("query", *["head"] * (site == "head_out"), "unit")
        assert relative_error(states.values.reshape(len(TEXTS), -1), np.stack(expected)) < 1e-4


@pytest.mark.parametrize("tokens", ["all", "mean"])
def test_the_mean_leaves_out_the_template_and_position_0_unless_that_is_all(db, tokens):
    model, tokenizer = tiny.make_model("gpt2")
    options = {"tokenizer": tokenizer, "tokens": tokens, "layers": -1}
    for name, template, text, covered in (
        ("one", "raw", "a", slice(1)),
        ("several", "raw", "It is the", slice(1, None)),
        ("framed", "<s><s>{prompt}</s>", "It is the", slice(2, -1)),
    ):
        exp = db.ingest(model, [text], name=name, template=template, **options)
        ids = tokenizer(text if template == "raw" else template.format(prompt=text)).input_ids
        expected = plain_pass(model, ids)[0][-1, covered].mean(0)
        assert relative_error(exp.states("mean").squeeze(), expected) < 1e-4


@pytest.mark.slow
def test_token_states_have_every_token_in_order_with_its_labels(ingest, llama, monkeypatch):
    monkeypatch.setattr(gather, "LAZY_CHUNK_BYTES", 3000)
    ingest(ROWS[:3], sites="mlp_act", layers=1)
    exp = ingest(sites="mlp_act", layers=1)
    states = exp.token_states(layer=1, site="mlp_act")
    assert states.chunks and states.dims == ("token", "unit")
    assert relative_error(states, np.concatenate(plain(llama, "mlp_act", 1))) < 1e-4
    listed = "query_id, run, position, tokens.text, year, layer as user_layer"
    tokens = exp.sql(
        f"select {listed} from tokens join queries using (query_id) order by 1, 3"
    ).df()
    for column in tokens:
        assert states[column].values.tolist() == tokens[column].tolist()
    some = exp.token_states(where="year in (1901, 1905)").compute()
    xr.testing.assert_equal(
        some, states.compute().isel(token=states.year.isin([1901, 1905]).values)
    )
    xr.testing.assert_equal(states[50:3:-7].compute(), states.compute()[50:3:-7])
    assert exp.token_states(where="false").shape == (0, 48)


def test_the_users_columns_are_coordinates(ingest):
    states = ingest().states("mean")
    assert states.year.values.tolist() == [row["year"] for row in ROWS]
    assert states.user_layer.values.tolist() == [row["layer"] for row in ROWS]


@pytest.mark.slow
def test_no_column_of_a_set_of_pairs_gets_in_the_way_of_a_measure(db, llama):
    taken = "score kappa fold p accuracy margin logprob weights mean low n known label group"
    rows = [row | dict.fromkeys(taken.split(), 1) for row in tiny.RUNNABLE]
    exp = db.ingest(llama[0], rows, tokenizer=llama[1])
    states = exp.states()
    assert (states.user_score == 1).all() and states.year[0] == 1789
    assert analysis.commitment(states, exp.load_lens()).kappa.notnull().any()
    assert "findings" in exp.analyze() and exp.show("drug")


@pytest.mark.parametrize(
    ("layers", "resid", "mlp_out"),
    [
        ("2,0", (0, 2), (0, 2)),
        ("1:3", (1, 2), (1, 2)),
        (slice(1, None), (1, 2, 3), (1, 2)),
        (-1, (3,), (2,)),
        ("0,-2:", (0, 2, 3), (0, 1, 2)),
        (np.array([1, 3]), (1, 3), (1,)),
        (range(0, 4, 2), (0, 2), (0, 2)),
    ],
    ids=str,
)
def test_layers(db, llama, layers, resid, mlp_out):
    planned = db.plan(llama[0], TEXTS, tokenizer=llama[1], layers=layers, sites="mlp_out,resid")
    assert [capture.layers for capture in planned.captures] == [resid, mlp_out]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 4}, "out of range.*0 to 3"),
        ({"layers": "1:9"}, "out of range"),
        ({"layers": -5}, "out of range"),
        ({"layers": 3, "sites": "resid,mlp_out"}, "picks no layer of mlp_out"),
        ({"layers": 3, "attention": "all"}, "picks no block with attention"),
        ({"layers": "2:2"}, "picks no layer"),
        ({"layers": []}, "picks no layer"),
        ({"layers": "1-3"}, "8:16"),
        ({"layers": 1.5}, "8:16"),
        ({"layers": True}, "8:16"),
        ({"sites": "neurons"}, "mlp_out, mlp_act"),
        ({"sites": []}, "at least one"),
        ({"tokens": "answer"}, "Choose from all, last, mean"),
        ({"store_dtype": "bfloat16"}, "float32, float16, int8"),
        ({"max_tokens": 0}, "1 or more"),
        ({"layer": 2}, "no option 'layer'. Did you mean layers"),
    ],
    ids=str,
)
def test_unusable_options(ingest, db, options, message):
    with pytest.raises(errors.UsageError, match=message):
        ingest(**options)
    assert db.experiments == []


def test_asking_for_what_is_not_stored_names_the_option(ingest, db):
    rows, every = ingest(tokens="last", layers=1, name="a"), ingest(layers=1, name="b")
    pairs = ingest(tiny.QUERIES, layers=1, name="c")
    for call, option in (
        (lambda: rows.states("mean"), "tokens='mean'"),
        (lambda: rows.token_states(1), "tokens='all'"),
        (lambda: rows.run("q001"), "tokens='all'"),
        (lambda: every.states(site="mlp_act"), "sites='mlp_act'"),
        (lambda: every.token_states(2), "layers=2"),
        (pairs.analyze, "layers='0,2,3'"),
    ):
        with pytest.raises(errors.NotStoredError, match=option):
            call()
    for call in (
        every.patch,
        every.headline,
        lambda: db.transfer("b", "b"),
    ):
        with pytest.raises(errors.NotApplicableError):
            call()


def test_the_same_choice_resumes_however_it_is_written_and_another_is_refused(ingest):
    ingest(ROWS[:2], layers="1:3", sites=["mlp_act", "resid"])
    assert ingest(layers=[2, 1], sites="resid,mlp_act").info()["n_stored"] == len(ROWS)
    same = {"layers": [1, 2], "sites": "resid,mlp_act"}
    for name, value in dict(
        layers=1, sites="resid", tokens="last", store_dtype="float16", max_tokens=9
    ).items():
        with pytest.raises(errors.SettingsMismatchError, match=name):
            ingest(**same | {name: value})
    with pytest.raises(errors.SettingsMismatchError, match="differs in 'text'"):
        ingest([ROWS[0] | {"text": "Another"}], **same)


@pytest.mark.parametrize("tokens", ["all", "mean"])
def test_a_hook_that_acts_on_one_text_is_noticed_whatever_is_stored(db, tokens):
    model, tokenizer = tiny.make_model("llama")
    strength, rare = [0.0], tokenizer(OWN[2]).input_ids[-2]
    model.model.embed_tokens.register_forward_hook(
        lambda _, args, output: output + strength[0] * (args[0] == rare)[..., None]
    )
    options = {"tokenizer": tokenizer, "tokens": tokens, "sites": "mlp_act", "layers": 1}
    db.ingest(model, OWN[:3], **options)
    strength[0] = 1.0
    with pytest.raises(errors.SettingsMismatchError, match="'q003' differs"):
        db.ingest(model, OWN, **options)


def test_float16_is_rounded_once_and_takes_half_the_disk(ingest):
    exact, half = (
        ingest(name=d, store_dtype=d, partition_tokens=512) for d in ("float32", "float16")
    )
    np.testing.assert_array_equal(half.token_states(2), exact.token_states(2).astype(np.float16))
    sizes = [sum(f.stat().st_size for f in e.path.glob("*/hidden/c/*/*/*")) for e in (half, exact)]
    assert sizes[0] < 0.55 * sizes[1] and half.states().dtype == np.float32


def test_float16_refuses_a_value_that_overflows(db):
    model, tokenizer = tiny.make_model("llama")
    with torch.no_grad():
        model.model.embed_tokens.weight[tokenizer(OWN[2]).input_ids[-2], 0] = 70_000
    with pytest.raises(errors.NonFiniteError, match=r"Layer 0 .* 'q003' that overflows float16"):
        db.ingest(model, OWN, tokenizer=tokenizer, store_dtype="float16")
    assert db.one().info()["n_stored"] == 0
    assert db.ingest(model, OWN, tokenizer=tokenizer, name="exact").token_states(0).max() == 70_000


def test_long_texts_are_refused_or_truncated_on_request(ingest, llama, db):
    texts = ["the " * 600 + "end", "It is"]
    with pytest.raises(errors.QuerySetError, match=r"(?s)'q001' is too long.*max_tokens=512"):
        ingest(texts)
    exp, ids = ingest(texts, max_tokens=20), llama[1](texts[0]).input_ids
    assert exp.run("q001").token_id.values.tolist() == ids[:20]
    assert exp.sql("select n_truncated from queries").fetchall() == [(len(ids) - 20,), (0,)]
    assert exp.info()["max_tokens"] == 20
    pairs = ingest(tiny.RUNNABLE[:2], max_tokens=8, name="pairs")
    assert pairs.states()["query"].values.tolist() == ["short"]
    assert "cut off" in pairs.sql("select status from queries").fetchall()[0][0]


def test_the_plan_counts_the_memory_of_a_pass(db, monkeypatch):
    monkeypatch.setattr(plan, "weight_budget", lambda _: 5 * 10**8)
    text = ["the " * 7000]
    model, tokenizer = tiny.make_model("llama", max_position_embeddings=8000)
    db.plan(model, text, tokenizer=tokenizer).require_room()
    bloom, its_tokenizer = tiny.make_model("bloom", max_position_embeddings=8000)
    for refused in (
        db.plan(model, text, tokenizer=tokenizer, attention="all"),
        db.plan(bloom, text, tokenizer=its_tokenizer),  # Its attention is always a square.
    ):
        with pytest.raises(errors.StoreError, match="too much for this machine's memory"):
            refused.require_room()


def test_empty_texts_are_skipped_and_repeated_ids_refused(ingest, monkeypatch):
    monkeypatch.setattr(tokenising, "WINDOW_QUERIES", 2)
    exp = ingest(["", " \n", "It is", ""])
    assert (exp.info()["n_skipped"], exp.states()["query"].values.tolist()) == (3, ["q003"])
    with pytest.raises(errors.QuerySetError, match="Several queries have the id 'a'"):
        ingest([dict(id=name, text="It is") for name in "abcda"], name="other")


@pytest.mark.parametrize("tokens", ["all", "last"])
def test_a_prefix_is_computed_and_stored_once_across_partitions_and_windows(
    ingest, llama, monkeypatch, tokens
):
    monkeypatch.setattr(tokenising, "WINDOW_QUERIES", 3)
    n_computed, compute = [], Capturer.compute

    def counting(*arguments, **options):
        count = lambda _, args: n_computed.append(args[0].shape[:2].numel())  # noqa: E731
        with llama[0].model.layers[0].mlp.register_forward_pre_hook(count):
            return compute(*arguments, **options)

    monkeypatch.setattr(Capturer, "compute", counting)
    texts = [tiny.HEADER + query["prompt"] for query in tiny.QUERIES]
    exp = ingest(texts, tokens=tokens)
    ids, n_header = llama[1](texts).input_ids, len(llama[1](tiny.HEADER.rstrip()).input_ids)
    limit = n_header + sum(len(some) - n_header for some in ids)
    partitions = pd.read_parquet(exp.path / "plan/0000/partitions.parquet")
    assert len(partitions) > 3 and sum(n_computed) <= limit and partitions.n_tokens.sum() <= limit
    expected = np.stack([plain_pass(llama[0], some)[0][:, -1] for some in ids])
    assert relative_error(exp.states("last").sel(run="text"), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral", "bloom"])
def test_pairs_after_a_shared_prefix_keep_all_their_states_and_attention(db, family):
    model, tokenizer = tiny.make_model(family)
    queries = [query | {"prompt": tiny.HEADER + query["prompt"]} for query in tiny.RUNNABLE]
    for some in (queries[:3], queries):
        exp = db.ingest(model, some, tokenizer=tokenizer, partition_tokens=64)
    first_segments = "select distinct path_starts[1] from runs where run <> 'contrast'"
    assert len(exp.sql(first_segments).fetchall()) == 1
    assert_matches_plain_passes(exp, model, tokenizer, queries)


def test_attention_of_texts_at_chosen_layers(ingest, llama):
    weights = plain_pass(llama[0], llama[1](TEXTS[3]).input_ids)[1]
    every, last = (
        ingest(name=kept, attention=kept, layers=1).run("q004") for kept in ("all", "readout")
    )
    np.testing.assert_allclose(every.attention, weights[1:2], atol=1e-5)
    np.testing.assert_allclose(
        last.attention.sel(block=1, readout="last"), weights[1, :, -1], atol=1e-5
    )


def test_corpora_stream_from_a_folder_a_glob_and_a_dataset(ingest, cli, llama_folder, db, tmp_path):
    from datasets import Dataset

    (corpus := tmp_path / "corpus").mkdir()
    for number, rows in enumerate((ROWS[:4], ROWS[4:])):
        (corpus / f"{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected = ingest(name="list", layers=2).token_states().compute()
    for name, source in dict(glob=str(corpus / "*.jsonl"), dataset=Dataset.from_list(ROWS)).items():
        xr.testing.assert_equal(
            ingest(source, name=name, layers=2).token_states().compute(), expected
        )
    options = ("--model", llama_folder, "--queries", corpus, "--db", db.path, "--layers", "-2")
    code, out, _ = cli("run", *options)
    assert code == 0 and "hidden at 2" in out
    xr.testing.assert_allclose(
        db["tiny-llama-corpus"].token_states().compute(), expected, atol=1e-4
    )
    assert fcdb.open(db.path).verify() == []


def test_experiments_of_all_kinds_share_a_database(ingest, db, cli):
    rows = [row | {"label": n, "position": "top", "domain": "x"} for n, row in enumerate(ROWS)]
    texts = ingest(rows, name="a", layers=1)
    ingest(tiny.QUERIES, name="b", layers=1), ingest(tiny.QUERIES, name="c")
    assert db.sql("select max(label) from queries").fetchall() == [(len(ROWS) - 1,)]
    texts.save("size", abs(texts.token_states()).max("unit"))
    joined = "select count(*) from size join tokens using (query_id, position)"
    assert texts.sql(joined).fetchall() == texts.sql("select count(*) from tokens").fetchall()
    code, out, _ = cli("analyze", "--db", db.path, "--only", "geometry")
    assert code == 0 and out.count("passed over") == 2 and "c: computed geometry" in out
    with pytest.raises(errors.QuerySetError, match=r"leave only the template\. Raise"):
        ingest(name="d", template="chat", max_tokens=3)
