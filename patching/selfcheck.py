"""The start-up checks: where a model can be patched, and whether packing is right for it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fcdb.ingest.packed import DESIGN_FAULTS, can_pack
from fcdb.ingest.selfcheck import ROOM, is_rounding
from fcdb.model.anatomy import Anatomy
from fcdb.model.identity import dissect_on_fixed_tokens, fixed_tokens
from fcdb.model.modifications import find_hooks
from fcdb.model.rounding import plain_states, state_rounding
from fcdb.model.sites import Sites, find_sites, residual_sites
from fcdb.patching.batch import Batch, Task
from fcdb.patching.engines import Engine, PackedEngine, PlainEngine
from fcdb.patching.trials import Edit, Run, Trial, editors, visiting
from fcdb.store.same_model import TOLERANCES, state_errors
from fcdb.store.selection import Selection


class CheckedModel(NamedTuple):
    anatomy: Anatomy
    sites: Sites
    engine: type[Engine]
    state_is_sufficient: bool
    """Whether later blocks know a token only through its residual state."""


def check_model(everything: Selection, tasks: Sequence[Task], model: Any) -> CheckedModel:
    """Find the model's sites, and try a patch of the longest target run in both engines."""
    dtype, task = everything.folder.manifest.settings.dtype, tasks[0]
    anatomy = dissect_on_fixed_tokens(model)
    some_tokens = np.resize(everything.only([task.query_id]).tokens()["token_ids"][0], 5).tolist()
    within_blocks = any(other.sweep.sites != ("residual",) for other in tasks)
    sites = find_sites(anatomy, some_tokens) if within_blocks else residual_sites(anatomy)
    is_sufficient = _state_is_sufficient(anatomy, dtype)
    engine: type[Engine] = PlainEngine
    if is_sufficient and can_pack(anatomy) and not find_hooks(model):
        batch = Batch(everything, [task], anatomy, sites, PlainEngine)
        if _packing_agrees(batch.engine, batch.runs[task.ends[1]], dtype):
            engine = PackedEngine
    return CheckedModel(anatomy, sites, engine, is_sufficient)


def _state_is_sufficient(anatomy: Anatomy, dtype: str) -> bool:
    """Whether giving the last token another token's state makes it end as that token does.

    It does not in a model that feeds the token to every block, or whose blocks share keys.
    """
    *stem, one, other = fixed_tokens(anatomy.model)[:5]
    source = plain_states(anatomy, [*stem, one])[:, -1:]
    target, n_layers = Run((*stem, other), np.arange(len(stem) + 1)), anatomy.shape.n_layers
    for block in {0, n_layers // 2, n_layers - 1}:
        edit = Edit("residual", block, len(stem), torch.from_numpy(source[block]))
        with visiting(residual_sites(anatomy), editors([Trial(target, 0, 0, (edit,))], [0])):
            patched = plain_states(anatomy, target.token_ids)[-1, -1:]
        if not state_errors(patched, source[-1]).max() <= TOLERANCES[dtype] / ROOM:
            return False
    return True


def _packing_agrees(plain: Engine, run: Run, dtype: str) -> bool:
    anatomy = plain.anatomy
    # A foreign state near the end, which the tokens after it attend to.
    block, first = anatomy.shape.n_layers // 2, max(len(run) - 3, 0)
    edit = Edit("residual", block, first, plain.states[block, run.places[:1]])
    trials = [Trial(run, first, block, (edit,))]
    try:
        got, _ = PackedEngine(anatomy, plain.sites, plain.states, plain.positions).run(trials)
    except DESIGN_FAULTS:
        return False
    errors = state_errors(got.numpy(), plain.run(trials)[0].numpy())
    return is_rounding(errors, dtype, lambda: state_rounding(anatomy, run.token_ids)[-1:])
