"""The figures that suit any experiment draw the stored numbers, and users' text as text."""

import io

import numpy as np
import pytest
import scanned
import tiny
import torch
from matplotlib.figure import Figure

import fcdb
from fcdb.errors import FcdbError


@pytest.fixture(scope="module")
def exp(tmp_path_factory):
    return scanned.database(tmp_path_factory.getbasetemp())["texts"]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Awkward labels, and a text of one token, since this tokenizer adds none of its own."""
    texts = ["a", "It costs $ 5 or $ 6", "The dose is", "Is it safe?", "the car", "a loan"]
    labels = ["$x^$", "$x^$", "_hidden", None, "_hidden", "$x^$"]
    rows = [dict(text=text, kind=label) for text, label in zip(texts, labels, strict=True)]
    options = dict(sites=["resid"], attention="readout")
    return scanned.ingest(fcdb.open(tmp_path_factory.mktemp("odd")), "odd", "gpt2", rows, **options)


def axes():
    return Figure().subplots()


def points(ax):
    return [np.asarray(group.get_offsets()) for group in ax.collections]


def test_pca_is_numpys_and_takes_its_colours_from_a_column(exp):
    vectors = scanned.vectors(exp, 2, "mean").loc[[row["id"] for row in scanned.rows()]]
    u, s, _ = np.linalg.svd(vectors - vectors.mean(), full_matrices=False)
    options = dict(layer=2, readout="mean", components=(1, 3))
    ax = exp.plot.pca("size", ax=axes(), **options)
    [drawn] = points(ax)
    expected = (u * s)[:, [0, 2]]
    np.testing.assert_allclose(drawn, expected * np.sign((drawn * expected).sum(0)), atol=1e-2)
    assert ax.get_ylabel() == f"PC 3 ({s[2] ** 2 / (s**2).sum():.0%} of the variance)"
    assert ax.collections[0].get_array().tolist() == [row["size"] for row in scanned.rows()]

    ax = exp.plot.pca("topic", ax=axes(), **options)
    assert [text.get_text() for text in ax.get_legend().texts] == ["a", "b", "c"]
    for number, of_topic in enumerate(points(ax)):
        np.testing.assert_allclose(of_topic, drawn[number::3], atol=1e-4)
    assert len(points(exp.plot.pca(layer=2, max_points=9, ax=axes()))[0]) == 9
    assert [*map(len, points(exp.plot.pca("text", 2, ax=axes())))] == [1] * 12 + [28]


def test_pca_leaves_out_position_0_and_draws_labels_as_text(odd):
    ax = odd.plot.pca("kind", 2, ax=axes())
    assert [*map(len, points(ax))] == [2, 2, 1]
    assert [t.get_text() for t in ax.get_legend().texts] == [r"\$x^\$", "_hidden", "(no value)"]
    ax.figure.savefig(io.BytesIO(), format="svg")  # As a formula, the first would not parse.
    assert sum(map(len, points(odd.plot.pca("kind", 2, skip_first=False, ax=axes())))) == 6


def test_an_attention_map_has_the_models_weights_and_tokens(exp):
    tokens = scanned.tokens(exp).query("query_id == 't6'")
    with torch.no_grad():
        ids = torch.tensor([tokens["token_id"].tolist()])
        weights = tiny.make_model()[0](ids, output_attentions=True).attentions[1][0].numpy()
    ax = exp.plot.attention_map("t6", block=1, head=2, positions=slice(3, 12), ax=axes())
    drawn = ax.images[0].get_array()
    np.testing.assert_allclose(drawn.filled(0), weights[2, 3:12, 3:12], atol=1e-5)
    for labels in (ax.get_xticklabels(), ax.get_yticklabels()):
        assert [label.get_text() for label in labels] == tokens["text"][3:12].tolist()
    [image] = exp.plot.attention_map("t6", block=-2, ax=axes()).images
    np.testing.assert_allclose(image.get_array().filled(0), weights.mean(0), atol=1e-5)
    assert image.norm.vmax == pytest.approx(weights.mean(0)[:, 1:].max(), abs=1e-5)


def test_a_readouts_attention_is_one_row(odd):
    query_id = odd.states()["query"].values[1]
    ax = odd.plot.attention_map(query_id, block=0, head=1, ax=axes())
    expected = odd.run(query_id)["attention"].sel(block=0, head=1)
    np.testing.assert_array_equal(ax.images[0].get_array(), expected)
    assert "".join(label.get_text() for label in ax.get_xticklabels()).count(r"\$") == 2


def test_the_cka_map_has_layer_0_at_the_bottom(exp):
    result = fcdb.open(exp.path.parent).compare("texts", save=False, quiet=True)
    for given in (result, "texts", None):
        ax = exp.plot.cka(given, axes())
        np.testing.assert_allclose(ax.images[0].get_array(), result[::-1])
        assert [label.get_text() for label in ax.get_yticklabels()] == ["3", "2", "1", "0"]


def test_a_probes_curve(exp):
    result = exp.probe("topic", method="mass_mean", permutations=19, save=False, quiet=True)
    np.testing.assert_array_equal(exp.plot.probe(result, axes()).lines[0].get_ydata(), result.score)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda plot: plot.pca("colour", 2), "no column 'colour'.*topic"),
        (lambda plot: plot.pca("topic"), "Give one layer"),
        (lambda plot: plot.pca(layer=2, components=(0, 1)), "components must be"),
        (lambda plot: plot.pca(layer=2, where="ordinal < 2"), "there are 2 runs"),
        (lambda plot: plot.pca(layer=2, where="false"), "there are 0 runs"),
        (lambda plot: plot.attention_map("t1", block=3), "Choose from 0 to 2"),
        (lambda plot: plot.attention_map("t1", block=0, head=4), "no head 4"),
        (lambda plot: plot.attention_map("t1", "correct", block=0), "no run 'correct'"),
        (lambda plot: plot.attention_map("t1", block=0, positions=slice(500, 600)), "a slice"),
        (lambda plot: plot.cka("absent"), "no experiment 'absent'"),
        (lambda plot: plot.cka(np.eye(3)), "db.compare"),
        (lambda plot: plot.commitment(), "right and wrong answers"),
    ],
)
def test_bad_input_is_refused(exp, call, message):
    with pytest.raises(FcdbError, match=message):
        call(exp.plot)
