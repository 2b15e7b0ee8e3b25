"""Which sweeps to run, on which queries, and what each of them replaces."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple, get_args

import pandas as pd

from fcdb.errors import UsageError
from fcdb.model.edits import MAX_AVERAGED
from fcdb.patching.contrast import Contrast, PatchSetup
from fcdb.patching.options import (
    DEFAULT_WIDTH,
    HEAD_PARTS,
    ONE_WAY,
    SWEPT_SITES,
    TRACED_SITES,
    Mode,
    PatchOptions,
)
from fcdb.patching.setup import lengths_by_run
from fcdb.store.manifest import Shape

RANDOM = "random"
# What a sweep calls each of the model's sites.
MODEL_SITES = {name: site.name for name, site in SWEPT_SITES.items()} | HEAD_PARTS
# The sites of a sweep that is given none.
WHOLE_SITES = ("residual", "attn", "mlp", "head")
# A sweep is stored as FAMILY_SITE in these families. `checked` has the exact patches of the
# largest estimates.
BETWEEN_PROMPTS = ("contrast", "attribution", "checked", "path")
ABLATIONS, TRACE = ("zero", "mean"), "trace"
# The defaults of a trace, which are those of Meng et al. (2022).
TRACED_SPAN, TRACE_NOISE, TRACE_SAMPLES = "subject", 3.0, 10
LOGITS = "logits"
_OTHER_WAY = "For the other way, swap `--source` and `--target`."


def family_of(sweep: str) -> str:
    """Return a sweep's name without its site, such as contrast for contrast_head."""
    return sweep if sweep in SWEPT_SITES else sweep.partition("_")[0]


def site_of(sweep: str) -> str:
    """Return the site that follows the family in a sweep's name, or "" if none does."""
    return sweep.removeprefix(family_of(sweep)).removeprefix("_")


def commonest_length_ids(rows: pd.DataFrame) -> "pd.Index[str]":
    """Return the ids of the queries of the commonest length, in one sweep's rows of `patching`.

    Only these can be averaged by position, because a position holds different words in prompts of
    different lengths. A tie goes to the greater length. If the rows have no positions, every query
    is returned.
    """
    last = rows["position"].fillna(0).groupby(rows["query_id"]).max()
    return last.index[last == last.mode().max()]


class Receiver(NamedTuple):
    """The input of an attention head at which a patched path ends. `site` is q, k or v."""

    block: int
    head: int
    site: str

    def __str__(self) -> str:
        return f"{self.block}.{self.head}:{self.site}"


class Noising(NamedTuple):
    """How a trace corrupts a run. `size` is in multiples of the embeddings' standard deviation."""

    positions: tuple[str, ...]
    size: float
    n_samples: int
    seed: int


@dataclass(frozen=True)
class Sweep:
    """The specification of one kind of patch, which is made at each layer, head or position.

    `sweep` is its name in the table `patching`. `contrast` gives the source and target runs, and
    `reverse` swaps them. `sites` are patched together, in `width` consecutive blocks. `direction`
    and `mode` apply only to the direction sweep.
    """

    sweep: str
    detail: str
    """What distinguishes sweeps of the same name, such as a site or a width."""
    contrast: Contrast
    reverse: bool = False
    sites: tuple[str, ...] = ("residual",)
    width: int = 1
    direction: str | None = None
    mode: str | None = None
    receivers: tuple[Receiver, ...] = ()
    """Where a path sweep's paths end. If this is empty, they end at the logits."""
    noising: Noising | None = None
    """Set only in a trace."""

    @cached_property
    def variant(self) -> str:
        return self.contrast.variant(self.detail)

    @property
    def readout(self) -> str:
        return str(self.contrast.readout)

    @property
    def key(self) -> tuple[str, str, str, bool]:
        """The values that identify this sweep's rows in the table `patching`."""
        return self.sweep, self.variant, self.readout, self.reverse

    @property
    def family(self) -> str:
        return family_of(self.sweep)

    @property
    def is_contrast(self) -> bool:
        """Whether the sweep patches every position, between runs of equal length."""
        return self.family in BETWEEN_PROMPTS

    @property
    def is_ablation(self) -> bool:
        return self.family in ABLATIONS

    @property
    def has_heads(self) -> bool:
        return self.sites[0] in HEAD_PARTS or SWEPT_SITES[self.sites[0]].has_heads

    @property
    def needed_sites(self) -> set[str]:
        """The model's sites that the sweep reads or edits."""
        inputs = "qkv" if self.sites == ("pattern",) else [r.site for r in self.receivers]
        return {MODEL_SITES[site] for site in (*self.sites, *inputs)}

    @property
    def metrics(self) -> tuple[str, ...]:
        """The metrics that the sweep always stores. Estimates have one, as each costs a pass."""
        is_estimate = self.family in ("attribution", "checked")
        return self.contrast.metrics[-1:] if is_estimate else self.contrast.metrics

    @property
    def runs(self) -> tuple[str, str]:
        """The names of the source and target runs. In a resample, the source is another query's."""
        if self.is_ablation or self.sweep == "resample":
            return self.contrast.source, self.contrast.source
        source, target = self.contrast.runs
        return (target, source) if self.reverse else (source, target)

    def __str__(self) -> str:
        is_of_prompts = self.is_contrast or self.is_ablation or self.noising
        words = (self.sweep, self.variant, "" if is_of_prompts else f"at {self.readout}")
        name = " ".join(filter(None, words))
        return f"{name}, reversed" if self.reverse else name


class Cell(NamedTuple):
    """The layer, head and position of one patch.

    A head of None means that the site is not split by head, and a position of None means all
    positions.
    """

    layer: int
    head: int | None
    position: int | None


class Task(NamedTuple):
    """One sweep on one query, with the `metrics` to store. It is the unit of work in patching.

    The source run belongs to the query `donor`, which differs from `query_id` only in a resample.
    """

    sweep: Sweep
    query_id: str
    donor: str
    metrics: tuple[str, ...]
    only: tuple[Cell, ...] = ()
    """The cells to patch. If this is empty, all of the sweep's cells are patched."""

    @property
    def run_keys(self) -> tuple[tuple[str, str, str], ...]:
        """The query, run and readout of the source and of the target."""
        owners = zip((self.donor, self.query_id), self.sweep.runs, strict=True)
        return tuple((query_id, run, self.sweep.readout) for query_id, run in owners)

    @property
    def has_source(self) -> bool:
        """Whether the source is another run of the same query, so that recovery is defined."""
        return self.donor == self.query_id and not self.sweep.is_ablation

    def cells(self, shape: Shape, n_tokens: int) -> list[Cell]:
        """Return the cells to patch, in a target run with `n_tokens` up to its readout."""
        sweep = self.sweep
        if self.only:
            return list(self.only)
        positions: Sequence[int | None] = [n_tokens - 1]
        if sweep.is_ablation or (sweep.is_contrast and sweep.has_heads):
            positions = [None]
        elif sweep.is_contrast or sweep.noising:
            positions = range(n_tokens)
        layers: Sequence[int] = range(shape.n_layers - sweep.width + 1)
        heads: Sequence[int | None] = [None]
        if sweep.has_heads:
            layers, heads = shape.attention_blocks, range(shape.n_heads)
        return [Cell(*cell) for cell in product(layers, heads, positions)]


def choose_sweeps(
    setup: PatchSetup,
    runs: pd.DataFrame,
    options: PatchOptions,
    direction: str,
    say: Callable[[str], None],
) -> dict[Sweep, list[str]]:
    """Return the sweeps that the options ask for, each with the ids of its queries among `runs`.

    `direction` names the direction for a direction sweep. `say` prints notes for the user.
    """
    if options.reverse and options.sweep in BETWEEN_PROMPTS:
        raise UsageError(f"The {options.sweep} sweep has no reverse. {_OTHER_WAY}")
    chosen: dict[Sweep, list[str]] = {}
    for name in [options.sweep] if options.sweep else setup.default_sweeps:
        is_by_position = name in (*BETWEEN_PROMPTS, *ABLATIONS, TRACE)
        contrast = setup.by_position if is_by_position else setup.at_readout
        if "loss" in (options.metric, contrast.metric) and name not in ("contrast", *ABLATIONS):
            raise UsageError(
                f"The {name} sweep is measured at one token, and loss needs all of them. Use the "
                "sweep contrast, zero or mean, or `--metric kl`."
            )
        ids = sorted(runs["query_id"].unique())
        if name in BETWEEN_PROMPTS:
            is_required = len(setup.default_sweeps) == 1 or bool(options.sweep)
            ids = aligned_ids(runs, contrast, say, setup.if_no_target if is_required else None)
            if ids and options.reverse:
                say(f"`--reverse` does not apply to the contrast sweep. {_OTHER_WAY}")
        elif options.readout and not is_by_position:
            contrast = replace(contrast, readout=options.readout)
        elif name == "residual" and setup.residual_readout:
            longer = ids_beyond_readout(runs, contrast, setup.residual_readout)
            if longer or not options.sweep:
                contrast, ids = replace(contrast, readout=setup.residual_readout), longer
        for sweep in _variants(name, contrast, setup, options, direction) if ids else ():
            chosen[sweep] = ids
            if options.reverse is not False and name not in (*ONE_WAY, *BETWEEN_PROMPTS):
                chosen[replace(sweep, reverse=True)] = ids
    for sweep in [sweep for sweep in chosen if sweep.is_contrast and not sweep.has_heads][:1]:
        n_tokens = lengths_by_run(runs, sweep.readout).loc[chosen[sweep], sweep.contrast.source]
        if n_tokens.nunique() > 1:
            say(
                f"These prompts have {n_tokens.min():.0f} to {n_tokens.max():.0f} tokens. A mean "
                "over them at one position mixes different words, so the summaries by position "
                "cover only the commonest length. Every query's own rows are in patching."
            )
    return chosen


def ids_beyond_readout(runs: pd.DataFrame, contrast: Contrast, later: str) -> list[str]:
    """Return the ids of the queries in which the readout `later` follows the contrast's readout.

    It is enough that it does so in one of the contrast's two runs.
    """
    own = runs[runs["run"].isin(contrast.runs)]
    is_later = lengths_by_run(own, later) > lengths_by_run(own, str(contrast.readout))
    return list(is_later.index[is_later.any(axis=1)])


def _variants(
    name: str, contrast: Contrast, setup: PatchSetup, options: PatchOptions, direction: str
) -> list[Sweep]:
    """Return the sweeps that the sweep `name` expands to, such as one for each site.

    `direction` names the direction to patch, and is used only by the direction sweep.
    """
    shape = setup.selection.folder.manifest.shape
    if name == "path":
        receivers = _receivers(options.to, shape)
        detail = ",".join(map(str, receivers)) or LOGITS
        return [Sweep("path_head", detail, contrast, sites=("head",), receivers=receivers)]
    if name in (*BETWEEN_PROMPTS, *ABLATIONS):
        usual = WHOLE_SITES[1:] if name in ABLATIONS else WHOLE_SITES
        sites = [options.site] if options.site else list(usual)
        n_averaged = min(len(setup.selection.queries), MAX_AVERAGED)
        detail = f"over_{n_averaged}" if name == "mean" else ""
        return [Sweep(f"{name}_{site}", detail, contrast, sites=(site,)) for site in sites]
    if name == "resample":
        sites = [options.site] if options.site else ["attn", "mlp"]
        return [Sweep(name, site, contrast, sites=(site,)) for site in sites]
    width = min(DEFAULT_WIDTH, shape.n_layers) if options.width is None else options.width
    if not 1 <= width <= shape.n_layers:
        raise UsageError(f"`--width` must be from 1 to the model's {shape.n_layers} blocks.")
    if name == "span":
        return [Sweep(name, f"width_{width}", contrast, sites=("attn", "mlp"), width=width)]
    if name == TRACE:
        return _traces(contrast, options, width, setup.selection.folder.manifest.settings.seed)
    if name == "direction":
        return [
            Sweep(name, f"{kind}_{mode}", contrast, direction=kind, mode=mode)
            for kind in dict.fromkeys((direction, RANDOM))
            for mode in ([options.mode] if options.mode else get_args(Mode))
        ]
    return [Sweep(name, "", contrast, sites=(name,))]


def _traces(contrast: Contrast, options: PatchOptions, width: int, seed: int) -> list[Sweep]:
    """Return a trace of the contrast's source run for each site that the options ask for."""
    positions = options.positions or (TRACED_SPAN,)
    noising = Noising(
        positions, options.noise or TRACE_NOISE, options.samples or TRACE_SAMPLES, seed
    )
    # With a label that is not "", the rows name their run, and stay out of a study's summaries.
    alone = replace(contrast, target=contrast.source, label=contrast.label or None)
    detail = f"{','.join(positions)} noise_{noising.size:g} samples_{noising.n_samples}"
    sweeps = []
    for site in [options.site] if options.site else TRACED_SITES:
        blocks, own = (1, detail) if site == "residual" else (width, f"{detail} width_{width}")
        sweeps.append(
            Sweep(f"{TRACE}_{site}", own, alone, sites=(site,), width=blocks, noising=noising)
        )
    return sweeps


def _receivers(to: str | Sequence[str] | None, shape: Shape) -> tuple[Receiver, ...]:
    """Parse the option `to`, as in "9.9:q,8.6:v", and sort it so that its order is irrelevant."""
    listed = to if isinstance(to, list | tuple) else [to]
    names = [name.strip() for name in ",".join(map(str, listed)).split(",")]
    if to is None or names == [LOGITS]:
        return ()
    receivers = set()
    for name in names:
        if not (match := re.fullmatch(r"([0-9]{1,4})\.([0-9]{1,4}):([qkv])", name)):
            raise UsageError(
                f"`--to` takes logits alone, or heads' inputs such as 9.9:q,8.6:v, not {name!r}."
            )
        receiver = Receiver(int(match[1]), int(match[2]), match[3])
        if receiver.block not in shape.attention_blocks or receiver.head >= shape.n_heads:
            blocks = ", ".join(map(str, shape.attention_blocks))
            raise UsageError(
                f"There is no head {name}. This model has heads 0 to {shape.n_heads - 1} "
                f"in each of the blocks {blocks}."
            )
        receivers.add(receiver)
    if max(receivers).block == shape.attention_blocks[0]:
        raise UsageError(f"No head comes before {max(receivers)}. Give `--to` a later block's.")
    return tuple(sorted(receivers))


def aligned_ids(
    runs: pd.DataFrame, contrast: Contrast, say: Callable[[str], None], if_no_target: str | None
) -> list[str]:
    """Return the queries whose source and target have equally many tokens up to the readout.

    The other queries are reported through `say`. If none qualifies, raise UsageError, unless
    `if_no_target` is None. That is the error's message for when no query has both runs.
    """
    lengths = lengths_by_run(runs, str(contrast.readout)).reindex(columns=contrast.runs).dropna()
    source, target = contrast.runs
    if lengths.empty and if_no_target:
        raise UsageError(if_no_target)
    unequal = lengths[lengths[source] != lengths[target]]
    if len(unequal):
        shown = unequal.head(10).iterrows()
        examples = ", ".join(f"{id} ({n[source]:.0f} and {n[target]:.0f})" for id, n in shown)
        message = (
            f"{len(unequal):,} of {len(lengths):,} queries cannot be patched by position, because "
            f"their runs {source} and {target} differ in token length: {examples}. Reword them to "
            "match."
        )
        if if_no_target and len(unequal) == len(lengths):
            raise UsageError(message)
        say(message)
    return list(lengths.index.difference(unequal.index))
