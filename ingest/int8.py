"""Calibrating `--store-dtype int8`, quantising on the model's device, and judging the error.

An error here is the norm of a row's rounding error, divided by the row's distance from the centre
of the ordinary tokens, or for a sink from that of the sinks. `store/int8.py` has the format.
"""

import heapq
import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from fcdb.errors import NotApplicableError
from fcdb.ingest.placement import MIN_SHARED_TOKENS
from fcdb.model.hardware import upload
from fcdb.model.inputs import ModelInput, Read
from fcdb.model.precision import non_finite_state
from fcdb.model.runner import Runner
from fcdb.store.int8 import N_EXTRA_COLUMNS, Calibration, Quantiser
from fcdb.store.layout import Floats, Indices, common_length
from fcdb.store.sites import ATTENTION, EXPERT_WEIGHTS, Capture

# The largest median error of a layer in the sample. Dense sites have about 1%, and the neurons of
# an MLP, of which a few are far larger than the rest, have 2% or more.
MAX_SAMPLE_ERROR = 0.03
# A partition gets more room, so that chance alone does not stop an ingest whose sample passed.
MAX_PARTITION_ERROR = 2 * MAX_SAMPLE_ERROR
SAMPLE_TOKENS, MAX_SAMPLE_RUNS, MIN_TOKENS_PER_RUN = 1024, 512, 32
# A run's last tokens are always sampled, since a template ends there and readouts are taken there.
N_LAST_TOKENS = 5
# The middle of a longer run is cut out, which bounds the time that calibrating takes.
MAX_RUN_TOKENS = 1024
HELD_OUT_SHARE = 0.25
# The first two groups. Each later one is for a frequent token.
ORDINARY, SINKS = 0, 1
MAX_FREQUENT_TOKENS, MIN_OCCURRENCES = 14, 12
# A token counts as an attention sink if it is this many times further from the centre than most.
SINK_DISTANCE = 10
# With a power of 1, a wide unit's coarse steps would dominate the error. With 0, its range would
# make every step coarse. This one did best over the sites of GPT-2 and SmolLM2.
SPREAD_POWER = 0.75
MAX_CODE = 127
# Scales have six significant bits, and stay within the normal range of float32.
MANTISSA_BITS, MAX_EXPONENT = 6, 120
# Values are quantised in slabs that fit a processor's cache, or that need few kernels on a GPU.
CPU_SLAB_VALUES, GPU_SLAB_VALUES = 2**17, 2**23


def calibrate(
    runner: Runner, runs: Iterable[list[int]], captures: Sequence[Capture]
) -> Calibration:
    """Run the model on a sample of the runs' token ids, and fit a quantiser to each stored layer.

    Raise NotApplicableError if a site's error is too large on tokens that were not fitted.
    """
    inputs, owners, positions = _sample(runs)
    is_held_out = np.random.default_rng(0).random(len(positions)) < HELD_OUT_SHARE
    is_held_out &= positions > 0
    is_fitted = ~is_held_out
    kinds = np.array([_kind(inputs[n], at) for n, at in zip(owners, positions, strict=True)])
    layers_by_site = {
        c.site: c.layers for c in captures if c.site not in (ATTENTION, EXPERT_WEIGHTS)
    }
    reads = [Read(*place, owners, positions, on_host=True) for place in layers_by_site.items()]
    calibration = Calibration(quantisers := dict[tuple[str, int], Quantiser]())
    for read, computed in zip(reads, runner.run(inputs, reads), strict=True):
        values = computed.cpu().float().numpy()
        for layer, rows in zip(read.layers, values, strict=True):
            if not np.isfinite(rows).all():
                raise non_finite_state(layer)
            quantisers[read.site, layer] = _fit(
                rows[is_fitted], positions[is_fitted], kinds[is_fitted]
            )
        _, errors = quantise(torch.from_numpy(values[:, is_held_out]), read, calibration)
        if is_held_out.any():
            medians = np.median(errors.numpy(), axis=1)
            _require_small(read, medians, MAX_SAMPLE_ERROR, "a sample", "Nothing was stored.")
    return calibration


def _sample(runs: Iterable[list[int]]) -> tuple[list[ModelInput], Indices, Indices]:
    """Return some random runs, and the run number and position of each sampled token.

    A run gives only tokens after any long header that an earlier run has. Such a header then counts
    once, as it does in the store.
    """
    rng = random.Random(0)
    candidates = heapq.nsmallest(MAX_SAMPLE_RUNS, runs, key=lambda _: rng.random())
    per_run = max(MIN_TOKENS_PER_RUN, SAMPLE_TOKENS // len(candidates))
    # In sorted order, where the runs that share the most are neighbours.
    chosen: list[list[int]] = []
    inputs: list[ModelInput] = []
    positions: list[Indices] = []
    for run in candidates:
        at, token_ids = bisect_left(chosen, run), np.array(run, np.int64)
        neighbours = chosen[max(at - 1, 0) : at + 1]
        start = max((common_length(token_ids, np.array(ids)) for ids in neighbours), default=0)
        start = start if start >= MIN_SHARED_TOKENS else 0
        half = MAX_RUN_TOKENS // 2
        token_ids = np.delete(token_ids, slice(start + half, -half))
        chosen.insert(at, run)
        inputs.insert(at, ModelInput(token_ids))
        positions.insert(at, _some_positions(range(start, len(token_ids)), per_run, rng))
        if sum(map(len, positions)) >= SAMPLE_TOKENS:
            break
    owners = np.repeat(np.arange(len(inputs)), [len(of_run) for of_run in positions])
    return inputs, owners, np.concatenate(positions)


def _some_positions(positions: range, n: int, rng: random.Random) -> Indices:
    """Return at most `n` positions, in order: the first, the last few, and random ones between."""
    if len(positions) <= n:
        return np.array(positions, np.int64)
    between = rng.sample(positions[1:-N_LAST_TOKENS], n - 1 - N_LAST_TOKENS)
    return np.array([positions[0], *sorted(between), *positions[-N_LAST_TOKENS:]], np.int64)


def _kind(run: ModelInput, position: int) -> int:
    """Return a token's id, or -1 minus its id if it ends its run.

    A chat template's last token also occurs earlier in the text, where its state is quite another.
    """
    token_id = int(run.token_ids[position])
    return -1 - token_id if position == len(run.token_ids) - 1 else token_id


def _frequent(kinds: Indices) -> list[int]:
    """Return the few kinds of token that get their own centres, beginning with last tokens."""
    common = [k for k, count in Counter(kinds.tolist()).most_common() if count >= MIN_OCCURRENCES]
    return sorted(common, key=lambda kind: kind >= 0)[:MAX_FREQUENT_TOKENS]


def _fit(rows: Floats, positions: Indices, kinds: Indices) -> Quantiser:
    """Fit a quantiser to one layer's `rows` (token, unit), given each row's position and `_kind`.

    Its groups are the ordinary tokens, the first tokens and other sinks, and each frequent token.
    """
    is_first = positions == 0
    is_later = is_first if is_first.all() else ~is_first
    centre = np.median(rows[is_later], axis=0)
    distances = np.linalg.norm(rows - centre, axis=1)
    is_ordinary = is_later & (distances <= SINK_DISTANCE * np.median(distances[is_later]))
    sinks = rows[is_first | ~is_ordinary]
    centres = [centre, np.median(sinks, axis=0)]
    spreads = [_spread(rows[is_ordinary] - centre), _spread(sinks - centres[SINKS])]
    # A template's token varies little between texts, and that variation is what a probe reads.
    for kind in _frequent(kinds[~is_first]):
        own = rows[is_ordinary & (kinds == kind)]
        centres.append(np.median(own, axis=0) if len(own) else centre)
        spreads.append(spreads[ORDINARY])
    return Quantiser(np.stack(centres), np.stack(spreads))


def _spread(centred: Floats) -> Floats:
    """Return each unit's spread, as a multiple of a typical unit's, given rows (token, unit).

    None is below 1, since a unit that was constant in the sample may vary elsewhere.
    """
    deviations = np.sqrt(np.square(centred, dtype=np.float64).mean(0))
    # The second term matters only if most units are constant, and the third if all are.
    typical = max(np.median(deviations), deviations.mean() / 10, np.finfo(np.float32).tiny)
    return np.asarray((deviations / typical).clip(1) ** SPREAD_POWER, np.float32)


def quantise(values: Tensor, read: Read, calibration: Calibration) -> tuple[Tensor, Tensor]:
    """Return the int8 rows for `values` (layer, row, unit), and their errors (layer, row).

    `read` names the site and the layers. The work is done on the values' device, with no wait.
    """
    n_layers, n_rows, width = values.shape
    quantisers = [calibration.quantisers[read.site, layer] for layer in read.layers]
    centre = upload(np.stack([q.centre for q in quantisers]), values.device)
    spread = upload(np.stack([q.spread for q in quantisers]), values.device)
    stored = values.new_empty((n_layers, n_rows, width + N_EXTRA_COLUMNS), dtype=torch.int8)
    errors = values.new_empty((n_layers, n_rows), dtype=torch.float32)
    slab = CPU_SLAB_VALUES if values.is_cpu else GPU_SLAB_VALUES
    step = max(slab // (n_layers * width), 1)
    for rows in (slice(first, first + step) for first in range(0, n_rows, step)):
        stored[:, rows], errors[:, rows] = _quantise_slab(values[:, rows], centre, spread)
    return stored, errors


def _quantise_slab(values: Tensor, centre: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise each row in the group whose centre is nearest, and return the rows and their errors.

    `centre` and `spread` are (layer, group, unit).
    """
    ordinary = centre[:, ORDINARY, None]
    from_ordinary, offsets = values - ordinary, centre - ordinary
    # This is half the squared distance to each centre, minus a term that all of them share.
    farness = offsets.square().sum(-1)[:, None] / 2 - from_ordinary @ offsets.mT
    group = farness.argmin(-1)
    layer = torch.arange(len(values), device=values.device)[:, None]
    centred, spread = values - centre[layer, group], spread[layer, group]
    distance = torch.where(group == SINKS, _norms(centred), _norms(from_ordinary))
    scaled = centred.div_(spread)
    least_scale = scaled.abs().amax(-1) / MAX_CODE
    exponent = (least_scale.log2().ceil() - MANTISSA_BITS).clamp(-MAX_EXPONENT, MAX_EXPONENT)
    mantissa = (least_scale / exponent.exp2()).ceil().clamp(min=1)
    scale = mantissa * exponent.exp2()
    codes = scaled.div_(scale[..., None]).round()
    error = _norms(scaled.sub_(codes).mul_(spread)) * scale
    rows = torch.cat([codes, torch.stack([mantissa, exponent, group.float()], -1)], -1)
    return rows.to(torch.int8), error / distance.clamp(min=torch.finfo(torch.float32).tiny)


def _norms(values: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(values, dim=-1)
    return norms


def judge_partition(
    number: int, reads: Sequence[Read], errors: Sequence[Floats]
) -> dict[str, dict[str, list[float]]]:
    """Return the `errors` of a partition's commit, or raise NotApplicableError if one is too large.

    `errors` has an array (layer, row) for each of `reads`, and `number` is the partition's.
    """
    recorded: dict[str, dict[str, list[float]]] = {}
    # A site's tokens and readouts are judged together.
    for read in {(read.site, *read.layers): read for read in reads}.values():
        parts = [
            part
            for each, part in zip(reads, errors, strict=True)
            if (each.site, each.layers) == (read.site, read.layers)
        ]
        if not (of_layers := np.concatenate(parts, axis=1, dtype=np.float64)).size:
            continue
        medians = np.median(of_layers, axis=1)
        outcome = "What was committed is safe, but these texts need a new `--name`."
        _require_small(read, medians, MAX_PARTITION_ERROR, f"partition {number}", outcome)
        of_site = recorded.setdefault(read.site, {"layers": [], "median": [], "largest": []})
        of_site["layers"] += read.layers
        of_site["median"] += medians.round(6).tolist()
        of_site["largest"] += of_layers.max(1).round(6).tolist()
    return recorded


def _require_small(read: Read, medians: np.ndarray, limit: float, where: str, outcome: str) -> None:
    worst = int(np.argmax(medians))
    if not medians[worst] <= limit:
        raise NotApplicableError(
            f"int8 is too coarse for {read.site} at layer {read.layers[worst]}: its median error "
            f"in {where} is {medians[worst]:.1%} of the centred vector, and the limit is "
            f"{limit:.0%}. {outcome} Use `--store-dtype float16`, or leave that out with `--sites` "
            "or `--layers`."
        )
