"""The data behind the report's table of queries: each one's tokens, κ curves and attention."""

from base64 import b64encode
from typing import Any

import numpy as np

from fcdb.analysis.kappa import commitment
from fcdb.analysis.statistics import SEED
from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import Labelled
from fcdb.store.lens import load_lens
from fcdb.store.selection import Selection
from fcdb.studies.forced_completion.selection import study_selection
from fcdb.studies.forced_completion.tables import READOUTS

MAX_QUERIES = 300
# Long prompts get a smaller sample, so that the page stays a few megabytes.
MAX_TOKENS = 90_000
QUERIES_AT_ONCE = 32


def query_views(folder: ExperimentFolder) -> dict[str, Any]:
    everything = study_selection(folder)
    lengths = everything.runs.groupby("query_id")["n_tokens"].sum()
    shuffled = lengths.sample(frac=1, random_state=SEED).head(MAX_QUERIES)
    sample = everything.only(shuffled.index[: max(int((shuffled.cumsum() <= MAX_TOKENS).sum()), 1)])
    columns = [
        "query_id",
        "prompt",
        "correct",
        "incorrect",
        "domain",
        "category",
        "label",
        "response",
    ]
    texts = folder.queries(columns).set_index("query_id").loc[sample.queries.index]
    views = texts.astype(object).where(texts.notna(), None).to_dict("index")
    for piece in sample.pieces(QUERIES_AT_ONCE):
        for query_id, runs in _runs(piece()).items():
            views[query_id] |= {"id": query_id, "runs": runs}
    shape = folder.manifest.shape
    sizes = {"total": len(everything.queries), "blocks": len(shape.attention_blocks)}
    return {"name": folder.name, "queries": list(views.values())} | sizes


def _runs(piece: Selection) -> dict[str, dict[str, Any]]:
    settings, kappa, weights = piece.folder.manifest.settings, None, None
    if settings.kind == "pairs":
        kappa = commitment(Labelled(piece).load_states(), load_lens(piece.folder.lens_folder))[
            "kappa"
        ]
    if settings.attention != "none":
        weights = Labelled(piece).load_attention_rows().mean("head", skipna=False).fillna(0)
    runs: dict[str, dict[str, Any]] = {}
    for run in piece.tokens().itertuples():
        marks = [
            span if isinstance(span, str) else kind
            for span, kind in zip(run.spans, run.segments, strict=True)
        ]
        view: dict[str, Any] = {"tokens": list(run.texts), "marks": marks}
        place = {"query": run.query_id, "run": run.run}
        if kappa is not None:
            view["kappa"] = dict(
                zip(
                    READOUTS,
                    kappa.sel(place).transpose("readout", "layer").values.round(3).tolist(),
                    strict=True,
                )
            )
        if weights is not None and run.run in ("correct", "incorrect", "statement"):
            rows = (
                weights.sel(place)
                .transpose("readout", "block", "source")
                .values[..., : run.n_tokens]
            )
            # As bytes of the square root, which keeps small weights visible.
            packed = (
                b64encode((np.sqrt(part) * 255).round().astype(np.uint8).tobytes()).decode()
                for part in rows
            )
            view["attention"] = dict(zip(READOUTS, packed, strict=True))
        runs.setdefault(run.query_id, {})[run.run] = view
    return runs
