"""The options of `patch` and `circuit`, shared by the API and the command line."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from fcdb.errors import UsageError
from fcdb.operation import Flag
from fcdb.parameters import (
    Device,
    DeviceMap,
    Name,
    ReplaceCostly,
    SameModel,
    Save,
    Seed,
    Tokenizer,
    TrustRemoteCode,
)
from fcdb.store.sites import SITES
from fcdb.validation import Between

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


def short_name(option: str, site: Any) -> Any:
    return SITES[site].short_name or site if isinstance(site, str) and site in SITES else site


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The options of every operation that returns to an experiment's model."""

    model: SameModel = None
    tokenizer: Tokenizer = None
    device: Device = None
    device_map: DeviceMap = None
    trust_remote_code: TrustRemoteCode = False


@dataclass(frozen=True, kw_only=True)
class PatchOptions(ModelOptions):
    """The options of `patch`.

    Parameters
    ----------
    sweep
        What to patch. The default is residual, attn, mlp and contrast, where they apply.
    readout
        The token at which the logits are read. The default is end for the residual sweep, and
        answer for the others.
    reverse
        Also patch the incorrect run into the correct one. The default is to, where that applies.
    width
        For the span sweep: the number of blocks that are patched together. The default is 3.
    direction
        For the direction sweep: probe (the default), mean_difference, an array or a .npy file.
    mode
        For the direction sweep: whether to swap or to remove the component. The default is both.
    site
        For resample, contrast, attribution, zero and mean: the only site to patch. It is residual,
        attn, mlp or head, or a head's q, k, v or pattern. The stored sites' names work too.
    to
        For the path sweep: logits (the default), or heads' inputs, as in 9.9:q,9.6:q.
    metric
        A metric to store besides the sweep's usual ones.
    check
        For the attribution sweep: how many of the largest estimates to patch exactly. The default
        is 5.
    """

    sweep: SweepName | None = None
    readout: Readout | None = None
    reverse: bool | None = None
    width: Annotated[int | None, Between(0)] = None
    direction: Any = None
    mode: Mode | None = None
    site: Annotated[Site | None, short_name, Flag(kind=str, metavar="SITE")] = None
    to: str | Sequence[str] | None = None
    metric: MetricName | None = None
    check: Annotated[int | None, Between(0)] = None

    def __post_init__(self) -> None:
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


def _parse_sizes(sizes: str) -> list[int]:
    try:
        return [int(size) for size in sizes.split(",")]
    except ValueError:
        raise UsageError(f"--sizes takes numbers of edges, as in 50,200, not {sizes!r}.") from None


@dataclass(frozen=True, kw_only=True)
class CircuitOptions(ModelOptions):
    """The options of `circuit`.

    Parameters
    ----------
    metric
        The measure of behaviour that the circuit should preserve.
    steps
        The number of integration steps. The default doubles them until the scores sum to the
        effect.
    sizes
        The numbers of edges in the circuits that are tested. The default is 10, 20, 50 and so on.
    seed
        The seed for choosing the held-out queries and the random circuits.
    """

    metric: MetricName = "logit_diff"
    steps: Annotated[int | None, Between(1, MAX_STEPS)] = None
    sizes: Annotated[Sequence[int] | None, Flag(metavar="N,...", parse=_parse_sizes)] = None
    seed: Seed = 0
    name: Name = None
    save: Save = True
    replace: ReplaceCostly = False

    def __post_init__(self) -> None:
        sizes = () if self.sizes is None else self.sizes
        is_list = isinstance(sizes, list | tuple | range) or getattr(sizes, "ndim", None) == 1
        if not is_list or len(sizes[: MAX_SIZES + 1]) > MAX_SIZES:
            raise UsageError(
                f"sizes must be a list of up to {MAX_SIZES:,} numbers of edges, not {sizes!r:.80}."
            )
        for size in sizes:
            Between(0)("sizes", size)
