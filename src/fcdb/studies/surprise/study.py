"""The surprise study's runs: a prompt, each of its one-token answers, and unrelated tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fcdb.ingest.encoded import EncodedQuery, EncodedRun, Remark, Vocabulary, query_digest
from fcdb.ingest.options import IngestOptions
from fcdb.model.prompting import Prompter
from fcdb.queries import LabelledQuery
from fcdb.queries.cells import comparable
from fcdb.store.parquet import OK, schema
from fcdb.studies.forced_completion.control_token import ControlSampler
from fcdb.studies.forced_completion.encoding import marked_text
from fcdb.studies.marking import ANSWER, errors_in_query
from fcdb.studies.study import Study
from fcdb.studies.surprise import tables  # noqa: F401 (This registers them.)

if TYPE_CHECKING:
    from fcdb.analysis.jobs import Job
    from fcdb.report.contents import ExperimentReport
    from fcdb.report.results import Results

CONTROL_RUNS = tuple(f"control_{number}" for number in range(4))
NO_WORDS_STATUS = "it lacks a true or a false answer that is one token"
_SPLIT = Remark(
    "Split answers", "", " have answers that are not one token; see queries.split_answers"
)
_GIVEN = ("prompt", "true_answers", "false_answers", "domain", "category")


class Surprise(Study):
    """Prompts that are each run with several true words, false words and unrelated tokens."""

    name = "surprise"
    needs_causal_model = True
    readouts = (ANSWER,)
    row_noun = "prompts with several true and false answers"
    columns = schema("""prompt:text true_answers:texts false_answers:texts domain:text category:text
        query_group:text split_answers:texts""")
    correctable = ("domain", "category")
    auxiliary_runs = CONTROL_RUNS
    advice = "Give answers that are one token for this model; `fcdb queries check --model` shows."

    def with_defaults(self, options: IngestOptions) -> IngestOptions:
        return replace(options, control=True)

    def coordinates(self, options: IngestOptions) -> tuple[list[str], list[str]]:
        labels = ["prompt", "domain", "category"]
        return labels, [name for name in self.columns.names if name not in labels]

    def encode(self, row: Any, prompter: Prompter, options: IngestOptions) -> EncodedQuery:
        with errors_in_query(row.id):
            runs, split = _word_runs(row, prompter.within(row.chat))
        cells = {name: getattr(row, name) for name in _GIVEN} | {"query_group": row.group}
        extras = {name: comparable(cell) for name, cell in row.extras.items() if cell is not None}
        digest = query_digest([cells, extras, {name: run.token_ids for name, run in runs.items()}])
        query = EncodedQuery(row.id, {}, digest, cells, row.extras, NO_WORDS_STATUS)
        query.derived, query.remarks = {"split_answers": split}, (_SPLIT,) if split else ()
        if {name.partition("_")[0] for name in runs} == {"true", "false"}:
            word = next(iter(runs.values()))
            stem = replace(word.cut(word.n_stem), readouts={ANSWER: word.n_stem - 1})
            controls = {name: _control_run(word) for name in CONTROL_RUNS if options.control}
            query.runs, query.status = {"query": stem, **runs, **controls}, OK
        return query

    def completer(
        self, vocabulary: Vocabulary, options: IngestOptions
    ) -> Callable[[EncodedQuery], None]:
        """Return a function that draws a query's unrelated tokens, without regard to its labels."""
        texts, special_ids, embeddings = vocabulary
        sampler = ControlSampler(texts, embeddings(), special_ids, options.seed)

        def complete(query: EncodedQuery) -> None:
            if not query.runs:
                return
            words = (run for name, run in query.runs.items() if name.startswith(("true", "false")))
            given = query.cells
            text = "\n".join([given["prompt"], *given["true_answers"], *given["false_answers"]])
            unrelated = sampler.candidates(sorted(run.token_ids[-1] for run in words), text.lower())
            pool = sorted(
                map(int, unrelated), key=lambda t: sampler.random_number(f"{query.id}:{t}")
            )
            for number, name in enumerate(CONTROL_RUNS):
                query.runs[name].token_ids[-1] = pool[number % len(pool)]

        return complete

    def jobs(self, experiment: Any) -> "Sequence[Job]":
        from fcdb.studies.surprise.jobs import JOBS

        return JOBS

    def headline(self, experiment: Any) -> str:
        from fcdb.studies.surprise.findings import headline

        return headline(experiment)

    def report_contents(self, results: "Results") -> "ExperimentReport":
        from fcdb.studies.surprise.report import SurpriseReport

        return SurpriseReport(results, self.row_noun, self.columns.names)


def _word_runs(query: LabelledQuery, prompter: Prompter) -> tuple[dict[str, EncodedRun], list[str]]:
    """Return a run for each answer that adds one token to the prompt, and the other answers."""
    runs: dict[str, EncodedRun] = {}
    split = []
    for label, words in (("true", query.true_answers), ("false", query.false_answers)):
        for number, word in enumerate(words):
            run = marked_text(query, prompter.forced(query.prompt, word), prompter)
            n_stem = [*run.segments, ANSWER].index(ANSWER)
            first = next(iter(runs.values()), run)
            # A word can also merge with the prompt's last token.
            if 0 < n_stem == len(run.token_ids) - 1 and run.token_ids[:-1] == first.token_ids[:-1]:
                runs[f"{label}_{number}"] = replace(run, n_stem=n_stem, readouts={ANSWER: n_stem})
            else:
                split.append(word)
    return runs, split


def _control_run(word: EncodedRun) -> EncodedRun:
    """Return a copy of an answer's run, whose last token is drawn once the model is loaded."""
    token_ids, segments = [*word.token_ids[:-1], 0], [*word.segments[:-1], "control"]
    return replace(word, token_ids=token_ids, segments=segments, is_provisional=True)
