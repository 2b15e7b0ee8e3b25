"""Text for the benchmarks, made of the built-in queries' sentences."""

import random
from functools import cache

from fcdb.queries import builtin_queries


@cache
def _sentences():
    return [f"{query.prompt} {query.correct}" for query in builtin_queries()]


def prose(n_sentences, seed):
    return " ".join(random.Random(seed).choices(_sentences(), k=n_sentences))


def corpus(tokenizer, n_tokens):
    """Return texts of about 100 to 500 tokens. No two open alike."""
    texts = []
    while n_tokens > 0:
        texts.append(f"{len(texts)}. {prose(2 + len(texts) % 9, len(texts))}")
        n_tokens -= len(tokenizer(texts[-1]).input_ids)
    return texts
