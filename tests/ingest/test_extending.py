"""`extend` against an ingest of everything at once, and against plain hooks."""

import json

import numpy as np
import plain_tokens as plain
import pytest
import tiny
import xarray as xr
from formats.checks import file_states
from reference import assert_sites_match_plain_hooks
from torch.utils.flop_counter import FlopCounterMode

import fcdb
from fcdb import errors

TEXTS = [
    {
        "id": f"t{n}",
        "text": f"{tiny.HEADER if n % 3 else ''}{query['prompt']}",
        "topic": "ab"[n % 2],
    }
    for n, query in enumerate(tiny.QUERIES * 2)
]
SMALL = {"partition_tokens": 32, "quiet": True}
SHARDS = "activations.zarr/*/c/**/*"


@pytest.fixture(scope="module")
def deep():
    return tiny.make_model(num_hidden_layers=6)


@pytest.fixture(scope="module")
def deep_folder(deep, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "deep", *deep)


def assert_same(got, expected, **close):
    close = {"rtol": 1e-4, "atol": 1e-4} | close
    assert got.manifest.settings == expected.manifest.settings
    for site in expected.manifest.settings.sites:
        xr.testing.assert_allclose(got.states(site=site), expected.states(site=site), **close)
    if "all" in expected.manifest.settings.tokens:
        xr.testing.assert_allclose(got.dataset(), expected.dataset(), **close)


@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (TEXTS, {"tokens": "all,mean"}),
        (TEXTS, {"tokens": "last,mean"}),
        (plain.pairs(), {}),
        (plain.pairs(), {"attention": "readout"}),
    ],
    ids=["texts", "readouts", "pairs", "attention rows"],
)
def test_an_extended_experiment_equals_one_captured_whole(db, deep_folder, queries, options):
    sites = ["resid", "mlp_act", "head_out"]
    whole = db.ingest(
        deep_folder, queries, name="w", layers=[1, 2, 5], sites=sites, **options, **SMALL
    )
    exp = db.ingest(deep_folder, queries, name="e", layers=2, **options, **SMALL)
    before = file_states(exp, SHARDS, "plan/*/*")
    exp.extend(layers=5, quiet=True).extend(layers="1:3", quiet=True)
    exp.extend(sites=sites[1:], quiet=True)
    assert_same(exp, whole)
    assert before.items() <= file_states(exp, SHARDS, "plan/*/*").items()
    assert db.verify(quiet=True) == [] and db.clean(quiet=True) == []
    assert exp.sql("SELECT sites, format_version FROM experiments").fetchall() == [(sites, 3)]


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "bloom", "lfm2"])
def test_each_design_starts_from_a_stored_layer(db, family, capsys):
    model, tokenizer = tiny.make_model(family)
    exp = db.ingest(model, TEXTS, tokenizer=tokenizer, layers=1, **SMALL)
    exp.extend(layers=[2, 3], model=model, tokenizer=tokenizer)
    assert "2 of 3 blocks, from the stored layer 1" in capsys.readouterr().err
    exp.extend(layers=2, sites="mlp_out", model=model, tokenizer=tokenizer, quiet=True)
    assert_sites_match_plain_hooks(exp, model)


def test_only_the_blocks_above_the_stored_layer_run(db, deep_folder):
    texts = [f"{n} {tiny.HEADER * 2}" for n in range(300)]
    with FlopCounterMode(display=False) as fresh:
        db.ingest(deep_folder, texts, name="w", layers=6, quiet=True)
    exp = db.ingest(deep_folder, texts, name="e", layers=[1, 5], quiet=True)
    with FlopCounterMode(display=False) as extending:
        exp.extend(layers=6, quiet=True)
    # One block of six, and the checks of the model.
    assert 1 / 7 < extending.get_total_flops() / fresh.get_total_flops() < 1 / 4


def test_blocks_that_share_more_than_the_residual_start_from_the_tokens(db, capsys, monkeypatch):
    model, tokenizer = tiny.make_model()
    kind, seen = type(model.model.layers[0]), {}
    forward = kind.forward

    def with_first_output(block, *args, **kwargs):
        output = forward(block, *args, **kwargs)
        if block is model.model.layers[0]:
            seen["first"] = output
            return output
        return output + seen["first"].sum(-1, keepdim=True)

    monkeypatch.setattr(kind, "forward", with_first_output)
    exp = db.ingest(model, TEXTS, tokenizer=tokenizer, layers=1, **SMALL)
    # The trial's own plain pass would otherwise leave the right value behind.
    monkeypatch.setattr(model.model.rotary_emb, "forward", _clearing(model, seen))
    exp.extend(layers=3, model=model, tokenizer=tokenizer)
    assert "3 of 3 blocks, from the tokens" in capsys.readouterr().err
    assert_sites_match_plain_hooks(exp, model)


def _clearing(model, seen):
    forward = model.model.rotary_emb.forward
    return lambda *args, **kwargs: seen.clear() or forward(*args, **kwargs)


@pytest.mark.parametrize(("store_dtype", "tolerance"), [("float16", 1e-3), ("int8", 0.1)])
def test_rounded_states_are_not_built_on(db, deep_folder, store_dtype, tolerance, capsys, tmp_path):
    options = {"store_dtype": store_dtype, **SMALL}
    whole = db.ingest(deep_folder, TEXTS, name="w", layers=[2, 4], **options)
    exp = db.ingest(deep_folder, TEXTS[:9], name="e", layers=2, **options)
    exp.copy_to(tmp_path / "copy", quiet=True)
    exp.extend(layers=4)
    assert "from the tokens" in capsys.readouterr().err
    db.ingest(deep_folder, TEXTS, name="e", layers=2, **options)
    for each in (exp, exp.copy_to(tmp_path / "copy", quiet=True)):
        assert_same(each, whole, rtol=tolerance, atol=tolerance * float(whole.states().std()))
    if store_dtype == "int8":
        assert list(exp.info()["int8_errors"]["resid"]) == [2, 4]


def test_results_stay_current_and_lazy_arrays_stay_readable(db, deep_folder):
    exp = db.ingest(deep_folder, plain.texts(24), layers=2, **SMALL)
    exp.probe("topic", permutations=0, quiet=True)
    exp.project(np.ones(32), 2, name="ones")
    lazy, before = exp.token_states(2), exp.token_states(2).values
    exp.extend(layers=4, quiet=True)
    assert set(exp.info()["results"].values()) == {"current"}
    np.testing.assert_array_equal(lazy.values, before)
    again = exp.probe("topic", permutations=0, replace=True, quiet=True)
    assert again.layer.values.tolist() == [2, 4]
    vector = exp.token_states(4).values[5]
    best = exp.top(vector, 4, k=1, skip_first=False)
    assert best.score[0] == pytest.approx((exp.token_states(4).values @ vector).max(), rel=1e-4)


def test_growing_dropping_repairing_and_copying_afterwards(db, deep_folder, tmp_path):
    whole = db.ingest(deep_folder, TEXTS, name="w", layers=[2, 4, 5], **SMALL)
    exp = db.ingest(deep_folder, TEXTS[:8], name="e", layers=2, **SMALL)
    copy = exp.copy_to(tmp_path / "copy", quiet=True)
    exp.extend(layers=[4, 5], quiet=True)
    db.ingest(deep_folder, TEXTS[:11], name="e", layers=2, **SMALL)
    db.ingest(deep_folder, TEXTS, name="e", layers=[2, 4, 5], **SMALL)
    assert_same(exp, whole)
    before = file_states(copy, "activations.zarr/hidden/c/**/*")
    assert_same(exp.copy_to(tmp_path / "copy", quiet=True), whole)
    assert before.items() <= file_states(copy, SHARDS).items()

    next(exp.path.glob("activations.zarr/hidden_1/c/0/*/0")).write_bytes(b"damaged")
    assert [damage.repaired for damage in db.verify(["e"], repair=True, quiet=True)] == [True]
    exp.extend(layers=3, quiet=True)
    db.ingest(deep_folder, TEXTS, name="e", layers=2, **SMALL)
    exp.drop(layers=[2, 3, 4], quiet=True)
    exp.extend(layers=[2, 4], quiet=True)
    assert_same(exp, whole)
    assert db.verify(quiet=True) == fcdb.open(tmp_path / "copy").verify(quiet=True) == []


def test_copies_that_were_extended_separately_do_not_mix(db, deep_folder, tmp_path):
    exp = db.ingest(deep_folder, TEXTS[:8], name="e", layers=2, **SMALL)
    copy = exp.copy_to(tmp_path / "copy", quiet=True)
    exp.extend(layers=3, quiet=True).extend(layers=4, quiet=True)
    copy.extend(layers=4, quiet=True).extend(layers=3, quiet=True)
    db.ingest(deep_folder, TEXTS, name="e", layers=2, **SMALL)
    with pytest.raises(errors.StoreError, match="extended separately"):
        exp.copy_to(tmp_path / "copy", quiet=True)


@pytest.fixture
def interrupted(db, deep_folder, monkeypatch):
    """An experiment whose extension by layer 4 stopped after two partitions."""
    exp = db.ingest(deep_folder, TEXTS, name="e", layers=2, **SMALL)
    compute = fcdb.ingest.capturer.Capturer.compute

    def stopping(capturer, folder, partition, captures):
        if partition.number == 2:
            raise KeyboardInterrupt
        return compute(capturer, folder, partition, captures)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fcdb.ingest.capturer.Capturer, "compute", stopping)
        exp.extend(layers=4, quiet=True)
    assert exp.states().layer.values.tolist() == [2] and db.verify(quiet=True) == []
    return exp


def test_an_interrupted_extension_resumes(interrupted, deep):
    done = file_states(interrupted, "activations.zarr/hidden_1/c/**/*")
    interrupted.extend(layers=[4, 5], quiet=True)
    assert len(done) >= 2 and done.items() <= file_states(interrupted, SHARDS).items()
    assert interrupted.states().layer.values.tolist() == [2, 4, 5]
    assert_sites_match_plain_hooks(interrupted, deep[0])


def test_another_extension_deletes_an_interrupted_one(interrupted, db, deep):
    interrupted.extend(layers=5, quiet=True)
    assert interrupted.states().layer.values.tolist() == [2, 5]
    assert not [*interrupted.path.glob("activations.zarr/*_1")] and db.verify(quiet=True) == []
    assert_sites_match_plain_hooks(interrupted, deep[0])


def test_many_layers_are_added_in_steps_that_fit_in_memory(db, deep, deep_folder, monkeypatch):
    exp = db.ingest(deep_folder, TEXTS, layers=1, **SMALL)
    monkeypatch.setattr("fcdb.ingest.extending.MAX_STEP_BYTES", 20_000)
    exp.extend(layers=":", sites="resid,mlp_out", quiet=True)
    assert 1 < json.loads((exp.path / "manifest.json").read_text())["n_extensions"] < 7
    assert exp.manifest.settings.layers is None
    assert_sites_match_plain_hooks(exp, deep[0])


def test_what_is_not_stored_names_extend_and_bad_requests_change_nothing(
    db, deep_folder, snapshot, cli
):
    exp = db.ingest(deep_folder, TEXTS, name="e", layers=2, **SMALL)
    before = snapshot(exp.path)
    with pytest.raises(errors.NotStoredError, match="run `extend` with `layers=4`"):
        exp.token_states(4)
    with pytest.raises(errors.NotStoredError, match="run `extend` with `sites='mlp_act'`"):
        exp.states(site="mlp_act")
    with pytest.raises(errors.SettingsMismatchError, match="run `extend`"):
        db.ingest(deep_folder, TEXTS, name="e", layers=[2, 4], **SMALL)
    other, tokenizer = tiny.make_model(num_hidden_layers=6, seed=1)
    for options, message in [
        ({}, "Say what to add"),
        ({"layers": 7}, "out of range"),
        ({"sites": "mpl"}, "no site 'mpl'"),
        ({"sites": "attention"}, "no place for attention"),
        ({"sites": "resid,mlp_out", "layers": 6}, "no layer of mlp_out"),
        ({"layers": 4, "model": other, "tokenizer": tokenizer}, "not the model"),
    ]:
        with pytest.raises(errors.FcdbError, match=message):
            exp.extend(**options, quiet=True)
    exp.extend(layers=2, quiet=True)
    assert {path: digest for path, digest in snapshot(exp.path).items() if path in before} == before
    code, out, _ = cli("extend", "e", "--layers", "-1", "--db", db.path)
    assert (code, out) == (0, "e now holds resid at 2, 6.\n")
