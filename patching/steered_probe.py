"""Reading a stored probe under a steering edit, at the same kind of token as it was fitted on."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from fcdb.analysis.directions import StoredProbe
from fcdb.errors import UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import LAST, MEAN, POOLINGS, Floats, Indices, mean_positions
from fcdb.store.pooling import pooled_positions
from fcdb.store.selection import Selection
from fcdb.store.view import View

# By kind of experiment, the segments that hold the model's own stored response.
_RESPONSE_SEGMENTS = {"continuations": ["response"], "generated": ["response", "answer"]}
# The readout of a probe of every token.
_EVERY_TOKEN = "all"
# The number of queries that are inspected to tell whether a probe was fitted on responses.
N_INSPECTED = 32


def prompt_lengths(runs: pd.DataFrame, folder: ExperimentFolder) -> list[int]:
    """Return each run's number of tokens before any stored response that it ends with."""
    kind, lengths = folder.manifest.settings.kind, []
    for run in runs.itertuples():
        is_response = np.isin(run.segments, _RESPONSE_SEGMENTS.get(kind, []))
        turns = [span for span in run.spans if span] if kind == "chats" else []
        if turns and (reply := re.fullmatch(r"assistant(_\d+)", turns[-1])):
            is_response = np.isin(run.spans, [reply[0], f"reasoning{reply[1]}"])
        lengths.append(max(int(np.append(is_response, True).argmax()), 1))
    return lengths


@dataclass(frozen=True, eq=False)
class SteeredProbe:
    """A stored probe, and whether it reads the stored tokens or the newly generated response."""

    stored: StoredProbe
    reads_new_response: bool

    @classmethod
    def of(cls, stored: StoredProbe, *, generates: bool) -> Self:
        reads_response = generates and _was_fitted_on_responses(stored)
        if reads_response and stored.readout not in (*POOLINGS, _EVERY_TOKEN, "end"):
            raise UsageError(
                f"The probe reads {stored.readout!r}, which is not known in a new response. "
                "Fit one with `--readout last` or `--readout mean`."
            )
        return cls(stored, reads_response)

    @property
    def reading(self) -> list[Any]:
        """The probe's site, readout and choice of tokens, as a list for the edit's digest."""
        extras = [self.stored.over, "response" if self.reads_new_response else None]
        return [self.stored.site, self.stored.readout, *filter(None, extras)]

    def positions(self, folder: ExperimentFolder, runs: pd.DataFrame) -> list[Indices]:
        """Return, for each run, the positions of the stored tokens that the probe reads.

        If the probe reads a newly generated response, the caller appends that response's positions.
        `runs` has rows of the experiment `folder`, with their `segments` and `n_prompt`.
        """
        readout, over = self.stored.readout, self.stored.over
        if self.reads_new_response:
            with_prompt = readout in (MEAN, "max", "first") and over is None
            prompts = (run.segments[: run.n_prompt * with_prompt] for run in runs.itertuples())
            if readout == "first":
                return [np.arange(len(segments)) for segments in prompts]
            # The added segment stands for the response, so that a prompt is never the only text.
            return [mean_positions([*segments, "response"])[:-1] for segments in prompts]
        if over is not None or readout in (MEAN, "max", "first"):
            return pooled_positions(
                runs, readout, View.of(folder).over(over), lambda: runs["segments"]
            )
        is_last = readout in (LAST, _EVERY_TOKEN)  # A probe of every token is read at the last.
        at = (
            runs["n_tokens"] - 1
            if is_last
            else runs.get(f"{readout}_position", runs["n_tokens"] * np.nan)
        )
        for query_id in runs["query_id"][~(at >= 0)]:
            raise UsageError(
                f"The probe reads {readout!r}, which query {query_id!r} does not have. Fit one "
                "with `--readout last`."
            )
        return list(at.to_numpy(np.int64)[:, None])

    def pooled_among(self, positions: Indices) -> Indices:
        """Return the first, the last or all of `positions`, according to the probe's readout."""
        only = {"first": slice(1), LAST: slice(-1, None), "end": slice(-1, None)}
        return positions[only.get(self.stored.readout, slice(None))]

    def score(self, states: Floats) -> float:
        """Return the probe's score of one run, from its states (token, unit) to be pooled."""
        if not len(states):
            return np.nan
        pooled = states.max(0) if self.stored.readout == "max" else states.mean(0, np.float64)
        return float(pooled @ self.stored.weights.astype(np.float64) + self.stored.intercept)


def _was_fitted_on_responses(probe: StoredProbe) -> bool:
    folder = probe.folder
    first = folder.queries(["query_id"], pc.field("ordinal") < N_INSPECTED)["query_id"]
    runs = Selection.of(folder, first, []).tokens(["segments", "spans"])
    n_prompt = np.array(prompt_lengths(runs, folder))
    if (chosen := View.of(folder).over(probe.over)) is None:
        return bool((n_prompt < runs["n_tokens"]).any())
    owners, starts, _ = chosen.of_runs(runs)
    return len(owners) > 0 and bool((starts >= n_prompt[owners]).all())
