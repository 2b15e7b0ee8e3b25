"""One steering edit: its vectors, the tokens that it acts on, and how it is recorded."""

import hashlib
import math
import re
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from fcdb.analysis.directions import Direction, find_direction, stored_probe
from fcdb.errors import UsageError
from fcdb.model.edits import seeded
from fcdb.model.inputs import InputEdit
from fcdb.patching.options import RANDOM_SUFFIX, SteerOptions
from fcdb.patching.steered_probe import SteeredProbe
from fcdb.store.checked_json import digest
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Floats

ALL, LAST, GENERATED = "all", "last", "generated"
FORMULAS = {"add": "h + scale * vector", "project_out": "h - scale * (h @ vector) * vector"}
_NUMBER = re.compile(r"-?\d{1,9}", re.ASCII)


@dataclass(frozen=True, eq=False)
class Steer:
    """A steering edit: a vector for each layer, and the settings to apply and measure it."""

    direction: str
    """The direction's name as the user gave it. For a file, this is only the file's name."""
    layers: list[int]
    vectors: Floats
    """The vectors (layer, unit), already rescaled if the options ask for that."""
    options: SteerOptions
    run: str
    token_ids: list[int] | None
    probe: SteeredProbe | None

    @classmethod
    def of(
        cls,
        folder: ExperimentFolder,
        direction: Direction,
        layers: list[int],
        options: SteerOptions,
        run: str,
        token_ids: list[int] | None,
    ) -> Self:
        """Build an edit by looking up its direction, and any probe, in the experiment.

        `run` names the run to steer, and `token_ids` are the tokens whose logits are measured.
        """
        vectors = np.stack([find_direction(folder, direction, options.site, n) for n in layers])
        if length := 1 if options.mode == "project_out" else options.length:
            vectors = (vectors * (length / _lengths(vectors))[:, None]).astype(np.float32)
        probe = None
        if options.probe is not None:
            stored = stored_probe(folder, options.probe.removeprefix("probe:"), options.probe_layer)
            probe = SteeredProbe.of(stored, generates=options.generate > 0)
        return cls(_label(direction), layers, vectors, options, run, token_ids, probe)

    @cached_property
    def random_vectors(self) -> Floats:
        """The control: one random direction, scaled at each layer to the length of `vectors`."""
        # Not the bare seed, with which the user may have drawn the direction itself.
        rng = np.random.default_rng(seeded("steering", int(self.options.seed)))
        drawn = rng.normal(size=self.vectors.shape[1])
        return np.outer(self.lengths, drawn / np.linalg.norm(drawn)).astype(np.float32)

    @property
    def lengths(self) -> NDArray[np.float64]:
        return _lengths(self.vectors)

    @cached_property
    def digest(self) -> str:
        """A digest of everything that the edit's results depend on, except the query and scale."""
        numbers = hashlib.sha256(self.vectors.tobytes())
        if self.probe:
            numbers.update(
                np.append(self.probe.stored.weights, self.probe.stored.intercept).tobytes()
            )
        reading = self.probe and self.probe.reading
        return digest([numbers.hexdigest(), self.layers, self._settings, reading])

    @property
    def name(self) -> str:
        return self.options.name or f"{self.direction}-{self.digest[:8]}"

    @property
    def random_name(self) -> str:
        return self.name + RANDOM_SUFFIX

    @property
    def _settings(self) -> dict[str, Any]:
        options = self.options
        return {
            "site": options.site,
            "mode": options.mode,
            "positions": options.position_words,
            "seed": int(options.seed),
            "run": self.run,
            "token_ids": self.token_ids,
            "generate": int(options.generate),
            "probe": options.probe,
            "probe_layer": self.probe and int(self.probe.stored.layer),
        }

    def description(self) -> pd.DataFrame:
        """Return the rows of the table `steers` for this edit and its random control."""
        shared = self._settings | {"formula": FORMULAS[self.options.mode], "digest": self.digest}
        own = {"steer": self.name, "direction": self.direction}
        control = {"steer": self.random_name, "direction": "random", "control_of": self.name}
        return pd.DataFrame(
            shared | names | {"layer": layer, "vector": vector, "length": length}
            for names, vectors in ((own, self.vectors), (control, self.random_vectors))
            for layer, vector, length in zip(self.layers, vectors, self.lengths, strict=True)
        )

    def edited_tokens(self, run: Any) -> NDArray[np.bool_]:
        """Return a mask of the positions to edit, over a run's prompt and its response.

        Raises UsageError if the run lacks a position that was asked for, or nothing would be
        edited.
        """
        n_prompt = run.n_prompt
        is_edited = np.zeros(max(run.n_tokens, n_prompt + self.options.generate), bool)
        for word in self.options.position_words:
            if word in (ALL, LAST, GENERATED):
                is_edited[{ALL: 0, LAST: n_prompt - 1, GENERATED: n_prompt}[word] :] = True
                continue
            if _NUMBER.fullmatch(word):
                found = np.arange(n_prompt) == int(word) + n_prompt * (int(word) < 0)
            else:
                found = ((run.spans == word) | (run.segments == word))[:n_prompt]
            if not found.any():
                names = sorted({*filter(None, run.spans[:n_prompt]), *run.segments[:n_prompt]})
                raise UsageError(
                    f"Query {run.query_id!r} has no position {word!r}. Give `--positions` a number "
                    f"below {n_prompt} or one of {', '.join([ALL, LAST, GENERATED, *names])}, or "
                    "leave the query out with `--where`."
                )
            is_edited[:n_prompt] |= found
        if not is_edited.any():
            raise UsageError("`--positions generated` edits nothing without `--generate`.")
        return is_edited

    def scaled(self, vectors: torch.Tensor, scale: float) -> torch.Tensor:
        """Return `vectors` as they must be for an edit of the strength `scale`."""
        # A projection uses its vector twice.
        return vectors * (scale if self.options.mode == "add" else math.sqrt(scale))

    def edits(self, is_edited: NDArray[np.bool_], vectors: torch.Tensor) -> tuple[InputEdit, ...]:
        """Return an `InputEdit` for each layer and each stretch of tokens in the mask `is_edited`.

        `vectors` (layer, unit) is `self.vectors` or `self.random_vectors`, after `scaled`.
        """
        site, mode = self.options.site, self.options.mode
        stretches = np.flatnonzero(np.diff(is_edited, prepend=False, append=False)).reshape(-1, 2)
        return tuple(
            InputEdit(site, layer, start, vector.expand(stop - start, -1), kind=mode)
            for layer, vector in zip(self.layers, vectors, strict=True)
            for start, stop in stretches.tolist()
        )


def _lengths(vectors: Floats) -> NDArray[np.float64]:
    return np.asarray(np.linalg.norm(vectors.astype(np.float64), axis=1))


def _label(direction: Direction) -> str:
    if not isinstance(direction, str | PathLike):
        return "array"
    path = Path(direction)
    return path.name if path.suffix in (".npy", ".safetensors") else str(direction)
