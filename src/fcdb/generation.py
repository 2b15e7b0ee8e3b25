"""Free generation: can the forced pairs' probe tell the model's own right answers from wrong?"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from fcdb.errors import NotApplicableError, UsageError
from fcdb.experiment import Experiment
from fcdb.ingest.options import IngestOptions
from fcdb.keywords import checked_options
from fcdb.queries import LabelledQuery, LabelledSet, QuerySet
from fcdb.queries.responses import asking_for_an_option, with_response
from fcdb.store.folder import ExperimentFolder
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    import pandas as pd

    from fcdb.database import Database

MAX_NEW_TOKENS = 16


@dataclass(frozen=True)
class Generation:
    name: str
    """The experiment that holds the responses."""
    counts: dict[str, int]
    """How many responses are `correct`, `incorrect` and `other`."""
    transfer: "pd.DataFrame | None"
    """The rows of `cross_transfer`, or None if the result is not measurable."""
    obstacle: str = ""

    def __str__(self) -> str:
        total = sum(self.counts.values())
        shares = ", ".join(f"{n:,} {kind} ({n / total:.0%})" for kind, n in self.counts.items())
        lines = [f"{self.name}: the model's own answers are {shares}."]
        if self.transfer is None:
            return "\n".join([*lines, self.obstacle])
        rows = self.transfer[self.transfer["readout"] == "answer"]
        first = rows.iloc[0]
        lines += [
            f"AUROC for right against wrong, of the probe trained on {first.train_experiment}:",
            *(
                f"  layer {r.layer:>3}  {r.auroc:.3f} ({r.low:.3f} to {r.high:.3f})"
                for r in rows.itertuples()
            ),
            f"Baseline, the answer's log-probability: {first.baseline_auroc:.3f} "
            f"({first.baseline_low:.3f} to {first.baseline_high:.3f})",
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return str(self)


class Request(NamedTuple):
    query_set: QuerySet
    ask_options: bool
    max_new_tokens: int
    forced: str | None
    quiet: bool


def generate(
    db: "Database", model: Any, tokenizer: Any, request: Request, options: dict[str, Any]
) -> Generation:
    query_set, ask_options, max_new_tokens, forced, quiet = request
    if not isinstance(query_set, LabelledSet) or query_set.kind != "pairs":
        given = "plain texts" if query_set.kind == "texts" else "labelled statements"
        raise UsageError(f"Generation needs a prompt and two answers, not {given}.")
    queries = query_set.queries[: checked_options(IngestOptions, options).limit]
    if max_new_tokens < 1:
        raise UsageError(f"--max-new-tokens must be at least 1, not {max_new_tokens}.")
    trainer = None if forced is None else db[forced]
    from fcdb.ingest.pipeline import find_model
    from fcdb.ingest.plan import default_name
    from fcdb.studies.forced_completion.free_generation import responses

    source = find_model(model, tokenizer, IngestOptions(**options))
    options = {"template": "chat" if source.tokenizer.chat_template else "raw"} | options
    asked = [asking_for_an_option(query) for query in queries] if ask_options else queries
    stem = "-".join(filter(None, [query_set.stem, "options" * ask_options, "generated"]))
    name = options.pop("name", None) or default_name(source.name, stem)
    folder, checked = ExperimentFolder(db.path, name), IngestOptions(**options)
    texts = responses(folder, source, asked, checked, max_new_tokens, Reporter(quiet))
    answered = [
        replace(
            with_response(query, text), extras=query.extras | {"max_new_tokens": max_new_tokens}
        )
        for query, text in zip(asked, texts, strict=True)
    ]
    labels = [query.label for query in answered]
    kinds = {"correct": True, "incorrect": False, "other": None}
    counts = {kind: labels.count(label) for kind, label in kinds.items()}

    def ingest(rows: list[LabelledQuery], **changes: Any) -> Experiment:
        chosen = replace(query_set, queries=rows)
        return db.ingest(source, chosen, quiet=quiet, **options | changes)

    if not any(text.strip() for text in texts):
        return Generation(name, counts, None, "Every response is empty. " + _shortfall(answered))
    ingest(answered, name=name, join="")
    if shortfall := _shortfall(answered):
        return Generation(name, counts, None, shortfall)
    trainer = trainer or ingest(asked, name=f"{name}-forced", control=False, attention="none")
    try:
        return Generation(name, counts, db.transfer(trainer.name, name, quiet=quiet))
    except NotApplicableError as obstacle:
        return Generation(name, counts, None, str(obstacle))


def _shortfall(answered: list[LabelledQuery]) -> str:
    from fcdb.studies.forced_completion.cross_experiment import MIN_GENERATED_PER_CLASS as NEEDED

    labels = [query.label for query in answered if query.category != "neutral"]
    if min(labels.count(True), labels.count(False)) >= NEEDED:
        return ""
    return (
        f"The result is not measurable: it needs {NEEDED} correct and {NEEDED} incorrect answers "
        "that are not neutral. Use more queries, or --ask-options."
    )
