"""The options of `patch` and `circuit`, shared by the API and the command line."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

from fcdb.errors import UsageError
from fcdb.keywords import require_count
from fcdb.model.options import require_choice

SweepName = Literal[
    "residual",
    "attn",
    "mlp",
    "head",
    "span",
    "direction",
    "resample",
    "contrast",
    "attribution",
    "path",
    "zero",
    "mean",
]
Readout = Literal["answer", "end"]
Mode = Literal["swap", "remove"]
Site = Literal["residual", "attn", "mlp", "head", "q", "k", "v", "pattern"]
MetricName = Literal["logit", "logit_diff", "logprob", "kl"]
DEFAULT_WIDTH = 3
DEFAULT_CHECKED = 5
DRAWN_EDGES = 40
MAX_STEPS, MAX_SIZES = 4096, 1000
_CONTRIBUTIONS = ("attn", "mlp", "head")
# The sweeps that take --site, with the sites that each takes.
_SITES = {
    "resample": _CONTRIBUTIONS,
    "contrast": get_args(Site),
    "attribution": get_args(Site),
    "path": ("head",),
    "zero": _CONTRIBUTIONS,
    "mean": _CONTRIBUTIONS,
}
# The options that only some sweeps take.
_OWNERS = {
    "width": ("span",),
    "direction": ("direction",),
    "mode": ("direction",),
    "site": tuple(_SITES),
    "to": ("path",),
    "check": ("attribution",),
}
ONE_WAY = {
    **dict.fromkeys(
        ("contrast", "attribution", "path"),
        "For the other way, ingest the set with prompt and contrast_prompt swapped.",
    ),
    **dict.fromkeys(("zero", "mean"), "It changes the prompt's own run."),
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
    to: str | Sequence[str] | None
    metric: MetricName | None
    check: int | None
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
    to: str | Sequence[str] | None = None
    """Where paths lead: `logits`, or heads' inputs such as `9.9:q,9.6:q`."""
    metric: MetricName | None = None
    """One to store besides the sweep's usual ones."""
    check: int | None = None
    """How many of the largest estimates to patch exactly."""
    device: str | None = None
    device_map: Literal["auto"] | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        kinds = {"sweep": SweepName, "readout": Readout, "mode": Mode, "site": Site}
        for option, kind in (kinds | {"metric": MetricName}).items():
            if (value := getattr(self, option)) is not None:
                require_choice(option, value, kind)
        for option, count in (("check", self.check), ("width", self.width)):
            if count is not None:
                require_count(option, count, least=0)
        for option, sweeps in _OWNERS.items():
            if getattr(self, option) is not None and self.sweep not in sweeps:
                raise UsageError(f"--{option} goes with --sweep {' or '.join(sweeps)}.")
        if self.reverse and self.sweep in ONE_WAY:
            raise UsageError(
                f"The {self.sweep} sweep has no reverse. {ONE_WAY[self.sweep]} Leave out --reverse."
            )
        if self.readout == "end" and self.sweep in ("attribution", "path", "zero", "mean"):
            raise UsageError(
                f"The {self.sweep} sweep reads at the prompt's last token. Leave out --readout."
            )
        if self.site and self.site not in (sites := _SITES[str(self.sweep)]):
            raise UsageError(
                f"The {self.sweep} sweep replaces a part's output. Use --site {' or '.join(sites)}."
            )


class CircuitKeywords(TypedDict, total=False):
    """The keywords of `Experiment.circuit`, for editors and type checkers."""

    metric: MetricName
    steps: int | None
    sizes: Sequence[int] | None
    seed: int
    device: str | None
    device_map: Literal["auto"] | None
    trust_remote_code: bool


@dataclass(frozen=True, kw_only=True)
class CircuitOptions:
    metric: MetricName = "logit_diff"
    steps: int | None = None
    """Of the integral. If not given, they are doubled until the scores sum to the effect."""
    sizes: Sequence[int] | None = None
    """The numbers of edges in the circuits that are tried."""
    seed: int = 0
    device: str | None = None
    device_map: Literal["auto"] | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        require_choice("metric", self.metric, MetricName)
        require_count("seed", self.seed, least=0)
        if self.steps is not None:
            require_count("steps", self.steps, most=MAX_STEPS)
        sizes = () if self.sizes is None else self.sizes
        is_list = isinstance(sizes, list | tuple | range) or getattr(sizes, "ndim", None) == 1
        if not is_list or len(sizes[: MAX_SIZES + 1]) > MAX_SIZES:
            raise UsageError(
                f"sizes must be a list of up to {MAX_SIZES:,} numbers of edges, not {sizes!r:.80}."
            )
        for size in sizes:
            require_count("size", size, least=0)
