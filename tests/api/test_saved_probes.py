"""Probes outside their database: loading, scoring, calibrating and saving."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from planted import QUICK, imported, logistic, predictions
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from scipy.special import logit

import fcdb
from fcdb import errors
from fcdb.store.checked_json import dump_checked, verified

RNG = np.random.default_rng(0)
TOPIC = RNG.choice(3, 150, p=(0.5, 0.3, 0.2))
STATES = (RNG.normal(size=(150, 2, 6)) + 1.5 * np.eye(6)[TOPIC, None]).astype(np.float32)
COLUMNS = {"topic": np.array([*"abé"])[TOPIC], "rare": TOPIC == 2, "size": STATES[:, 1, 4] + TOPIC}
X = STATES[:, 1].copy()


@pytest.fixture(scope="module")
def exp(tmp_path_factory):

    db = fcdb.open(tmp_path_factory.mktemp("saved") / "db")
    exp = imported(db, STATES, **COLUMNS)
    for column in COLUMNS:
        exp.probe(column, **QUICK)
    return exp


@pytest.fixture
def file(exp, tmp_path):
    return exp.load_probe("rare", layer=1).save(tmp_path / "rare.safetensors")


def test_scores_are_scikit_learns_and_on_the_scale_of_the_held_out_ones(exp):
    probe, y = exp.load_probe("rare", layer=1), COLUMNS["rare"]
    expected = logistic().fit(X.astype(float), y).decision_function(X) - logit(y.mean())
    np.testing.assert_allclose(probe.score(X), expected, atol=1e-3)
    np.testing.assert_allclose(exp.load_probe("rare=false", -1).score(X), -expected, atol=1e-3)
    assert (probe.site, probe.layer, probe.scored_class) == ("resid", 1, "true")

    rows = predictions(exp, probe="rare", layer=1)
    assert np.polyfit(rows.score, probe.score(X), 1) == pytest.approx([1, 0], abs=0.15)
    np.testing.assert_allclose(probe.calibrate(rows.score), rows.probability, atol=1e-6)
    opposite = exp.load_probe("rare=false", 1).calibrate(-rows.score)
    np.testing.assert_allclose(opposite, 1 - rows.probability, atol=1e-6)


def test_each_of_three_classes_has_a_score_and_a_probability(exp):
    probe = exp.load_probe("topic", layer=1)
    scores = probe.score(X)
    for number, name in enumerate(probe.classes):
        stored = exp.project(f"probe:topic={name}", 1, readout="last", save=False)
        expected = stored.order("query_id").df().score
        np.testing.assert_allclose(scores[:, number], expected, atol=1e-4)
        np.testing.assert_allclose(exp.load_probe(f"topic={name}", 1).score(X), expected, atol=1e-4)
    true = np.exp(1.5 * X[:, :3]) * [0.5, 0.3, 0.2]
    assert abs(probe.calibrate(scores) - true / true.sum(1, keepdims=True)).mean() < 0.08

    labelled = probe.score(exp.states().sel(layer=1)).transpose("class", ...)
    rare = probe.calibrate(labelled).sel({"class": "é"}).squeeze()
    np.testing.assert_allclose(rare, probe.calibrate(scores)[:, 2], atol=1e-5)
    with pytest.raises(errors.UsageError, match="classes last"):
        probe.calibrate(scores.T)
    with pytest.raises(errors.NotApplicableError, match="Leave out =CLASS"):
        exp.load_probe("topic=a", 1).calibrate(scores[:, 0])


def test_a_quantity_is_estimated(exp):
    probe = exp.load_probe("size", layer=1)
    estimates = probe.score(X)
    assert abs(estimates - predictions(exp, probe="size", layer=1).score).mean() < 0.1
    with pytest.raises(errors.NotApplicableError, match="quantity"):
        probe.calibrate(estimates)


def test_any_kind_of_array_is_scored(exp):
    probe = exp.load_probe("rare", layer=1)
    expected = X.astype(float) @ probe.weights + probe.intercept
    assert probe.score(X[0].tolist()) == pytest.approx(expected[0], abs=1e-5)
    assert probe.score(X.astype(np.float16)).dtype == np.float32
    assert probe.score(X[:0]).shape == (0,)

    lazy = probe.score(exp.states().sel(layer=1).transpose("unit", ...))
    assert lazy.chunks and lazy.dims == ("query", "run")
    np.testing.assert_allclose(lazy.squeeze(), expected, atol=1e-5)

    tensor = torch.tensor(X, requires_grad=True)
    with torch.autocast("cpu"):
        scores = probe.score(tensor)
    np.testing.assert_allclose(scores.detach(), expected, atol=1e-5)
    np.testing.assert_allclose(torch.autograd.grad(scores[0], tensor)[0][0], probe.weights)
    np.testing.assert_allclose(probe.calibrate(scores), probe.calibrate(expected), atol=1e-5)
    assert probe.score(tensor.bfloat16()).dtype == torch.float32


@pytest.mark.parametrize("states", [X.T, torch.zeros(3, 7), 1.0, ["a"] * 6, [[1] * 6, [1]], None])
def test_other_states_are_refused(exp, states):
    with pytest.raises(errors.UsageError, match=r"6 units|real numbers"):
        exp.load_probe("rare", layer=1).score(states)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("rare",), "Choose one with"),
        (("rare", 5), "not 5"),
        (("absent", 1), "rare"),
        (("topic=z", 1), "'a'"),
    ],
)
def test_a_wrong_name_or_layer_is_explained(exp, arguments, message):
    with pytest.raises(fcdb.FcdbError, match=message):
        exp.load_probe(*arguments)


def test_a_stale_probe_is_refused(db):
    exp = imported(db, STATES, **COLUMNS)
    exp.probe("rare", layers=1, **QUICK)
    earlier = exp.load_probe("rare")
    expected = earlier.score(X)
    exp.annotate(pd.DataFrame({"id": ["q00000"], "rare": [not COLUMNS["rare"][0]]}), replace=True)
    with pytest.raises(fcdb.FcdbError, match="stale"):
        exp.load_probe("rare")
    db.remove("e")
    np.testing.assert_array_equal(earlier.score(X), expected)


@pytest.mark.parametrize("name", ["rare", "topic", "topic=é", "size"])
def test_a_probe_survives_its_file_and_pickling(exp, tmp_path, name):
    probe = exp.load_probe(name, layer=1)
    file = probe.save(tmp_path / "new folder" / "p.safetensors")
    assert list(file.parent.iterdir()) == [file]
    for loaded in (fcdb.load_probe(str(file)), pickle.loads(pickle.dumps(probe))):
        np.testing.assert_equal(vars(loaded), vars(probe))
        np.testing.assert_array_equal(loaded.score(X), probe.score(X))
    plain = load_file(file)
    np.testing.assert_allclose(X @ plain["weights"] + plain["intercept"], probe.score(X), atol=1e-5)


def test_loading_and_scoring_import_no_torch(exp, file, python):
    code = """import json, sys, fcdb
stored, saved = fcdb.open(sys.argv[1])["e"].load_probe("rare", 1), fcdb.load_probe(sys.argv[2])
stored.save(sys.argv[2])
print(json.dumps(saved.calibrate(saved.score([1] * 6)).item()))
assert not {"torch", "transformers"} & {*sys.modules}"""
    probe = fcdb.load_probe(file)
    expected = probe.calibrate(probe.score(np.ones(6)))
    assert json.loads(python(code, exp.path.parent, file)) == pytest.approx(expected)


def test_saving_replaces_only_a_probe_and_only_if_asked(exp, file, tmp_path):
    other = exp.load_probe("size", layer=1)
    with pytest.raises(errors.UsageError, match="overwrite"):
        other.save(file)
    assert fcdb.load_probe(file).name == "rare"
    assert fcdb.load_probe(other.save(file, overwrite=True)).name == "size"

    save_file({"weights": X}, weights := tmp_path / "model.safetensors")
    for path in (weights, tmp_path):
        with pytest.raises(errors.UsageError, match="not a saved probe"):
            other.save(path, overwrite=True)
    np.testing.assert_array_equal(load_file(weights)["weights"], X)
    with pytest.raises(errors.StoreError, match="failed"):
        other.save(weights / "inside.safetensors")


def test_no_changed_or_missing_byte_gives_another_probe(file):
    contents, original = file.read_bytes(), vars(fcdb.load_probe(file))
    n_refused = 0
    for place, byte in enumerate(contents):
        file.write_bytes(contents[:place])
        with pytest.raises(errors.DamagedError, match=file.name):
            fcdb.load_probe(file)
        file.write_bytes(contents[:place] + bytes([byte ^ 1]) + contents[place + 1 :])
        try:
            np.testing.assert_equal(vars(fcdb.load_probe(file)), original)
        except fcdb.FcdbError as error:
            n_refused += file.name in str(error)
    assert n_refused > 0.99 * len(contents)


def test_foreign_files_are_explained(file, tmp_path):
    save_file({"weights": X}, tmp_path / "tensors")
    torch.save({"weights": torch.zeros(6)}, tmp_path / "pickle")
    with safe_open(file, "numpy") as opened:
        described = verified(json.loads(opened.metadata()["fcdb_probe"]), required=True)
    later = dump_checked(described | {"version": 2}).decode()
    save_file(load_file(file), tmp_path / "later", {"fcdb_probe": later})
    messages = {
        "tensors": "holds tensors, but no probe",
        "pickle": "is not a saved probe",
        "later": "Upgrade fcdb",
        "absent": "There is no file",
        "": "There is no file",
    }
    for name, message in messages.items():
        with pytest.raises(fcdb.FcdbError, match=message):
            fcdb.load_probe(tmp_path / name)
    with pytest.raises(errors.UsageError, match="Give the path"):
        fcdb.load_probe(None)


def test_a_saved_probe_is_a_direction_for_its_own_model_and_layer(db, llama_folder, tmp_path):
    rows = [{"text": f"The dose {n} is", "odd": n % 2} for n in range(20)]
    exp = db.ingest(llama_folder, rows, name="own", quiet=True)
    exp.probe("odd", layers=1, **QUICK)
    probe = exp.load_probe("odd")
    file = probe.save(tmp_path / "odd.safetensors")
    assert str(llama_folder.parent).encode() not in file.read_bytes()
    steering = dict(tokens=["a", "b"], save=False, quiet=True)
    for direction in (probe, file, str(file)):
        pd.testing.assert_frame_equal(exp.top(direction), exp.top("probe:odd", 1))
    np.testing.assert_allclose(
        exp.steer(probe, **steering).effect, exp.steer("probe:odd", 1, **steering).effect
    )
    with pytest.raises(errors.UsageError, match="at layer 1, not resid at layer 2"):
        exp.top(file, 2)
    model, tokenizer = tiny.make_model(seed=1)
    other = db.ingest(model, rows, tokenizer=tokenizer, name="other", quiet=True)
    with pytest.raises(errors.SettingsMismatchError, match="another model"):
        other.project(file)
