"""The base class of studies, and the decorator that declares a study's result tables."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from fcdb.errors import NotApplicableError, QuerySetError, UsageError
from fcdb.ingest.encoded import EncodedQuery, EncodedRun, QueryEncoder, query_digest
from fcdb.ingest.options import IngestOptions
from fcdb.model.chat import Rendering, n_shared
from fcdb.model.prompting import Prompter, overlaps
from fcdb.patching.contrast import Contrast, PatchSetup
from fcdb.patching.options import ContrastOptions
from fcdb.queries.cells import as_text, comparable
from fcdb.queries.messages import is_chat, read_messages, read_tools
from fcdb.queries.schema import Query, Range, Record, RowError, Run
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import LAST, MEAN, TEMPLATE
from fcdb.store.locations import Location
from fcdb.store.parquet import OK
from fcdb.store.results import provenance_of
from fcdb.store.tables import TABLES, Table
from fcdb.studies.marking import ANSWER, Spans, dropped_parts, errors_in_query, marked, render
from fcdb.studies.versions import source_version
from fcdb.terminal import Reporter
from fcdb.validation import validated

if TYPE_CHECKING:
    import xarray as xr

    from fcdb.analysis.jobs import Job
    from fcdb.patching.patches import Patches, PatchOverview
    from fcdb.report.contents import ExperimentReport
    from fcdb.report.results import Results
    from fcdb.store.lens import Lens

EMPTY_STATUS = "its text is empty"
Method = TypeVar("Method", bound=Callable[..., Any])
_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")
# These would clash with an option's value or with a column of `runs`.
_NOT_READOUTS = ("all", LAST, MEAN, "stem", "tail", "path")


@validated
def table(
    *, needs: Sequence[str] = (), version: int | str | None = None
) -> Callable[[Method], Method]:
    """Declare a method of a `Study` as a result table, which `analyze` fills.

    The table has the method's name. The method takes the experiment, and returns a DataArray, a
    Dataset or a DataFrame, in which `query` becomes the column `query_id`. The table becomes stale
    when the activations, a table that the method read, or the version changes.

    Parameters
    ----------
    needs
        The names of the study's other tables that the method reads. Define those first.
    version
        Change this to have the table computed again, for example when a file that the method reads
        has changed. The default is a hash of the method's source, and of your own functions and
        constants that it uses. Comments and layout do not affect it. `exp.provenance()` shows it.

    Returns
    -------
    A decorator for the method. `Study` has an example.
    """

    def mark(method: Any) -> Any:
        method.needs = (needs,) if isinstance(needs, str) else tuple(needs)
        method.version = version
        return method

    return mark


class Study(QueryEncoder):
    """The base class for your own study: which texts to run for each row, and what to compute.

    A subclass sets `name` and defines `runs`. It may also set the other attributes below, and
    declare result tables with `table`. Pass the class to `db.ingest` as `study`. The database
    records only the study's name, so define or import the class before you ingest more or call
    `analyze`. Reading the stored data does not need it.

    Attributes
    ----------
    name
        The study's name, in lower-case letters, digits and underscores.
    readouts
        The names of token positions to read, besides `last` and `mean`. Each is the last token of
        the span of that name. The exception is `answer`, which is the first token at which a run's
        answer differs from the others. A run without that span or answer has NaN there.
    attention
        How much attention an ingest stores by default: "none", "readout" or "all".

    Examples
    --------
    >>> import fcdb
    >>> class Negation(fcdb.Study):
    ...     name = "negation"
    ...
    ...     def runs(self, row):
    ...         return {"plain": fcdb.Run(row["text"]), "negated": fcdb.Run(f"Not {row['text']}")}
    ...
    ...     @fcdb.table()
    ...     def norms(self, exp):
    ...         return ((exp.states("last") ** 2).sum("unit") ** 0.5).rename("norm")
    >>> Negation().runs({"text": "today"})["negated"].text
    'Not today'
    """

    reserved_names: ClassVar[frozenset[str]] = frozenset()
    """Names that the study's analyses use in arrays. A user's column cannot be such a label."""
    correctable: ClassVar[Sequence[str]] = ()
    """The study's own columns of `queries` that are labels, so that `annotate` may change them."""
    row_noun: ClassVar[str] = "rows of data"
    """The plural noun by which the report calls the study's queries."""
    span_marks: ClassVar[Mapping[str, str]] = {}
    """For each span, the format in which `fcdb show` prints its tokens, such as "[{}]"."""
    span_legend: ClassVar[str] = ""
    """The line that explains `span_marks`."""
    auxiliary_runs: ClassVar[Sequence[str]] = ()
    """The runs for which `fcdb show` prints no logit lens."""
    example_calls: ClassVar[Sequence[str]] = ()
    """Calls that an experiment's repr suggests, after those that suit every experiment."""
    sql_folder: ClassVar[Path | None] = None
    """The folder of a built-in study's saved SQL statements, with a file for each."""
    answer_prompts: Callable[..., Any] | None = None
    """The method to which `db.generate` hands the study's labelled queries, if it takes them."""

    contrast: ClassVar[Contrast | None] = None
    """The two runs that `patch` and `circuit` compare, unless a call names others."""

    def __init_subclass__(cls) -> None:
        names = [vars(cls)["name"]] if "name" in vars(cls) else []
        for name in (*names, *cls.readouts):
            if not _NAME.fullmatch(name) or name in _NOT_READOUTS or isinstance(cls.readouts, str):
                raise UsageError(
                    f"{name!r} cannot name a study or a readout. Give `readouts` as a list, use "
                    f"lower-case letters, digits and underscores, and avoid the reserved names "
                    f"{', '.join(_NOT_READOUTS)}."
                )
        cls._declare_tables()

    @classmethod
    def _declare_tables(cls) -> list[Table]:
        """Declare and return the tables of the methods that are decorated with `table`."""
        members = {n: m for base in reversed(cls.__mro__) for n, m in vars(base).items()}
        return [
            Table(name, None, is_outdated=partial(_has_new_version, cls, name), study=cls.name)
            for name, method in members.items()
            if hasattr(method, "needs") and hasattr(cls, "name")
        ]

    def runs(self, row: Mapping[str, Any]) -> Mapping[str, Run]:
        """Return the texts that the model reads for one row of the data.

        Parameters
        ----------
        row
            The row's values, by column name.

        Returns
        -------
        A dict of `fcdb.Run` by name. Rows need not all have the same runs.
        """
        raise UsageError(f"The study {type(self).__name__} must define runs(self, row).")

    def query(self, record: Record) -> Query:
        """Return a row's query: the checked result of `runs`, with the row's id and columns."""
        try:
            runs = self.runs(record.columns)
        except KeyError as error:
            raise QuerySetError(
                f"The study {self.name!r} asks for {error} in query {record.id!r}, whose columns "
                f"are {', '.join(record.columns)}. Add the column, or correct the study."
            ) from error
        if not isinstance(runs, Mapping) or {type(run) for run in runs.values()} != {Run}:
            raise UsageError(f"{type(self).__name__}.runs must return a dict of fcdb.Run by name.")
        try:
            return Query(
                record.id, {str(n): _as_text(run) for n, run in runs.items()}, record.columns
            )
        except RowError as fault:
            raise QuerySetError(
                f"In query {record.id!r}, {fault}. Correct the row, or the study {self.name!r}."
            ) from None

    def encode(self, row: Record, prompter: Prompter, options: IngestOptions) -> EncodedQuery:
        """Tokenise a row's runs, and mark their spans, readouts and shared tokens."""
        query = self.query(row)
        is_empty = any(map(is_blank, query.runs.values()))
        with errors_in_query(query.id):
            texts = {} if is_empty else {n: render(run, prompter) for n, run in query.runs.items()}
        runs = {name: self._encode_run(query, name, *texts[name], prompter) for name in texts}
        _share_stems(query, runs, read_answers=ANSWER in self.readouts)
        given = {name: query.columns[name] for name in self.columns.names}
        cells = {name: as_text(c) if isinstance(c, list) else c for name, c in given.items()}
        columns = {name: cell for name, cell in query.columns.items() if name not in cells}
        if not all(set(run.segments) - {TEMPLATE} for run in runs.values()):
            runs = {}
        status = OK if runs else EMPTY_STATUS
        remarks = max((dropped_parts(text) for text, _ in texts.values()), key=len, default=())
        digest = _digest(query, runs)
        return EncodedQuery(query.id, runs, digest, cells, columns, status, remarks=remarks)

    def _encode_run(
        self, query: Query, name: str, rendering: Rendering, spans: Spans, prompter: Prompter
    ) -> EncodedRun:
        tokens = prompter.encode(rendering)
        run = marked(tokens, rendering, spans)
        for span, ranges in spans.items():
            if not (covered := [n for n, token in enumerate(tokens) if overlaps(token, ranges)]):
                raise QuerySetError(
                    f"The span {span!r} is not in the run {name!r} of query {query.id!r}: "
                    f"{query.runs[name].text[:80]!r}. Give words or a range that the text has."
                )
            if span in self.readouts:
                run.readouts[span] = covered[-1]
        return run

    def patch_setup(
        self, experiment: Any, options: ContrastOptions, reporter: Reporter
    ) -> PatchSetup:
        """Return the runs and metrics for a call of `patch` or `circuit`."""
        from fcdb.patching.setup import setup_for
        from fcdb.store.selection import Selection

        return setup_for(Selection.of(experiment.folder, columns=[]), self.contrast, options)

    def summarise_patches(self, experiment: Any, reporter: Reporter) -> None:
        """Update the study's summaries of the table `patching`. By default, this does nothing."""

    def patch_overview(self, experiment: Any, patches: "Patches") -> "PatchOverview":
        """Return what `fcdb patch` prints about `patches`, by default their largest effects."""
        from fcdb.patching.patches import largest_effects

        return largest_effects(patches)

    def headline(self, experiment: Any) -> str:
        """Return an experiment's main results as text. By default, this raises an error."""
        raise NotApplicableError(
            f"{experiment.name!r} holds {experiment.manifest.settings.kind}, which have no "
            "headline. Explore it with states, token_states or SQL."
        )

    def lens_measure(self, states: "xr.DataArray", lens: "Lens") -> "xr.DataArray | None":
        """Return a value for each run and layer, for `fcdb show` to print beside the logit lens.

        The array's name labels it. By default this returns None, and nothing extra is printed.
        """
        return None

    def report_contents(self, results: "Results") -> "ExperimentReport":
        """Return the sections and the summary that an experiment contributes to the report."""
        from fcdb.report.contents import ExperimentReport

        return ExperimentReport(results, self.row_noun, self.columns.names)

    def jobs(self, experiment: Any) -> "Sequence[Job]":
        """Return the jobs that fill the study's result tables, in the order in which they run."""
        from fcdb.analysis.jobs import Context, Frames, Job
        from fcdb.store.user_tables import require_table_name, table_rows

        def run(name: str, context: Context, _: Sequence[str]) -> Iterator[Frames]:
            rows = getattr(self, name)(experiment._logging_to(context.folder.log))
            yield {name: table_rows(context.folder, rows)}

        jobs = []
        for table in self._declare_tables():
            # One SQL view covers every experiment's table of a name.
            require_table_name(name := table.name, TABLES)
            parameters = {"version": _version(type(self), name)}
            jobs.append(Job(partial(run, name), [table], parameters, getattr(self, name).needs))
        return jobs


def _version(study: type[Study], table: str) -> int | str:
    method = getattr(study, table)
    return source_version(method, study) if method.version is None else method.version


def _has_new_version(study: type[Study], table: str, _: ExperimentFolder, file: Location) -> bool:
    """Return whether a stored table's version differs from that of the study's current method."""
    record = provenance_of(file)
    stored = record and record.parameters.get("version")
    return stored is not None and stored != _version(study, table)


def study_or_base(name: str) -> type[Study]:
    """Return the study of this name, or `Study` if its class has not been defined."""
    try:
        return study_named(name)
    except NotApplicableError:
        return Study


def study_named(name: str) -> type[Study]:
    """Return the most recently defined `Study` subclass that has this name.

    Raise `NotApplicableError` if no such class has been defined or imported.
    """
    waiting, found = [Study], None
    for study in waiting:
        waiting += study.__subclasses__()
        found = study if vars(study).get("name") == name else found
    if found is None:
        raise NotApplicableError(
            f"The study {name!r} is not one of fcdb's own. Define or import its class in Python, "
            "and then call `analyze` there."
        )
    return found


def _as_text(run: Run) -> Run:
    """Validate a run, and convert numbers to text, since a file's cells may be read as numbers."""

    def text_of(what: str, value: Any) -> str:
        if isinstance(value, bool) or not isinstance(value, str | Real | None):
            raise RowError(f"a run's {what} is the {type(value).__name__} {value!r}, not text")
        return "" if value is None else str(value)

    def span_of(name: str, value: Any) -> str | list[Range]:
        ranges = [value] if _is_range(value) else value
        if isinstance(ranges, list | tuple) and all(map(_is_range, ranges)):
            return [(int(start), int(stop)) for start, stop in ranges]
        return text_of(f"span {name!r}", value)

    answer = None if run.answer is None else text_of("answer", run.answer)
    spans = {name: span_of(name, at) for name, at in run.spans.items() if at is not None}
    tools = read_tools("tools", run.tools)
    if not is_chat(run.text):
        if tools and run.text:
            raise RowError("a run with tools needs a list of chat messages as its text")
        return Run(text_of("text", run.text), answer, spans)
    messages = read_messages(run.text)
    if (answer is not None and messages[-1]["role"] != "user") or (spans and answer is None):
        raise RowError("an answer must follow a user's turn, and only that turn can have spans")
    return Run(messages, answer, spans, tools)


def is_blank(run: Run) -> bool:
    return run.answer == "" or (isinstance(run.text, str) and not run.text.strip())


def _is_range(value: Any) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(isinstance(number, Integral) for number in value)


def _share_stems(query: Query, runs: dict[str, EncodedRun], *, read_answers: bool) -> None:
    """Set `n_stem`, the number of shared first tokens, of runs that differ only in their answers.

    If `read_answers` is true, also set each run's `answer` readout to its first unshared token.
    """
    for name, run in runs.items():
        if query.runs[name].answer is None:
            continue
        rivals = [
            other.token_ids
            for other_name, other in runs.items()
            if query.runs[other_name].text == query.runs[name].text
            and query.runs[other_name].answer not in (None, query.runs[name].answer)
        ]
        shared = [n_shared(run.token_ids, token_ids) for token_ids in rivals]
        run.n_stem = min(shared, default=[*run.segments, ANSWER].index(ANSWER))
        if read_answers and (first_own := max(shared, default=run.n_stem)) < len(run.token_ids):
            run.readouts[ANSWER] = first_own


def _digest(query: Query, runs: dict[str, EncodedRun]) -> str:
    cells = {name: comparable(cell) for name, cell in query.columns.items() if cell is not None}
    tokens = {name: (run.token_ids, run.spans, run.readouts) for name, run in runs.items()}
    return query_digest([cells, tokens])
