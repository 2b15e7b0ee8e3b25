"""Scoring and continuing some prompts, under an edit and under its random control."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fcdb.errors import NonFiniteError, UsageError
from fcdb.model.generation import edited_responses
from fcdb.model.hardware import upload
from fcdb.model.inputs import ModelInput, Read
from fcdb.model.runner import Runner
from fcdb.patching.steer import Steer
from fcdb.store.layout import LAST, MEAN, Indices, mean_positions
from fcdb.store.lens import Lens


class Prompt(NamedTuple):
    query_id: str
    token_ids: Indices
    length: int
    """Any tokens after so many are a stored response."""
    is_edited: NDArray[np.bool_]
    compared: NDArray[Any]
    """The two tokens whose logits are compared, or -1."""
    probed: Indices | None
    """The positions whose mean a probe reads."""


def probed_positions(run: Any, readout: str) -> Indices:
    """Return the positions that a readout covers, in a row of `runs`."""
    if readout == MEAN:
        return mean_positions(run.segments)
    is_last = readout in (LAST, "all")  # A probe of every token is read at the last.
    position = run.n_tokens - 1 if is_last else getattr(run, f"{readout}_position", -1)
    if not position >= 0:
        raise UsageError(
            f"The probe reads {readout!r}, which query {run.query_id!r} does not have. Fit one "
            "with --readout last."
        )
    return np.array([position], np.int64)


def steered_rows(
    tasks: Sequence[tuple[Prompt, list[float]]],
    steer: Steer,
    runner: Runner,
    lens: Lens,
    tokenizer: Any,
) -> pd.DataFrame:
    """Return the rows of `steering` for some prompts, each at its own scales."""
    arms = {steer.name: steer.vectors, steer.random_name: steer.random_vectors}
    vectors = {name: upload(values, runner.anatomy.device) for name, values in arms.items()}
    prompts, trials, rows = [], list[ModelInput](), []
    for prompt, scales in tasks:
        for scale in scales:
            for name in arms:
                if scale or name == steer.name:  # At scale 0, the two share one trial.
                    edits = steer.edits(prompt.is_edited, scale, vectors[name])
                    prompts.append(prompt)
                    trials.append(ModelInput(prompt.token_ids, edits))
                rows.append((len(trials) - 1, prompt.query_id, name, scale))
    try:
        results = _scores(prompts, trials, steer, runner, lens)
        if n_tokens := steer.options.generate:
            pairs = zip(prompts, trials, strict=True)
            cut = [replace(trial, token_ids=trial.token_ids[: p.length]) for p, trial in pairs]
            results["response"] = edited_responses(runner, tokenizer, cut, n_tokens)
    except NonFiniteError as error:
        raise NonFiniteError(
            "Under this edit, the model's values overflow. Give smaller scales."
        ) from error
    keys = pd.DataFrame(rows, columns=["trial", "query_id", "steer", "scale"])
    return keys.join(pd.DataFrame(results), on="trial").drop(columns="trial")


def _scores(
    prompts: list[Prompt], trials: list[ModelInput], steer: Steer, runner: Runner, lens: Lens
) -> dict[str, Any]:
    numbers, lasts = np.arange(len(trials)), np.array([prompt.length - 1 for prompt in prompts])
    reads = [Read("resid", [runner.anatomy.shape.n_layers], numbers, lasts)]
    if probe := steer.probe:
        positions = [prompt.probed for prompt in prompts if prompt.probed is not None]
        owners = np.repeat(numbers, [len(some) for some in positions])
        reads.append(Read(probe.site, [probe.layer], owners, np.concatenate(positions), owners))
    states = [values[0].cpu().numpy() for values in runner.run(trials, reads)]
    # In float32, as a norm squares them: it would turn a state that is too long into zeros.
    if not all(np.isfinite(np.einsum("tu,tu->t", values, values)).all() for values in states):
        raise NonFiniteError
    compared = np.array([prompt.compared for prompt in prompts], np.int64)
    first, second = lens.logits_at(states[0][:, None], compared).T
    scores = {"logit_diff": np.where(compared[:, 0] >= 0, first - second, np.nan)}
    if probe:
        scores["probe_score"] = states[1].astype(np.float64) @ probe.weights + probe.intercept
    return scores
