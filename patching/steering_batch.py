"""Scoring and continuing some prompts, under an edit and under its random control."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fcdb.errors import NonFiniteError
from fcdb.model.backend import GeneratingBackend
from fcdb.model.hardware import upload
from fcdb.model.inputs import ModelInput, Read
from fcdb.patching.steer import Steer
from fcdb.store.layout import Indices
from fcdb.store.lens import Lens


class Prompt(NamedTuple):
    """The tokens of one run to steer, with a mask of the positions to edit, and what to measure."""

    query_id: str
    token_ids: Indices
    length: int
    """The number of tokens in the prompt. Any later tokens are a stored response."""
    is_edited: NDArray[np.bool_]
    compared: NDArray[Any]
    """The two tokens whose logits are compared, or -1."""
    probed: Indices | None
    """The stored positions that a probe reads."""


def steered_rows(
    tasks: Sequence[tuple[Prompt, list[float]]],
    steer: Steer,
    backend: GeneratingBackend,
    lens: Lens,
    tokenizer: Any,
) -> pd.DataFrame:
    """Run some prompts under the edit and its random control, and return the rows of `steering`.

    Each task is a prompt and the scales at which to run it. `tokenizer` is used only to generate.
    """
    arms = {steer.name: steer.vectors, steer.random_name: steer.random_vectors}
    vectors = {name: upload(values, backend.describe().device) for name, values in arms.items()}
    scaled = cache(lambda name, scale: steer.scaled(vectors[name], scale))
    prompts, inputs, rows = [], list[ModelInput](), []
    for prompt, scales in tasks:
        for scale in scales:
            for name in arms:
                if scale or name == steer.name:  # At scale 0, the two share one input.
                    edits = steer.edits(prompt.is_edited, scaled(name, scale)) if scale else ()
                    prompts.append(prompt)
                    inputs.append(ModelInput(prompt.token_ids, edits))
                rows.append((len(inputs) - 1, prompt.query_id, name, scale))
    try:
        results: dict[str, Any] = {}
        probed: list[Any] = [prompt.probed for prompt in prompts]
        if n_tokens := steer.options.generate:
            pairs = zip(prompts, inputs, strict=True)
            cut = [
                replace(model_input, token_ids=model_input.token_ids[: p.length])
                for p, model_input in pairs
            ]
            responses = backend.generate(cut, tokenizer, lens, n_tokens)
            results["response"] = [response.text for response in responses]
            if steer.probe and steer.probe.reads_new_response:
                for n, response in enumerate(responses):
                    whole = np.append(cut[n].token_ids, response.token_ids).astype(np.int64)
                    inputs[n] = replace(cut[n], token_ids=whole)
                    probed[n] = np.append(probed[n], np.arange(prompts[n].length, len(whole)))
        results |= _scores(prompts, inputs, probed, steer, backend, lens)
    except NonFiniteError as error:
        raise NonFiniteError(
            "Under this edit, the model's values overflow. Give smaller scales."
        ) from error
    keys = pd.DataFrame(rows, columns=["input", "query_id", "steer", "scale"])
    return keys.join(pd.DataFrame(results), on="input").drop(columns="input")


def _scores(
    prompts: list[Prompt],
    inputs: list[ModelInput],
    probed: list[Any],
    steer: Steer,
    backend: GeneratingBackend,
    lens: Lens,
) -> dict[str, Any]:
    """Run the edited inputs, and return their `logit_diff` and, with a probe, `probe_score`.

    The three lists are parallel. `probed` has the positions that the probe reads in each input.
    """
    numbers, lasts = np.arange(len(inputs)), np.array([prompt.length - 1 for prompt in prompts])
    reads = [Read("resid", [backend.describe().shape.n_layers], numbers, lasts)]
    if probe := steer.probe:
        positions = [probe.pooled_among(some) for some in probed]
        counts = [len(some) for some in positions]
        site, layer = probe.stored.site, probe.stored.layer
        reads.append(Read(site, [layer], np.repeat(numbers, counts), np.concatenate(positions)))
    states = [values[0].cpu().numpy() for values in backend.run(inputs, reads)]
    # Check the squares in float32, because a norm whose squares overflow returns zeros.
    if not all(np.isfinite(np.einsum("tu,tu->t", values, values)).all() for values in states):
        raise NonFiniteError
    compared = np.array([prompt.compared for prompt in prompts], np.int64)
    first, second = lens.logits_at(states[0][:, None], compared).T
    scores: dict[str, Any] = {"logit_diff": np.where(compared[:, 0] >= 0, first - second, np.nan)}
    if probe:
        scores["probe_score"] = [
            probe.score(run) for run in np.split(states[1], np.cumsum(counts)[:-1])
        ]
    return scores
