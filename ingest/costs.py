"""Estimates of the disk and the memory that an ingest takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fcdb.ingest.options import IngestOptions
from fcdb.model.attention import MAX_SCORES
from fcdb.model.hardware import GPU_PASS_TOKENS
from fcdb.model.source import ModelSource
from fcdb.store import sites
from fcdb.store.int8 import N_EXTRA_COLUMNS
from fcdb.store.layout import PAIRS_PER_TOKEN, VALUE_BYTES, Extent
from fcdb.store.manifest import Settings
from fcdb.store.projections import projected_widths
from fcdb.store.sites import Capture
from fcdb.terminal import human_size

MIN_PARTITION_TOKENS, MAX_PARTITION_TOKENS = 2**11, 2**15
MIN_PARTITION_BYTES, MAX_GPU_PARTITION_BYTES = 2**26, 2**30
# A pass of a streamed model must be long enough to outlast the reading of its weights.
MAX_STREAMED_GPU_PARTITION_BYTES = 2**32
# What the allocator keeps of a pass's freed tensors.
MAX_ALLOCATOR_BYTES = 2**28
# Python, torch and the other libraries, with a tokenizer and their caches.
LIBRARY_BYTES = 800 * 10**6


class Memory(NamedTuple):
    """An estimate of an ingest's memory, in bytes.

    `weights` is the model's weights, and `of_pass` the working memory of one forward pass. They are
    in host memory only if `is_on_cpu`.
    """

    weights: int
    of_pass: int
    results: int
    """The results that wait in host memory to be written."""
    is_on_cpu: bool
    at_start: int = 0
    """What loading the weights or storing the lens takes on the host, and frees again."""

    @property
    def on_host(self) -> int:
        """The host memory that is needed while capturing, apart from Python and its libraries."""
        return self.results + (self.weights + self.of_pass if self.is_on_cpu else 0)

    @property
    def peak(self) -> int:
        """The most memory in use at once, on the host and the device together."""
        return LIBRARY_BYTES + self.weights + max(self.of_pass + self.results, self.at_start)

    def __str__(self) -> str:
        weights, of_pass, results = map(human_size, (self.weights, self.of_pass, self.results))
        return (
            f"about {human_size(self.peak)} at most, with {weights} of weights, {of_pass} for a "
            f"pass and {results} of results"
        )


def default_partition_tokens(
    captures: Sequence[Capture], *, on_cpu: bool, is_streamed: bool = False
) -> int:
    """Return the default number of tokens in a partition, a power of two from 2,048 to 32,768.

    It is large enough to keep the files few and, unless `on_cpu`, to fill a GPU's forward pass.
    """
    per_token = max(held_bytes(captures, Extent(1, PAIRS_PER_TOKEN // 2, 0)), 1)
    tokens = 1 << (MIN_PARTITION_BYTES // per_token).bit_length()
    if not on_cpu:
        n_bytes = MAX_STREAMED_GPU_PARTITION_BYTES if is_streamed else MAX_GPU_PARTITION_BYTES
        affordable = (1 << (n_bytes // per_token).bit_length()) // 2
        tokens = max(tokens, min(GPU_PASS_TOKENS, affordable))
    return min(max(MIN_PARTITION_TOKENS, tokens), MAX_PARTITION_TOKENS)


def held_bytes(captures: Sequence[Capture], size: Extent) -> int:
    """Return the bytes that the captured arrays take in memory for this many tokens and rows.

    `size` counts the tokens, the token pairs with attention weights, and the readout rows.
    """
    return sum(capture.n_values(size.along(capture)) for capture in captures) * VALUE_BYTES


def result_bytes(sizes: Sequence[int], store_dtype: str, *, on_cpu: bool) -> int:
    """Return the host memory for partitions that wait to be written, given their `held_bytes`."""
    if store_dtype == "float32":
        return sum(sizes)
    # A CPU also holds the float32 values of the partition that it is converting.
    narrowed = sum(sizes) * np.dtype(store_dtype).itemsize // VALUE_BYTES
    return narrowed + (max(sizes, default=0) if on_cpu else 0)


def stored_bytes(
    captures: Sequence[Capture], size: Extent, options: IngestOptions | Settings
) -> int:
    """Return an upper estimate of the bytes on disk for the tokens, pairs and rows in `size`.

    States computed in half precision and stored as float32 compress to under 3 bytes a value.
    """
    if options.store_dtype == "float16":
        return held_bytes(captures, size) // 2
    states = held_bytes(captures, size._replace(pair=0))
    weights = held_bytes(captures, Extent(pair=size.pair))
    if options.store_dtype == "int8":
        n_rows = sum(len(c.layers) * size.along(c) for c in captures if c.axis != "pair")
        return weights // 2 + states // VALUE_BYTES + n_rows * N_EXTRA_COLUMNS
    return weights + (states if options.dtype == "float32" else states * 3 // 4)


def pass_bytes(
    source: ModelSource, captures: Sequence[Capture], n_longest: int, n_per_pass: int
) -> int:
    """Estimate the working bytes of a forward pass.

    A pass usually has `n_per_pass` tokens, but may take all `n_longest` tokens of the longest run.
    """
    shape, n_blocks = source.expected_shape, blocks_needed(captures)
    # The keys and values of a run, and of the one before it.
    context = 4 * n_blocks * source.expected_width("k")
    working = 8 * shape.n_units + 3 * source.expected_width("mlp_act")
    scores = shape.n_heads * n_longest * max(n_longest, n_per_pass)
    if source.can_split_attention:
        scores = min(scores, MAX_SCORES)
    of_tokens = VALUE_BYTES * working * max(n_longest, n_per_pass)
    kept = min(2 * of_tokens, MAX_ALLOCATOR_BYTES)
    return VALUE_BYTES * (context * n_longest + 3 * scores) + of_tokens + kept


def lens_bytes(source: ModelSource) -> int:
    """Return the bytes that the model's unembedding takes in float32, as stored for the lens."""
    shape = source.expected_shape
    return 0 if source.is_encoder else shape.n_vocab * shape.n_units * VALUE_BYTES


def projection_bytes(source: ModelSource, captures: Sequence[Capture]) -> int:
    """Return the bytes of the output projections that are stored with `head_out` and `mlp_act`."""
    n_inputs = 0 if source.is_encoder else sum(projected_widths(captures).values())
    return n_inputs * source.expected_shape.n_units * VALUE_BYTES


def blocks_needed(captures: Sequence[Capture]) -> int:
    """Return the number of blocks that must run to compute all the captures."""
    return max(sites.blocks_needed(c.site, c.layers) for c in captures)
