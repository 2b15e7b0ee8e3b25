"""The queries that the study's analyses work on, and the runs that it patches between."""

from dataclasses import replace
from typing import Any

import pandas as pd

from fcdb.errors import NotApplicableError, UsageError
from fcdb.patching.contrast import Contrast, PatchSetup
from fcdb.patching.options import ContrastOptions
from fcdb.patching.setup import lengths_by_run, setup_for, with_tokens
from fcdb.patching.sweeps import ABLATIONS, BETWEEN_PROMPTS, MODEL_SITES
from fcdb.store.folder import ExperimentFolder
from fcdb.store.manifest import Manifest
from fcdb.store.results import read_provenance
from fcdb.store.selection import Selection, coordinate_columns
from fcdb.store.staleness import is_stale
from fcdb.studies.forced_completion.tables import QUERY_COLUMNS
from fcdb.terminal import Reporter

PROMPTS = Contrast("query", "contrast", "answer", "logit_diff", label="")
FORCED_ANSWERS = Contrast("correct", "incorrect", "answer", "logit_diff", label="")


def study_selection(folder: ExperimentFolder) -> Selection:
    """Select every committed query, without the user's own columns.

    For a multiple-choice question, the run of the right choice is renamed `correct`, and that of
    the wrong choice drawn at ingest is renamed `incorrect`. Questions without such a pair are left
    out.
    """
    own = QUERY_COLUMNS.names
    selection = Selection.of(folder, columns=[c for c in coordinate_columns(folder) if c in own])
    if folder.manifest.settings.kind != "choices":
        return selection
    pairs = folder.queries(["query_id", "answer", "wrong_choice"]).set_index("query_id").dropna()
    stored = "choice_" + pairs.astype(int).astype(str)
    names = {"query": pd.Series("query", pairs.index)}
    names |= {"correct": stored["answer"], "incorrect": stored["wrong_choice"]}
    paired = selection.only(pairs.index).renamed(names)
    # The unpaired queries' NULLs had made floats of these.
    whole = dict.fromkeys(["correct_token_id", "incorrect_token_id"], int)
    return replace(paired, queries=paired.queries.astype(whole))


def has_pairs(manifest: Manifest) -> bool:
    """Return whether `study_selection` has a correct and an incorrect run for each query."""
    return manifest.settings.kind in ("pairs", "choices")


def require_every_state(folder: ExperimentFolder) -> None:
    needed_for = f"The paper's analyses of {folder.name!r} need resid at every layer and token"
    folder.manifest.require_states(range(folder.manifest.shape.n_layers + 1), needed_for)


def own_setup(folder: ExperimentFolder) -> PatchSetup:
    """Return the study's default patching setup: its queries, sweeps, and sources and targets.

    Sweeps at a readout patch the `correct` run into the `incorrect` one. Sweeps by position patch
    the `query` run into the `contrast` run.
    """
    sweeps = ["residual", "attn", "mlp", "contrast"]
    return PatchSetup(
        study_selection(folder),
        by_position=PROMPTS,
        at_readout=FORCED_ANSWERS,
        # Tracing the long prompts of this set takes hours on a CPU.
        default_sweeps=sweeps[:-1]
        if folder.manifest.query_set == "builtin:constraints"
        else sweeps,
        residual_readout="end",
        if_no_target="These queries have no contrast_prompt. Ingest a set that has one.",
    )


def patch_setup(experiment: Any, options: ContrastOptions, reporter: Reporter) -> PatchSetup:
    """Return the runs to patch between: those of `own_setup`, unless `options` choose others.

    Raise `NotApplicableError` if the experiment has no pairs of answers, and `UsageError` if the
    sweep does not suit the readout or the queries. For a `direction` sweep, this first runs the
    analysis `probes`.
    """
    if not has_pairs(experiment.manifest):
        raise NotApplicableError(
            "Patching needs pairs of runs, with a right and a wrong answer, but "
            f"{experiment.name!r} has none."
        )
    setup = own_setup(experiment.folder)
    sweep = getattr(options, "sweep", "contrast")  # A circuit is between the prompts too.
    usual = PROMPTS if sweep in (*BETWEEN_PROMPTS, *ABLATIONS) else FORCED_ANSWERS
    source, target = options.source or usual.source, options.target or usual.target
    if sweep is None and (source, target) == PROMPTS.runs:
        sweep, usual = "contrast", PROMPTS
        setup = replace(setup, default_sweeps=[sweep])
    is_usual = (source, target) == usual.runs
    if sweep in ABLATIONS:  # They change the source alone, so they need no contrast prompt.
        usual, target = replace(usual, target=source), options.target or source
        setup = replace(setup, by_position=usual)
    if not is_usual:
        if PROMPTS.target in {source, target} - {*setup.selection.run_names}:
            raise UsageError(setup.if_no_target)
        return setup_for(setup.selection, usual, options)

    if options.readout not in (None, "answer", "end"):
        raise UsageError(f"There is no readout {options.readout!r}. Choose answer or end.")
    if options.readout == "end" and usual.source == PROMPTS.source:
        raise UsageError(
            f"The {sweep} sweep reads at the prompt's last token. Leave out `--readout`."
        )
    lengths = lengths_by_run(setup.selection.runs, "answer")
    if sweep is None and "contrast" not in setup.default_sweeps:
        reporter.say(
            "Tracing these long prompts takes hours on a CPU. To do it, use `--sweep contrast`."
        )
    if sweep in MODEL_SITES and (lengths[PROMPTS.source] == lengths.get(PROMPTS.target)).any():
        reporter.say(
            "This sweep patches between the forced answers. To patch each prompt into its "
            f"contrast_prompt instead, use `--sweep contrast --site {sweep}`."
        )

    def probes() -> Any:
        from fcdb.studies.forced_completion.held_out import HeldOutProbes

        return HeldOutProbes.read(experiment.folder)

    if sweep == "direction" and getattr(options, "save", True):
        experiment.analyze("probes", quiet=reporter.quiet)
    elif sweep == "direction":
        folder = experiment.folder
        if read_provenance(folder, "probes") is None or is_stale(folder, "probes"):
            raise UsageError(
                "The direction sweep needs the study's current probes, and this call stores "
                "nothing. Run `fcdb analyze --only probes` first."
            )
    return with_tokens(replace(setup, probes=probes), options.tokens)
