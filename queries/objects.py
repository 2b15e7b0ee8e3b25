"""Reading rows from Python objects: strings, dicts, DataFrames and Hugging Face datasets."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from fcdb.errors import UsageError
from fcdb.queries.formats import arrow_rows, numbered
from fcdb.queries.messages import is_chat, without_arrow_padding
from fcdb.queries.roles import MESSAGES, TEXT
from fcdb.queries.streams import N_OPENING_ROWS, RowStream, stream_rows

if TYPE_CHECKING:
    import pandas as pd

BATCH_ROWS = 256


def stream_object(source: Any) -> RowStream:
    """Open a collection or an iterator. Strings become `text`, and lists `messages`."""
    import pandas as pd

    items = _items(source)
    opening = list(islice(items, N_OPENING_ROWS))
    items = chain(opening, items)

    def is_missing(item: Any) -> bool:
        return pd.api.types.is_scalar(item) and bool(pd.isna(item))

    first = next((item for item in opening if not is_missing(item)), "")
    are_chats = isinstance(first, list) and (is_chat(first) or not first)
    if are_chats or isinstance(first, str):
        column = MESSAGES if are_chats else TEXT
        items = ({column: i if type(i) is str or not is_missing(i) else None} for i in items)
    return stream_rows("The query set", numbered(items))


def _items(source: Any) -> Iterator[Any]:
    import duckdb
    import pandas as pd
    import pyarrow as pa

    if isinstance(source, pd.DataFrame):
        return _frame_rows(source)
    if isinstance(source, Mapping):
        raise UsageError(
            f"The queries are a dict, with the keys {', '.join(map(str, source))}. Give a list of "
            "rows, a DataFrame, or one split of a dataset, such as dataset['train']."
        )
    if isinstance(source, set | frozenset):
        raise UsageError("The queries are a set, whose order changes between runs. Sort it first.")
    if isinstance(source, duckdb.DuckDBPyRelation):
        source = pa.RecordBatchReader.from_stream(source)
    if isinstance(source, pa.Table | pa.RecordBatchReader):
        batches = source.to_batches(BATCH_ROWS) if isinstance(source, pa.Table) else source
        return iter(arrow_rows((row for b in batches for row in b.to_pylist()), source.schema))
    # Whoever holds a Dataset has imported the package, which fcdb does not depend on.
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(source, datasets.Dataset | datasets.IterableDataset):
        # Under a format or a transform, only the Dataset's own iterator knows what a row is.
        is_plain = isinstance(source, datasets.Dataset) and source.format["type"] is None
        rows = _dataset_rows(source.iter(BATCH_ROWS)) if is_plain else iter(source)
        if source.features is None:
            return (without_arrow_padding(row, dict.fromkeys(row)) for row in rows)
        return iter(arrow_rows(rows, source.features.arrow_schema))
    try:
        items: Iterator[Any] = iter(source)
    except TypeError as error:
        raise UsageError(
            f"The queries cannot be read from an object of type {type(source).__name__}. Give a "
            "path, a list of texts or of rows, a DataFrame or a Dataset."
        ) from error
    return items


def _frame_rows(frame: "pd.DataFrame") -> Iterator[dict[Any, Any]]:
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    if frame.columns.has_duplicates:
        raise UsageError("The DataFrame has two columns of one name. Rename or drop one.")
    for start in range(0, len(frame), BATCH_ROWS):
        batch = frame.iloc[start : start + BATCH_ROWS]
        for row in batch.astype(object).where(batch.notna(), None).to_dict("records"):
            # pandas holds a list as an array if it came from Arrow, as in `read_parquet`.
            arrays = [name for name, cell in row.items() if getattr(cell, "dtype", None) == "O"]
            yield without_arrow_padding(row, dict.fromkeys(arrays))


def _dataset_rows(batches: Iterable[Mapping[str, list[Any]]]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for cells in zip(*batch.values(), strict=True):
            yield dict(zip(batch, cells, strict=True))
