"""What the report says about one experiment. A study subclasses this to add its own results."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, zip_longest
from pathlib import PurePosixPath, PureWindowsPath
from typing import ClassVar, NamedTuple, Self

from fcdb.queries.readers import BUILTIN_ORIGINS
from fcdb.report.parts import Findings, Mark, Opening, QueryCurves, ReadoutSwitch, Section
from fcdb.report.result_sections import result_sections
from fcdb.report.results import MissingResultError, Results
from fcdb.report.sections import CAPTURE_SECTION, OWN_TABLES_SECTION
from fcdb.store.layout import LAST, TEMPLATE
from fcdb.store.model_record import ModelRecord
from fcdb.store.origin import UNKNOWN_MODEL
from fcdb.store.results import read_provenance
from fcdb.store.staleness import renewal_commands, result_state

_UNKNOWN_SET = "Whether a person or a model wrote them is not recorded."
_NOTHING = "Nothing could be tested on these data. The notes below say why."
# Each variant and readout counts as a sweep of its own, as in the table of strongest sites.
_SWEEPS_BY_SIZE = """
    SELECT n_queries, count(*) AS n_sweeps FROM (
        SELECT count(DISTINCT query_id) AS n_queries FROM patching
        WHERE NOT self_test AND sweep NOT LIKE 'checked%' AND NOT contains(variant, '>')
        GROUP BY sweep, variant, readout
    ) GROUP BY n_queries ORDER BY n_queries DESC
"""


class Sentence(NamedTuple):
    """One sentence of a summary, with the id of the part of the page that gives its evidence."""

    text: str
    section: str | None = None


class Summary(NamedTuple):
    """The texts of the box that summarises one experiment at the top of the report."""

    name: str
    ran: str
    """A description of the model and the data."""
    template: str | None
    """The text of the prompt template, if one was used."""
    found: list[Sentence]
    """Sentences on the main results."""
    warnings: list[str]
    trust: list[str]
    """Sentences on the limits of the results."""
    notes: list[str]
    """The notes that the analyses stored, such as why a test did not apply."""


class ExperimentReport:
    """The sections and the summary that one experiment contributes to the report.

    This class describes what is stored. A study with results of its own returns a subclass from
    `Study.report_contents`.
    """

    study_sections: ClassVar[Sequence[Section]] = ()
    """All the sections that the study can add, in the order of the page."""
    mixed_opening: ClassVar[Opening | None] = None
    """The page's opening if its experiments would otherwise have different ones."""
    switch: ClassVar[ReadoutSwitch | None] = None
    """The page's control, which a study needs if its sections have several readouts."""
    readout_tokens: ClassVar[Mapping[str, str]] = {
        "answer": "the answer's first token",
        LAST: "the last token",
    }
    """What the query browser calls each readout's token. Any other is called by its name."""
    marks: ClassVar[Mapping[str, Mark]] = {
        "answer": Mark("answer", "answer"),
        "response": Mark("response", "answer"),
        TEMPLATE: Mark("template, or tokens left out", "template"),
    }
    """How the query browser shows spans and segments, by name. Any other is underlined."""

    def __init__(self, results: Results, row_noun: str, study_columns: Sequence[str]) -> None:
        self.results, self.row_noun, self.study_columns = results, row_noun, study_columns

    @cached_property
    def sections(self) -> list[Section]:
        """The sections that apply to this experiment: its study's, and then the general ones."""
        described = [CAPTURE_SECTION] if self._describes_capture else []
        return [*self._own_sections, *result_sections(self.results), *described, OWN_TABLES_SECTION]

    @property
    def _own_sections(self) -> Sequence[Section]:
        """Those of `study_sections` that apply to this experiment."""
        return self.study_sections

    @property
    def _describes_capture(self) -> bool:
        """Whether the page says which activations are stored."""
        return True

    def main_figure(self) -> str | None:
        """Return the name of the figure to show first, or None to take the summary's first."""
        return None

    @classmethod
    def findings(cls, reports: Sequence[Self]) -> Findings:
        """Return the study's findings on all of its experiments that the page shows."""
        return Findings()

    def side_runs(self) -> Mapping[str, str | None]:
        """Return the runs that the query browser shows without attention maps, by name.

        Each value is the label to show for that run, or None to hide the run altogether.
        """
        return {}

    def query_curves(self, query_ids: Sequence[str]) -> QueryCurves | None:
        """Return the curves that the query browser draws for these queries. By default, none."""
        return None

    def summary(self) -> Summary:
        """Return the experiment's box at the top of the page."""
        folder = self.results.folder
        records = filter(None, (read_provenance(folder, table) for table in self.results.tables))
        before, after = folder.manifest.frame
        return Summary(
            self.results.name,
            self._setup(),
            f"{before}⟨text⟩{after}" if before or after else None,
            list(dict.fromkeys(self._sentences())) or [Sentence(_NOTHING)],
            list(self._warnings()),
            [*self._statistical_caveats(), *self._data_caveats()],
            list(dict.fromkeys(note for record in records for note in record.notes)),
        )

    def _setup(self) -> str:
        """Return the sentences that name the model, the data and the template."""
        manifest, n_stored = self.results.folder.manifest, self.results.facts["n_stored"]
        if manifest.origin:
            model = (
                "An unknown model" if manifest.model == UNKNOWN_MODEL else _model_name(self.results)
            )
            return (
                f"{model} ({manifest.precision}), on {n_stored:,} {self.row_noun}. The activations "
                "were imported, so fcdb has not checked how they were computed."
            )
        template = "in the template below" if any(manifest.frame) else "with no template"
        if manifest.settings.template == "chat":
            template = "in the model's chat template"
        source = BUILTIN_ORIGINS.get(manifest.query_set or "", _UNKNOWN_SET)
        return (
            f"{_model_name(self.results)} ({manifest.precision}), on {n_stored:,} "
            f"{self.row_noun}, {template}. {source}"
        )

    def _sentences(self) -> Iterator[Sentence]:
        """Yield the summary's sentences, the study's first. A missing result gives its command."""
        own, is_complete = self._own_sections, True
        for section in own:
            sentences, is_computed = self._summary_of(section)
            yield from sentences
            is_complete &= is_computed
        if is_complete:
            yield from map(Sentence, self._next_steps())
        yield from self._conclusions()
        # Only a few sentences are in view, so each kind of result has one before any has two.
        summaries = map(self._summary_of, self.sections[len(own) :])
        general = (sentences for sentences, is_computed in summaries if is_computed)
        yield from filter(None, chain.from_iterable(zip_longest(*general)))

    def _summary_of(self, section: Section) -> tuple[list[Sentence], bool]:
        """Return a section's sentences, and whether the results that they need are computed."""
        try:
            return [Sentence(text, section.name) for text in section.summary(self.results)], True
        except MissingResultError as missing:
            return [Sentence(str(missing))], False

    def _next_steps(self) -> Iterator[str]:
        """Yield advice on the commands that would compute the study's missing findings."""
        yield from ()

    def _conclusions(self) -> Iterator[Sentence]:
        """Yield the summary's sentences on the study's findings."""
        yield from ()

    def _warnings(self) -> Iterator[str]:
        """Yield a warning if results are stale, and one if the ingest is unfinished."""
        folder, facts, tables = self.results.folder, self.results.facts, self.results.tables
        if outdated := [table for table in tables if result_state(folder, table) != "current"]:
            yield f"Some results are out of date. {renewal_commands(folder, outdated)}"
        if n_waiting := facts["n_queries"] - facts["n_stored"] - facts["n_skipped"]:
            yield (
                f"The run is unfinished: {n_waiting:,} of {facts['n_queries']:,} are not stored "
                "yet. Run the same ingest again to finish it."
            )

    def _statistical_caveats(self) -> Iterator[str]:
        """Yield sentences on how to interpret the study's tests and intervals."""
        if self.results.has("column_probes"):
            yield (
                "A probe's best layer is chosen after looking, so its interval is optimistic. Its "
                "p-values are corrected for that. No other claim is tested here."
            )
        else:
            yield "No claim is tested here."

    def _data_caveats(self) -> Iterator[str]:
        """Yield sentences on queries that were left out or cut, and on changes to the model."""
        folder, facts = self.results.folder, self.results.facts
        if self.results.has("patching"):
            yield from _patch_coverage(self.results)
        if facts["n_skipped"]:
            yield f"Another {facts['n_skipped']:,} could not be run."
        if limit := folder.manifest.settings.max_tokens:
            yield f"Texts were cut to {limit:,} tokens."
        if (record := ModelRecord.read(folder)) and (record.fingerprint.edits or record.adapters):
            yield "The model was changed by hooks or adapters, so it is not the one of that name."


def _model_name(results: Results) -> str:
    """Return the model's name, without any local path, since reports are shared."""
    model = results.folder.manifest.model
    paths = (PurePosixPath(model), PureWindowsPath(model))
    return next((path.name for path in paths if path.is_absolute()), model.removeprefix("./"))


def _patch_coverage(results: Results) -> Iterator[str]:
    """Yield a sentence on how many queries were patched, unless every sweep covers them all."""
    sizes, n_stored = results.sql(_SWEEPS_BY_SIZE), results.facts["n_stored"]
    if not (sizes["n_queries"] < n_stored).any():
        return
    (most, n_largest), *others = sizes.to_numpy().tolist()
    text = f"Patching, which tests single parts, covers {most:,} of the {n_stored:,} queries"
    if others:
        counts = [f"{text} in {n_largest} of its {sizes['n_sweeps'].sum()} sweeps"]
        counts += [f"{n_queries:,} queries in {n_sweeps} more" for n_queries, n_sweeps in others]
        text = f"{', '.join(counts[:-1])}, and {counts[-1]}"
    yield f"{text}."
