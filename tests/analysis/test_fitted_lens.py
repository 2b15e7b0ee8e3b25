"""The fitted lens against scikit-learn and plain transformers."""

import shutil

import numpy as np
import pytest
import scanned
import tiny
import torch
from scipy.special import rel_entr, softmax
from sklearn.linear_model import Ridge

import fcdb
from fcdb.analysis.fitted_lens import split_queries, unseen_sample
from fcdb.errors import FcdbError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.view import View

LIGHT = dict(sites=["resid"], attention="none")


@pytest.fixture(scope="module")
def exp(tmp_path_factory):
    """Texts with shared headers, of which ten are there twice."""
    rows = scanned.rows()
    rows += [row | {"id": f"{row['id']} again"} for row in rows[:10]]
    database = fcdb.open(tmp_path_factory.mktemp("lens"))
    made = scanned.ingest(database, "texts", queries=rows, **LIGHT)
    made.fit_lens()
    return made


@pytest.fixture(scope="module")
def tokens(exp):
    """Each run's tokens, with its query's role, its text so far, and the model's own states."""
    table, model = scanned.tokens(exp), tiny.make_model("llama")[0]
    last = []
    model.model.norm.register_forward_pre_hook(lambda _, given: last.append(given[0]))
    states, prefixes = [], []
    with torch.no_grad():
        for _, ids in table.groupby(["query_id", "run"])["token_id"]:
            hidden = model(torch.tensor([ids.tolist()]), output_hidden_states=True).hidden_states
            states += torch.cat([*hidden[:-1], last[-1]]).unbind(1)
            prefixes += [tuple(ids[: n + 1]) for n in range(len(ids))]
    scan = View.of(exp.folder).scan(3).without_first()
    role_of = {
        query_id: role
        for role, part in zip(("fit", "tune", "test"), split_queries(scan, 0.2, 0), strict=True)
        for query_id in part.runs["query_id"].take(part.segments.owners).to_pylist()
    }
    table = table.assign(role=table.query_id.map(role_of), prefix=prefixes)
    return table.assign(states=[state.numpy() for state in states]).query("position > 0")


def logits(states):
    model, _ = tiny.make_model("llama")
    with torch.no_grad():
        return model.lm_head(model.model.norm(torch.tensor(states, dtype=torch.float32))).numpy()


def ridge(tokens, layer, penalty):
    fit = np.stack(tokens.query("role == 'fit'").drop_duplicates("place").states).astype(float)
    x, change = fit[:, layer], fit[:, 3] - fit[:, layer]
    fitted = Ridge(alpha=penalty * len(x) * x.var(0).mean()).fit(x, change)
    return len(x), lambda states: states + fitted.predict(states)


def test_the_maps_and_their_kl_on_unseen_text(exp, tokens):
    assert tokens.groupby("role").query_id.nunique().to_dict() == dict(fit=36, tune=4, test=10)
    held_out = tokens.query("role == 'test'").drop_duplicates("place")
    unseen = held_out[~held_out.prefix.isin(tokens.query("role != 'test'").prefix)]
    assert len(unseen) < len(held_out)
    states, scores = np.stack(unseen.states), exp.sql("FROM fitted_lenses").df()
    assert scores.layer.tolist() == [0, 1, 2]
    model = softmax(logits(states[:, 3]), -1)
    for row in scores.itertuples():
        n_fit, translate = ridge(tokens, row.layer, row.penalty)
        assert (row.n_fit, row.n_test) == (n_fit, len(unseen))
        for kl, guess in (
            (row.kl_plain, states[:, row.layer]),
            (row.kl_fitted, translate(states[:, row.layer])),
        ):
            expected = rel_entr(model, softmax(logits(guess), -1)).sum(-1).mean()
            assert kl == pytest.approx(expected, 1e-3)
    assert scores.kl_fitted[0] < scores.kl_plain[0]


def test_the_lens_uses_the_maps_only_if_asked(exp, tokens):
    hidden, penalties = exp.run("t7").hidden, exp.fit_lens().penalty
    mapped = [ridge(tokens, n, penalties[n])[1](hidden.values[n]) for n in range(3)]
    expected = logits(np.stack([*mapped, hidden.values[3]]))
    np.testing.assert_allclose(exp.lens(hidden), logits(hidden.values), atol=1e-3)
    np.testing.assert_allclose(exp.lens(hidden, fitted=True), expected, atol=1e-3)

    lazy = exp.lens(exp.states("last"), tokens=[5, 9], fitted=True)
    assert lazy.chunks and lazy.dims == ("query", "run", "layer", "vocab")
    np.testing.assert_allclose(lazy.sel(query="t7")[0], expected[:, -1, [5, 9]], atol=1e-3)
    one_layer = exp.lens(exp.token_states(1, where="query_id = 't7'"), fitted=True)
    np.testing.assert_allclose(one_layer, expected[1], atol=1e-3)
    with pytest.raises(FcdbError, match="assign_coords"):
        exp.lens(hidden[1].drop_vars("layer"), fitted=True)


def test_a_current_lens_is_reused(exp, tmp_path):
    copy = fcdb.open(shutil.copytree(exp.path.parent, tmp_path / "db"))[exp.name]
    [file] = copy.path.glob("results/lens_maps/*")
    written, first = file.stat().st_ino, copy.fit_lens()
    assert file.stat().st_ino == written
    with pytest.warns(UserWarning, match="has been replaced"):
        assert (copy.fit_lens(where="topic = 'a'").n_fit < first.n_fit).all()


def test_some_layers_at_a_readout(db, exp):
    options = dict(layers=[1, 3], tokens="last", store_dtype="float16")
    light = scanned.ingest(db, "light", **LIGHT, **options)
    with pytest.raises(FcdbError, match="fit_lens"):
        light.lens(light.states(), fitted=True)
    scores = light.fit_lens(readout="last")
    assert scores[["layer", "n_fit", "n_test"]].values.tolist() == [[1, 29, 8]]
    with pytest.raises(FcdbError, match="not fitted for layer 0, only for 1"):
        light.lens(exp.states(), fitted=True)


def test_what_cannot_be_fitted_or_tested_is_refused(db, exp):
    for options, message in [
        (dict(where="ordinal < 2"), "at least 3 queries"),
        (dict(where="false"), "at least 3 queries"),
        (dict(held_out=1.0), "between 0 and 1"),
        (dict(seed=-1), "seed"),
    ]:
        with pytest.raises(FcdbError, match=message):
            exp.fit_lens(**options)
    with pytest.raises(FcdbError, match="layers=3"):
        scanned.ingest(db, "one", queries=["It is"], layers=[1], **LIGHT).fit_lens()
    folder = ExperimentFolder(exp.path.parent, exp.name)
    first, again = (
        View.of(folder, where=f"query_id = {name!r}").scan(3) for name in ("t1", "t1 again")
    )
    with pytest.raises(FcdbError, match="only repeat"):
        unseen_sample(again, [first], 10)
