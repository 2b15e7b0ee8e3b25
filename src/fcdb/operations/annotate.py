"""Adding and correcting labels after the capture."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.operation import Flag, operation
from fcdb.parameters import ColumnMap

if TYPE_CHECKING:
    import pandas as pd

    from fcdb.handles import ExperimentHandle


@operation(command="annotate", arguments=["experiment", "labels"])
def annotate(
    exp: "ExperimentHandle",
    labels: Annotated[Any, Flag(kind=Path)],
    *,
    replace: bool = False,
    map: ColumnMap = None,
) -> "pd.DataFrame":
    """Add or correct labels of queries, runs, tokens or spans of characters.

    The labels become columns of `queries`, `runs` or `tokens`, and work wherever ingested columns
    do. A call is applied whole or not at all.

    Parameters
    ----------
    labels
        A CSV, TSV, JSON, JSONL, Parquet or xlsx file. In Python, also a DataFrame or a list of
        dicts. The column `query_id` or `id` names each row's query. With `run` too, the row labels
        one run. With `position`, it labels a token, and with `start` and `end`, the tokens of those
        characters. Every other column is a label.
    replace
        Allow a stored value to be replaced by a different one.
    map
        How to read the columns, as in id=COLUMN or ignore=COLUMN.

    Returns
    -------
    One row for each `column`, with its `table` and the numbers of values that were added, replaced
    and unchanged.

    Notes
    -----
    An empty cell changes nothing, so a file need only have the labels that are known. Values take
    the type of a column that exists. Results that read a changed column become stale, and others
    stay current. Replaced values are kept in the table `label_history`.

    `start` and `end` count characters as `text[start:end]` does, like `char_start` and `char_end`
    in `tokens`. A token that lies in two spans belongs to the one that has more of it. Labels of
    tokens need `run` if the query has several runs.

    These are refused: an unknown id, run or position; two rows that give one query, run or token
    different values, which includes overlapping spans in one column; a name that another of the
    three tables uses; and a change to a column that describes the capture, such as a text. Such a
    column may be present with its stored values, so the file that was ingested can be corrected and
    given here.

    Examples
    --------
    >>> exp.annotate([{"id": "q001", "topic": "sport"}])  # doctest: +SKIP
    >>> exp.annotate([{"id": "q001", "start": 4, "end": 9, "entity": "LOC"}])  # doctest: +SKIP
    """
    import pandas as pd

    from fcdb.queries.annotations import read_annotations
    from fcdb.store.annotations import writing

    given = read_annotations(labels, map)
    cells, changes = writing.annotate(exp.folder, given, exp.study.correctable, replace=replace)
    rows = [
        (cells.level, c.column, len(c.cells) - c.n_replaced, c.n_replaced, c.n_unchanged)
        for c in changes
    ]
    return pd.DataFrame(rows, columns=["table", "column", "n_added", "n_replaced", "n_unchanged"])
