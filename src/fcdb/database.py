"""A folder of experiments, on a disk or behind a URL."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import duckdb

from fcdb.calls import api_call
from fcdb.display import html_table
from fcdb.errors import NotFoundError, UsageError
from fcdb.experiment import Experiment
from fcdb.generation import MAX_NEW_TOKENS, Generation, Request, generate
from fcdb.ingest.options import IngestKeywords, options_for
from fcdb.keywords import checks_keywords
from fcdb.queries import Map, QuerySet, QuerySource, load_queries, load_records
from fcdb.queries.saved import saved_statement
from fcdb.sql import session
from fcdb.store.captures import Site
from fcdb.store.catalog import no_experiments, readable, refresh_catalog
from fcdb.store.folder import (
    REPORT,
    ExperimentFolder,
    experiment_names,
    is_experiment,
    is_valid_name,
)
from fcdb.store.index_file import write_index
from fcdb.store.locations import Location, database_location, local_path
from fcdb.studies import BUILT_IN, Study
from fcdb.terminal import Reporter, printable

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from fcdb.ingest.plan import Plan
    from fcdb.store.leftovers import Leftover
    from fcdb.store.maintenance import Damage

DEFAULT_PATH = "fcdb-data"
_LISTED = ("experiment", "model", "n_queries", "status")


@checks_keywords
class Database:
    """Experiments by name, and SQL over all of them. Get one from `fcdb.open`."""

    def __init__(self, path: str | os.PathLike[str] | Location | None = None) -> None:
        self.path = database_location(path or os.environ.get("FCDB_DB") or DEFAULT_PATH)
        if self.path.is_file():
            raise UsageError(f"{self.path} is a file, but a database is a folder. Name the folder.")
        if isinstance(self.path, Path):
            refresh_catalog(self.path, after_writing=False)
        else:
            self.path.names()  # A wrong address or wrong credentials show at once.

    @property
    def experiments(self) -> list[str]:
        with api_call():
            return experiment_names(self.path)

    def __iter__(self) -> Iterator[str]:
        return iter(self.experiments)

    def __getitem__(self, name: str) -> Experiment:
        with api_call():
            return Experiment(self._folder(name))

    def _folder(self, name: str) -> ExperimentFolder:
        # Looking at every experiment would cost a bucket a few requests for each.
        is_remote = not isinstance(self.path, Path)
        if is_remote and is_valid_name(str(name)) and is_experiment(self.path / str(name)):
            return ExperimentFolder(self.path, name)
        if not (names := self.experiments):
            raise no_experiments(self.path)
        if name not in names:
            raise NotFoundError(
                f"There is no experiment {name!r} in {self.path}. Choose from {', '.join(names)}."
            )
        return ExperimentFolder(self.path, name)

    def select(self, names: Sequence[str] | None = None) -> list[Experiment]:
        """The named experiments, or all that can be read."""
        return [self[name] for name in names or (f.name for f in readable(self.path).tables)]

    def one(self, name: str | None = None) -> Experiment:
        """The named experiment, or the only one."""
        if not name and len(self.experiments) > 1:
            raise UsageError(f"Name one of the experiments: {', '.join(self.experiments)}.")
        return self.select([name] if name else None)[0]

    def _listing(self) -> list[tuple[Any, ...]]:
        return (
            self.sql(f"SELECT {', '.join(_LISTED)} FROM experiments").fetchall()
            if self.experiments
            else []
        )

    def __repr__(self) -> str:
        lines = [
            f"  db[{n!r}]: {printable(m)}, {q:,} queries, {s}" for n, m, q, s in self._listing()
        ]
        return "\n".join([f"<fcdb.Database {self.path}>", *(lines or ["  no experiments yet"])])

    def _repr_html_(self) -> str:
        return html_table(f"fcdb.Database {self.path}", _LISTED, self._listing())

    def _ipython_key_completions_(self) -> list[str]:
        return self.experiments

    def sql(self, statement: str, params: object = None) -> duckdb.DuckDBPyRelation:
        """Run SQL over every experiment. Call `.df()` or `.fetchall()` on the result."""
        return session(self.path, None).sql(statement, params)

    def saved(self, name: str) -> duckdb.DuckDBPyRelation:
        """Run one of the statements that `fcdb sql --list` shows."""
        return self.sql(saved_statement(name).sql)

    def plan(
        self,
        model: Any,
        queries: "QuerySource | QuerySet | None" = None,
        *,
        tokenizer: Any = None,
        map: Map | None = None,
        study: type[Study] | None = None,
        **options: Unpack[IngestKeywords],
    ) -> "Plan":
        """Return what `ingest` would do with the same arguments, without loading any weight."""
        query_set = load_queries(queries, map) if study is None else _records(queries, map, study)
        checked = options_for(options, query_set.template)
        encoder = (study or BUILT_IN[query_set.kind])()
        # Only now, so that a faulty set fails quickly.
        from fcdb.ingest.pipeline import find_model, prepare

        source = find_model(model, tokenizer, checked)
        return prepare(self.path, source, encoder, query_set, checked)

    def ingest(
        self,
        model: Any,
        queries: "QuerySource | QuerySet | None" = None,
        *,
        tokenizer: Any = None,
        map: Map | None = None,
        study: type[Study] | None = None,
        quiet: bool = False,
        **options: Unpack[IngestKeywords],
    ) -> Experiment:
        """Capture `model` on `queries`, or resume doing so, and return the experiment.

        `model` is an alias, a hub id, a folder, or a loaded model given with its `tokenizer`.
        `queries` is a file, a folder, a glob, a DataFrame, a Hugging Face Dataset, a list of
        strings, dicts or chats, or "builtin:facts"; the default is "builtin:constraints". `study`
        is a subclass of `fcdb.Study` that makes queries of the rows.
        The options are those of `fcdb ingest`:

            db.ingest("gpt2", ["One text.", "Another."], layers=[6, 9], sites=["resid", "mlp_act"])
        """
        plan = self.plan(model, queries, tokenizer=tokenizer, map=map, study=study, **options)
        from fcdb.ingest.pipeline import execute

        execute(plan, Reporter(quiet))
        return self[plan.folder.name]

    def verify(
        self, experiments: Sequence[str] | None = None, *, repair: bool = False, quiet: bool = False
    ) -> "list[Damage]":
        """Read every stored byte, and list what is damaged.

        With `repair`, damaged commits, results and lenses are set aside, to be computed again.
        """
        from fcdb.store.maintenance import verify

        folders = [self._folder(name) for name in experiments or self.experiments or [""]]
        found = [d for f in folders for d in verify(f, repair=repair, reporter=Reporter(quiet))]
        refresh_catalog(self.path)
        return found

    def remove(self, name: str) -> None:
        """Delete an experiment for good, with what the report and others' results hold of it.

        Its lens stays until `clean`, since others may share it.
        """
        from fcdb.store.maintenance import remove_experiment

        remove_experiment(self._folder(name))
        refresh_catalog(self.path)

    def clean(self, *, dry_run: bool = False, quiet: bool = False) -> "list[Leftover]":
        """Delete unused lenses and what stopped commands left, without asking, and list them.

        It is safe beside a running ingest or copy. With `dry_run`, it only lists them.
        """
        from fcdb.store.leftovers import clean

        return clean(self.path, dry_run=dry_run, reporter=Reporter(quiet))

    def report(
        self,
        experiments: str | Sequence[str] | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        quiet: bool = False,
    ) -> Location:
        """Write one HTML page on these experiments, or on all, and return its path."""
        chosen = self.select([experiments] if isinstance(experiments, str) else experiments)
        from fcdb.report.page import write_report

        folders = list(dict.fromkeys(self._folder(each.name) for each in chosen))
        folder = local_path(out, "a report") if out else self.path / REPORT
        return write_report(folders, folder, Reporter(quiet))

    def write_index(self) -> Location:
        """List the database's files in one more, by which it opens from a web server.

        fcdb keeps that file current from then on, and makes it unasked in a bucket.
        """
        if not self.experiments:
            raise no_experiments(self.path)
        return write_index(self.path)

    def transfer(self, train: str, test: str, *, quiet: bool = False) -> "pd.DataFrame":
        """Score experiment `test` with the probes of `train`, into `cross_transfer`."""
        from fcdb.store.same_model import require_same_model
        from fcdb.studies.forced_completion.cross_experiment import cross_transfer
        from fcdb.studies.forced_completion.own_answers import generation_geometry

        trained, tested = (self._folder(name) for name in (train, test))
        for name in (train, test):
            self[name].require_forced_completion("A transfer")
        require_same_model(trained, tested)
        self[train].analyze("probes", quiet=quiet)
        if tested.manifest.settings.kind == "generated":
            self[test].analyze("responses", quiet=quiet)
        rows = cross_transfer(trained, tested)
        if tested.manifest.settings.kind == "generated":
            generation_geometry(trained, tested)
        if "findings" in self[test].provenance():
            self[test].analyze("findings", quiet=quiet)
        return rows

    def compare(
        self,
        first: Experiment | str,
        second: Experiment | str | None = None,
        *,
        readout: str | None = None,
        site: Site | None = None,
        run: str | None = None,
        where: str | None = None,
        skip_first: bool = True,
        save: bool = True,
        quiet: bool = False,
    ) -> "xr.DataArray":
        """Return the unbiased linear CKA between two experiments' layers: (layer, other_layer).

        Queries are matched by id, and must have the same texts. Each gives one vector of `states`,
        from its first run or from `run`. `second` defaults to `first` itself. The values are saved
        in the first one's `comparisons`.
        """
        from fcdb.experiment.comparing import compare
        from fcdb.experiment.core import Core, experiment_in

        return compare(
            Core(experiment_in(self.path, first)),
            Core(experiment_in(self.path, second or first)),
            readout=readout,
            site=site,
            run=run,
            where=where,
            skip_first=skip_first,
            save=save,
            quiet=quiet,
        )

    def generate(
        self,
        model: Any,
        queries: "QuerySource | QuerySet | None" = None,
        *,
        tokenizer: Any = None,
        map: Map | None = None,
        ask_options: bool = False,
        max_new_tokens: int = MAX_NEW_TOKENS,
        forced: str | None = None,
        quiet: bool = False,
        **options: Unpack[IngestKeywords],
    ) -> Generation:
        """Let `model` answer each query, and ingest what it wrote, with the options of `ingest`.

        Plain prompts and chats are stored with their continuations, as the span `generated`. For
        prompts with two answers, it also tests the forced pairs' probe on the responses. The
        template defaults to the chat one, if there is one.
        """
        request = Request(load_queries(queries, map), ask_options, max_new_tokens, forced, quiet)
        return generate(self, model, tokenizer, request, dict(options))


def _records(queries: Any, map: Map | None, study: type[Study]) -> QuerySet:
    if not (isinstance(study, type) and issubclass(study, Study) and "name" in vars(study)):
        raise UsageError("study must be a subclass of fcdb.Study that has a `name` of its own.")
    if study.name in BUILT_IN or queries is None:
        taken = ", ".join(BUILT_IN)
        raise UsageError(f"Give the study its rows as `queries`, and a name other than {taken}.")
    return load_records(queries, map)
