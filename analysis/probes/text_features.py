"""What a probe knows of its rows without their states, for its baselines and its groups."""

import hashlib
import zlib

import numpy as np
import pandas as pd

from fcdb.analysis.probes.label_rows import EVERY_TOKEN
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import TEMPLATE, UNKNOWN_TOKEN, Indices
from fcdb.store.plan import rows_in

_RUN = ["query_id", "run"]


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
    found, ids, last_number = [], np.empty(0, np.int64), -1
    for number, position in zip(numbers, rows["position"], strict=True):
        if number != last_number:
            ids, last_number = table["token_ids"][number].values.to_numpy(), number
            if ids[0] == UNKNOWN_TOKEN:
                ids = _ids_of_texts(table["texts"][number].as_py())
        words = ""
        if not of_tokens:
            words = "".join(table["texts"][number].values[: position + 1].to_pylist())
        if by_text:
            texts, segments = (table[name][number].as_py() for name in ("texts", "segments"))
            own = [t if s != TEMPLATE else "" for t, s in zip(texts, segments, strict=True)]
            context, whole = _text_digest(own[: position + 1]), _text_digest(own)
            found.append((texts[position], words, context, whole))
        else:
            found.append((ids[position], words, _digest(ids[: position + 1]), _digest(ids)))
    rows = rows.join(pd.DataFrame(found, rows.index, ["token", "words", "context", "whole"]))
    if origin is None:
        return rows
    # Ids alone, as from vLLM, spell no text.
    has_tokens = origin.has_tokens and not (by_text and (rows["token"] == "").all())
    return _of_imported(folder, rows, of_tokens, has_tokens)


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
