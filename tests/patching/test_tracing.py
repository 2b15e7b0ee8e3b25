"""Patching plain texts by KL or loss, and causal tracing, against hand-written hooks."""

import numpy as np
import pytest
import tiny
import torch

import fcdb
from fcdb.errors import NotFoundError, UsageError

IDS = {"clean": [1, 40, 41, 42, 43, 44, 45], "corrupt": [1, 40, 90, 91, 43, 44, 45]}


class Facts(fcdb.Study):
    name = "facts_to_trace"

    def runs(self, row):
        return {
            "fact": fcdb.Run(row["prompt"], answer=row["answer"], spans={"subject": row["subject"]})
        }


def blocks_of(model):
    return model.model.layers if hasattr(model, "model") else model.transformer.h


def forward(model, ids, changes=(), labels=None):
    """Apply each (module, is_input, function), and return the output and what each saw."""
    seen, hooks = [], []

    def apply(function, values):
        seen.append(values[0].clone())
        function((values := values.clone())[0])
        return values

    for module, is_input, f in changes:
        if is_input:
            hooks.append(
                module.register_forward_pre_hook(lambda _, a, f=f: (apply(f, a[0]), *a[1:]))
            )
        else:
            hooks.append(module.register_forward_hook(lambda _, __, y, f=f: apply(f, y)))
    with torch.no_grad():
        output = model(torch.tensor([ids]), labels=labels and torch.tensor([labels]))
    for hook in hooks:
        hook.remove()
    return output, seen


def restoring(position, values):
    return lambda x: x[position].copy_(values[position])


def test_two_plain_texts_are_patched_by_loss_and_kl(db, llama):
    model, tokenizer = llama
    rows = [{"id": name, "input_ids": ids} for name, ids in IDS.items()]
    exp = db.ingest(model, rows, tokenizer=tokenizer, quiet=True)
    options = dict(source="clean", target="corrupt", model=model, quiet=True)
    rows = exp.patch("contrast", site="residual", metric="loss", **options).rows
    places = [(block, True, lambda _: None) for block in blocks_of(model)]
    clean, states = forward(model, IDS["clean"], places, IDS["clean"])
    reference = clean.logits[0, -1].log_softmax(-1)
    assert len(rows) == 2 * 3 * 7 and set(rows.query_id) == {"corrupt"}
    for row in rows.itertuples():
        change = blocks_of(model)[row.layer], True, restoring(int(row.position), states[row.layer])
        patched = forward(model, IDS["corrupt"], [change], IDS["clean"])[0]
        kl = (reference.exp() * (reference - patched.logits[0, -1].log_softmax(-1))).sum()
        assert row.patched == pytest.approx(
            float(patched.loss if row.metric == "loss" else kl), abs=1e-4
        )
        assert row.source == pytest.approx(
            float(clean.loss) if row.metric == "loss" else 0, abs=1e-4
        )
    assert exp.patch("contrast", site="residual", metric="loss", **options) == 0
    assert len(exp.patch("contrast", site="resid_mid", **options).rows) == 3 * 7

    ablated = exp.patch("zero", site="mlp", metric="loss", model=model, quiet=True).rows
    silenced = forward(
        model, IDS["clean"], [(blocks_of(model)[1].mlp, False, torch.zero_)], IDS["clean"]
    )[0]
    own = ablated.query("query_id == 'clean' and layer == 1 and metric == 'loss'").patched.item()
    assert own == pytest.approx(float(silenced.loss), abs=1e-4)

    with pytest.raises(UsageError, match="loss needs all of them"):
        exp.patch("attribution", metric="loss", **options)
    with pytest.raises(UsageError, match="not by loss"):
        exp.circuit(metric="loss", **options)
    with pytest.raises(NotFoundError, match="no stored query or run 'other'"):
        exp.patch(**options | {"target": "other"})


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_trace_restores_one_state_after_noising_the_subject(db, monkeypatch, family):
    model, tokenizer = tiny.make_model(family)
    facts = [dict(prompt="So the loan is due in", subject="the loan", answer="May")]
    exp = db.ingest(model, facts, tokenizer=tokenizer, study=Facts, quiet=True)
    from fcdb.patching import tracing

    draws, draw = [], tracing._noise
    monkeypatch.setattr(tracing, "_noise", lambda *given: draws.append(draw(*given)) or draws[-1])
    options = dict(samples=2, metric="prob", model=model, quiet=True)
    rows = exp.patch("trace", site="residual", **options).rows.query("metric == 'prob'")
    run, blocks = exp.run("q001"), blocks_of(model)
    ids, answer = (
        run.token_id.values[: int(run.n_stem)].tolist(),
        int(run.token_id[int(run.n_stem)]),
    )
    subject = np.flatnonzero(run.span == "subject")
    assert draws[0].shape == (2, len(subject), 32) and subject[0] > 0

    def probability(*changes):
        noised = (
            [(blocks[0], True, lambda x, n=n: x[subject[0] : subject[-1] + 1].add_(n)), *changes]
            for n in draws[0]
        )
        return np.mean(
            [forward(model, ids, own)[0].logits[0, -1].softmax(-1)[answer] for own in noised]
        )

    clean, states = forward(model, ids, [(block, True, lambda _: None) for block in blocks])
    assert len(rows) == 3 * len(ids)
    np.testing.assert_allclose(rows.source, clean.logits[0, -1].softmax(-1)[answer], rtol=1e-3)
    np.testing.assert_allclose(rows.target, probability(), rtol=1e-3)
    for row in rows.itertuples():
        change = blocks[row.layer], True, restoring(int(row.position), states[row.layer])
        assert row.patched == pytest.approx(probability(change), rel=1e-3)
    if family == "bloom":  # Its embeddings are normed, and its MLP adds the stream itself.
        return

    spread = model.get_input_embeddings().weight.detach().numpy().std()
    assert float(draws[0].std()) == pytest.approx(3 * spread, rel=0.2)
    windows = exp.patch("trace", site="mlp", width=2, **options).rows.query("metric == 'prob'")
    _, outputs = forward(model, ids, [(block.mlp, False, lambda _: None) for block in blocks])
    assert len(windows) == 2 * len(ids)
    for row in windows.itertuples():
        window = (row.layer, row.layer + 1)
        changes = [(blocks[n].mlp, False, restoring(int(row.position), outputs[n])) for n in window]
        assert row.patched == pytest.approx(probability(*changes), rel=1e-3)
    with pytest.raises(UsageError, match=r"no token at object.*subject"):
        exp.patch("trace", positions="object", **options)
    with pytest.raises(UsageError, match="Did you mean subject"):
        exp.patch("trace", positions="1,subjct", **options)


def test_a_trace_of_pairs_leaves_their_summaries_alone(copy, cli):
    options = ["--db", copy.path, "--where", "query_id = 'short'"]
    code, out, _ = cli(
        "patch", "tiny", "--sweep", "trace", "--positions", "1:", "--samples", 1, *options
    )
    assert code == 0 and "trace_" in out
    exp = copy["tiny"]
    sweeps = exp.sql("select distinct sweep, source_run, target_run from patching order by all")
    assert sweeps.fetchall() == [
        (f"trace_{s}", "query", "query") for s in ("attn", "mlp", "residual")
    ]
    assert copy.report(quiet=True).exists()
