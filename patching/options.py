"""The options of `patch`, shared by the API and the command line."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

from fcdb.errors import UsageError

SweepName = Literal["residual", "attn", "mlp", "head", "span", "direction", "resample", "contrast"]
Readout = Literal["answer", "end"]
Mode = Literal["swap", "remove"]
Site = Literal["residual", "attn", "mlp", "head"]
DEFAULT_WIDTH = 3
# The options that only some sweeps take.
_OWNERS = {
    "width": ("span",),
    "direction": ("direction",),
    "mode": ("direction",),
    "site": ("resample", "contrast"),
}
ONE_WAY = {
    "contrast": "For the other way, ingest the set with prompt and contrast_prompt swapped.",
    "resample": "Its source and its target are both correct runs.",
}


class PatchKeywords(TypedDict, total=False):
    """The keywords of `Experiment.patch`, for editors and type checkers."""

    readout: Readout | None
    reverse: bool | None
    width: int | None
    direction: Any
    mode: Mode | None
    site: Site | None
    device: str | None
    device_map: Literal["auto"] | None
    trust_remote_code: bool


@dataclass(frozen=True, kw_only=True)
class PatchOptions:
    sweep: SweepName | None = None
    readout: Readout | None = None
    reverse: bool | None = None
    """If not given, the sweeps between forced runs go both ways, and the others one way."""
    width: int | None = None
    direction: Any = None
    """`probe`, `mean_difference`, an array, or the path of a .npy file."""
    mode: Mode | None = None
    site: Site | None = None
    device: str | None = None
    device_map: Literal["auto"] | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        kinds = {"sweep": SweepName, "readout": Readout, "mode": Mode, "site": Site}
        for option, kind in kinds.items():
            if (value := getattr(self, option)) not in (None, *get_args(kind)):
                choices = ", ".join(get_args(kind))
                raise UsageError(f"{option} must be one of {choices}, not {value!r}.")
        for option, sweeps in _OWNERS.items():
            if getattr(self, option) is not None and self.sweep not in sweeps:
                raise UsageError(f"--{option} goes with --sweep {' or '.join(sweeps)}.")
        if self.reverse and self.sweep in ONE_WAY:
            raise UsageError(
                f"The {self.sweep} sweep has no reverse. {ONE_WAY[self.sweep]} Leave out --reverse."
            )
        if self.sweep == "resample" and self.site == "residual":
            raise UsageError("resample replaces a contribution. Use --site attn, mlp or head.")
