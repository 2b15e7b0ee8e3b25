"""The principal components of the runs' vectors."""

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA

from fcdb.errors import NotApplicableError
from fcdb.store.layout import Floats
from fcdb.store.view import Readouts


def principal_components(
    readouts: Readouts, layer: int, n_components: int, *, max_rows: int, skip_first: bool
) -> tuple[pd.DataFrame, Floats, Floats]:
    """Return the runs' labels, their (run, component), and each component's share of the variance.

    With more than `max_rows` runs, it takes a seeded sample of the queries.
    """
    counts = (readouts.positions >= skip_first).sum(1)
    order = np.random.default_rng(0).permutation(len(counts))
    sample = np.sort(order[np.cumsum(counts[order]) <= max_rows])
    readouts = readouts.of_queries(readouts.ids[sample])
    cells = np.flatnonzero(readouts.positions >= skip_first)
    values = readouts.at(layer)[cells].compute()
    if min(values.shape) <= n_components:
        raise NotApplicableError(
            f"Component {n_components} needs more runs and units than that, but there are "
            f"{len(values):,} runs with a state at {readouts.readout}"
            f"{' after position 0' * skip_first}, and {values.shape[1]:,} units. Select more "
            "queries, or an earlier component."
        )
    if (values == values[0]).all():
        raise NotApplicableError(
            f"Every run has the same state at {readouts.readout} in layer {layer}, so there is "
            "nothing to draw. Choose a later layer, or another readout."
        )
    pca = PCA(n_components, svd_solver="arpack", random_state=0)
    return readouts.labels(cells), pca.fit_transform(values), pca.explained_variance_ratio_
