"""The options of `steer`, shared by the API and the command line."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

from fcdb.errors import UsageError
from fcdb.keywords import require_count, short_list
from fcdb.model.options import require_choice
from fcdb.store.captures import Site

SteerMode = Literal["add", "project_out"]
# A number, some numbers, or a text such as "-4,0,4".
Scales = float | str | Iterable[float]
# `all`, `last`, `generated`, a position, or the name of a span or a segment; or several of those.
Positions = int | str | Iterable[int | str]
RANDOM_SUFFIX = "-random"
MAX_SCALES, MAX_GENERATED, MAX_LENGTH = 1000, 2**15, 1e18


class SteerKeywords(TypedDict, total=False):
    """The keywords of `Experiment.steer`, for editors and type checkers."""

    mode: SteerMode
    site: Site
    positions: Positions
    length: float | None
    tokens: Sequence[int | str] | None
    probe: str | None
    probe_layer: int | None
    run: str | None
    seed: int
    name: str | None
    replace: bool
    device: str | None
    device_map: Literal["auto"] | None
    trust_remote_code: bool


@dataclass(frozen=True, kw_only=True)
class SteerOptions:
    scale: Scales = 1
    generate: int = 0
    mode: SteerMode = "add"
    site: Site = "resid"
    positions: Positions = "all"
    length: float | None = None
    """If given, the direction is first made this long."""
    tokens: Sequence[int | str] | None = None
    probe: str | None = None
    probe_layer: int | None = None
    run: str | None = None
    seed: int = 0
    name: str | None = None
    replace: bool = False
    device: str | None = None
    device_map: Literal["auto"] | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        require_choice("mode", self.mode, SteerMode)
        require_choice("site", self.site, Site)
        for option in ("scale", "positions"):  # An iterator can be read only once.
            object.__setattr__(self, option, _listed(option, getattr(self, option)))
        require_count("generate", self.generate, least=0, most=MAX_GENERATED)
        require_count("seed", self.seed, least=0)
        if self.probe_layer is not None and not isinstance(self.probe_layer, Integral):
            raise UsageError(f"probe_layer must be one layer's number, not {self.probe_layer!r}.")
        if min(self.scales) < 0 and self.mode == "project_out":
            raise UsageError("With project_out, a scale is the share to remove. Give 0 or more.")
        if self.length is not None and self.mode == "project_out":
            raise UsageError("project_out does not depend on the length. Leave out --length.")
        if self.length is not None and not (
            isinstance(self.length, Real) and 0 < self.length <= MAX_LENGTH
        ):
            raise UsageError(
                f"length must be above 0 and at most {MAX_LENGTH}, not {self.length!r}."
            )
        if not isinstance(self.probe, str | None):
            raise UsageError("probe takes the name of a stored probe. Fit one with `fcdb probe`.")
        if self.probe_layer is not None and self.probe is None:
            raise UsageError("--probe-layer goes with --probe.")
        name = self.name
        is_text = isinstance(name, str) and name and name.isprintable()
        if name is not None and (not is_text or name.endswith(RANDOM_SUFFIX)):
            raise UsageError(f"Give a name that is printable, and does not end in {RANDOM_SUFFIX}.")

    @property
    def scales(self) -> list[float]:
        """The scales in order. 0 is always among them, because effects are measured from it."""
        try:
            scales = {0.0, *map(float, _listed("scale", self.scale))}
        except (TypeError, ValueError, OverflowError):
            scales = {math.nan}
        if not all(map(math.isfinite, scales)) or len(scales) > MAX_SCALES:
            raise UsageError(f"scale takes up to {MAX_SCALES:,} finite numbers, as in -4,0,4.")
        return sorted(scales)

    @property
    def position_words(self) -> list[str]:
        return sorted({str(word).strip() for word in _listed("positions", self.positions)})


def _listed(option: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.split(",")
    is_single = not isinstance(value, Iterable) or getattr(value, "ndim", None) == 0
    if not (entries := [value] if is_single else short_list(option, value, MAX_GENERATED)):
        raise UsageError(f"{option} needs at least one value.")
    return entries
