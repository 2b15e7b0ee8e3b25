"""The paper's findings that random weights show too. They are described, and never claimed."""

from contextlib import suppress

import pandas as pd

from fcdb.errors import NotApplicableError
from fcdb.studies.forced_completion.findings.finding import (
    DESCRIPTIVE,
    Finding,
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
    lowest = _lowest(_curve(source, "kappa", readout, run="incorrect"))
    text = (
        "Made to say the wrong answer, the model's preference for the right one (κ) is lowest at "
        f"depth {lowest['depth']:.2f}, at {with_interval(lowest)}, where 0.5 is no preference. "
        f"{_shape(lowest['mean'] < 0.5 and lowest['depth'] >= MID_DEPTH[1])}, a late minimum under "
        "0.5. A forced word echoes through the layers with any labels, and with random weights."
    )
    with suppress(NotApplicableError):
        neutral = _curve(source, "kappa", readout, "neutral", run="incorrect")
        there = neutral.set_index("layer")["mean"][lowest["layer"]]
        text += f" Neutral queries, which have no wrong answer, give {there:.2f} there."
    return Finding.of(DESCRIPTIVE, text, lowest)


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
