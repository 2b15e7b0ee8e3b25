"""Patching between any two runs, and reading a probe under a steering edit."""

import numpy as np
import pandas as pd
import pytest
import torch

import fcdb
from fcdb import errors

ROWS = [
    dict(clean=f"The {a} is in", corrupt=f"The {b} is in", right=right, wrong=wrong)
    for a, b, right, wrong in [
        ("car", "drug", "the road", "water"),
        ("drug", "car", "water", "the road"),
        ("bank", "car", "a loan", "the road"),
        ("loan", "dose", "the river", "a loan"),
    ]
]


class Bare(fcdb.Study):
    name = "bare_twins"

    def runs(self, row):
        return {"clean": fcdb.Run(row["clean"]), "corrupt": fcdb.Run(row["corrupt"])}


class Answered(fcdb.Study):
    name = "answered_twins"
    contrast = fcdb.Contrast("clean", "corrupt")

    def runs(self, row):
        return {
            "clean": fcdb.Run(row["clean"], row["right"]),
            "corrupt": fcdb.Run(row["corrupt"], row["wrong"]),
        }


@pytest.fixture
def ingest(db, llama_folder):
    return lambda study, rows=ROWS: db.ingest(llama_folder, rows, study=study, name="e", quiet=True)


def logits_after(model, ids, module=None, change=None):
    """The last logits of a plain pass, in which `change` may replace a module's output."""
    hooks = [module.register_forward_hook(lambda _, __, out: change(out))] if module else []
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0, -1].double()
    for hook in hooks:
        hook.remove()
    return logits


def patched_logits(model, source, target, block, position):
    mlp, kept = model.model.layers[block].mlp, []
    logits_after(model, source, mlp, kept.append)
    at = torch.tensor([position % len(target)])
    return logits_after(
        model, target, mlp, lambda out: out.index_copy(1, at, kept[0][:, [position]])
    )


def kl(reference, logits):
    return float((reference.softmax(0) * (reference.log_softmax(0) - logits.log_softmax(0))).sum())


def patches(exp, where="true"):
    ordered = "JOIN queries USING (query_id) ORDER BY ordinal, layer, position"
    return exp.sql(f"SELECT * FROM (FROM patching WHERE {where}) {ordered}").df()


@pytest.mark.parametrize("sweep", ["contrast", "mlp"])
def test_any_two_runs_are_patched_as_a_plain_hook_does(ingest, llama, sweep):
    (model, tokenizer), exp = llama, ingest(Bare)
    options = dict(source="clean", target="corrupt", metric="kl", quiet=True)
    options |= dict(site="mlp_out") if sweep == "contrast" else dict(reverse=False)
    n_rows, rows = exp.patch(sweep, **options), patches(exp)
    assert n_rows == len(rows) > 0
    assert {*rows.variant, *rows.source_run, *rows.readout} == {"clean>corrupt", "clean", "last"}
    for row in rows.itertuples():
        source, target = (tokenizer(text).input_ids for text in (row.clean, row.corrupt))
        position = row.position if sweep == "contrast" else -1
        patched = patched_logits(model, source, target, row.layer, position)
        assert row.patched == pytest.approx(kl(logits_after(model, source), patched), abs=1e-4)
    assert exp.patch(sweep, **options) == 0
    assert exp.patch(sweep, **options | dict(source="corrupt", target="clean")) == len(rows)


def test_a_studys_contrast_compares_its_answers_before_they_begin(ingest, llama):
    (model, tokenizer), exp = llama, ingest(Answered)
    exp.patch("contrast", site="mlp", quiet=True)
    rows = patches(exp, "metric = 'logit_diff'")
    assert len(rows) and set(rows.readout) == {"stem"}
    for row in rows.itertuples():
        source, target = (tokenizer(text).input_ids for text in (row.clean, row.corrupt))
        right = tokenizer(f"{row.clean} {row.right}").input_ids[len(source)]
        wrong = tokenizer(f"{row.corrupt} {row.wrong}").input_ids[len(target)]
        logits = patched_logits(model, source, target, row.layer, row.position)
        assert row.patched == pytest.approx(float(logits[right] - logits[wrong]), abs=1e-3)


def test_named_tokens_other_sweeps_and_circuits_need_no_pairs(ingest, llama, cli):
    (model, tokenizer), exp = llama, ingest(Bare)
    runs = dict(source="clean", target="corrupt", quiet=True)
    for sweep in ("attribution", "path", "zero", "mean", "resample", "span", "head", "residual"):
        assert exp.patch(sweep, tokens=[5, 9], **runs) > 0
    rows = patches(exp, "sweep = 'zero_mlp' AND metric = 'logit_diff'")
    logits = logits_after(
        model, tokenizer(ROWS[0]["clean"]).input_ids, model.model.layers[0].mlp, torch.zeros_like
    )
    assert rows.patched[0] == pytest.approx(float(logits[5] - logits[9]), abs=1e-3)

    circuit = exp.circuit(steps=2, sizes=[], test="ordinal = 3", **runs)
    by_size = circuit.faithfulness.groupby("n_edges").faithfulness.mean()
    assert set(circuit.faithfulness.metric) == {"kl"}
    np.testing.assert_allclose(by_size, [0, 1], atol=1e-2)
    status, out, _ = cli(
        "patch", "--source", "clean", "--target", "corrupt", "--db", exp.path.parent
    )
    assert status == 0 and "largest mean effects" in out and "readout" in out
    assert set(exp.info()["results"].values()) == {"current"}


def test_patches_are_partial_once_the_experiment_grows(ingest):
    exp = ingest(Answered, ROWS[:2])
    exp.patch("mlp", quiet=True)
    ingest(Answered)
    assert (exp.info()["results"], exp.info()["coverage"]) == (
        {"patching": "partial"},
        {"patching": (2, 4)},
    )
    exp.patch("mlp", quiet=True)
    assert exp.info()["results"] == {"patching": "current"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`source` and `target`. Choose from clean, corrupt"),
        (dict(source="clean", target="dirty"), "no run 'dirty'"),
        (dict(source="clean", target="clean"), "different runs"),
        (dict(source="clean", target="corrupt", metric="logit_diff"), "no answers"),
        (dict(source="clean", target="corrupt", readout="stem"), "has no stem"),
        (dict(source="clean", target="corrupt", sweep="direction"), "no held-out probes"),
    ],
)
def test_a_contrast_that_cannot_be_made_is_refused(ingest, options, message):
    with pytest.raises(errors.FcdbError, match=message):
        (exp := ingest(Bare)).patch(**options)
    assert exp.info()["results"] == {}


def test_other_runs_of_pairs_stay_out_of_the_studys_summaries(db, llama_folder):
    pairs = [
        dict(
            prompt=r["clean"],
            contrast_prompt=r["corrupt"],
            correct=r["right"],
            incorrect=r["wrong"],
        )
        for r in ROWS
    ]
    exp = db.ingest(llama_folder, pairs, attention="none", quiet=True)
    n_rows = exp.patch("contrast", site="mlp", quiet=True)
    before = exp.sql("FROM patch_curves ORDER BY ALL").df()
    assert exp.patch("contrast", site="mlp", source="query", target="contrast", quiet=True) == 0
    assert (
        exp.patch("contrast", site="mlp", source="contrast", target="query", quiet=True) == n_rows
    )
    pd.testing.assert_frame_equal(exp.sql("FROM patch_curves ORDER BY ALL").df(), before)
    forward, back = (
        patches(exp, f"source_run = '{r}' AND metric = 'logit'") for r in ("query", "contrast")
    )
    np.testing.assert_allclose(forward.source, back.target, atol=1e-4)


def test_the_direction_sweep_takes_a_named_probe(ingest):
    rows = [
        dict(clean=f"The dose is {n} {a}", corrupt=f"The dose is {n} {b}", topic=a)
        for n in range(6)
        for a, b in (("car", "drug"), ("drug", "car"))
    ]
    exp = ingest(Bare, rows)
    exp.probe("topic", run="clean", method="mass_mean", permutations=0, quiet=True)
    weights = exp.sql("SELECT weights FROM directions WHERE class = 'drug' ORDER BY layer").df()
    options = dict(source="clean", target="corrupt", mode="swap", reverse=False, quiet=True)
    exp.patch("direction", direction="probe:topic", **options)
    exp.patch("direction", direction=np.stack(weights["weights"]), **options)
    named, given = (patches(exp, f"variant LIKE '{kind}%'") for kind in ("probe:topic", "vector"))
    assert len(named) == 12 * 3 and (named.patched != named.target).any()
    np.testing.assert_allclose(named.patched, given.patched, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "pool"),
    [
        (dict(readout="last"), lambda states, n: states[-1]),
        (dict(readout="mean"), lambda states, n: states[1:].mean(0)),
        (dict(readout="max", over="segment = 'response'"), lambda states, n: states[n:].amax(0)),
        (dict(where="segment = 'response'"), lambda states, n: states[n:].mean(0)),
    ],
)
def test_a_probe_of_responses_is_read_on_the_steered_response(
    db, llama, llama_folder, options, pool
):
    model, tokenizer = llama
    rows = [dict(text=f"The dose is {n} {w}", tag=w) for n in range(6) for w in ("no", "the")]
    db.generate(llama_folder, rows, template="raw", max_new_tokens=4, name="said", quiet=True)
    db["said"].probe("tag", method="mass_mean", layers=2, permutations=0, quiet=True, **options)
    [(weights, intercept)] = (
        db["said"].sql("SELECT weights, intercept FROM directions WHERE class = 'the'").fetchall()
    )
    prompts = db.ingest(llama_folder, rows[:2], name="prompts", quiet=True)
    vector = torch.randn(32, generator=torch.Generator().manual_seed(0))
    prompts.steer(vector, 1, 2, generate=4, probe="tag@said", name="edit", quiet=True)
    found = prompts.sql(
        "SELECT probe_score FROM steering WHERE steer = 'edit' AND scale = 2 ORDER BY query_id"
    )

    hook = model.model.layers[0].register_forward_hook(lambda _, __, out: out + 2 * vector)
    expected = []
    try:
        for row in rows[:2]:
            ids = torch.tensor([tokenizer(row["text"]).input_ids])
            whole = model.generate(
                ids, max_new_tokens=4, do_sample=False, eos_token_id=tokenizer.eos_token_id
            )
            with torch.no_grad():
                states = model(whole, output_hidden_states=True).hidden_states[2][0]
            expected.append(pool(states, ids.shape[1]).numpy() @ weights + intercept)
    finally:
        hook.remove()
    np.testing.assert_allclose(found.df().probe_score, expected, rtol=1e-3, atol=1e-3)


def test_a_contrasts_new_metric_is_added_to_the_stored_patches(ingest, monkeypatch):
    exp = ingest(Answered)
    n_rows = exp.patch("mlp", quiet=True)
    monkeypatch.setattr(Answered, "contrast", fcdb.Contrast("clean", "corrupt", metric="kl"))
    assert exp.patch("mlp", quiet=True) == n_rows // 2 == len(patches(exp, "metric = 'kl'"))
    assert exp.patch("mlp", quiet=True) == 0


def test_answers_that_share_a_first_token_can_be_left_out(ingest, capsys):
    exp = ingest(Answered, [*ROWS, ROWS[0] | dict(right="the road", wrong="the river")])
    exp.patch("mlp")
    assert "1 of 5 queries" in capsys.readouterr().err and set(patches(exp).metric) == {"logit"}
    with pytest.raises(errors.UsageError, match="begin with the same token"):
        exp.patch("mlp", metric="logit_diff")
    exp.patch("mlp", metric="logit_diff", where="ordinal < 4")
    assert "same token" not in capsys.readouterr().err
    assert set(patches(exp, "metric = 'logit_diff'").ordinal) == {0, 1, 2, 3}


def test_a_mean_ablation_averages_no_token_after_the_readout(ingest, llama):
    (model, tokenizer), exp = llama, ingest(Answered)
    exp.patch("mean", site="mlp", metric="kl", quiet=True)
    mlp, kept = model.model.layers[0].mlp, []
    prompts = [tokenizer(row["clean"]).input_ids for row in ROWS]
    plain = [logits_after(model, ids, mlp, kept.append) for ids in prompts]
    mean = torch.cat([out[0, 1:] for out in kept]).mean(0)
    ablated = logits_after(
        model, prompts[0], mlp, lambda out: torch.cat([out[:, :1], 0 * out[:, 1:] + mean], 1)
    )
    found = patches(exp, "metric = 'kl'").patched[0]
    assert found == pytest.approx(kl(plain[0], ablated), abs=1e-4)


def test_renewing_one_arrays_edit_keeps_another_arrays(db, llama_folder):
    rows = [dict(text=f"The dose is {n} {w}", tag=w) for n in range(8) for w in ("no", "the")]
    exp, (first, second) = db.ingest(llama_folder, rows, quiet=True), np.eye(32)[:2]
    fitting = dict(method="mass_mean", layers=1, permutations=0, replace=True, quiet=True)
    steering = dict(probe="tag", where="ordinal < 2", replace=True, quiet=True)
    exp.probe("tag", **fitting)
    exp.steer(first, 1, 2, **steering)
    exp.probe("tag", where="ordinal < 12", **fitting)
    exp.steer(second, 1, 2, **steering)
    with pytest.warns(UserWarning, match="stale"):
        assert len(exp.sql("SELECT DISTINCT steer FROM steering").fetchall()) == 4
    exp.steer(first, 1, 2, **steering)
    assert len(exp.sql("SELECT DISTINCT steer FROM steering").fetchall()) == 4
