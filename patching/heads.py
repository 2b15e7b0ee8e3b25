"""Patches inside attention: a head's pattern, and the paths from one head."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from fcdb.model.backend import ModelDescription
from fcdb.model.inputs import Edit, ModelInput, SiteLayer
from fcdb.patching.loaded_runs import LoadedRuns, Observed, Run
from fcdb.patching.sweeps import MODEL_SITES, Cell, Receiver


def head_edit(
    model: ModelDescription, place: SiteLayer, head: int, position: int, values: Tensor
) -> Edit:
    """Return the edit that gives one head its part of `values`, which holds all heads'."""
    units = model.head_units(place[1], head)
    return Edit(*place, position, values[:, units], units.start)


def outputs_with_source_patterns(
    loaded: LoadedRuns, targets: Sequence[Run], sources: Sequence[Observed]
) -> list[dict[SiteLayer, Tensor]]:
    """Return each target's `head_out`, as it is with the source's weights in just that block.

    A pattern depends only on the queries and keys. One pass serves all blocks, because each block
    starts from the target's unpatched states.
    """
    blocks, trials = loaded.model.shape.attention_blocks, []
    for target, source in zip(targets, sources, strict=True):
        states = loaded.states[:, target.places[source.first :]]
        edits = [Edit("resid", block, source.first, states[block]) for block in blocks]
        for place in ((site, block) for site in ("query", "key") for block in blocks):
            edits.append(Edit(*place, source.first, source.values[place]))
        trials.append(target.trial(edits))
    return loaded.read(trials, [s.first for s in sources], [("head_out", n) for n in blocks])


def path_trials(
    loaded: LoadedRuns,
    target: Run,
    observed: tuple[Observed, Observed],
    first: int,
    senders: Sequence[Cell],
    receivers: Sequence[Receiver],
) -> Mapping[Cell, ModelInput]:
    """Return the trial that measures each sender's paths, for those that reach a receiver.

    This is the path patching of Wang et al. (2022). A first pass gives the sender the source's
    output and holds every other head at the target's, so that only MLPs pass the change on. For the
    logits, that is all. Otherwise a second pass gives the receivers what they got in the first.
    """
    model, (source, own) = loaded.model, observed
    if not receivers and loaded.backend.skips_unchanged_tokens:
        first = len(target) - 1  # With every head frozen, no earlier token can reach the last.
    end = max((receiver.block for receiver in receivers), default=model.shape.n_layers)
    frozen = [
        Edit("head_out", block, first, own.since(first, ("head_out", block)))
        for block in model.shape.attention_blocks
    ]
    trials = {}
    for cell in (cell for cell in senders if cell.layer < end):
        assert cell.head is not None
        place = ("head_out", cell.layer)
        sent = head_edit(model, place, cell.head, first, source.since(first, place))
        trials[cell] = target.trial([sent, *(edit for edit in frozen if edit.layer > cell.layer)])
    if not receivers:
        return trials
    places = {r: (MODEL_SITES[r.site], r.block) for r in receivers}
    received = loaded.read([*trials.values()], [first] * len(trials), [*{*places.values()}])
    return {
        cell: target.trial(
            head_edit(model, place, receiver.head, first, values[place])
            for receiver, place in places.items()
            if receiver.block > cell.layer
        )
        for cell, values in zip(trials, received, strict=True)
    }
