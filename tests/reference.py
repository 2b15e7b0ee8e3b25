"""The independent answer: one plain transformers pass per run, sharing no code with fcdb."""

from os.path import commonprefix

import numpy as np
import torch


def expected_tokens(tokenizer, query):
    """Token ids by run, without the control run's last token."""

    def both(prompt):
        join = "" if prompt.endswith("\n") else " "
        return [tokenizer(prompt + join + query[a]).input_ids for a in ("correct", "incorrect")]

    correct, incorrect = both(query["prompt"])
    stem = commonprefix([correct, incorrect])
    runs = {"query": stem, "correct": correct, "incorrect": incorrect, "control": stem}
    if query.get("contrast_prompt"):
        runs["contrast"] = commonprefix(both(query["contrast_prompt"]))
    return runs


def plain_pass(model, token_ids):
    """States (layer, token, unit), attention (block, head, token, source) and logits."""
    decoder = model.get_decoder()
    names = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "embedding_norm")
    final_norm = next(getattr(decoder, name) for name in names if hasattr(decoder, name))
    before_norm = []
    hook = final_norm.register_forward_pre_hook(lambda _, args: before_norm.append(args[0]))
    with hook, torch.no_grad():
        ids = torch.tensor([list(token_ids)], device=model.device)
        output = model(ids, output_hidden_states=True, output_attentions=True)
    hidden = torch.cat([*output.hidden_states[:-1], *before_norm])
    parts = (hidden, torch.cat(output.attentions), output.logits[0])
    return tuple(part.float().cpu().numpy() for part in parts)


def relative_error(got, expected):
    """The worst vector's error, relative to its length."""
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape
    return (np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def assert_matches_plain_passes(exp, model, tokenizer, queries, tolerance=1e-3):
    readouts = {readout: exp.states(readout).compute() for readout in ("answer", "end")}
    for query in queries:
        runs = expected_tokens(tokenizer, query)
        for name, expected_ids in runs.items():
            run = exp.run(query["id"], name)
            ids = run.token_id.values.tolist()
            assert (ids[:-1] if name == "control" else ids) == expected_ids
            hidden, attention, logits = plain_pass(model, ids)
            assert relative_error(run.hidden, hidden) < tolerance
            assert relative_error(run.attention, attention) < tolerance
            assert relative_error(exp.lens(run.hidden.isel(layer=-1)), logits) < tolerance
            answer = -1 if name in ("query", "contrast") else len(runs["query"])
            for readout, position in (("answer", answer), ("end", -1)):
                stored = readouts[readout].sel(query=query["id"], run=name)
                np.testing.assert_array_equal(stored, run.hidden.isel(token=position))
