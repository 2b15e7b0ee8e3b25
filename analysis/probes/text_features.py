"""What a probe knows of its rows without their states, for its baselines and its groups."""

import hashlib
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from fcdb.analysis.probes.label_rows import EVERY_TOKEN
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import TEMPLATE, UNKNOWN_TOKEN, Indices
from fcdb.store.plan import rows_in

_RUN = ["query_id", "run"]
# Python objects take several times the memory of a frame, so only this many rows are held as such.
_ROWS_AT_ONCE = 2**16


def with_text_features(
    folder: ExperimentFolder, rows: pd.DataFrame, readout: str, by_text: bool = False
) -> pd.DataFrame:
    """Return a probe's `rows` with four columns of text features, for baselines and grouping.

    `token` is the id of the token that is read, and `words` is the text up to that token (empty if
    each token is a row). `context` is a hash of the tokens up to it, and `whole` a hash of the run.
    With `by_text`, all are made from the tokens' texts, so that they agree between tokenizers.
    """
    origin, of_tokens = folder.manifest.origin, readout == EVERY_TOKEN
    lists = ["token_ids"] if of_tokens and not origin else ["token_ids", "texts"]
    if by_text:
        lists = ["token_ids", "texts", "segments"]
    table = folder.runs(folder.committed(), [*_RUN, *lists], rows["query_id"].unique())
    stored = pd.MultiIndex.from_frame(table.select(_RUN).to_pandas())
    numbers = stored.get_indexer(pd.MultiIndex.from_frame(rows[_RUN]))
    positions, parts = rows["position"].to_numpy(), []
    batch: list[tuple[Any, ...]] = []
    # The rows of a run are consecutive, in the order of their positions.
    for members in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(numbers)) + 1):
        run = {name: table[name][numbers[members[0]]].values for name in lists}
        batch += _of_run(run, positions[members].tolist(), of_tokens, by_text)
        if len(batch) >= _ROWS_AT_ONCE or members[-1] == len(rows) - 1:
            parts.append(pd.DataFrame(batch, columns=["token", "words", "context", "whole"]))
            batch = []
    rows = rows.join(pd.concat(parts).set_axis(rows.index))
    if origin is None:
        return rows
    # Ids alone, as from vLLM, spell no text.
    has_tokens = origin.has_tokens and not (by_text and (rows["token"] == "").all())
    return _of_imported(folder, rows, of_tokens, has_tokens)


def _of_run(
    run: dict[str, Any], positions: list[int], of_tokens: bool, by_text: bool
) -> Iterator[tuple[Any, ...]]:
    """Yield the `token`, `words`, `context` and `whole` at some increasing positions of a run."""
    ids, texts = run["token_ids"].to_numpy(), run["texts"].to_pylist() if "texts" in run else []
    if ids[0] == UNKNOWN_TOKEN:
        ids = _ids_of_texts(texts)
    if by_text:
        segments = run["segments"].to_pylist()
        own = [t if s != TEMPLATE else "" for t, s in zip(texts, segments, strict=True)]
    whole = _text_digest(own) if by_text else _digest(ids)
    context, n_hashed = hashlib.blake2b(digest_size=12), 0
    for position in positions:
        words = "" if of_tokens else "".join(texts[: position + 1])
        if by_text:
            yield texts[position], words, _text_digest(own[: position + 1]), whole
        else:
            context.update(ids[n_hashed : position + 1].tobytes())
            n_hashed = position + 1
            yield ids[position], words, context.hexdigest(), whole


def _ids_of_texts(texts: list[str]) -> Indices:
    """Return a number for each imported token that has only a text."""
    return np.array([zlib.crc32(text.encode()) if text else UNKNOWN_TOKEN for text in texts])


def _of_imported(
    folder: ExperimentFolder, rows: pd.DataFrame, of_tokens: bool, has_tokens: bool
) -> pd.DataFrame:
    """Fill in what imported rows' tokens do not show, from their queries' texts and values."""
    wanted = rows_in(folder.committed(), rows["query_id"].unique())
    queries = folder.queries(["query_id", "query_hash", "text"], wanted).set_index("query_id")
    texts = rows["query_id"].map(queries["text"].astype("string").fillna(""))
    if not of_tokens:  # One token's text, as in an export of readouts, is not the whole text.
        rows["words"] = rows["words"].where((rows["words"] != "") & has_tokens, texts)
    if has_tokens:
        return rows
    # An imported query's hash is that of its values, and so the same for equal inputs.
    hashes = rows["query_id"].map(queries["query_hash"])
    digests = {text: _text_digest([text]) for text in texts.unique()}
    rows["whole"] = texts.map(digests).where(texts.str.strip() != "", hashes)
    places = hashes + " " + rows["run"] + " " + rows["position"].astype(str)
    return rows.assign(context=places if of_tokens else rows["whole"])


def _text_digest(texts: list[str]) -> str:
    """Return a hash of some tokens' ASCII characters, without spaces, or of all if there are few.

    Tokenizers differ in the spaces that they add, and in the other characters that they split.
    """
    text = "".join("".join(texts).split())
    in_ascii = text.encode("ascii", "ignore")
    kept = in_ascii if 2 * len(in_ascii) > len(text) else text.encode()
    return hashlib.blake2b(kept, digest_size=12).hexdigest()


def _digest(ids: Indices) -> str:
    return hashlib.blake2b(ids.tobytes(), digest_size=12).hexdigest()
