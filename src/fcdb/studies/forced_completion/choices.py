"""Multiple choice: a run for each choice, of which one right and one wrong form a pair."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fcdb.ingest.encoded import EncodedQuery, EncodedRun, Remark, Vocabulary, query_digest
from fcdb.ingest.options import IngestOptions
from fcdb.model.chat import n_shared
from fcdb.model.prompting import Prompter
from fcdb.queries import LabelledQuery
from fcdb.store.parquet import OK, schema
from fcdb.studies.forced_completion.encoding import NO_STEM_STATUS, encoded, marked_text
from fcdb.studies.forced_completion.study import ForcedCompletion, Pairs, record_first_tokens
from fcdb.studies.marking import errors_in_query

if TYPE_CHECKING:
    from fcdb.analysis.jobs import Job

EMPTY_CHOICE_STATUS = "one of its choices is empty"
_UNPAIRED = Remark(
    "Unpaired", "", " are scored, but have no pair measures: a choice is how the others begin"
)
_OWN_COLUMNS = schema("choices:texts right_choices:ints answer:int wrong_choice:int")


class MultipleChoice(ForcedCompletion):
    """The study of multiple-choice questions, with a run for the question and for each choice."""

    name = "choices"
    # A probe of `run` compares each question's right choice with its designated wrong one.
    hints = replace(
        ForcedCompletion.hints,
        run_label="""CASE base.run WHEN 'choice_' || queries.answer THEN 'correct'
                                   WHEN 'choice_' || queries.wrong_choice THEN 'incorrect' END""",
    )
    row_noun = "multiple-choice questions"
    report_sections = ("choices", *Pairs.report_sections)
    columns = pa.schema([*ForcedCompletion.columns, *_OWN_COLUMNS])
    advice = "Give each question some text, and two or more choices that are not empty."

    def encode(self, row: Any, prompter: Prompter, options: IngestOptions) -> EncodedQuery:
        texts: list[EncodedRun] = []
        with errors_in_query(row.id):
            prompter = prompter.within(row.chat)
            if all(row.choices):
                renderings = (prompter.forced(row.prompt, choice) for choice in row.choices)
                texts = [marked_text(row, rendering, prompter) for rendering in renderings]
        n_stem = min((n_shared(texts[0].token_ids, text.token_ids) for text in texts), default=0)
        status = OK if n_stem else NO_STEM_STATUS if texts else EMPTY_CHOICE_STATUS
        runs = {f"choice_{n}": _on_the_stem(text, n_stem) for n, text in enumerate(texts)}
        if n_stem:
            stem = replace(texts[0].cut(n_stem), readouts=dict.fromkeys(self.readouts, n_stem - 1))
            runs = {"query": stem} | runs
        pair = draw_pair(row, [text.token_ids[n_stem:] for text in texts], options.seed)
        right, wrong = pair or (row.right_choices[0], None)
        incorrect = None if wrong is None else row.choices[wrong]
        paired = replace(row, correct=row.choices[right], incorrect=incorrect)
        query = encoded(paired, prompter, status, runs, texts)
        query.cells |= {"choices": row.choices, "right_choices": row.right_choices}
        query.cells |= {"answer": right, "wrong_choice": wrong}
        query.digest = query_digest([query.digest, row.choices, row.right_choices])
        query.remarks += (_UNPAIRED,) if status == OK and not pair else ()
        return query

    def _labels(self, options: IngestOptions) -> list[str]:
        return ["answer", "wrong_choice", "correct_token_id", "incorrect_token_id"]

    def completer(
        self, vocabulary: Vocabulary, options: IngestOptions
    ) -> Callable[[EncodedQuery], None]:
        def complete(query: EncodedQuery) -> None:
            if query.cells["wrong_choice"] is not None:
                pair = {"correct": query.cells["answer"], "incorrect": query.cells["wrong_choice"]}
                runs = {name: f"choice_{number}" for name, number in pair.items()}
                record_first_tokens(query, runs, vocabulary.texts)

        return complete

    def headline(self, experiment: Any) -> str:
        from fcdb.studies.forced_completion.choice_scoring import describe_accuracy

        parts = [describe_accuracy(experiment)]
        if "findings" in experiment.provenance():
            parts.append(super().headline(experiment))
        return "\n\n".join(parts)

    def jobs(self, experiment: Any) -> "Sequence[Job]":
        from fcdb.studies.forced_completion.choice_scoring import JOBS

        return [*JOBS, *(super().jobs(experiment) if _has_pair_measures(experiment) else ())]


def _has_pair_measures(experiment: Any) -> bool:
    """Return whether the experiment has the states and the pairs that the paper's analyses need."""
    [(n_pairs,)] = experiment.sql("SELECT count(wrong_choice) FROM queries").fetchall()
    return bool(experiment.manifest.has_every_state and n_pairs > 0)


def _on_the_stem(text: EncodedRun, n_stem: int) -> EncodedRun:
    """Return a choice's run, marked as sharing its first `n_stem` tokens with the other choices.

    The readout `answer` is the first token after those, if there is one, and `end` is the last.
    """
    last = len(text.token_ids) - 1
    return replace(text, n_stem=n_stem, readouts={"answer": min(n_stem, last), "end": last})


def draw_pair(
    query: LabelledQuery, tails: Sequence[list[int]], seed: int
) -> tuple[int, int] | None:
    """Draw the indices of a right and a wrong choice whose first tokens differ, or return None.

    `tails` holds each choice's tokens after the shared stem. Among the eligible pairs, the draw
    depends only on the seed and the query's id, so it favours no position, and is the same for
    models that have the same eligible pairs.
    """
    firsts = {number: tail[0] for number, tail in enumerate(tails) if tail}
    rights = {number: firsts[number] for number in query.right_choices if number in firsts}
    pairs = [(r, w) for r in rights for w in firsts if w not in rights and firsts[w] != rights[r]]
    drawn = int.from_bytes(hashlib.sha256(f"{seed} {query.id}".encode()).digest()[:8])
    return pairs[drawn % len(pairs)] if pairs else None
