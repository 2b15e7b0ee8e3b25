"""The report's figures. Each draws on the given axes, or on new ones, and returns them."""

from contextlib import suppress
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from fcdb.analysis.controls import MIN_DEPTH
from fcdb.errors import UsageError
from fcdb.report.results import MissingResultError, Results
from fcdb.report.style import (
    BLACK,
    BLUE,
    FIGURE_SIZE,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    PURPLE,
    VERMILLION,
    band,
    finish,
    heat_map,
    legend_below,
    literal,
)
from fcdb.studies.forced_completion.tables import READOUTS

PAPER_DEPTHS = (0.1, 0.35, 0.65, 1.0)
MAX_NAMED_DOMAINS = 3
_KAPPA = "κ: preference for the correct token"
_SURPRISE = f"""
    SELECT query_id, margin, known, avg(cos_asymmetry) AS gap
    FROM controls JOIN behaviour USING (query_id) JOIN knowledge USING (query_id)
    WHERE depth >= {MIN_DEPTH} GROUP BY ALL ORDER BY ALL
"""


def _axes(ax: Axes | None, readout: str = "answer") -> Axes:
    if readout not in READOUTS:
        raise UsageError(f"There is no readout {readout!r}. Use 'answer' or 'end'.")
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=FIGURE_SIZE, layout="constrained")[1]


class Plots:
    """Get it as `exp.plot`. Bands are 95% intervals unless their label says otherwise."""

    def __init__(self, results: Results) -> None:
        self._results = results

    def commitment(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """The paper's Figures 2 and 4B: κ in the correct run by category, and in the other."""
        ax, curve = _axes(ax, readout), self._results.curve
        incorrect = curve("kappa", readout, run="incorrect")
        band(ax, curve("kappa", readout, run="correct"), BLACK, "correct run, all", lw=2)
        for subset, colour in (("deep", VERMILLION), ("control", BLUE), ("neutral", GREEN)):
            with suppress(MissingResultError):
                band(ax, curve("kappa", readout, subset, run="correct"), colour, subset, lw=1)
        band(ax, incorrect, GREY, "incorrect run, all", ls="--", lw=2)
        lowest = incorrect[incorrect["layer"] > 0].nsmallest(1, "mean").iloc[0]
        ax.plot(
            lowest["depth"],
            lowest["mean"],
            "v",
            color=BLACK,
            clip_on=False,
            label=f"lowest, {lowest['mean']:.2f}",
        )
        ax.set_ylim(-0.02, 1.02)
        return finish(ax, f"Commitment at {readout}", _KAPPA, 0.5)

    def geometry(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """The two cosines and the norm ratio."""
        ax = _axes(ax, readout)
        for measure, colour, label, style in (
            ("trajectory_cos", BLUE, "cosine of states", "--"),
            ("displacement_cos", VERMILLION, "cosine of displacements", "-"),
            ("norm_ratio", GREEN, "ratio of their lengths", "-."),
        ):
            band(ax, self._results.curve(measure, readout), colour, label, ls=style)
        return finish(ax, f"Geometry at {readout}", "Correct run against incorrect", 1.0)

    def displacements(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """The paper's Figure 4A, from the measured angle and length ratio at four depths."""
        ax = _axes(ax, readout)
        cosines, ratios = (
            self._results.curve(m, readout) for m in ("displacement_cos", "norm_ratio")
        )
        for ring, (depth, colour) in enumerate(zip(PAPER_DEPTHS, PALETTE, strict=False), start=1):
            place = (cosines["depth"] - depth).abs().argmin()
            cosine, ratio = cosines.iloc[place], ratios["mean"].iloc[place]
            half, widest, narrowest = np.arccos(cosine[["mean", "low", "high"]].to_numpy(float)) / 2
            arc = np.linspace(-half, half)
            label = f"depth {cosine['depth']:.2f}: {np.degrees(2 * half):.0f}°"
            ax.plot(ring * np.cos(arc), ring * np.sin(arc), ":", color=colour, lw=1)
            for sign, length, style in ((1, ring * ratio, "-"), (-1, ring, "--")):
                end = length * np.cos(half), sign * length * np.sin(half)
                ax.plot(
                    [0, end[0]],
                    [0, end[1]],
                    style,
                    color=colour,
                    marker="o",
                    markevery=[1],
                    label=label if sign > 0 else None,
                )
                fan = np.array([narrowest, widest])
                ax.fill(
                    [0, *length * np.cos(fan)],
                    [0, *sign * length * np.sin(fan)],
                    color=colour,
                    alpha=0.18,
                    lw=0,
                )
        ax.set_aspect("equal", adjustable="datalim")
        ax.set(
            xlabel="Shared direction (one ring per depth)", ylabel="Incorrect (dashed) ← → correct"
        )
        ax.set_title(f"Displacements from the prompt's state, at {readout}", fontsize=11)
        ax.spines[["top", "right"]].set_visible(False)
        legend_below(ax)
        return ax

    def probes(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """The left of the paper's Figure 3, under each fold scheme, with the baselines."""
        ax, results = _axes(ax, readout), self._results
        rows = results.rows("probes", readout=readout)
        for scheme, colour in (("by_answer", BLUE), ("by_query", GREEN), ("stratified", ORANGE)):
            if len(folds := rows[rows["scheme"] == scheme]):
                curve = folds.groupby("depth", as_index=False)["accuracy"].agg(["mean", "std"])
                curve = curve.assign(
                    low=curve["mean"] - curve["std"], high=curve["mean"] + curve["std"]
                )
                is_headline = bool(folds["headline"].any())
                band(
                    ax,
                    curve,
                    colour,
                    scheme + " (headline)" * is_headline,
                    lw=1 + 1.2 * is_headline,
                )
        with suppress(MissingResultError):
            null = results.rows("probe_null", readout=readout, headline=True).sort_values("layer")
            ax.fill_between(
                *(null[column] for column in ("depth", "null_low", "null_high")),
                color=GREY,
                alpha=0.25,
                lw=0,
                label="headline, with swapped labels",
            )
            if "baseline" in null:  # Results of an older method lack it.
                label = "best baseline with no model"
                ax.axhline(null["baseline"].iloc[0], color=PURPLE, ls="-.", lw=1.2, label=label)
        return finish(ax, f"Probes at {readout}", "Held-out accuracy (± SD over folds)", 0.5)

    def transfer(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """The right of the paper's Figure 3: AUROC within and across domains."""
        ax = _axes(ax, readout)
        rows = self._results.rows("transfer", readout=readout)
        pairs = rows.groupby(["train_domain", "test_domain", "depth"])["pooled_auroc"].first()
        if rows["train_domain"].nunique() <= MAX_NAMED_DOMAINS:
            for (train, test), curve in pairs.groupby(level=[0, 1]):
                colour = BLUE if train == test else VERMILLION
                ax.plot(curve.droplevel([0, 1]), color=colour, lw=0.6, alpha=0.5)
        gaps = self._results.rows("transfer_gap", readout=readout).sort_values("layer")
        gaps = gaps.assign(low=gaps["across"] + gaps["low"], high=gaps["across"] + gaps["high"])
        band(ax, gaps, BLUE, "within (band: its lead)", "within", lw=2)
        ax.plot(gaps["depth"], gaps["across"], "--", color=VERMILLION, lw=2, label="across domains")
        ax.set_ylim(min(ax.get_ylim()[0], 0.4), max(ax.get_ylim()[1], 0.8))
        return finish(ax, f"Transfer at {readout}", "AUROC", 0.5)

    def transfer_matrix(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """AUROC for each pair of domains, at the last layer."""
        ax = _axes(ax, readout)
        rows = self._results.saved("transfer_matrix", "transfer", readout=readout)
        grid = rows.pivot(index="train_domain", columns="test_domain", values="final_auroc")
        grid = grid.rename_axis(index="Trained on", columns="Tested on")
        return heat_map(ax, grid, f"Transfer at {readout}, last layer", "AUROC", centre=0.5)

    def attention(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """The deep keywords' share of the attention on keywords."""
        ax = _axes(ax, readout)
        for run, colour, style in (("correct", BLUE, "-"), ("incorrect", VERMILLION, "--")):
            band(
                ax,
                self._results.curve("deep_share", readout, run=run),
                colour,
                f"{run} run",
                ls=style,
            )
        return finish(ax, f"Attention at {readout}", "Deep keywords' share")

    def random_token(self, ax: Axes | None = None) -> Axes:
        """How like an unrelated token each answer moves the state, and the difference."""
        ax = _axes(ax)
        for measure, colour, label, style in (
            ("control_cos_correct", BLUE, "correct answer", "-"),
            ("control_cos_incorrect", VERMILLION, "incorrect answer", "--"),
            ("cos_asymmetry", BLACK, "asymmetry: incorrect less correct", "-"),
        ):
            band(ax, self._results.curve(measure, "answer", "labelled"), colour, label, ls=style)
        ax.axvspan(MIN_DEPTH, 1, color=GREY, alpha=0.08, lw=0, label="judged here")
        return finish(ax, "Random-token control", "Cosine with an unrelated word's displacement", 0)

    def surprise(self, ax: Axes | None = None) -> Axes:
        """Each query's asymmetry against how much likelier the model found its correct answer."""
        ax = _axes(ax)
        rows = self._results.sql(_SURPRISE, "controls", "behaviour", "knowledge")
        if rows.empty:
            raise self._results.inapplicable()
        for known, colour, label in ((True, BLUE, "known"), (False, ORANGE, "not known")):
            if len(of_kind := rows[rows["known"] == known]):
                ax.scatter(of_kind["margin"], of_kind["gap"], 12, color=colour, lw=0, label=label)
        ax.axhline(0, color=GREY, lw=0.8)
        ax.axvline(0, color=GREY, lw=0.8)
        ax.set(xlabel="Log-probability of the correct token less the incorrect one's")
        ax.set(ylabel="Asymmetry in the later layers")
        ax.set_title("Asymmetry against surprise", fontsize=11)
        ax.spines[["top", "right"]].set_visible(False)
        legend_below(ax)
        return ax

    def query_lens(self, ax: Axes | None = None) -> Axes:
        """κ before any answer is forced."""
        ax = _axes(ax)
        curve = self._results.curve
        band(ax, curve("kappa", "answer", "labelled", run="query"), BLACK, "not neutral", lw=2)
        for subset, colour in (("deep", VERMILLION), ("control", BLUE)):
            with suppress(MissingResultError):
                band(ax, curve("kappa", "answer", subset, run="query"), colour, subset, lw=1)
        return finish(ax, "Query-only lens", _KAPPA, 0.5)

    def patching(
        self,
        ax: Axes | None = None,
        *,
        sweep: str = "mlp",
        readout: str = "answer",
        reverse: bool = False,
        heads: bool = False,
    ) -> Axes:
        """A heat map of one sweep's recovery of `logit_diff`, or else of its effect in logits.

        `reverse` matters for heads alone, since other maps have a row for each direction.
        `heads` picks the resample of heads, where other sites were resampled too.
        """
        ax = _axes(ax, readout)
        chosen = {"sweep": sweep, "readout": readout, "metric": "logit_diff", "subset": "all"}
        rows = self._results.rows("patch_curves", **chosen)
        if sweep == "resample" and rows["head"].notna().nunique() == 2:
            rows = rows[rows["head"].notna() == heads]
        value = "recovery" if rows["recovery"].notna().any() else "effect"
        title = f"Patching {sweep}" + ("" if sweep.startswith("contrast") else f" at {readout}")
        if rows["head"].notna().any():
            reverse = reverse if rows["reverse"].nunique() == 2 else bool(rows["reverse"].iloc[0])
            rows, across = rows[rows["reverse"] == reverse], "head"
            title += ", reversed" * reverse
        elif rows["position"].notna().any():
            across = "position"
        else:
            direction = np.where(rows["reverse"], "reverse", "forward")
            rows, across = (
                rows.assign(patch=(rows["variant"] + " " + direction).str.strip()),
                "patch",
            )
        grid = rows.pivot(index=across, columns="layer", values=value)
        grid = grid.rename_axis(index=across.capitalize(), columns="Block")
        quantity = "Recovery (ratio of means)" if value == "recovery" else "Change in logit_diff"
        return heat_map(ax, grid, f"{title}, {rows['n'].max()} queries", quantity)

    def cross_transfer(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Other experiments' probes on this one, beside the log-probability baseline."""
        ax = _axes(ax, readout)
        rows = self._results.rows("cross_transfer", readout=readout).sort_values("layer")
        for (name, curve), colour in zip(rows.groupby("train_experiment"), cycle(PALETTE)):
            band(ax, curve, colour, f"probe of {literal(name)}", "auroc")
        if curve["baseline_auroc"].notna().any():
            baseline = curve.assign(low=curve["baseline_low"], high=curve["baseline_high"])
            band(ax, baseline, GREY, "log-probability", "baseline_auroc", ls="--")
        return finish(ax, f"Probes from other experiments, at {readout}", "AUROC", 0.5)
