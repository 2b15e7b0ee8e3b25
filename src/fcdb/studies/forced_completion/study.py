"""The study's three kinds of experiment: pairs of answers, labelled statements and responses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from fcdb.analysis.hints import HINTS, StudyHints
from fcdb.ingest.encoded import EncodedQuery, Vocabulary
from fcdb.ingest.options import IngestOptions
from fcdb.model.prompting import Prompter
from fcdb.patching.contrast import UNLABELLED, PatchSetup
from fcdb.patching.options import ContrastOptions
from fcdb.store.folder import ExperimentFolder
from fcdb.store.results import read_provenance, result_tables
from fcdb.studies.forced_completion.control_token import ControlSampler
from fcdb.studies.forced_completion.encoding import encode_query
from fcdb.studies.forced_completion.tables import ARRAY_NAMES, QUERY_COLUMNS, READOUTS, SQL_FOLDER
from fcdb.studies.study import Study
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    import xarray as xr

    from fcdb.analysis.jobs import Job
    from fcdb.patching.patches import Patches, PatchOverview
    from fcdb.report.contents import ExperimentReport
    from fcdb.report.results import Results
    from fcdb.store.lens import Lens
    from fcdb.studies.forced_completion.free_generation import Outcome

_ANSWERED_RUNS = ("correct", "incorrect", "control")
_OPTIONAL_COORDINATES = ("query_group", "contrast_prompt")


class ForcedCompletion(Study):
    """The base class of the paper's experiments, whose queries have right and wrong answers."""

    readouts = READOUTS
    attention = "all"
    needs_causal_model = True
    columns = QUERY_COLUMNS
    correctable = ("domain", "category", "label")
    advice = "Give answers that differ in a token; ending each with a full stop is often enough."
    reserved_names = ARRAY_NAMES
    hints: ClassVar[StudyHints] = StudyHints(
        text_columns=(
            *("prompt", "statement", "response"),
            *("correct", "incorrect", "choices", "contrast_prompt"),
        ),
        run_columns={"control": "control_token"},
        usual_runs=("statement", "query"),
        compared_runs=("correct", "incorrect"),
        run_condition="queries.category IS DISTINCT FROM 'neutral'",
        answer_columns=("correct_token_id", "incorrect_token_id"),
    )
    report_sections: ClassVar[Sequence[str]] = ("probes", "transfer", "across")
    """The names of the study's report sections that this kind of experiment gets."""
    span_marks: ClassVar[Mapping[str, str]] = {"deep": "[{}]", "surface": "({})"}
    span_legend = "[deep keyword], (surface keyword)"
    auxiliary_runs = ("control", "contrast")
    example_calls = (".plot.commitment()",)
    sql_folder = SQL_FOLDER

    def encode(self, row: Any, prompter: Prompter, options: IngestOptions) -> EncodedQuery:
        return encode_query(row, prompter, control=options.control)

    def coordinates(self, options: IngestOptions) -> tuple[list[str], list[str]]:
        always = ["prompt", "domain", "category", *self._labels(options)]
        return always, [c for c in self.columns.names if c not in (*always, *_OPTIONAL_COORDINATES)]

    def _labels(self, options: IngestOptions) -> list[str]:
        """Return the extra columns of `queries` that label this kind of experiment's arrays."""
        return ["label"]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        UNLABELLED[cls.name], HINTS[cls.name] = _own_setup, cls.hints

    def patch_setup(
        self, experiment: Any, options: ContrastOptions, reporter: Reporter
    ) -> PatchSetup:
        from fcdb.studies.forced_completion.selection import patch_setup

        return patch_setup(experiment, options, reporter)

    def summarise_patches(self, experiment: Any, reporter: Reporter) -> None:
        if "patching" in result_tables(experiment.folder):
            experiment.analyze("patch_curves", quiet=reporter.quiet)
        if read_provenance(experiment.folder, "findings"):
            experiment.analyze("findings", quiet=reporter.quiet)

    def patch_overview(self, experiment: Any, patches: "Patches") -> "PatchOverview":
        from fcdb.studies.forced_completion.patch_summaries import overview

        return overview(experiment, patches)

    def headline(self, experiment: Any) -> str:
        from fcdb.store.catalog import session
        from fcdb.studies.forced_completion.headline import headline

        sql = session(experiment.path.parent, experiment.name)
        return headline(sql, experiment.manifest.precision)

    def report_contents(self, results: "Results") -> "ExperimentReport":
        from fcdb.studies.forced_completion.report.contents import PaperReport

        return PaperReport(results, self.row_noun, self.columns.names, self.report_sections)

    def jobs(self, experiment: Any) -> "Sequence[Job]":
        from fcdb.studies.forced_completion.jobs import JOBS

        return JOBS


def _own_setup(folder: ExperimentFolder) -> PatchSetup:
    from fcdb.studies.forced_completion.selection import own_setup

    return own_setup(folder)


def record_first_tokens(query: EncodedQuery, runs: Mapping[str, str], texts: list[str]) -> None:
    """Record each answer's first token in columns such as `correct_token` and `correct_token_id`.

    `runs` maps the prefix of each pair of columns to the run that supplies the token. `texts` has
    the text of each token id. `query` is changed in place.
    """
    for name, run in ((name, query.runs[run]) for name, run in runs.items() if run in query.runs):
        token_id = run.token_ids[run.n_stem]
        query.derived |= {f"{name}_token_id": token_id, f"{name}_token": texts[token_id]}


class Pairs(ForcedCompletion):
    """Prompts that are each run with a right answer, a wrong answer and an unrelated token."""

    name = "pairs"
    row_noun = "questions"
    report_sections = (
        *ForcedCompletion.report_sections,
        *("knowledge", "rejection", "attention", "patching", "geometry", "commitment"),
        *("categories", "known", "scale"),
    )

    def with_defaults(self, options: IngestOptions) -> IngestOptions:
        return replace(super().with_defaults(options), control=options.control)

    def _labels(self, options: IngestOptions) -> list[str]:
        return [f"{run}_token_id" for run in _ANSWERED_RUNS[: 3 if options.control else 2]]

    def completer(
        self, vocabulary: Vocabulary, options: IngestOptions
    ) -> Callable[[EncodedQuery], None]:
        """Return a function that fills in the rest of a tokenised query, in place.

        It draws the query's control token, and records each answer's first token.
        """
        texts, special_ids, embeddings = vocabulary
        if options.control:
            sampler = ControlSampler(texts, embeddings(), special_ids, options.seed)

        def complete(query: EncodedQuery) -> None:
            if "control" in query.runs:
                query.runs["control"].token_ids[-1] = sampler.draw(query)
            record_first_tokens(query, {name: name for name in _ANSWERED_RUNS}, texts)

        return complete

    def answer_prompts(self, *arguments: Any) -> "Outcome":
        """Store and label the model's own answers. The arguments are those of `answer_pairs`."""
        from fcdb.studies.forced_completion.free_generation import answer_pairs

        return answer_pairs(*arguments)

    def lens_measure(self, states: "xr.DataArray", lens: "Lens") -> "xr.DataArray | None":
        from fcdb.studies.forced_completion.measures.answers import commitment

        return commitment(states, lens)["kappa"]


class Statements(ForcedCompletion):
    """Statements that are labelled true or false, each of which is one run."""

    name = "statements"
    row_noun = "statements labelled true or false"
    needs_causal_model = False


class Generated(ForcedCompletion):
    """The model's own answers to pairs, each labelled as correct, incorrect or neither."""

    name = "generated"
    row_noun = "questions that it answered in its own words"
    report_sections = (*ForcedCompletion.report_sections, "generation")
