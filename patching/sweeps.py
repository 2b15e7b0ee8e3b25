"""Which sweeps to run, on which queries, and what each of them replaces."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import pandas as pd

from fcdb.errors import UsageError
from fcdb.patching.options import DEFAULT_WIDTH, ONE_WAY, Mode, PatchOptions, Site
from fcdb.store.manifest import Shape

RANDOM = "random"
# What a sweep calls each of the model's sites.
MODEL_SITES = {"residual": "resid", "attn": "attn_out", "mlp": "mlp_out", "head": "head_out"}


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

    @property
    def key(self) -> tuple[str, str, str, bool]:
        return self.sweep, self.variant, self.readout, self.reverse

    @property
    def is_contrast(self) -> bool:
        return self.sweep.startswith("contrast")

    @property
    def runs(self) -> tuple[str, str]:
        """The source and the target. A resample's source belongs to another query."""
        if self.is_contrast:
            return "query", "contrast"
        if self.sweep == "resample":
            return "correct", "correct"
        return ("incorrect", "correct") if self.reverse else ("correct", "incorrect")

    def __str__(self) -> str:
        words = (self.sweep, self.variant, "" if self.is_contrast else f"at {self.readout}")
        return " ".join(filter(None, words)) + ", reversed" * self.reverse


class Cell(NamedTuple):
    """One patch. Without a position, it covers all of them."""

    layer: int
    head: int | None
    position: int | None


def cells(sweep: Sweep, shape: Shape, n_tokens: int) -> list[Cell]:
    """A sweep's patches, for a target run with `n_tokens` up to its read position."""
    if sweep.sites == ("head",):
        position = None if sweep.is_contrast else n_tokens - 1
        heads = range(shape.n_heads)
        return [Cell(block, head, position) for block in shape.attention_blocks for head in heads]
    positions = range(0 if sweep.is_contrast else n_tokens - 1, n_tokens)
    layers = range(shape.n_layers - sweep.width + 1)
    return [Cell(layer, None, position) for layer in layers for position in positions]


def choose_sweeps(
    options: PatchOptions,
    runs: pd.DataFrame,
    shape: Shape,
    direction: str,
    say: Callable[[str], None],
    *,
    traces_by_default: bool = True,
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
        if name == "contrast":
            ids = _aligned(lengths, required=bool(options.sweep), say=say)
            if ids and options.reverse:
                say(f"--reverse does not apply to the contrast sweep. {ONE_WAY[name]}")
        for sweep in _variants(name, readout, options, shape, direction) if ids else ():
            chosen[sweep] = ids
            if options.reverse is not False and name not in ONE_WAY:
                chosen[replace(sweep, reverse=True)] = ids
    return chosen


def _variants(
    name: str, readout: str, options: PatchOptions, shape: Shape, direction: str
) -> list[Sweep]:
    if name == "contrast":
        sites = [options.site] if options.site else get_args(Site)
        return [Sweep(f"contrast_{site}", "", "answer", sites=(site,)) for site in sites]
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


def _aligned(lengths: pd.DataFrame, required: bool, say: Callable[[str], None]) -> list[str]:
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
