"""One layer of a fitted probe, as rows of the tables `directions` and `probe_predictions`."""

import numpy as np
import pandas as pd

from fcdb.analysis.probes.attention import AttentionProbe
from fcdb.analysis.probes.cross_validation import NO_FOLD
from fcdb.analysis.probes.design import Design
from fcdb.analysis.probes.evaluation import LayerResult
from fcdb.analysis.statistics import Array


def direction_rows(result: LayerResult, classes: tuple[str, ...]) -> pd.DataFrame:
    """Return a row for each class, or one for a quantity, with its weights and calibration."""
    probe, calibration = result.probe, result.calibration
    rows = pd.DataFrame({"class": classes or [None]})
    if probe is None:
        return rows
    rows["weights"] = list(_contrasted(probe.weights).astype(np.float32))
    rows["intercept"] = _contrasted(probe.intercepts)
    if isinstance(probe, AttentionProbe):
        rows["attention_query"] = [probe.query.astype(np.float32)] * len(rows)
    if calibration is None:
        return rows
    offsets = _contrasted(calibration.offsets)
    return rows.assign(calibration_scale=calibration.scale, calibration_offset=offsets)


def prediction_rows(result: LayerResult, design: Design) -> pd.DataFrame:
    """Return the held-out prediction for each of the design's scored rows."""
    scored, classes = design.scored, design.target.classes
    labels, folds = design.labels[scored], design.folds[scored]
    # The output whose score is reported: the positive class of two, or the predicted one of more.
    outputs = result.predicted if len(classes) > 2 else len(result.scores) - 1
    reported = outputs, np.arange(len(labels))
    rows = design.rows.loc[scored, ["query_id", "run", "position"]].assign(
        fold=pd.arrays.IntegerArray(folds, folds == NO_FOLD),
        score=_contrasted(result.scores)[reported],
        label=labels,
        predicted=result.predicted,
    )
    if result.calibration is None:
        return rows
    names = pd.Index(classes)
    return rows.assign(
        probability=result.calibration.probabilities(result.scores)[reported],
        label_class=names[labels],
        predicted_class=names[result.predicted],
    )


def _contrasted(by_class: Array) -> Array:
    """Of two classes, return each one's values minus the other's. Leave any others as they are."""
    return by_class - by_class[::-1] if len(by_class) == 2 else by_class
