"""Summaries of next-token distributions, computed a tile of tokens at a time.

A summary is a NumPy record array with one record for each token.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from fcdb.store.layout import Floats, Indices
from fcdb.store.lens import Lens

Records = NDArray[Any]

# A tile holds this many logits, unless that is too few tokens to repay reading the unembedding.
TILE_LOGITS, MIN_TILE_TOKENS = 2**25, 256
# A thread computes the logits of this many vocabulary entries at a time.
VOCABULARY_BLOCK = 2048
# A thread summarises this many logits at a time, which stay in the processor's cache.
STRIP_LOGITS = 2**20
# The search for the largest logits first takes the maximum of each group of this many.
GROUP_SIZE = 64

DIVERGENCE_TYPE = np.dtype([("kl", "f4"), ("kl_reverse", "f4"), ("logprob_change", "f4")])


def prediction_type(top_k: int) -> np.dtype[Any]:
    """Return the type of a token's record, whose fields are the results of `summarise`."""
    lists = [("top_token_ids", "i4", (top_k,)), ("top_logprobs", "f4", (top_k,))]
    return np.dtype([("logprob", "f4"), ("rank", "i4"), ("entropy", "f4"), *lists])


def as_records(fields: Sequence[Any], dtype: np.dtype[Any]) -> Records:
    """Combine an array for each field of `dtype`, in order, into one record array."""
    records = np.empty(len(fields[0]), dtype)
    for name, values in zip(dtype.names or (), fields, strict=True):
        records[name] = values
    return records


def tile_tokens(n_vocab: int) -> int:
    """Return the number of tokens whose logits are held at once."""
    return max(TILE_LOGITS // n_vocab, MIN_TILE_TOKENS)


def summarise(logits: Any, token_ids: Any, top_k: int, xp: Any = np) -> list[Any]:
    """Return the fields of `prediction_type` for each row of `logits`, which is overwritten.

    `logits` (token, vocab) are finite float32 values, and `token_ids` are the tokens that followed.
    `xp` is their array module, NumPy or torch. A tensor's results stay on its device.
    """
    top_logits, top_ids = _largest(logits, top_k) if xp is np else logits.topk(top_k)
    logits -= top_logits[:, :1]
    own = logits[xp.arange(len(logits), device=logits.device), token_ids]
    rank = (logits > own[:, None]).sum(1, dtype=xp.int32) + 1
    weights = xp.exp(logits)
    total = weights.sum(1)
    log_total = xp.log(total)
    weights *= logits
    entropy = log_total - weights.sum(1) / total
    top_logprobs = top_logits - top_logits[:, :1] - log_total[:, None]
    return [own - log_total, rank, entropy, top_ids, top_logprobs]


def _largest(logits: Floats, k: int) -> tuple[Floats, Indices]:
    """Return the `k` largest values of each row and their indices, largest first.

    They must lie in the `k` groups of columns with the largest maxima, or in the columns that are
    left over. Searching only those is several times as fast as partitioning the whole row.
    """
    n_rows, n_columns = logits.shape
    n_groups = n_columns // GROUP_SIZE
    n_grouped = n_groups * GROUP_SIZE if n_groups > k else 0
    candidates = np.tile(np.arange(n_grouped, n_columns), (n_rows, 1))
    if n_grouped:
        maxima = logits[:, :n_grouped].reshape(n_rows, GROUP_SIZE, n_groups).max(1)
        groups = np.argpartition(maxima, -k)[:, -k:]
        members = groups[:, :, None] + np.arange(0, n_grouped, n_groups)
        candidates = np.concatenate([members.reshape(n_rows, -1), candidates], axis=1)
    rows = np.arange(n_rows)[:, None]
    ids = candidates[rows, np.argsort(-logits[rows, candidates])[:, :k]]
    return logits[rows, ids], ids


def _compare(logits: Floats, other_logits: Floats, token_ids: Indices) -> list[Any]:
    """Return the fields of `DIVERGENCE_TYPE` for each row. Both arrays are overwritten."""
    logits -= logits.max(1, keepdims=True)
    other_logits -= other_logits.max(1, keepdims=True)
    gaps = logits - other_logits
    log_totals, mean_gaps = [], []
    for side in (logits, other_logits):
        weights = np.exp(side, out=side)
        total = weights.sum(1)
        weights *= gaps
        log_totals.append(np.log(total))
        mean_gaps.append(weights.sum(1) / total)
    # The difference between the two log-probabilities of a token is its gap minus this.
    offset = log_totals[0] - log_totals[1]
    kl, kl_reverse = mean_gaps[0] - offset, offset - mean_gaps[1]
    change = offset - gaps[np.arange(len(gaps)), token_ids]
    return [kl.clip(0), kl_reverse.clip(0), change]


def predict(lens: Lens, states: Floats, token_ids: Indices, top_k: int) -> Records:
    """Return a record of `prediction_type` for each token, given the last state before it."""
    summary = partial(summarise, top_k=top_k)
    return _by_tile([lens], [states], token_ids, summary, prediction_type(top_k))


def diverge(lenses: Sequence[Lens], states: Sequence[Floats], token_ids: Indices) -> Records:
    """Return a record of `DIVERGENCE_TYPE` for each token, given two models' states before it."""
    return _by_tile(lenses, states, token_ids, _compare, DIVERGENCE_TYPE)


def _by_tile(
    lenses: Sequence[Lens],
    states: Sequence[Floats],
    token_ids: Indices,
    summary: Callable[..., list[Any]],
    dtype: np.dtype[Any],
) -> Records:
    """Return `summary(*logits, token_ids)` as records, with the logits of each lens's `states`.

    All threads work on one tile, first by vocabulary and then by token, so that memory does not
    grow with the number of cores.
    """
    n_tokens, n_vocab = len(token_ids), len(lenses[0].bias)
    records, tile_size = np.empty(n_tokens, dtype), tile_tokens(n_vocab)
    tiles = np.empty((len(lenses), min(tile_size, n_tokens), n_vocab), np.float32)
    blocks = [slice(n, n + VOCABULARY_BLOCK) for n in range(0, n_vocab, VOCABULARY_BLOCK)]
    strip_size = max(STRIP_LOGITS // n_vocab, 1)

    def multiply(lens: Lens, normed: Floats, tile: Floats, block: slice) -> None:
        np.matmul(normed, lens.unembedding[block].T, out=tile[: len(normed), block])

    def summarise_strip(start: int, stop: int, first: int) -> None:
        last = min(first + strip_size, stop)
        products = tiles[:, first - start : last - start]
        logits = [lens.finish(p, lens.bias) for lens, p in zip(lenses, products, strict=True)]
        records[first:last] = as_records(summary(*logits, token_ids[first:last]), dtype)

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(CPU_COUNT) as pool:
        for start in range(0, n_tokens, tile_size):
            stop = min(start + tile_size, n_tokens)
            for lens, own_states, tile in zip(lenses, states, tiles, strict=True):
                normed = lens.norm(own_states[start:stop]).astype(np.float32)
                list(pool.map(partial(multiply, lens, normed, tile), blocks))
            list(pool.map(partial(summarise_strip, start, stop), range(start, stop, strip_size)))
    return records
