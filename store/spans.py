"""Finding the tokens that ranges of characters cover.

Tokens and spans are given by their character offsets, as in slices. The tokens must be in order.
To treat many runs at once, add to each run's offsets the length of all the texts before it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fcdb.store.layout import Indices, ranges


class Characters(NamedTuple):
    """Ranges of characters, each from its start up to its end."""

    starts: Indices
    ends: Indices


def covered_tokens(
    tokens: Characters, spans: Characters, n_spaces: Indices | int = 0
) -> tuple[Indices, Indices]:
    """Return the indices of a token and of a span, for each pair that overlaps.

    The pairs are in the order of the tokens. A token's spans come best first: the one that has the
    most of its characters, then the shortest, and then the first. `n_spaces` is the length of each
    token's leading white space, which does not count towards that order.

    >>> tokens = Characters(np.array([0, 3, 8]), np.array([3, 8, 13]))  # New| York| City
    >>> spans = Characters(np.array([0, 0]), np.array([13, 8]))
    >>> [indices.tolist() for indices in covered_tokens(tokens, spans)]
    [[0, 0, 1, 1, 2], [1, 0, 1, 0, 0]]
    """
    firsts = np.searchsorted(tokens.ends, spans.starts, "right")
    counts = (np.searchsorted(tokens.starts, spans.ends) - firsts).clip(0)
    token, span = ranges(firsts, counts), np.repeat(np.arange(len(counts)), counts)
    starts, ends = spans.starts[span], spans.ends[span]
    visible = (tokens.starts + n_spaces)[token]
    n_shared = np.minimum(tokens.ends[token], ends) - np.maximum(visible, starts)
    order = np.lexsort((ends - starts, -n_shared, token))
    return token[order], span[order]


def are_best(token: Indices) -> NDArray[np.bool_]:
    """Given the tokens from `covered_tokens`, say which pairs have their token's best span."""
    return np.diff(token, prepend=-1) > 0


def best_spans(tokens: Characters, spans: Characters) -> tuple[Indices, Indices]:
    """Return the index of each token that a span covers, and that of its best span."""
    token, span = covered_tokens(tokens, spans)
    is_best = are_best(token)
    return token[is_best], span[is_best]
