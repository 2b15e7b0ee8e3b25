"""The options of `patch`, `circuit` and `steer`."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fcdb.errors import UsageError, flag
from fcdb.model.edits import listed_words
from fcdb.operation import Doc, Flag
from fcdb.parameters import (
    Condition,
    Device,
    DeviceMap,
    Name,
    PromptRun,
    ReplaceCostly,
    SameModel,
    Save,
    Seed,
    SiteName,
    Tokenizer,
    TokenPair,
    TrustRemoteCode,
)
from fcdb.patching.contrast import MetricName
from fcdb.store.sites import ATTENTION_INPUTS, SITES
from fcdb.validation import Between, short_list

Mode = Literal["swap", "remove"]
DEFAULT_WIDTH = 3
DEFAULT_CHECKED = 5
DRAWN_EDGES = 40
MAX_STEPS, MAX_SIZES, MAX_SAMPLES = 4096, 1000, 1000
# Every site that can be stored can be patched. Sweeps call it by its short name, if it has one.
SWEPT_SITES = {s.short_name or name: s for name, s in SITES.items() if name not in ATTENTION_INPUTS}
# The parts of a head, each with the model's site that is edited. Queries, keys and values are
# patched where they are projected, which also works if the attention function cannot be replaced.
HEAD_PARTS = {
    "q": "query",
    "k": "key",
    "v": "value",
    "pattern": "head_out",  # What the head gives with the source's weights and its own values.
}
_INSIDE_BLOCKS = tuple(name for name, site in SWEPT_SITES.items() if not site.is_between_blocks)
_EVERY_SITE = (*SWEPT_SITES, *HEAD_PARTS)
TRACED_SITES = ("residual", "attn", "mlp")
# The sweeps that take --site, with the sites that each takes.
_SITES = {
    "resample": _INSIDE_BLOCKS,
    "contrast": _EVERY_SITE,
    "attribution": _EVERY_SITE,
    "path": ("head",),
    "zero": _INSIDE_BLOCKS,
    "mean": _INSIDE_BLOCKS,
    "trace": TRACED_SITES,
}
# The options that only some sweeps take.
_OWNERS = {
    "width": ("span", "trace"),
    "direction": ("direction",),
    "mode": ("direction",),
    "site": tuple(_SITES),
    "to": ("path",),
    "check": ("attribution",),
    **dict.fromkeys(("positions", "noise", "samples"), ("trace",)),
}
ONE_WAY = {
    **dict.fromkeys(("zero", "mean"), "It changes one run, and copies from none."),
    "resample": "It copies between the same run of two queries.",
    "trace": "It restores a run's own states after noising it.",
}


def _one_of(*choices: str) -> Callable[[str, Any], str]:
    """Return a check that an option is one of `choices`, which also takes a site's full name."""
    names = {site.name: name for name, site in SWEPT_SITES.items()} | {c: c for c in choices}

    def check(option: str, value: Any) -> str:
        if not isinstance(value, str) or value not in names:
            raise UsageError(
                f"{flag(option)} must be one of {', '.join(choices)}, not {value!r:.80}."
            )
        return names[value]

    return check


SweepName = Annotated[
    str, _one_of(*SWEPT_SITES, "span", "direction", *_SITES), Flag(metavar="SWEEP")
]
SweptSite = Annotated[str, _one_of(*_EVERY_SITE), Flag(metavar="SITE")]


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The options that say how to load an experiment's model again, and on which device."""

    model: SameModel = None
    tokenizer: Tokenizer = None
    device: Device = None
    device_map: DeviceMap = None
    trust_remote_code: TrustRemoteCode = False


@dataclass(frozen=True, kw_only=True)
class ContrastOptions(ModelOptions):
    """The options that choose the source and target runs of a patch, and what is measured."""

    source: Annotated[
        str | None,
        Doc(
            "The run whose activations are copied. The default is that of the study's contrast. "
            "If each query has only one run, this and `target` are the ids of two queries."
        ),
    ] = None
    target: Annotated[
        str | None, Doc("The run that is patched. The default is that of the study's contrast.")
    ] = None
    tokens: TokenPair = None
    readout: Annotated[
        str | None,
        Doc(
            "The token at which the logits are read: last, stem for the last before the answer, or "
            "one of the study's. The default is stem if the runs have answers after different "
            "texts, and otherwise last. For pairs it is answer, or end in the residual sweep."
        ),
    ] = None
    metric: MetricName | None = None


@dataclass(frozen=True, kw_only=True)
class PatchOptions(ContrastOptions):
    """The options of `patch`.

    Parameters
    ----------
    sweep
        What to patch. contrast, attribution and path patch every position, between runs of equal
        length. zero and mean ablate the source run. trace adds noise to some of its embeddings, and
        restores one state at a time. The others patch only the token that is read: span,
        direction, resample, or the name of a site, such as residual, attn, mlp, mlp_act or head.
        The default is contrast, and for pairs also residual, attn and mlp.
    reverse
        Also patch the target into the source. This is on by default for span, direction and the
        sweeps that are named after a site. The other sweeps cannot be reversed.
    width
        For span, and a trace of attn or mlp: the number of blocks that are patched together. The
        default is 3.
    direction
        For the direction sweep: an array, a .npy file, probe:NAME, mean_difference:COLUMN or
        feature:SAE:N. For pairs, also probe (the default) or mean_difference, which tell right
        answers from wrong ones.
    mode
        For the direction sweep: whether to swap or to remove the component. The default is both.
    site
        For resample, contrast, attribution, zero and mean: the only site to patch, such as attn,
        mlp, mlp_act or head. contrast and attribution also take residual, and a head's q, k, v or
        pattern. The stored sites' names work too. trace takes residual, attn or mlp.
    positions
        For trace: the tokens to add noise to, as the name of a span or as positions such as 0:4.
        The default is the span subject.
    noise
        For trace: the noise's standard deviation, in multiples of the embeddings'. The default
        is 3.
    samples
        For trace: the number of draws of noise over which each metric is averaged. The default is
        10. They follow from the experiment's seed.
    to
        For the path sweep: where the paths end. It is logits (the default), or heads' inputs as
        BLOCK.HEAD:INPUT, as in 9.9:q,9.6:q.
    metric
        A metric to store besides the usual ones, which are logit and logit_diff, or kl if the runs
        have no answers. The sweeps contrast, zero and mean also take loss: the mean negative
        log-probability of the source's tokens, up to the readout.
    check
        For the attribution sweep: how many of the largest estimates to patch exactly. The default
        is 5.
    name
        A name for these patches, which the column `variant` has before SOURCE>TARGET. Patches of
        different names are kept apart, and named ones stay out of the summaries of pairs.
    save
        Store the patches. Otherwise all are computed, and are only in the result's `rows`.
    """

    sweep: SweepName | None = None
    reverse: bool | None = None
    width: Annotated[int | None, Between(0)] = None
    direction: Any = None
    mode: Mode | None = None
    site: SweptSite | None = None
    to: str | Sequence[str] | None = None
    check: Annotated[int | None, Between(0)] = None
    positions: Annotated[Any, lambda option, v: v if v is None else listed_words(option, v)] = None
    noise: float | None = None
    samples: Annotated[int | None, Between(1, MAX_SAMPLES)] = None
    name: Name = None
    save: Save = True

    def __post_init__(self) -> None:
        for option, sweeps in _OWNERS.items():
            if getattr(self, option) is not None and self.sweep not in sweeps:
                raise UsageError(f"{flag(option)} goes with the sweep {' or '.join(sweeps)}.")
        if self.noise is not None and not 0 < self.noise < MAX_LENGTH:
            raise UsageError(f"`--noise` must be a positive number, not {self.noise}.")
        if self.reverse and self.sweep in ONE_WAY:
            raise UsageError(
                f"The {self.sweep} sweep has no reverse. {ONE_WAY[self.sweep]} "
                "Leave out `--reverse`."
            )
        if self.site and self.site not in (sites := _SITES[str(self.sweep)]):
            raise UsageError(
                f"The {self.sweep} sweep replaces a part's output. "
                f"Use the site {' or '.join(sites)}."
            )


def _parse_sizes(sizes: str) -> list[int]:
    try:
        return [int(size) for size in sizes.split(",")]
    except ValueError:
        raise UsageError(
            f"`--sizes` takes numbers of edges, as in 50,200, not {sizes!r}."
        ) from None


@dataclass(frozen=True, kw_only=True)
class CircuitOptions(ContrastOptions):
    """The options of `circuit`.

    Parameters
    ----------
    metric
        The measure of behaviour that the circuit should preserve. The default is the study's, or
        else logit_diff; logit if two answers start with the same token; or kl without answers.
    steps
        The number of integration steps, up to 4,096. The default starts at 8, and doubles them,
        up to 512, until the scores sum to the effect.
    sizes
        The numbers of edges in the circuits that are tested. The default is 10, 20, 50 and so on.
    seed
        The seed for choosing the held-out queries and the random circuits.
    """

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


@dataclass(frozen=True, kw_only=True)
class InterveneOptions(ModelOptions):
    """The options of `intervene`.

    Parameters
    ----------
    over
        A SQL condition that selects the tokens whose effects are averaged. The default is every
        predicted token. All tokens' rows are stored either way.
    control
        Also run a matched random control.
    seed
        The seed for drawing the control.
    """

    over: Condition = None
    control: bool = True
    seed: Seed = 0
    save: Save = True
    replace: ReplaceCostly = False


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
        The numbers to multiply the direction by, as in -4,4. Scale 0 is always run too.
    generate
        Also let the model write up to this many tokens under the edit.
    mode
        How a state h is edited. add gives h + scale * direction. project_out removes the share
        `scale` of h's component along the direction.
    site
        The site to edit. It need not be stored.
    positions
        The tokens to edit: all, last (and any that follow), generated, or positions' numbers, or
        the names of spans or segments.
    length
        The norm to give the direction before it is multiplied by `scale`.
    probe
        The name of a stored probe to read under the edit.
    probe_layer
        The layer at which to read `probe`. The default is the probe's last layer.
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
            raise UsageError("project_out does not depend on the length. Leave out `--length`.")
        if self.length is not None and not 0 < self.length <= MAX_LENGTH:
            raise UsageError(
                f"`--length` must be above 0 and at most {MAX_LENGTH}, not {self.length!r}."
            )
        if self.probe_layer is not None and self.probe is None:
            raise UsageError("`--probe-layer` goes with `--probe`.")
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
