"""The paper's findings that random weights show too. They are described, and never claimed."""

from contextlib import suppress

import pandas as pd

from fcdb.errors import NotApplicableError
from fcdb.store.results import is_stale, renewal_commands, result_tables
from fcdb.studies.forced_completion.findings.finding import (
    DESCRIPTIVE,
    NOT_COMPUTED,
    PAPER_ATTENTION_GAPS,
    Finding,
    gap_between_runs,
    rows,
    with_interval,
)
from fcdb.studies.forced_completion.summaries import Source

PAPER_TOLERANCE = 0.06
MID_DEPTH = (0.2, 0.8)


def isometry(source: Source, readout: str) -> Finding:
    curve = _curve(source, "norm_ratio", readout)
    worst = curve.loc[(curve["mean"] - 1).abs().idxmax()]
    text = (
        f"The ratio of the two lengths strays furthest from 1 at depth {worst['depth']:.2f}, to "
        f"{with_interval(worst, form='.3f')}. "
        f"{_shape(abs(worst['mean'] - 1) <= PAPER_TOLERANCE)}, a ratio within {PAPER_TOLERANCE} "
        "of 1. Any labels, and random weights, give a ratio near 1."
    )
    return Finding.of(DESCRIPTIVE, text, worst)


def rotation(source: Source, readout: str) -> Finding:
    lowest = _lowest(_curve(source, "displacement_cos", readout))
    text = (
        f"The two runs point furthest apart at depth {lowest['depth']:.2f}, with a cosine of "
        f"{with_interval(lowest)}. {_shape(MID_DEPTH[0] <= lowest['depth'] <= MID_DEPTH[1])}, a "
        "dip at mid-depth. The angle is the same with any labels."
    )
    return Finding.of(DESCRIPTIVE, text, lowest)


def commitment(source: Source, readout: str) -> Finding:
    curve = _curve(source, "kappa", readout, run="incorrect")
    lowest, (first, last) = _lowest(curve), curve["mean"].iloc[[0, -1]]
    text = (
        "Made to say the wrong answer, the model's preference for the right one (κ) starts at "
        f"{first:.2f} and ends at {last:.2f}, where 0.5 is no preference. After layer 0 it is "
        f"lowest at depth {lowest['depth']:.2f}, at {with_interval(lowest)}. "
        f"{_shape(lowest['mean'] < 0.5 and lowest['depth'] >= MID_DEPTH[1])}, a late minimum under "
        "0.5. A forced word echoes through the layers with any labels, and with random weights."
    )
    with suppress(NotApplicableError):
        neutral = _curve(source, "kappa", readout, "neutral", run="incorrect")
        there = neutral.set_index("layer")["mean"][lowest["layer"]]
        text += f" Neutral queries, which have no wrong answer, give {there:.2f} there."
    return Finding.of(DESCRIPTIVE, text, lowest)


def paper_attention(source: Source, readout: str) -> Finding:
    row = gap_between_runs(source, "paper_attention", "paper_deep_share", readout)
    text = (
        "By the paper's rule, which counts keywords in the answers too, the deciding keywords' "
        "share of attention in the correct run less the incorrect one is "
        f"{with_interval(row, form='+.3f')}. {PAPER_ATTENTION_GAPS} An answer that "
        "repeats a keyword draws attention to it with any labels, and with random weights."
    )
    return Finding.of(DESCRIPTIVE, text, row)


def deep_neutral(source: Source, readout: str) -> Finding:
    row = rows(source, "deep_neutral", readout=readout, measure="displacement_cos").iloc[0]
    text = (
        f"The two runs' mean cosine is {row['deep']:.2f} in deep queries and {row['neutral']:.2f} "
        f"in neutral ones. The paper's test tells them apart at {row['n_significant']} of "
        f"{row['n_layers']} layers"
    )
    text += ", including layer 0, which sees only the words." if row["differs_at_layer0"] else "."
    if pd.isna(row["low"]):
        text += " Too few have the same two answers to rule out that the words differ."
    else:
        text += (
            " Between queries with the same two answers, the difference is "
            f"{with_interval(row, 'difference', '+.3f')}."
        )
    text += " The prompts differ in more than their facts, so random weights can show a gap too."
    return Finding.of(DESCRIPTIVE, text, row, "difference")


def generation(source: Source, _: str) -> Finding | None:
    if "generation_curves" not in result_tables(source.folder):
        return None
    if is_stale(source.folder, "generation_curves"):
        return Finding(NOT_COMPUTED, renewal_commands(source.folder, ["generation_curves"]))
    curves = rows(source, "generation_curves").dropna(subset="mean")
    forced = curves[(curves["measure"] == "forced_cos") & curves["subset"].isin(["right", "wrong"])]
    widest = _lowest(forced[forced["n"] == forced["n"].max()])
    there = curves[curves["layer"] == widest["layer"]].set_index(["subset", "measure"])
    sizes = there["n"].groupby("subset").max()
    text = f"The forced runs point furthest apart at depth {widest['depth']:.2f}."
    for subset in sizes.index.intersection(["right", "wrong"]):
        cosines = there.loc[subset, "mean"]
        text += (
            f" There, the model's own {sizes[subset]:,} {subset} answer(s) have a cosine of "
            f"{cosines['cos_correct']:.2f} with the forced right answer and "
            f"{cosines['cos_incorrect']:.2f} with the forced wrong one, and those two have "
            f"{with_interval(there.loc[subset, 'forced_cos'])} with each other."
        )
    n_reworded = sizes.filter(like="reworded").sum()
    text += (
        f" {sizes.sum() - 2 * n_reworded:,} of the responses repeat a forced run's tokens, and so "
        "have its state by construction. A word pulls the state its way with any labels."
    )
    if "wrong" not in sizes:
        return Finding(DESCRIPTIVE, text)
    return Finding.of(DESCRIPTIVE, text, there.loc["wrong", "cos_incorrect"])


def _shape(is_the_papers: bool) -> str:
    return "That is the paper's shape" if is_the_papers else "That is not the paper's shape"


def _curve(
    source: Source, measure: str, readout: str, subset: str = "all", **run: str
) -> pd.DataFrame:
    curve = rows(source, "curves", measure=measure, readout=readout, subset=subset, **run)
    if curve["mean"].isna().all():
        raise NotApplicableError(f"{measure} is nowhere defined")
    return curve.dropna(subset="mean").sort_values("layer")


def _lowest(curve: pd.DataFrame) -> pd.Series:
    """Layer 0 holds nothing but the token, so it counts only if it is alone."""
    later = curve[curve["layer"] > 0]
    return (curve if later.empty else later).sort_values(["mean", "layer"]).iloc[0]
