"""One named edit's rows in the tables `steers` and `steering`.

A row depends only on its query, its edit and the model, so it stays true as an experiment grows.
"""

from collections.abc import Mapping

import pandas as pd
import pyarrow as pa

from fcdb.errors import SettingsMismatchError
from fcdb.patching.tables import STEERING, STEERS
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.materialize import Part, add_batch, due_parts, materialize
from fcdb.store.parquet import read_table
from fcdb.store.results import Provenance, records_of
from fcdb.store.staleness import Staleness


class StoredSteer:
    """Reads and writes the stored results of one steering edit and of its random control.

    The table `steering` has the measurements for each query and scale, and `steers` describes the
    edit. `name` labels the edit, `edit` is a digest of its settings, and `inputs` has the version
    of each result that it was built from. If `save` is false, new rows are only kept in memory.
    """

    def __init__(
        self, folder: ExperimentFolder, name: str, edit: str, inputs: Mapping[str, str], save: bool
    ) -> None:
        self._folder, self._name, self._inputs, self._save = folder, name, inputs, save
        self._parameters = {"steer": name, "edit": edit}
        self._unsaved: list[pd.DataFrame] = []

    def require_name_is_free(self) -> None:
        """Raise SettingsMismatchError if saving is on and another stored edit has this name."""
        if self._save and self._of_other_edits():
            raise SettingsMismatchError(
                f"The name {self._name!r} belongs to another edit, which the table steers "
                "describes. Choose another `--name`, or delete that edit's rows with `--replace`."
            )

    def rows(self) -> pd.DataFrame:
        """Return this edit's rows of `steering`."""
        records = records_of(self._folder, STEERING.name).items()
        tables = [read_table(file) for file, record in records if self._is_own(record)]
        stored = pa.concat_tables(tables or [STEERING.schema.empty_table()]).to_pandas()
        return pd.concat([stored, *self._unsaved], ignore_index=True) if self._unsaved else stored

    def add(self, rows: pd.DataFrame) -> None:
        """Commit rows to `steering`, or keep them in memory if the call does not save."""
        if self._save:
            add_batch(self._folder, STEERING, rows, self._parameters, self._inputs)
        else:
            self._unsaved.append(rows)

    def needs_description(self) -> bool:
        """Return whether the edit's rows of the table `steers` have to be written or written again.

        That is so if they are missing, are marked as unfinished, or predate a change to the
        experiment. It is never so if saving is off.
        """
        stored = records_of(self._folder, STEERS.name).values()
        is_legacy = any(self._is_own(record) and not record.data_version for record in stored)
        has_grown = len(self._folder.plan_parts()) > 1
        is_due = bool(due_parts(self._folder, [self._part(is_finished=True)]))
        return self._save and is_due and (has_grown or not is_legacy)

    def describe(self, rows: pd.DataFrame, *, is_finished: bool, replace: bool) -> None:
        """Write `rows`, which describe the edit, to the table `steers`, unless saving is off.

        `is_finished` records whether all its rows of `steering` are stored. With `replace`, also
        delete any other edit of this name, and stale results of the same call.
        """
        if self._save:
            materialize(
                self._folder,
                [self._part(is_finished=is_finished)],
                lambda output: output.append(STEERS, rows),
                replace=True,
                deleting=[*self._of_other_edits(), *self._outdated_versions(rows)]
                if replace
                else (),
            )

    def _part(self, *, is_finished: bool) -> Part:
        parameters = self._parameters | {"unfinished": None if is_finished else True}
        return Part(STEERS, self._name, parameters, self._inputs)

    def _is_own(self, record: Provenance) -> bool:
        return self._parameters.items() <= record.parameters.items()

    def _records(self) -> dict[Location, Provenance]:
        return records_of(self._folder, STEERS.name) | records_of(self._folder, STEERING.name)

    def _of_other_edits(self) -> list[Location]:
        records = self._records().items()
        return [
            f for f, r in records if r.parameters["steer"] == self._name and not self._is_own(r)
        ]

    def _outdated_versions(self, description: pd.DataFrame) -> list[Location]:
        """Return the stale files that an earlier run of the same call wrote.

        They may be under another name, because a default name changes with the direction.
        """
        staleness, call = Staleness(), self._folder.log.call
        records = (item for item in self._records().items() if not self._is_own(item[1]))
        outdated = {
            f: r for f, r in records if r.call == call and staleness.is_stale_file(self._folder, f)
        }
        if call and isinstance(call["arguments"].get("direction"), dict):
            # A recorded call shows no array or file, so only the vectors tell such calls apart.
            names = {
                record.parameters["steer"]
                for file, record in records_of(self._folder, STEERS.name).items()
                if _own_vectors(read_table(file).to_pandas()) == _own_vectors(description)
            }
            return [f for f, r in outdated.items() if r.parameters["steer"] in names]
        return list(outdated)


def _own_vectors(description: pd.DataFrame) -> list[list[float]]:
    """Return an edit's vectors without its control's, given its rows of `steers`."""
    return [vector.tolist() for vector in description["vector"][description["control_of"].isna()]]
