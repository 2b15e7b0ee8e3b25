"""The start-up checks: that this is the stored model, and that packing is right for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fcdb.errors import SettingsMismatchError
from fcdb.ingest.anatomy import Anatomy, dissect
from fcdb.ingest.packed import DESIGN_FAULTS, can_pack
from fcdb.ingest.selfcheck import TOLERANCES
from fcdb.patching.batch import Batch, Task
from fcdb.patching.engines import Engine, PackedEngine, PlainEngine
from fcdb.patching.sites import Sites, find_sites, residual_sites
from fcdb.patching.trials import Edit, Trial
from fcdb.store.selection import Selection


def check_model(
    everything: Selection, tasks: Sequence[Task], model: Any
) -> tuple[Anatomy, Sites, type[Engine]]:
    """Try the longest target run unpatched against the store, and patched in both engines."""
    manifest, task = everything.folder.manifest, tasks[0]
    some_tokens = np.resize(everything.only([task.query_id]).tokens()["token_ids"][0], 5).tolist()
    n_vocab = model.get_output_embeddings().weight.shape[0]
    anatomy = dissect(model, [token % n_vocab for token in some_tokens])
    if anatomy.shape != manifest.shape:
        raise SettingsMismatchError(
            f"This model has other sizes than {manifest.model}. Give that one with --model."
        )
    within_blocks = any(other.sweep.sites != ("residual",) for other in tasks)
    sites = find_sites(anatomy, some_tokens) if within_blocks else residual_sites(anatomy)
    batch = Batch(everything, [task], anatomy, sites, PlainEngine)
    plain, run = batch.engine, batch.runs[task.ends[1]]
    # A foreign state near the end, which the tokens after it attend to.
    block, first = manifest.shape.n_layers // 2, max(len(run) - 3, 0)
    edit = Edit("residual", block, first, plain.states[block, run.places[:1]])
    trials = [Trial(run, 0), Trial(run, first, block, (edit,))]
    expected, (observed, _) = plain.run(trials, observe=["residual"])
    batch.require_stored(torch.stack(list(observed.values())).float().cpu(), run.places, slice(-1))
    batch.require_stored(expected[0], int(run.places[-1]))
    if can_pack(anatomy):
        try:
            got, _ = PackedEngine(anatomy, sites, plain.states, plain.positions).run(trials[1:])
        except DESIGN_FAULTS:
            return anatomy, sites, PlainEngine
        if (got[0] - expected[1]).norm() <= TOLERANCES[manifest.settings.dtype] * expected[
            1
        ].norm():
            return anatomy, sites, PackedEngine
    return anatomy, sites, PlainEngine
