"""Letting the model answer the study's prompts, and testing the truth probe on its answers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from fcdb.errors import NotApplicableError, spelled
from fcdb.ingest.generating import greedy_texts, require_same_length
from fcdb.ingest.options import IngestOptions, options_for
from fcdb.ingest.resuming import prompter_for
from fcdb.model.source import ModelSource
from fcdb.queries import LabelledSet
from fcdb.queries.responses import asking_for_an_option, with_response
from fcdb.queries.schema import LabelledQuery
from fcdb.store.folder import ExperimentFolder
from fcdb.studies.forced_completion.cross_experiment import MIN_GENERATED_PER_CLASS
from fcdb.terminal import Reporter


class Outcome(NamedTuple):
    """The result of `answer_pairs`: counts of the model's answers, and the probe's AUROC."""

    counts: dict[str, int]
    """The numbers of `correct`, `incorrect` and `other` responses."""
    transfer: pd.DataFrame | None
    """The rows of `cross_transfer`, or None if the probe could not be tested."""
    details: Sequence[str] = ()
    """Lines of text that describe `transfer`, or say why the probe could not be tested."""


def answer_pairs(
    db: Any,
    source: ModelSource,
    query_set: LabelledSet,
    options: dict[str, Any],
    ask_options: bool,
    max_new_tokens: int,
    forced: str | None,
    quiet: bool,
) -> Outcome:
    """Store the model's own answer to each pair, and test the forced runs' probe on the answers.

    `options` are those of `db.ingest`. If `ask_options` is true, each prompt is reworded to ask for
    one of its two answers. The probe comes from the experiment named `forced`. If that is None, the
    pairs are also ingested with forced answers, as the experiment `NAME-forced`.
    """
    trainer, checked = None if forced is None else db[forced], options_for(options, None)
    queries, name = query_set.queries[: checked.limit], options["name"]
    asked = [asking_for_an_option(query) for query in queries] if ask_options else queries
    folder = ExperimentFolder(db.path, name)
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

    def ingest(rows: list[LabelledQuery], **changes: Any) -> Any:
        chosen = replace(query_set, queries=rows)
        return db.ingest(source, chosen, quiet=quiet, **options | changes)

    if not any(text.strip() for text in texts):
        raise NotApplicableError(
            "Every response is empty, so there is nothing to store. Use another `--template`, or "
            "`--ask-options`."
        )
    ingest(answered, name=name, join="")
    if shortfall := _shortfall(answered):
        return Outcome(counts, None, [shortfall])
    trainer = trainer or ingest(asked, name=f"{name}-forced", control=False, attention="none")
    try:
        transfer = db.transfer(trainer.name, name, quiet=quiet)
    except NotApplicableError as obstacle:
        return Outcome(counts, None, [str(obstacle)])
    return Outcome(counts, transfer, details=list(_describe_transfer(transfer)))


def _shortfall(answered: list[LabelledQuery]) -> str:
    """Return a message if too few answers are correct or incorrect to test a probe, or else ""."""
    labels = [query.label for query in answered if query.category != "neutral"]
    needed = MIN_GENERATED_PER_CLASS
    if min(labels.count(True), labels.count(False)) >= needed:
        return ""
    return spelled(
        f"The result is not measurable: it needs {needed} correct and {needed} incorrect answers "
        "that are not neutral. Use more queries, or `--ask-options`."
    )


def _describe_transfer(transfer: pd.DataFrame) -> Iterator[str]:
    """Yield lines with the probe's AUROC at each layer, given rows of `cross_transfer`."""
    rows = transfer[transfer["readout"] == "answer"]
    first = rows.iloc[0]
    yield f"AUROC for right against wrong, of the probe trained on {first.train_experiment}:"
    for row in rows.itertuples():
        yield f"  layer {row.layer:>3}  {row.auroc:.3f} ({row.low:.3f} to {row.high:.3f})"
    yield (
        f"Baseline, the answer's log-probability: {first.baseline_auroc:.3f} "
        f"({first.baseline_low:.3f} to {first.baseline_high:.3f})"
    )


def responses(
    folder: ExperimentFolder,
    source: ModelSource,
    queries: Sequence[LabelledQuery],
    options: IngestOptions,
    max_new_tokens: int,
    reporter: Reporter,
) -> list[str]:
    """Return the text of the model's response to each query, generating those not in `folder`.

    This does not check that `source` is the experiment's model. The ingest that follows does.
    """
    require_same_length(folder, max_new_tokens)
    known: dict[str, str] = {}
    if folder.exists():
        known = dict(folder.queries(["query_id", "response"]).dropna().to_numpy())
    prompter = prompter_for(folder, source, replace(options, join=""))
    prompts = {
        query.id: [token.id for token in prompter.within(query.chat).tokens(query.prompt, "")]
        for query in queries
        if query.id not in known
    }
    known |= greedy_texts(folder, source, prompts, options, max_new_tokens, reporter)
    return [known[query.id] for query in queries]
