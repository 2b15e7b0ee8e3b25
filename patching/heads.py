"""Patches inside attention: a head's pattern, and the paths from one head."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from fcdb.model.backend import ModelDescription
from fcdb.model.hardware import upload
from fcdb.model.inputs import InputEdit, ModelInput, SiteLayer
from fcdb.patching.loaded_runs import LoadedRun, LoadedRuns, Observed
from fcdb.patching.sweeps import MODEL_SITES, Cell, Receiver


def head_edit(
    model: ModelDescription, site_layer: SiteLayer, head: int, position: int, values: Tensor
) -> InputEdit:
    """Return an edit that replaces one head's values. `values` (token, unit) covers all heads.

    The edit starts at the token `position`.
    """
    return InputEdit(*site_layer, position, values[:, model.head_units(site_layer[1], head)], head)


def outputs_with_source_patterns(
    loaded: LoadedRuns, targets: Sequence[LoadedRun], sources: Sequence[Observed]
) -> list[dict[SiteLayer, Tensor]]:
    """Return each target's `head_out` in each block, under the source's attention pattern there.

    This runs the model. `sources` has the observed queries and keys of each target's source run.

    A pattern depends only on the queries and keys. One pass serves all blocks, because each block
    starts from the target's unpatched states.
    """
    blocks, inputs = loaded.model.shape.attention_blocks, []
    for target, source in zip(targets, sources, strict=True):
        states = loaded.states[:, upload(target.stored_rows[source.first :], loaded.model.device)]
        edits = [InputEdit("resid", block, source.first, states[block]) for block in blocks]
        for site_layer in ((site, block) for site in ("query", "key") for block in blocks):
            edits.append(InputEdit(*site_layer, source.first, source.values[site_layer]))
        inputs.append(target.as_input(edits))
    return loaded.read(inputs, [s.first for s in sources], [("head_out", n) for n in blocks])


def path_inputs(
    loaded: LoadedRuns,
    target: LoadedRun,
    observed: tuple[Observed, Observed],
    first: int,
    senders: Sequence[Cell],
    receivers: Sequence[Receiver],
) -> Mapping[Cell, ModelInput]:
    """Return an edited input for each sender head, to measure its paths to the receivers.

    This is the path patching of Wang et al. (2022). A first pass gives the sender the source's
    output and holds every other head at the target's, so that only MLPs pass the change on. For the
    logits, that is all. Otherwise `receiver_inputs` turns these into the inputs of a second pass.

    `observed` has the source's and the target's unpatched values, and edits start at position
    `first`. Empty `receivers` means the logits. Senders that precede no receiver are left out.
    """
    model, (source, own) = loaded.model, observed
    if not receivers and loaded.backend.skips_unchanged_tokens:
        first = len(target) - 1  # With every head frozen, no earlier token can reach the last.
    end = max((receiver.block for receiver in receivers), default=model.shape.n_layers)
    frozen = [
        InputEdit("head_out", block, first, own.since(first, ("head_out", block)))
        for block in model.shape.attention_blocks
    ]
    inputs = {}
    for cell in (cell for cell in senders if cell.layer < end):
        assert cell.head is not None
        site_layer = ("head_out", cell.layer)
        sent = head_edit(model, site_layer, cell.head, first, source.since(first, site_layer))
        inputs[cell] = target.as_input(
            [sent, *(edit for edit in frozen if edit.layer > cell.layer)]
        )
    return inputs


def receiver_inputs(
    loaded: LoadedRuns, inputs: Sequence[ModelInput], receivers: Sequence[Receiver]
) -> list[ModelInput]:
    """Run `inputs` from `path_inputs`, and return ones that patch only what the receivers got."""
    site_layers = {r: (MODEL_SITES[r.site], r.block) for r in receivers}
    senders = [model_input.edits[0] for model_input in inputs]
    received = loaded.read(inputs, [s.position for s in senders], sorted({*site_layers.values()}))
    patched = []
    for model_input, sender, values in zip(inputs, senders, received, strict=True):
        edits = tuple(
            head_edit(loaded.model, site_layer, receiver.head, sender.position, values[site_layer])
            for receiver, site_layer in site_layers.items()
            if receiver.block > sender.layer
        )
        patched.append(replace(model_input, edits=edits))
    return patched
