"""What every other method of an experiment builds on: its arrays, tables and analyses."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import duckdb
import pyarrow.compute as pc

from fcdb.calls import api_call
from fcdb.display import show_query
from fcdb.errors import NotApplicableError, NotFoundError, UsageError
from fcdb.keywords import checks_keywords
from fcdb.queries.saved import saved_statement
from fcdb.result_states import result_state, stated_coverage
from fcdb.sql import session
from fcdb.store.captures import Site
from fcdb.store.files import folder_bytes
from fcdb.store.folder import ExperimentFolder, experiment_names
from fcdb.store.layout import LAST
from fcdb.store.locations import Location
from fcdb.store.manifest import Manifest
from fcdb.store.results import (
    Provenance,
    read_provenance,
    result_tables,
)
from fcdb.store.tables import OK
from fcdb.studies import BUILT_IN, ForcedCompletion, Study, study_named
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    import xarray as xr

    from fcdb.experiment import Experiment
    from fcdb.store.labelled import Labelled
    from fcdb.store.lens import Lens
    from fcdb.store.selection import Selection


@checks_keywords
class Core:
    def __init__(self, folder: ExperimentFolder) -> None:
        _ = folder.manifest  # A newer format is refused at once.
        self._root, self.name = folder.root, folder.name

    @property
    def _folder(self) -> ExperimentFolder:
        # Anew for each call, since the experiment may have been deleted and made again.
        folder = ExperimentFolder(self._root, self.name)
        with api_call():
            if not folder.exists():
                raise NotFoundError(f"Experiment {self.name!r} is no longer in {self._root}.")
        return folder

    @property
    def manifest(self) -> Manifest:
        return self._folder.manifest

    @property
    def path(self) -> Location:
        return self._folder.path

    @property
    def is_forced_completion(self) -> bool:
        """Whether it holds pairs, labelled statements or responses: the paper's study."""
        return issubclass(BUILT_IN.get(self.manifest.settings.kind, Study), ForcedCompletion)

    def require_forced_completion(self, what: str) -> None:
        if not self.is_forced_completion:
            raise NotApplicableError(
                f"{what} needs right and wrong answers or labelled statements, but {self.name!r} "
                f"holds {self.manifest.settings.kind}. Explore it with states, token_states or SQL."
            )

    def sql(self, statement: str, params: object = None) -> duckdb.DuckDBPyRelation:
        """Like `Database.sql`, but every table holds this experiment's rows only."""
        return session(self._root, self.name).sql(statement, params)

    def info(self) -> dict[str, Any]:
        """Return the experiment's row of `experiments`, its size, and the state of its results.

        In `results`, each table is "current", "stale", or "partial" if it lacks queries that were
        added after it. `coverage` has (queries covered, queries stored) for patches and for saved
        tables.
        """
        relation, folder = self.sql("SELECT * FROM experiments"), self._folder
        tables = result_tables(folder)
        return dict(zip(relation.columns, relation.fetchall()[0], strict=True)) | {
            "path": str(self.path),
            "bytes": folder_bytes(self.path),
            "results": {table: result_state(folder, table) for table in tables},
            "coverage": {t: counts for t in tables if (counts := stated_coverage(folder, t))},
        }

    def states(
        self, readout: str | None = None, where: str | None = None, *, site: Site | None = None
    ) -> "xr.DataArray":
        """Return one vector for each run and layer, lazily: (query, run, layer, unit).

        `readout` is "last", "mean" or one of the study's, such as the paper's "answer" and "end".
        It defaults to the first that is stored, or else to "last". `where` is a SQL condition on
        `queries`, and may use another table's columns too. `site` defaults to the first stored.
        """
        readout = self._readout(readout)
        return self._labelled(self._select(where)).states(readout, self._site(site))

    def token_states(
        self, layer: int | None = None, *, site: Site | None = None, where: str | None = None
    ) -> "xr.DataArray":
        """Return one layer at every token of every run, lazily and unpadded: (token, unit).

        Tokens carry `query_id`, `run`, `position`, `text` and the user's columns. `layer` can be
        left out if only one is stored.
        """
        from fcdb.store.token_states import token_states

        ids = self._query_ids(where)
        return token_states(self._folder, layer, self._site(site), ids, self._reserved_names)

    def dataset(self, where: str | None = None) -> "xr.Dataset":
        """Return what `run` gives, for every query and run: lazy, and padded with NaN."""
        return self._labelled(self._select(where)).dataset()

    def run(self, query_id: str, run: str | None = None) -> "xr.Dataset":
        """Return one run in memory: hidden(layer, token, unit), the other sites and attention.

        `run` can be left out if the query has only one.
        """
        selection = self._select_one(query_id)
        present = selection.runs["run"].tolist()
        name = present[0] if run is None and len(present) == 1 else run
        if name not in present:
            raise NotFoundError(
                f"Query {query_id!r} has no run {run!r}. Choose from {', '.join(present)}."
            )
        labelled = self._labelled(selection.with_runs(str(name)))
        return labelled.dataset(in_memory=True).isel(query=0, run=0)

    def load_lens(self) -> "Lens":
        """The stored final norm and unembedding, which the functions in `fcdb.analysis` take."""
        from fcdb.store.lens import load_lens

        return load_lens(self._folder.lens_folder)

    def analyze(
        self,
        only: str | Sequence[str] | None = None,
        *,
        scheduler: str | None = None,
        quiet: bool = False,
    ) -> list[str]:
        """Compute the result tables that are missing or stale, and return their names."""
        from fcdb.analysis.jobs.pipeline import analyze

        tables = [name.strip() for name in only.split(",")] if isinstance(only, str) else only
        jobs = study_named(self.manifest.settings.kind)().jobs(cast("Experiment", self))
        return analyze(self._folder, jobs, tables, scheduler, Reporter(quiet))

    def provenance(self) -> dict[str, Provenance]:
        """For each result table, its `parameters` and its `notes` on what did not apply."""
        records = {t: read_provenance(self._folder, t) for t in result_tables(self._folder)}
        return {table: record for table, record in records.items() if record}

    def saved(self, name: str) -> duckdb.DuckDBPyRelation:
        """Run one of the statements that `fcdb sql --list` shows, on this experiment."""
        return self.sql(saved_statement(name).sql)

    def save(self, name: str, data: Any, *, replace: bool = False) -> None:
        """Store a DataArray, Dataset or DataFrame as a table, with `query` as `query_id`."""
        from fcdb.store.user_tables import save_table
        from fcdb.studies.choices.tables import CHOICE_SCHEMAS
        from fcdb.studies.forced_completion.tables import SCHEMAS

        save_table(self._folder, name, data, SCHEMAS | CHOICE_SCHEMAS, replace)

    def show(self, query_id: str, readout: str | None = None) -> str:
        """One query as text: its tokens and spans, and κ and the lens's top tokens by layer."""
        readout = self._readout(readout)
        return "\n".join(show_query(self._select_one(query_id), self.load_lens(), readout))

    def _warn_if_unfinished(self) -> dict[str, Any]:
        """Warn if a result lacks queries that are not stored yet, and return attrs that say so."""
        if not (coverage := self._folder.coverage()).note:
            return {}
        warnings.warn(f"Experiment {self.name!r} is unfinished. {coverage.note}", stacklevel=4)
        return {"coverage": coverage.summary}

    def _readout(self, readout: str | None) -> str:
        return readout or (*self.manifest.row_readouts, LAST)[0]

    def _site(self, site: str | None) -> str:
        return site or self.manifest.settings.sites[0]

    @property
    def _reserved_names(self) -> frozenset[str]:
        return BUILT_IN.get(self.manifest.settings.kind, Study).reserved_names

    def _labelled(self, selection: "Selection") -> "Labelled":
        from fcdb.store.labelled import Labelled

        return Labelled(selection, self._reserved_names)

    def _query_ids(self, where: str | None) -> list[str] | None:
        return None if where is None else session(self._root, self.name).query_ids(where)

    def _select(self, where: str | None) -> "Selection":
        from fcdb.store.selection import Selection

        return Selection.of(self._folder, self._query_ids(where))

    def _select_one(self, query_id: str) -> "Selection":
        from fcdb.store.selection import Selection

        selection = Selection.of(self._folder, [str(query_id)])
        if selection.queries.empty:
            raise NotFoundError(self._why_absent(str(query_id)))
        return selection

    def _why_absent(self, query_id: str) -> str:
        wanted = (pc.field("query_id") == query_id) | (pc.field("ordinal") < 3)
        rows = self._folder.queries(["query_id", "status"], wanted)
        if query_id not in (statuses := rows.set_index("query_id")["status"]):
            examples = ", ".join(statuses.index)
            return f"Experiment {self.name!r} has no query {query_id!r}. Its ids begin {examples}."
        if statuses[query_id] == OK:
            return f"Query {query_id!r} is not stored yet. Run the ingest again to finish it."
        return f"Query {query_id!r} was not run, because {statuses[query_id]}."


def experiment_in(root: Location, given: Core | str) -> ExperimentFolder:
    """Return the folder of an experiment of this database, which is given as itself or by name."""
    if isinstance(given, Core) and given._root == root:
        return given._folder
    if not isinstance(given, str):
        raise UsageError(
            "Give an experiment of the same database, or its name. `copy_to` brings one here."
        )
    with api_call():
        if not (folder := ExperimentFolder(root, given)).exists():
            choices = ", ".join(experiment_names(root))
            remedy = f"Choose from {choices}" if choices else "Ingest it first"
            raise NotFoundError(f"There is no experiment {given!r} in {root}. {remedy}.")
    return folder
