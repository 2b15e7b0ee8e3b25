"""What the early-warning study adds to the API and the command line.

`fcdb --help` imports this module, so it imports large libraries only inside its functions.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.errors import QuerySetError, UsageError, in_shell
from fcdb.ingest.options import IngestOptions, listed, options_for
from fcdb.model.options import AUTO_TEMPLATE, unescape
from fcdb.operation import Flag, command, operation
from fcdb.parameters import ColumnMap, Count, Replace, Site, Tokenizer, parse_map
from fcdb.printing import print_text
from fcdb.studies.early_warning import tables  # noqa: F401 (Importing it declares the tables.)
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    import pandas as pd

    from fcdb.queries import QuerySet

# A model-written frame with four examples, which asks for a short answer on one line.
FRAME = Path(__file__).with_name("frame.template")
N_LAYERS = 8
# The options that the experiment of forced answers shares with that of the questions.
_OF_THE_MODEL = (
    *("sites", "layers", "store_dtype", "bos", "dtype"),
    *("device", "device_map", "revision", "trust_remote_code"),
)
Questions = Annotated[Any, Flag(kind=Path, metavar="FILE")]
OtherExperiment = Annotated[Any, Flag(metavar="EXP")]


@operation(stores_results=True)
def analyze_warning(
    exp: Any,
    *,
    transfer: OtherExperiment = None,
    forced: OtherExperiment = None,
    site: Site = None,
    replace: Replace = False,
    quiet: bool = False,
) -> "pd.DataFrame":
    """Test whether the stored states show which of the model's own answers are wrong.

    This is the analysis of `early_warning`, for any experiment of `generate` that has graded greedy
    responses and every token's state. It needs no model.

    Parameters
    ----------
    transfer
        Another such experiment of the same model, on which this one's probes are also tested.
        Questions that both have are left out of that test.
    forced
        An experiment of forced right and wrong answers, whose probe is tested on this one.

    Returns
    -------
    The rows of `warning_findings`. The other tables whose names start with `warning_` are stored
    too.

    Notes
    -----
    The grade is the label `correct` of the run `text`. A response with `is_refusal` that is not
    correct is counted apart, and is neither right nor wrong. With fewer than 30 right or 30 wrong
    answers to distinct questions, the only finding is "not measurable".
    """
    from fcdb.studies.early_warning.stored import analyze

    other, trainer = (None if e is None else exp._sibling(e) for e in (transfer, forced))
    if other and other.name == exp.name:
        raise UsageError("`--transfer` must name another experiment, with other questions.")
    if trainer:
        trainer.require_forced_completion("`--forced`")
    view = exp._view(site, run="text")
    folders = other and other.folder, trainer and trainer.folder
    return analyze(view, *folders, Reporter(quiet), replace=replace)


@command(analyze_warning, "analyze-warning")
def _analyze_warning(exp: Any, call: Callable[..., Any]) -> None:
    print_text(_described(call(exp).assign(experiment=exp.name)))


@operation(options=IngestOptions)
def early_warning(
    db: Any,
    model: Any,
    queries: Questions,
    *,
    transfer: Questions = None,
    tokenizer: Tokenizer = None,
    map: ColumnMap = None,
    transfer_map: Annotated[
        Any, Flag("--transfer-map", list[str], "ROLE=COLUMN", parse_map)
    ] = None,
    samples: Count = 4,
    max_new_tokens: Count = 10,
    forced: bool = True,
    template: Annotated[str | None, Flag(metavar="TEXT", parse=unescape)] = None,
    quiet: bool = False,
    **options: Any,
) -> "pd.DataFrame":
    """Let a model answer open questions, and test whether its states warn of the wrong answers.

    Each question is answered once greedily and several times by sampling, up to the first newline.
    Probes score the greedy answer before it starts, at its first token and over all of it. They are
    compared with five baselines, and the findings are printed.

    Parameters
    ----------
    model
        An alias, a Hugging Face id or a folder. In Python, also a loaded model.
    queries
        Questions with their accepted answers, in any form that `generate` reads.
    transfer
        A second set of questions. Both sets are analysed, and each one's probes are tested on the
        other.
    transfer_map
        The column for each role in the second set, if the column names do not show it.
    samples
        The number of answers to sample for each question, at a temperature of 1.
    max_new_tokens
        The largest number of tokens in an answer.
    forced
        Also ingest builtin:facts, and test its probe of forced answers on the model's own.
    name
        The experiment's name. The others are then NAME-transfer and NAME-forced. The default is
        made from the model's short name, the file's name and early-warning.
    layers
        The layers to store and probe. The default is eight, evenly spaced up to the last.
    template
        raw, chat, or a text that holds {prompt} once. The default is a frame with four examples,
        or chat for chats.

    Returns
    -------
    The rows of `warning_findings` for each set, with the column `experiment`.

    Notes
    -----
    The same call again reuses all that is stored. After `annotate` has changed grades, it repeats
    only the analysis. For other ways to generate, use `generate` and then `analyze_warning`.

    Examples
    --------
    >>> db.early_warning("gpt2", "questions.jsonl", limit=1000)  # doctest: +SKIP
    """
    sets = [_questions(queries, map, "--map")]
    if transfer is not None:
        sets.append(_questions(transfer, transfer_map, "--transfer-map"))
    elif transfer_map:
        raise UsageError("`--transfer-map` describes a second set. Give that as `--transfer`.")
    if "all" not in listed("tokens", options.get("tokens", "all")):
        raise UsageError("The study reads every token's state. Leave out `tokens`.")
    import pandas as pd

    from fcdb.ingest.pipeline import find_model
    from fcdb.ingest.plan import experiment_name

    source = find_model(model, tokenizer, options_for(options, None))
    if options.get("layers") is None:
        depth = source.expected_shape.n_layers
        options["layers"] = sorted({round(depth * k / N_LAYERS) for k in range(1, N_LAYERS + 1)})

    def named(stem: str | None, suffix: str) -> str:
        return experiment_name(db.path, source, f"{stem}-{suffix}" if stem else suffix)

    given = options.pop("name", None)
    names = [given or named(each.stem, "early-warning") for each in sets]
    if names[1:] == names[:1]:
        names[1] += "-transfer"
    for name, questions in zip(names, sets, strict=True):
        defaults = {"samples": samples, "max_new_tokens": max_new_tokens, "temperature": 1.0}
        own = {"name": name, "template": _template(template, questions, options)}
        settings = defaults | options | own
        db.generate(source, questions, stop="\n", with_greedy=True, quiet=quiet, **settings)
    trainer = None
    if forced:
        trainer = f"{given}-forced" if given else named("facts", "early-warning-forced")
        shared = {option: options[option] for option in _OF_THE_MODEL if option in options}
        shared |= {"tokens": "answer", "attention": "none", "control": False}
        db.ingest(source, "builtin:facts", name=trainer, quiet=quiet, **shared)
    found = pd.concat(
        [
            db[name]
            .analyze_warning(transfer=other, forced=trainer, replace=True, quiet=quiet)
            .assign(experiment=name)
            for name, other in zip(names, names[::-1] if names[1:] else [None], strict=True)
        ],
        ignore_index=True,
    )
    if not (quiet or in_shell.get()):
        print_text(_described(found))
    return found


@command(
    early_warning,
    "early-warning",
    without=["tokens", "attention", "max_tokens", "join", "control", "predictions", "scheduler"],
)
def _early_warning(db: Any, call: Any) -> None:
    found = call(db)
    print_text(_described(found))
    page = db.report(list(found["experiment"].unique()), quiet=call.keywords.get("quiet", False))
    print_text(f"\nThe report is {page}")


def _questions(source: Any, columns: Any, option: str) -> "QuerySet":
    from fcdb.queries import RecordSet
    from fcdb.queries.readers import load_prompts

    questions = load_prompts(source, columns)
    if isinstance(questions, RecordSet) and not questions.answers:
        raise QuerySetError(
            f"The questions have no column of accepted answers. Name it with `{option} "
            "answer=COLUMN`. To grade the responses yourself, use `fcdb generate`, `fcdb annotate` "
            "and `fcdb analyze-warning`."
        )
    return questions


def _template(given: str | None, questions: "QuerySet", options: dict[str, Any]) -> str:
    """Return the template that the user gave, or else the frame, unless a chat is called for."""
    if given is not None and given != AUTO_TEMPLATE:
        return given
    is_chat = questions.kind == "chats" or options.get("system") or options.get("template_args")
    return "chat" if is_chat else FRAME.read_text("utf-8").removesuffix("\n")


def _described(found: "pd.DataFrame") -> str:
    from fcdb.studies.early_warning.findings import describe

    by_experiment = found.groupby("experiment", sort=False)
    return "\n\n".join(describe(str(name), rows) for name, rows in by_experiment)
