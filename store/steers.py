"""The tables `steers`, of the edits, and `steering`, which grows by a part for each batch.

A row depends only on its query, its edit and the model, so it stays true as an experiment grows.
"""

from dataclasses import replace

import pandas as pd
import pyarrow as pa

from fcdb.store.checked_json import digest
from fcdb.store.folder import ExperimentFolder
from fcdb.store.result_files import Provenance
from fcdb.store.result_parts import (
    drop_part,
    has_part,
    parts_of,
    provenance_now,
    read_part,
    writing_part,
)
from fcdb.store.tables import schema

STEERING = schema("query_id:text steer:text scale logit_diff response:text probe_score")
STEERS = schema("""
    steer:text control_of:text direction:text site:text layer:int mode:text formula:text
    positions:texts vector:vector length seed:int run:text token_ids:ints generate:int
    probe:text probe_layer:int digest:text
""")


class StoredSteer:
    """The rows of one named edit and of its random control. `edit` is a digest of its settings."""

    def __init__(self, folder: ExperimentFolder, name: str, edit: str) -> None:
        self._folder, self._name = folder, name
        record = provenance_now(folder, {"steer": name, "edit": edit})
        self._record: Provenance = replace(record, data_version="")

    def is_name_taken(self) -> bool:
        """Return whether another edit's rows have this name."""
        edits = (record.parameters["edit"] for _, _, record in self._parts("steers", "steering"))
        return any(edit != self._record.parameters["edit"] for edit in edits)

    def rows(self) -> pd.DataFrame:
        """Return this edit's rows of `steering`."""
        keys = (key for table, key, _ in self._parts("steering") if self._is_own(table, key))
        tables = [read_part(self._folder, "steering", key) for key in keys]
        return pa.concat_tables(tables or [STEERING.empty_table()]).to_pandas()

    @property
    def is_described(self) -> bool:
        return self._is_own("steers", self._name)

    def describe(self, rows: pd.DataFrame) -> None:
        """Write the edit's rows of `steers`, once any other edit's rows of its name have gone."""
        for table, key, _ in self._parts("steering"):
            if not self._is_own(table, key):
                drop_part(self._folder, table, key)
        with writing_part(self._folder, "steers", self._name, STEERS, self._record) as append:
            append(rows)

    def add(self, rows: pd.DataFrame) -> None:
        key = digest([self._name, rows["query_id"].tolist(), rows["scale"].tolist()])
        with writing_part(self._folder, "steering", key, STEERING, self._record) as append:
            append(rows)

    def _is_own(self, table: str, key: str) -> bool:
        return has_part(self._folder, table, key, self._record)

    def _parts(self, *tables: str) -> list[tuple[str, str, Provenance]]:
        return [
            (table, key, record)
            for table in tables
            for key, record in parts_of(self._folder, table).items()
            if record.parameters.get("steer") == self._name
        ]
