"""Which sweeps to run, on which queries, and what each of them replaces."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, get_args

import pandas as pd

from fcdb.errors import UsageError
from fcdb.patching.options import DEFAULT_WIDTH, ONE_WAY, Mode, PatchOptions
from fcdb.store.manifest import Shape

RANDOM = "random"
# What a sweep calls each of the model's sites.
MODEL_SITES = {
    "residual": "resid",
    "attn": "attn_out",
    "mlp": "mlp_out",
    "head": "head_out",
    "q": "query",
    "k": "key",
    "v": "value",
    "pattern": "head_out",  # What the head gives with the source's weights and its own values.
}
WHOLE_SITES = ("residual", "attn", "mlp", "head")
# A sweep is stored as FAMILY_SITE in these families. `checked` has the exact patches of the
# largest estimates.
BETWEEN_PROMPTS = ("contrast", "attribution", "checked", "path")
ABLATIONS = ("zero", "mean")
# A mean ablation takes its means from this many of the first queries.
MAX_AVERAGED = 256
LOGITS = "logits"


def family_of(sweep: str) -> str:
    return sweep.partition("_")[0]


def is_of_study(sweep: str) -> bool:
    """Return whether the paper's study counts a sweep. The others serve to find circuits."""
    family, _, site = sweep.partition("_")
    return not site or (family == "contrast" and site in WHOLE_SITES)


def commonest_length_ids(rows: pd.DataFrame) -> "pd.Index[str]":
    """Return the queries that can be averaged at each cell, given one sweep's rows of `patching`.

    A position holds different words in prompts of different lengths. So of a sweep by position,
    only the prompts of the commonest length count, and the longer ones in a tie.
    """
    last = rows["position"].fillna(0).groupby(rows["query_id"]).max()
    return last.index[last == last.mode().max()]


class Receiver(NamedTuple):
    """A head's query, key or value, at which a path ends."""

    block: int
    head: int
    site: str

    def __str__(self) -> str:
        return f"{self.block}.{self.head}:{self.site}"


@dataclass(frozen=True)
class Sweep:
    """The first four fields name its rows in `patching`."""

    sweep: str
    variant: str
    readout: str
    reverse: bool = False
    sites: tuple[str, ...] = ("residual",)
    width: int = 1
    direction: str | None = None
    mode: str | None = None
    receivers: tuple[Receiver, ...] = ()
    """A path with none leads to the logits."""

    @property
    def key(self) -> tuple[str, str, str, bool]:
        return self.sweep, self.variant, self.readout, self.reverse

    @property
    def family(self) -> str:
        return family_of(self.sweep)

    @property
    def is_contrast(self) -> bool:
        """Whether it patches each prompt into its contrast prompt."""
        return self.family in BETWEEN_PROMPTS

    @property
    def is_ablation(self) -> bool:
        return self.family in ABLATIONS

    @property
    def has_heads(self) -> bool:
        return self.sites[0] not in ("residual", "attn", "mlp")

    @property
    def needed_sites(self) -> set[str]:
        """The model's sites that it reads or edits."""
        inputs = "qkv" if self.sites == ("pattern",) else [r.site for r in self.receivers]
        return {MODEL_SITES[site] for site in (*self.sites, *inputs)}

    @property
    def metrics(self) -> tuple[str, ...]:
        """Those that it always stores. Each estimated one takes a backward pass of its own."""
        is_estimate = self.family in ("attribution", "checked")
        return ("logit_diff",) if is_estimate else ("logit", "logit_diff")

    @property
    def runs(self) -> tuple[str, str]:
        """The source and the target. A resample's source belongs to another query."""
        if self.is_contrast:
            return "query", "contrast"
        if self.is_ablation:
            return "query", "query"
        if self.sweep == "resample":
            return "correct", "correct"
        return ("incorrect", "correct") if self.reverse else ("correct", "incorrect")

    def __str__(self) -> str:
        is_of_prompts = self.is_contrast or self.is_ablation
        words = (self.sweep, self.variant, "" if is_of_prompts else f"at {self.readout}")
        return " ".join(filter(None, words)) + ", reversed" * self.reverse


class Cell(NamedTuple):
    """One patch. Without a position, it covers all of them."""

    layer: int
    head: int | None
    position: int | None


class Task(NamedTuple):
    """One sweep on one query. The source is a run of `donor`: another query only in a resample."""

    sweep: Sweep
    query_id: str
    donor: str
    metrics: tuple[str, ...]
    only: tuple[Cell, ...] = ()
    """Its patches, if it is not to make all of the sweep's."""

    @property
    def ends(self) -> tuple[tuple[str, str, str], ...]:
        """The query, run and readout of the source and of the target."""
        owners = zip((self.donor, self.query_id), self.sweep.runs, strict=True)
        return tuple((query_id, run, self.sweep.readout) for query_id, run in owners)

    @property
    def has_source(self) -> bool:
        """Whether the source is a run of the same query, and so a value to recover."""
        return self.donor == self.query_id and not self.sweep.is_ablation

    def cells(self, shape: Shape, n_tokens: int) -> list[Cell]:
        """Return its patches, for a target run with `n_tokens` up to its read position."""
        sweep = self.sweep
        if self.only:
            return list(self.only)
        positions: Sequence[int | None] = [n_tokens - 1]
        if sweep.is_ablation or (sweep.is_contrast and sweep.has_heads):
            positions = [None]
        elif sweep.is_contrast:
            positions = range(n_tokens)
        layers: Sequence[int] = range(shape.n_layers - sweep.width + 1)
        heads: Sequence[int | None] = [None]
        if sweep.has_heads:
            layers, heads = shape.attention_blocks, range(shape.n_heads)
        return [Cell(*cell) for cell in product(layers, heads, positions)]


def choose_sweeps(
    options: PatchOptions,
    runs: pd.DataFrame,
    shape: Shape,
    direction: str,
    say: Callable[[str], None],
    *,
    traces_by_default: bool = True,
    n_stored: int = 0,
) -> dict[Sweep, list[str]]:
    """The sweeps that the options ask for, each with the ids of the queries that it applies to."""
    lengths = runs.pivot(index="query_id", columns="run", values="n_tokens")
    everyone = lengths.index.tolist()
    forced = lengths[["correct", "incorrect"]].max(axis=1)
    long_answers = lengths.index[forced > lengths["query"] + 1].tolist()
    names = [options.sweep] if options.sweep else ["residual", "attn", "mlp", "contrast"]
    if not options.sweep and not traces_by_default:
        names.remove("contrast")
        say("Tracing these long prompts takes hours on a CPU. To do it, use --sweep contrast.")
    if options.sweep in MODEL_SITES and (lengths["query"] == lengths.get("contrast")).any():
        say(
            "This sweep patches between the forced answers. To patch each prompt into its "
            f"contrast_prompt instead, use --sweep contrast --site {options.sweep}."
        )
    chosen: dict[Sweep, list[str]] = {}
    for name in names:
        readout, ids = options.readout or "answer", everyone
        if name == "residual" and not options.readout and (long_answers or not options.sweep):
            readout, ids = "end", long_answers
        if name in BETWEEN_PROMPTS:
            ids = aligned_ids(lengths, required=bool(options.sweep), say=say)
            if ids and options.reverse:
                say(f"--reverse does not apply to the contrast sweep. {ONE_WAY[name]}")
        for sweep in _variants(name, readout, options, shape, direction, n_stored) if ids else ():
            chosen[sweep] = ids
            if options.reverse is not False and name not in ONE_WAY:
                chosen[replace(sweep, reverse=True)] = ids
    traced = next((ids for s, ids in chosen.items() if s.is_contrast and not s.has_heads), [])
    if (n_tokens := lengths["query"][traced]).nunique() > 1:
        say(
            f"These prompts have {n_tokens.min():.0f} to {n_tokens.max():.0f} tokens. A mean over "
            "them at one position mixes different words, so the summaries by position cover only "
            "the commonest length. Every query's own rows are in patching."
        )
    return chosen


def _variants(
    name: str, readout: str, options: PatchOptions, shape: Shape, direction: str, n_stored: int
) -> list[Sweep]:
    if name == "path":
        variant, receivers = path_variant(options.to, shape), _receivers(options.to, shape)
        return [Sweep("path_head", variant, "answer", sites=("head",), receivers=receivers)]
    if name in (*BETWEEN_PROMPTS, *ABLATIONS):
        usual = WHOLE_SITES[1:] if name in ABLATIONS else WHOLE_SITES
        sites = [options.site] if options.site else list(usual)
        variant = f"over_{min(n_stored, MAX_AVERAGED)}" if name == "mean" else ""
        return [Sweep(f"{name}_{site}", variant, "answer", sites=(site,)) for site in sites]
    if name == "resample":
        sites = [options.site] if options.site else ["attn", "mlp"]
        return [Sweep(name, site, readout, sites=(site,)) for site in sites]
    if name == "span":
        width = min(DEFAULT_WIDTH, shape.n_layers) if options.width is None else options.width
        if not 1 <= width <= shape.n_layers:
            raise UsageError(f"--width must be from 1 to the model's {shape.n_layers} blocks.")
        return [Sweep(name, f"width_{width}", readout, sites=("attn", "mlp"), width=width)]
    if name == "direction":
        return [
            Sweep(name, f"{kind}_{mode}", readout, direction=kind, mode=mode)
            for kind in dict.fromkeys((direction, RANDOM))
            for mode in ([options.mode] if options.mode else get_args(Mode))
        ]
    return [Sweep(name, "", readout, sites=(name,))]


def path_variant(to: str | Sequence[str] | None, shape: Shape) -> str:
    """Return a path's `variant`: its receivers in order, so that one set of them has one name."""
    return ",".join(map(str, _receivers(to, shape))) or LOGITS


def _receivers(to: str | Sequence[str] | None, shape: Shape) -> tuple[Receiver, ...]:
    listed = to if isinstance(to, list | tuple) else [to]
    names = [name.strip() for name in ",".join(map(str, listed)).split(",")]
    if to is None or names == [LOGITS]:
        return ()
    receivers = set()
    for name in names:
        if not (match := re.fullmatch(r"([0-9]{1,4})\.([0-9]{1,4}):([qkv])", name)):
            raise UsageError(
                f"--to takes logits alone, or heads' inputs such as 9.9:q,8.6:v, not {name!r}."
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
        raise UsageError(f"No head comes before {max(receivers)}. Give --to a later block's.")
    return tuple(sorted(receivers))


def aligned_ids(lengths: pd.DataFrame, required: bool, say: Callable[[str], None]) -> list[str]:
    """The queries whose contrast prompt has as many tokens as their prompt."""
    if "contrast" not in lengths:
        if required:
            raise UsageError("These queries have no contrast_prompt. Ingest a set that has one.")
        return []
    contrasted = lengths[lengths["contrast"].notna()]
    unequal = contrasted[contrasted["contrast"] != contrasted["query"]]
    if len(unequal):
        shown = unequal.head(10).iterrows()
        examples = ", ".join(f"{id} ({n['query']:.0f} and {n['contrast']:.0f})" for id, n in shown)
        message = (
            f"{len(unequal):,} of {len(contrasted):,} contrast prompts cannot be patched, because "
            f"they differ from their prompts in token length: {examples}. Reword them to match."
        )
        if required and len(unequal) == len(contrasted):
            raise UsageError(message)
        say(message)
    return list(contrasted.index.difference(unequal.index))
