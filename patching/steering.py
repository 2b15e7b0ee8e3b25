"""Running `steer`: build the edit, check the model, and commit the results in batches."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import pandas as pd

from fcdb.analysis.directions import Direction
from fcdb.analysis.lens import NAME_TOKENS, TOKEN_COLUMNS, named_tokens, select_run
from fcdb.analysis.recovery import steering_effects
from fcdb.errors import ModelError, NotApplicableError, SettingsMismatchError, UsageError
from fcdb.model.backend import GeneratingBackend, ModelDescription
from fcdb.model.inputs import ModelInput, Read
from fcdb.model.sites import why_absent
from fcdb.model.source import ModelSource
from fcdb.patching.options import SteerOptions
from fcdb.patching.session import reopened, require_same_model, source_for
from fcdb.patching.steer import FORMULAS, Steer
from fcdb.patching.steered_probe import prompt_lengths
from fcdb.patching.steering_batch import Prompt, steered_rows
from fcdb.patching.stored_steers import StoredSteer
from fcdb.store.catalog_file import refresh_catalog
from fcdb.store.folder import ExperimentFolder
from fcdb.store.lens import load_lens
from fcdb.store.manifest import describe_layers
from fcdb.store.materialize import writing
from fcdb.store.results import inputs_read
from fcdb.store.selection import Selection
from fcdb.terminal import Reporter

# A commit holds about this many tokens, of prompts and responses under every edit.
COMMIT_TOKENS = 8192

# A prompt, and the scales that it still lacks.
Task = tuple[Prompt, list[float]]


def run_steering(
    folder: ExperimentFolder,
    query_ids: Sequence[str] | None,
    direction: Direction,
    layers: list[int],
    options: SteerOptions,
    reporter: Reporter,
) -> pd.DataFrame:
    """Apply a steering edit to the queries, and return a table of its effects at each scale.

    The edit uses `direction` at `layers`, and a `query_ids` of None means all queries. The model is
    run only for the queries and scales that are not stored yet, and new rows are stored if
    `options.save` is set.
    """
    token_ids = named_tokens(folder, options.tokens)
    selection = select_run(folder, query_ids, options.run, token_ids)
    if selection.queries[TOKEN_COLUMNS].isna().all(axis=None) and not (
        options.generate or options.probe
    ):
        raise NotApplicableError(
            f"These queries have no answers, so there is nothing to measure. {NAME_TOKENS}, or "
            "give `--generate` or `--probe`."
        )
    # The rows depend on the direction and the probe, but not on how their queries were selected.
    source_of_edit = folder.with_new_log()
    steer = Steer.of(source_of_edit, direction, layers, options, selection.run_names[0], token_ids)
    stored = StoredSteer(
        folder, steer.name, steer.digest, inputs_read(source_of_edit), options.save
    )
    prompts = _prompts(selection, steer)

    def has_work() -> bool:
        return bool(_tasks_to_do(prompts, steer, stored)) or stored.needs_description()

    with writing(folder, has_work) if options.save else nullcontext(True) as is_due:
        if tasks := _tasks_to_do(prompts, steer, stored):
            _run(folder, tasks, steer, stored, reporter)
        else:
            require_same_model(folder, options)
            reporter.say("These edits are stored already.")
        if is_due:
            stored.describe(steer.description(), is_finished=True, replace=options.replace)
        rows = stored.rows()
    rows = rows[rows["query_id"].isin(selection.queries.index) & rows["scale"].isin(options.scales)]
    effects = steering_effects(*(rows[rows["steer"] == n] for n in (steer.name, steer.random_name)))
    effects.insert(0, "steer", steer.name)
    return effects


def _prompts(selection: Selection, steer: Steer) -> list[Prompt]:
    """Return a `Prompt` for each selected run, in storage order.

    Raises UsageError if a run lacks a position that the edit or the probe needs.
    """
    runs = selection.tokens(["token_ids", "segments", "spans"])
    runs = runs.join(selection.queries[TOKEN_COLUMNS], on="query_id")
    runs["n_prompt"] = prompt_lengths(runs, selection.folder)
    probed = steer.probe.positions(selection.folder, runs) if steer.probe else [None] * len(runs)
    return [
        Prompt(
            query_id=run.query_id,
            token_ids=np.asarray(run.token_ids, np.int64),
            length=run.n_prompt,
            is_edited=steer.edited_tokens(run),
            compared=np.nan_to_num([run.correct_token_id, run.incorrect_token_id], nan=-1),
            probed=positions,
        )
        for run, positions in zip(runs.itertuples(), probed, strict=True)
    ]


def _tasks_to_do(prompts: list[Prompt], steer: Steer, stored: StoredSteer) -> list[Task]:
    if not steer.options.replace:
        stored.require_name_is_free()
    rows, scales = stored.rows(), steer.options.scales
    done = set(zip(rows["query_id"], rows["scale"], strict=True))
    tasks = ((p, [scale for scale in scales if (p.query_id, scale) not in done]) for p in prompts)
    return [task for task in tasks if task[1]]


def _run(
    folder: ExperimentFolder,
    tasks: list[Task],
    steer: Steer,
    stored: StoredSteer,
    reporter: Reporter,
) -> None:
    prompts, lens = [prompt for prompt, _ in tasks], load_lens(folder.lens_folder)
    source = source_for(folder, steer.options)
    tokenizer = _tokenizer(folder, source, prompts, steer) if steer.options.generate else None
    with reopened(folder, steer.options, source) as backend:
        _require_site(backend.describe(), steer)
        longest = max((prompt.token_ids for prompt in prompts), key=len)
        backend.prepare(longest, reporter)
        reporter.say(_describe(steer, backend, prompts[0]))

        def rows_of(some: Sequence[Task]) -> pd.DataFrame:
            return steered_rows(some, steer, backend, lens, tokenizer)

        with reporter.progress("Steering", len(tasks)) as advance:
            for number, batch in enumerate(_batches(tasks)):
                rows = pd.concat(backend.budget.in_parts(batch, rows_of), ignore_index=True)
                # The edit is described only after a batch has run, so that an edit which fails
                # replaces nothing.
                if not number:
                    stored.describe(
                        steer.description(), is_finished=False, replace=steer.options.replace
                    )
                stored.add(rows)
                if not number:
                    refresh_catalog(folder.root)
                advance(len(batch))


def _tokenizer(
    folder: ExperimentFolder, source: ModelSource, prompts: list[Prompt], steer: Steer
) -> Any:
    """Return the experiment's tokenizer, after checking that every response fits the context."""
    longest, limit = max(prompts, key=lambda prompt: prompt.length), source.context_length
    if limit and longest.length + steer.options.generate > limit:
        raise UsageError(
            f"Query {longest.query_id!r} has {longest.length:,} tokens, and this model takes "
            f"{limit:,}. Give `--generate` at most {limit - longest.length:,}, or use `--where`."
        )
    if source.tokenizer_contents.vocabulary_digest() != folder.manifest.settings.tokenizer:
        raise SettingsMismatchError(
            f"Experiment {folder.name!r} was captured with another tokenizer. Give that one, "
            "with tokenizer=."
        )
    return source.tokenizer


def _require_site(model: ModelDescription, steer: Steer) -> None:
    site, width = steer.options.site, steer.vectors.shape[1]
    for layer in steer.layers:
        if (own := model.widths[site].get(layer)) is None:
            raise ModelError(
                f"{site} cannot be steered: block {layer} of this "
                f"{model.model_type} model {why_absent(site)}. Use `--site resid`."
            )
        if own != width:
            raise UsageError(
                f"The direction has {width} numbers, but {site} has {own} at layer {layer}. "
                "Check its model and site."
            )


def _describe(steer: Steer, backend: GeneratingBackend, prompt: Prompt) -> str:
    """Return a message with the edit's formula, its vector's norm and a state's norm.

    This runs the model on `prompt`, to measure the state at its last token and the first layer that
    is edited.
    """
    options, layer = steer.options, steer.layers[0]
    read = Read.of_one(options.site, [layer], np.array([prompt.length - 1]))
    state_length = np.linalg.norm(backend.run([ModelInput(prompt.token_ids)], [read])[0].cpu())
    return (
        f"{steer.name}: {options.site} at layer {describe_layers(steer.layers)} becomes "
        f"{FORMULAS[options.mode]}.\nAt layer {layer} the vector has length "
        f"{steer.lengths[0]:.3g}, and h has length {state_length:.3g} at the last token of "
        f"query {prompt.query_id!r}."
    )


def _batches(tasks: list[Task]) -> Iterator[list[Task]]:
    batch: list[Task] = []
    n_tokens = 0
    for prompt, scales in tasks:
        batch.append((prompt, scales))
        n_tokens += 2 * len(scales) * len(prompt.is_edited)
        if n_tokens >= COMMIT_TOKENS:
            yield batch
            batch, n_tokens = [], 0
    if batch:
        yield batch
