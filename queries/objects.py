"""Reading rows from Python objects: strings, dicts, DataFrames and Hugging Face datasets."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from fcdb.errors import UsageError
from fcdb.queries.formats import numbered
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
    is_chat = isinstance(first, list) and all(isinstance(turn, Mapping) for turn in first)
    if is_chat or isinstance(first, str):
        column = MESSAGES if is_chat else TEXT
        items = ({column: i if type(i) is str or not is_missing(i) else None} for i in items)
    return stream_rows("The query set", numbered(items))


def _items(source: Any) -> Iterator[Any]:
    import pandas as pd

    if isinstance(source, pd.DataFrame):
        return _frame_rows(source)
    if isinstance(source, Mapping):
        raise UsageError(
            f"The queries are a dict, with the keys {', '.join(map(str, source))}. Give a list of "
            "rows, a DataFrame, or one split of a dataset, such as dataset['train']."
        )
    if isinstance(source, set | frozenset):
        raise UsageError("The queries are a set, whose order changes between runs. Sort it first.")
    # Whoever holds a Dataset has imported the package, which fcdb does not depend on.
    datasets = sys.modules.get("datasets")
    # Under a format or a transform, only the Dataset's own iterator knows what a row is.
    if datasets and isinstance(source, datasets.Dataset) and source.format["type"] is None:
        return _dataset_rows(source.iter(BATCH_ROWS))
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
        yield from batch.astype(object).where(batch.notna(), None).to_dict("records")


def _dataset_rows(batches: Iterable[Mapping[str, list[Any]]]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for cells in zip(*batch.values(), strict=True):
            yield dict(zip(batch, cells, strict=True))
