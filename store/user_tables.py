"""Saving a user's own result as a table, so that SQL can join it."""

from collections.abc import Collection
from typing import Any

import pandas as pd
import pyarrow as pa
import xarray as xr

from fcdb.errors import UsageError
from fcdb.store.files import atomic_write, require_inside
from fcdb.store.folder import ExperimentFolder
from fcdb.store.materialize import schema_of, writing
from fcdb.store.parquet import TOKEN_LISTS, write_table
from fcdb.store.results import (
    SAVED_AT,
    TABLE_NAME,
    USER_PREFIX,
    final_file,
    made_by,
    records_of,
    result_tables,
)
from fcdb.store.tables import TABLES

MAX_ROWS = 10**8
_TOKEN_LABELS = ("query_id", "run", "position", "token", *TOKEN_LISTS.values())
_PLAN_TABLES = ("experiments", "queries", "runs", "tokens")


def save_table(folder: ExperimentFolder, name: str, data: Any, replace: bool) -> None:
    """Store a DataArray, a Dataset or a DataFrame as a table of the experiment.

    Raise UsageError if the name is reserved or holds a result that fcdb computed, or if it holds a
    saved table and `replace` is false.
    """
    require_table_name(name, [table.name for table in TABLES.values() if table.is_reserved])
    rows = table_rows(folder, data)
    table = pa.Table.from_pandas(rows, schema_of(rows), preserve_index=False)
    with writing(folder, lambda: True):
        if name in TABLES and records_of(folder, name):
            raise UsageError(
                f"`{made_by(name)}` has filled the table {name!r} of {folder.name!r}. "
                f"Save yours under another name, such as {USER_PREFIX + name!r}."
            )
        if name in result_tables(folder) and not replace:
            raise UsageError(f"Table {name!r} exists. Pass replace=True, or choose another name.")
        file = final_file(folder, name)
        require_inside(file, folder.path)
        with atomic_write(file) as draft:
            write_table(draft, table.replace_schema_metadata({SAVED_AT: folder.data_version()}))


def require_table_name(name: str, reserved: Collection[str]) -> None:
    if not TABLE_NAME.fullmatch(name) or name in (*_PLAN_TABLES, *reserved):
        raise UsageError(
            f"{name!r} cannot name a table. Use lower-case letters, digits and underscores, "
            "and not the name of one of fcdb's own."
        )


def table_rows(folder: ExperimentFolder, data: Any) -> pd.DataFrame:
    """Convert a DataArray, a Dataset or a DataFrame to rows, with `query` renamed `query_id`.

    Coordinates that repeat columns of `queries` are dropped, as is the column `experiment`. Raise
    UsageError if there are no rows, or if some belong to another experiment.
    """
    in_queries = {name for column in folder.query_columns() for name in (column, f"user_{column}")}
    if isinstance(data, xr.DataArray | xr.Dataset):  # They too would make a join ambiguous.
        labels = {*folder.run_labels(), *folder.token_labels()}
        data = data.drop_vars([name for name in data.coords if name in labels])
    rows = _as_rows(data, in_queries).rename(columns={"query": "query_id"})
    if set(rows.get("experiment", [])) - {folder.name}:
        raise UsageError(
            f"Some rows belong to other experiments than {folder.name!r}. Filter them."
        )
    rows = rows.drop(columns="experiment", errors="ignore").rename(columns=str)
    if rows.empty:
        raise UsageError("The table has no rows or no columns, so there is nothing to save.")
    return rows


def _as_rows(data: Any, in_queries: Collection[str]) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data.reset_index(drop=all(name is None or name in data for name in data.index.names))
    if isinstance(data, xr.DataArray):
        is_free = data.name is not None and data.name not in data.coords
        data = data.to_dataset(name=data.name if is_free else "value")
    if not isinstance(data, xr.Dataset):
        raise UsageError("Only a DataArray, a Dataset or a DataFrame can be saved as a table.")
    if (n_rows := pd.Series(data.sizes).astype(float).prod()) > MAX_ROWS:
        raise UsageError(f"That would be {n_rows:,.0f} rows. Reduce it first, as over `unit`.")
    # A query's own columns are in `queries` already, and would make a join ambiguous.
    repeated = [
        name
        for name, coord in data.coords.items()
        if name in in_queries
        and (coord.dims == ("query",) or (coord.dims == ("token",) and name not in _TOKEN_LABELS))
    ]
    data = data.drop_vars(repeated).compute()
    return (
        data.to_dataframe().reset_index()
        if data.dims
        else data.expand_dims("_").to_dataframe().reset_index(drop=True)
    )
