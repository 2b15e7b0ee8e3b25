"""Direct logit attribution: what each component of a model adds to a logit difference.

The last state is the sum of the embedding and of every head's and MLP's output. If the final norm's
divisor is held at its actual value, a logit difference is linear in that sum, and so it splits into
one term for each component.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from fcdb.analysis.lens import (
    NAME_TOKENS,
    TOKEN_COLUMNS,
    Tokens,
    has_answers,
    named_tokens,
    select_run,
)
from fcdb.analysis.statistics import mean_summary
from fcdb.errors import ModelError, NotApplicableError, UsageError
from fcdb.store.gather import entries_per_chunk
from fcdb.store.labelled import Labelled
from fcdb.store.layout import LAST, MEAN
from fcdb.store.lens import Values, load_lens
from fcdb.store.manifest import Manifest, not_extended
from fcdb.store.projections import is_hooked, load_projection
from fcdb.store.same_model import stored_tolerance
from fcdb.store.selection import Selection
from fcdb.store.view import View
from fcdb.terminal import Reporter

PIECE_QUERIES = 2048
# A vector's error in int8 does not shrink with its term, so small terms need several times as much.
INT8_SLACK = 5
# The sites that write to the residual stream, each with its `component`. resid has them all.
SITE_COMPONENTS = {"resid": None, "attn_out": "attention", "head_out": "head", "mlp_out": "mlp"}
_NOTES = {
    "attention": "An `attention` row is a whole block's. For its heads, store head_out too.",
    "other": "`other` is the sum of what is not stored or cannot be told apart. An ingest of every "
    "layer with `--sites resid,head_out,mlp_out` leaves the least.",
    "softcap": "The parts are those of the logits before this model caps them, and `softcap` is "
    "what the cap then changes.",
}


class Component(NamedTuple):
    """The label of one term of an attribution: its kind, such as "mlp", and its block and head."""

    component: str
    block: int | None = None
    head: int | None = None


def attribution_key(run: str, name: str | None) -> str:
    """Return the key under which one run's attribution is stored in the table `attribution`.

    `name` is the user's optional name for it, which keeps it apart from others of the same run.
    """
    return run if name is None else json.dumps([run, name])


@dataclass(frozen=True, eq=False)
class Attribution:
    """The queries, run, readout and pair of tokens for a direct logit attribution."""

    selection: Selection
    readout: str
    tokens: list[int] | None
    """The two tokens that the user named, if the queries' own answers are not compared."""

    @classmethod
    def of(cls, view: View, tokens: Tokens | None, run: str | None, readout: str | None) -> Self:
        """Prepare an attribution of the queries in `view`, without reading any activations.

        `tokens` are the two tokens whose logits are compared, and default to each query's answers.
        Queries without such a pair are left out. The logits are read at `readout` in the run `run`.
        Raise NotStoredError if a needed site is not stored.
        """
        folder = view.folder
        _require_sites(folder.manifest)
        if tokens is None and not has_answers(folder):
            raise NotApplicableError(f"{folder.name!r} has no answers to compare. {NAME_TOKENS}.")
        named = named_tokens(folder, tokens)
        selection = select_run(folder, view.query_ids, run, named)
        selection = selection.only(selection.queries.dropna().index)
        if selection.queries.empty:
            raise NotApplicableError(f"These queries have no pair of answers. {NAME_TOKENS}.")
        return cls(selection, _choose_readout(selection, readout), named)

    @property
    def run(self) -> str:
        return self.selection.run_names[0]

    def rows(self, reporter: Reporter) -> Iterator[pd.DataFrame]:
        """Yield the rows of the table `attribution` in batches: one row per query and component.

        Every query has the same components, in the same order.
        """
        with reporter.progress("Attributing", len(self.selection.queries)) as advance:
            for piece in (make() for make in self.selection.pieces(PIECE_QUERIES)):
                parts = _Decomposition(piece, self.readout).parts()
                labels = pd.DataFrame(list(parts)).astype({"block": "Int64", "head": "Int64"})
                values = np.stack(list(parts.values()), axis=1)
                compared = piece.queries[TOKEN_COLUMNS].set_axis(
                    ["token_id", "other_token_id"], axis=1
                )
                rows = compared.reset_index().merge(labels, how="cross")
                yield rows.assign(run=self.run, readout=self.readout, logit_diff=values.ravel())
                advance(len(values))

    def summary(self, rows: pa.Table, site: str | None, reporter: Reporter) -> pd.DataFrame:
        """Return each component's mean over the queries, with its 95% interval.

        `rows` holds the output of the method `rows`, and `site` selects the components that it
        writes. `reporter` is given a note on each component that needs explaining, such as `other`.
        """
        values = np.asarray(rows["logit_diff"]).reshape(
            pc.count_distinct(rows["query_id"]).as_py(), -1
        )
        labels = rows.select(Component._fields)[: values.shape[1]].to_pandas()
        if site == "attn_out":
            labels, values = _attention_by_block(labels, values)
        elif component := SITE_COMPONENTS[site or "resid"]:
            is_kept = (labels["component"] == component).to_numpy()
            labels, values = labels[is_kept].reset_index(drop=True), values[:, is_kept]
        if labels.empty:
            blocks = range(self.selection.folder.manifest.shape.n_layers)
            lack = f"The stored sites do not separate the parts that {site} adds"
            raise not_extended(lack, site, blocks)
        for name, note in _NOTES.items():
            if site != "attn_out" and name in set(labels["component"]):
                reporter.say(note)
        means = mean_summary(values)
        return labels.astype({"block": "Int64", "head": "Int64"}).assign(
            logit_diff=means["mean"], **{name: means[name] for name in ("low", "high", "n")}
        )


def _attention_by_block(labels: pd.DataFrame, values: Values) -> tuple[pd.DataFrame, Values]:
    """Sum each block's heads and their bias into one `attention` component, and drop the others.

    `labels` has a row for each column of `values` (query, component). So has the result.
    """
    blocks = labels["block"].where(labels["component"] != "mlp")
    sums = pd.DataFrame(values.T).groupby(blocks).sum()
    summed = pd.DataFrame({"component": "attention", "block": sums.index, "head": None})
    return summed, sums.to_numpy().T


def _require_sites(manifest: Manifest) -> None:
    """Raise `NotStoredError` unless the last layer and some sublayer's output are stored."""
    stored, last = manifest.layers_by_site, manifest.shape.n_layers
    if last not in stored.get("resid", ()):
        lack = "Attribution needs the last layer of resid, which is not stored"
        raise not_extended(lack, "resid", [last])
    if not stored.keys() & {"head_out", "attn_out", "mlp_out"}:
        lack = "Attribution needs the attention heads' outputs, which are not stored"
        raise not_extended(lack, "head_out", range(last))


def _choose_readout(selection: Selection, asked: str | None) -> str:
    """Return the readout `asked` for, or by default one that is at every run's last token.

    Raise `UsageError` for a mean or a max of states, or for a readout that some runs lack.
    """
    if asked in (MEAN, "max"):
        raise UsageError(
            f"The model gives no logits for a {asked} of states. Choose another readout."
        )
    manifest, runs = selection.folder.manifest, selection.runs
    named = (name for name in manifest.readouts if name in manifest.row_readouts)
    at_end = (name for name in named if (runs[f"{name}_position"] == runs["n_tokens"] - 1).all())
    readout = asked or next(at_end, LAST)
    if readout in manifest.readouts and not (runs[f"{readout}_position"] >= 0).all():
        raise UsageError(
            f"Some of these runs have no {readout!r}. Choose another `--readout`, or use `--where`."
        )
    return readout


@dataclass(frozen=True, eq=False)
class _Decomposition:
    """Computes the attribution of a batch of queries, reading a few layers' states at a time."""

    selection: Selection
    readout: str

    def parts(self) -> dict[Component, Values]:
        """Return each component's term for each query. They sum to the logit difference."""
        folder = self.selection.folder
        lens, n_layers = load_lens(folder.lens_folder), folder.manifest.shape.n_layers
        parts, is_whole = {}, 0 in self._contributions["resid"]
        if is_whole:
            parts[Component("embedding")] = self._contributions["resid"][0]
        for block in range(n_layers):
            of_block, is_complete = self._block(block)
            parts, is_whole = parts | of_block, is_whole and is_complete
        if all(part.block is None for part in parts):
            raise NotApplicableError(
                "This model's blocks do not simply add an attention and an MLP output to their "
                "input, so its logits have no such parts. `fcdb patch` works on any model."
            )
        linear = self._contributions["resid"][n_layers]
        rest = linear - sum(parts.values())
        if is_whole:
            self._require_small_remainder(rest, parts)
        else:
            parts[Component("other")] = rest
        first, second = self._tokens.T
        shifted = (lens.unembedding[first] - lens.unembedding[second]) @ lens.shift.astype(float)
        parts[Component("bias")] = lens.scale * (shifted + lens.bias[first] - lens.bias[second])
        if lens.softcap is not None:
            logits = lens.logits_at(self._last_state[:, None], self._tokens)
            parts[Component("softcap")] = (
                logits[:, 0] - logits[:, 1] - linear - parts[Component("bias")]
            )
        return parts

    def _block(self, block: int) -> tuple[dict[Component, Values], bool]:
        """Return a block's terms that are stored or derivable, and whether none is missing."""
        resid, parts = self._contributions["resid"], dict(self._heads(block))
        attention = sum(parts.values()) if parts else self._contributions["attn_out"].get(block)
        mlp = self._contributions["mlp_out"].get(block)
        # Subtraction would wrongly credit a sublayer with whatever a user's hook added.
        if {block, block + 1} <= resid.keys() and not is_hooked(self.selection.folder):
            if mlp is None and attention is not None:
                mlp = resid[block + 1] - resid[block] - attention
            elif attention is None and mlp is not None:
                attention = resid[block + 1] - resid[block] - mlp
        if attention is not None and not parts:
            parts[Component("attention", block)] = np.asarray(attention)
        if mlp is not None:
            parts[Component("mlp", block)] = mlp
        return parts, attention is not None and mlp is not None

    def _heads(self, block: int) -> Iterator[tuple[Component, Values]]:
        """Yield the term of each head in a block, and of the output projection's bias."""
        stored = self._states.get("head_out")
        if stored is None or block not in stored["layer"]:
            return
        if (projection := load_projection(self.selection.folder, "head_out", block)) is None:
            return
        head_out = stored.sel(layer=block).values
        by_unit, bias = projection.along(self._directions, head_out.reshape(len(head_out), -1))
        for head, values in enumerate(by_unit.reshape(head_out.shape).sum(-1).T):
            yield Component("head", block, head), values
        if projection.bias.any() or projection.shift.any():
            yield Component("bias", block), bias

    def _require_small_remainder(self, rest: Values, parts: dict[Component, Values]) -> None:
        """Raise `ModelError` if `rest`, which no component explains, exceeds rounding error.

        `rest` and the components' terms in `parts` each have one value for each query.
        """
        folder = self.selection.folder
        layers = (layer for site in folder.int8_errors().values() for layer in site.values())
        of_int8 = INT8_SLACK * max((layer["largest"] for layer in layers), default=0)
        tolerance = stored_tolerance(folder.manifest.settings) + of_int8
        is_wrong = ~(np.abs(rest) <= tolerance * sum(map(np.abs, parts.values())))
        if is_wrong.any():
            worst = int(np.argmax(np.abs(rest) * is_wrong))
            raise ModelError(
                f"For query {self.selection.queries.index[worst]!r}, the parts miss the model's "
                f"logit difference by {abs(rest[worst]):.3g}. Something else writes to the "
                "residual stream, such as a hook or edit. Ingest without it, or use `fcdb patch`."
            )

    @cached_property
    def _tokens(self) -> np.ndarray:
        return np.asarray(self.selection.queries[TOKEN_COLUMNS], np.int64)

    @cached_property
    def _states(self) -> dict[str, xr.DataArray]:
        labelled, sites = Labelled(self.selection), self.selection.folder.manifest.settings.sites
        return {site: labelled.states(self.readout, site).isel(run=0) for site in sites}

    @cached_property
    def _last_state(self) -> Values:
        return self._states["resid"].isel(layer=-1).values.astype(np.float64)

    @cached_property
    def _directions(self) -> Values:
        """The gradient (query, unit) of the logit difference, with the norm's divisor fixed."""
        lens, state = load_lens(self.selection.folder.lens_folder), self._last_state
        first, second = lens.unembedding[self._tokens.T].astype(np.float64)
        directions = lens.scale * lens.gain * (first - second)
        if lens.centred:
            directions, state = (v - v.mean(-1, keepdims=True) for v in (directions, state))
        divisor = np.sqrt(np.square(state).mean(-1, keepdims=True) + lens.epsilon)
        return np.asarray(directions / divisor)

    @cached_property
    def _contributions(self) -> dict[str, dict[int, Values]]:
        """Each stored state's share of its query's logit difference, by site and layer.

        It is the dot product of the state with `_directions`.
        """
        sums: dict[str, dict[int, Values]] = {"resid": {}, "attn_out": {}, "mlp_out": {}}
        for site in sums.keys() & self._states.keys():
            # A read has a fixed cost, so small layers are read together.
            stored, step = self._states[site], entries_per_chunk(*self._directions.shape)
            for start in range(0, stored.sizes["layer"], step):
                states = stored.isel(layer=slice(start, start + step))
                shares = np.vecdot(states.values, self._directions[:, None])
                sums[site] |= zip(states["layer"].values.tolist(), shares.T, strict=True)
        return sums
