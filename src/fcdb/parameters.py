"""The parameters that several operations share, each with its check and its description."""

import re
from collections.abc import Sequence
from os import PathLike
from typing import Annotated, Any, Literal

from fcdb.errors import UsageError
from fcdb.operation import PYTHON_ONLY, Doc, Flag
from fcdb.store import sites
from fcdb.validation import Between, printable_name

Count = Annotated[int, Between(1)]
Seed = Annotated[int, Between(0)]
FilePath = str | PathLike[str]


def parse_map(entries: list[str]) -> dict[str, str]:
    """Parse entries of the form ROLE=COLUMN. One entry can hold several, separated by commas.

    A repeated role that takes a list, such as `choices`, has its columns joined with commas. Giving
    any other role two different columns raises UsageError.
    """
    from fcdb.queries.roles import LISTING_ROLES

    mapping: dict[str, str] = {}
    for entry in (part for text in entries for part in re.split(r",(?=\s*\w+=)", text)):
        role, _, column = entry.partition("=")
        if role.strip() in LISTING_ROLES and role.strip() in mapping:
            column = f"{mapping.pop(role.strip())},{column}"
        if not column.strip() or mapping.setdefault(role.strip(), column) != column:
            raise UsageError(f"--map takes each role once, as ROLE=COLUMN, not {entry!r}.")
    return mapping


ColumnMap = Annotated[
    Any,
    Flag("--map", list[str], "ROLE=COLUMN", parse_map),
    Doc("The column for each role, as in prompt=Question, if the column names do not show it."),
]

# What to read

SiteName = Annotated[str, sites.site_name, Flag(metavar="SITE")]
SiteNames = Annotated[str | Sequence[str] | None, Flag(metavar="SITE,...")]
Site = Annotated[
    SiteName | None,
    Doc("The site to read, such as resid or mlp_act. The default is the first that is stored."),
]
Layer = Annotated[
    int | None,
    Doc("The layer to read. A negative one counts back. It can be left out if only one is stored."),
]
Layers = Annotated[
    sites.Layers | None,
    Doc("The layers, as in 6,9 or 8:16 (which stops before 16) or -1. The default is all."),
]
SeveralLayers = Annotated[
    sites.Layers | None,
    Doc("Several layers, in place of `layer`, as in 6,9 or 8:16. A colon alone is all of them."),
]
Condition = Annotated[str | None, Flag(metavar="SQL")]
Where = Annotated[
    Condition, Doc("A SQL condition that selects queries. It may use another table's columns.")
]
WhereTokens = Annotated[
    Condition,
    Doc(
        "A SQL condition. One on `queries` selects whole queries, one on `runs` the tokens of "
        "those runs, and one on a table that has a `position`, such as span = 'assistant_1', only "
        "those tokens."
    ),
]
Over = Annotated[
    Condition,
    Doc(
        "A SQL condition on tokens. The readout is then mean, max, first or last, and pools the "
        "states of only those tokens."
    ),
]
Readout = Annotated[
    str | None,
    Doc(
        "Which state stands for a run: last, first, mean, max, or one of the study's, such as "
        "answer. The default is the first readout that the ingest stored, or else last. When "
        "tokens are selected for pooling, it is mean."
    ),
]
OneRun = Annotated[str | None, Doc("The name of the only run to read. The default is every run.")]
PromptRun = Annotated[
    str | None, Doc("The run to use. The default is `query`, or else the only run.")
]
SkipFirst = Annotated[
    bool | None,
    Flag("--skip-first/--keep-first"),
    Doc(
        "Leave out position 0, where a language model's state is often tens of times as long as "
        "elsewhere. The default is to do so, unless the activations were imported to keep it."
    ),
]
Direction = Annotated[
    Any,
    Doc(
        "An array, a .npy or .safetensors file, probe:NAME, mean_difference:COLUMN or "
        "feature:SAE:N. It is not normalised. A NAME or COLUMN can be followed by =CLASS, and then "
        "by @EXPERIMENT to take it from another experiment of the same model."
    ),
]
TokenPair = Annotated[
    Any,
    Flag("--token", list[str], "TEXT"),
    Doc(
        "Two tokens whose logits are compared, such as ' Yes' and ' No'. In a shell, give the "
        "option twice. The default is the first token of each query's right and wrong answer."
    ),
]

# What to store

Name = Annotated[
    str | None,
    printable_name,
    Doc("A name for this result, so that it is kept beside those that have other names."),
]
Save = Annotated[bool, Doc("Store the result in the database.")]
Replace = Annotated[bool, Doc("Replace a different result that has this name, without a warning.")]
ReplaceCostly = Annotated[
    bool, Doc("Delete a different result that has this name. Otherwise the call is refused.")
]

# Where to compute

Scheduler = Annotated[
    str | None,
    Flag(metavar="ADDRESS"),
    Doc("The address of a dask.distributed scheduler. The default is to work on this machine."),
]
SameModel = Annotated[
    Any,
    Doc(
        "The model's folder, if it has moved, or in Python a loaded model. The default is to load "
        "the one that the experiment recorded."
    ),
]
Tokenizer = Annotated[Any, PYTHON_ONLY, Doc("The tokenizer, if `model` is a loaded model.")]
Device = Annotated[
    str | None,
    lambda _, device: str(device),  # A torch.device is given by its name.
    Doc("Where the model runs: cpu, cuda, cuda:N or mps. The default is a GPU if there is one."),
]
DeviceMap = Annotated[
    Literal["auto", "disk"] | None,
    Doc(
        "auto spreads the model over all GPUs. disk reads each layer's weights from the checkpoint "
        "as it runs, which is the default for a model that does not fit in memory."
    ),
]
TrustRemoteCode = Annotated[bool, Doc("Allow code that comes with the model to run.")]

# How a command prints

TextFormat = Annotated[Literal["table", "json"], Flag("--format"), Doc("The output format.")]
RowFormat = Annotated[
    Literal["table", "csv", "json", "parquet"], Flag("--format"), Doc("The output format.")
]
Yes = Annotated[bool, Flag("--yes -y"), Doc("Do not ask for confirmation.")]
