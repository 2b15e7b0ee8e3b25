"""The options of `steer`, shared by the API and the command line."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fcdb.errors import UsageError
from fcdb.parameters import Name, PromptRun, ReplaceCostly, Save, Seed, SiteName, TokenPair
from fcdb.patching.options import ModelOptions
from fcdb.validation import Between, short_list

SteerMode = Literal["add", "project_out"]
# A number, some numbers, or a text such as "-4,0,4".
Scales = float | str | Iterable[float]
# `all`, `last`, `generated`, a position, or the name of a span or a segment; or several of those.
Positions = int | str | Iterable[int | str]
RANDOM_SUFFIX = "-random"
MAX_SCALES, MAX_GENERATED, MAX_LENGTH = 1000, 2**15, 1e18


@dataclass(frozen=True, kw_only=True)
class SteerOptions(ModelOptions):
    """The options of `steer`.

    Parameters
    ----------
    scale
        The factors of the direction, as in -4,4. Scale 0 is always run too.
    generate
        Also let the model write up to this many tokens under the edit.
    mode
        add gives h + scale * direction. project_out removes the share `scale` of h's component
        along the direction.
    site
        The site to edit. It need not be stored.
    positions
        The tokens to edit: all, last (and any that follow), generated, or positions' numbers, or
        the names of spans or segments.
    length
        First rescale the direction to this length.
    probe
        The name of a stored probe to read under the edit.
    probe_layer
        The layer at which to read that probe. The default is its last.
    seed
        The seed of the random control direction.
    name
        The edit's name. The default is the direction's, with a digest of the settings.
    """

    scale: Scales = 1
    generate: Annotated[int, Between(0, MAX_GENERATED)] = 0
    mode: SteerMode = "add"
    site: SiteName = "resid"
    positions: Positions = "all"
    length: float | None = None
    tokens: TokenPair = None
    probe: str | None = None
    probe_layer: int | None = None
    run: PromptRun = None
    seed: Seed = 0
    name: Name = None
    save: Save = True
    replace: ReplaceCostly = False

    def __post_init__(self) -> None:
        for option in ("scale", "positions"):  # An iterator can be read only once.
            object.__setattr__(self, option, _listed(option, getattr(self, option)))
        if min(self.scales) < 0 and self.mode == "project_out":
            raise UsageError("With project_out, a scale is the share to remove. Give 0 or more.")
        if self.length is not None and self.mode == "project_out":
            raise UsageError("project_out does not depend on the length. Leave out --length.")
        if self.length is not None and not 0 < self.length <= MAX_LENGTH:
            raise UsageError(
                f"length must be above 0 and at most {MAX_LENGTH}, not {self.length!r}."
            )
        if self.probe_layer is not None and self.probe is None:
            raise UsageError("--probe-layer goes with --probe.")
        if self.name is not None and self.name.endswith(RANDOM_SUFFIX):
            raise UsageError(f"Give a name that does not end in {RANDOM_SUFFIX}.")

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
