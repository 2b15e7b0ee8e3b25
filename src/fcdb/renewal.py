"""The commands that bring stale and partial result tables up to date.

Each command is rebuilt from the record of how a result was made. The report is shared, so the
advice holds no local path and no name of a deleted experiment. A word in capitals stands for
something that the user must supply.
"""

import json
import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from fcdb.errors import FcdbError
from fcdb.patching.coverage import Sweep, outgrown_sweeps, sweeps_in
from fcdb.patching.options import ONE_WAY
from fcdb.patching.sweeps import RANDOM
from fcdb.store.folder import ExperimentFolder, is_experiment
from fcdb.store.result_files import IN_PARTS, Provenance, command_for, provenance_of, result_files
from fcdb.store.result_parts import parts_of
from fcdb.store.results import (
    is_current,
    is_saved,
    is_stale,
    outdated_patch_files,
    pools_prompt_lengths,
    read_provenance,
    table_version,
    was_saved_earlier,
)
from fcdb.terminal import printable

# The tables that `analyze` does not fill. A projection can use a probe or an SAE, so those lead.
_BY_OTHER_COMMANDS = dict.fromkeys(
    [
        *("patching", "cross_transfer", "generation_geometry", "generation_curves"),
        *("column_probes", "directions", "saes", "sae_features", "features", *IN_PARTS),
    ]
)
_NAMED_DIRECTION = re.compile(r"(probe|mean_difference|feature):.*", re.DOTALL)


def renewal_advice(folder: ExperimentFolder, tables: Collection[str]) -> str:
    """Return sentences that say how to make these tables current, and all that they rest on."""
    try:
        return printable(" ".join(_sentences(folder, tables)))
    except FcdbError:
        return f"A file that it needs cannot be read. Run `fcdb verify {folder.name}`."


def _sentences(folder: ExperimentFolder, tables: Collection[str]) -> Iterator[str]:
    needed = _with_inputs(folder, tables)
    saved = [table for table in needed if is_saved(folder, table)]
    made = [table for table in needed if table not in saved]
    first = [
        _call(folder, "save", f"{table!r}, NEW_ROWS", replace=True)
        for table in saved
        if is_stale(folder, table) or (table in tables and was_saved_earlier(folder, table))
    ]
    later, has_lost_source = list[str](), False
    if "patching" in made:
        sweeps = sweeps_in(outdated_patch_files(folder))
        # The summaries of partial patches are partial too, but the findings are not.
        if any(table.startswith("patch") for table in tables):
            sweeps |= outgrown_sweeps(folder)
        later += _patch_commands(folder, sweeps)
    for table in (t for t in _BY_OTHER_COMMANDS if t in made and t != "patching"):
        for file, record in _stale_files(folder, table):
            other = record.parameters.get("trained_on", [folder.name])[0]
            if is_experiment(folder.root / other):
                later.append(_command(folder, table, record.parameters))
                continue
            has_lost_source = True
            shown = "ITS_NAME.parquet" if table == "cross_transfer" else file
            yield (
                f"An experiment that {table} used has gone. Copy it back under its old name, or "
                f"delete `{folder.name}/results/{table}/{shown}`."
            )
    # `patch` and `transfer` renew the analyses that use their rows, but deleting a file does not.
    analysed = (table for table in made if table not in _BY_OTHER_COMMANDS)
    if due := [
        t for t in analysed if _is_due(folder, t) or (has_lost_source and is_stale(folder, t))
    ]:
        records = filter(None, (read_provenance(folder, table) for table in due))
        # The command line cannot find the class of a user's own study.
        is_users = any("code" in record.parameters for record in records)
        first.append(_call(folder, "analyze") if is_users else _line("analyze", folder.name))
    if commands := [f"`{command}`" for command in dict.fromkeys(first + later)]:
        yield f"Run {', then '.join(commands)}."
        if any(table in IN_PARTS for table in tables if table in made):
            yield "Add any other options that you used before."


def _with_inputs(folder: ExperimentFolder, tables: Collection[str]) -> list[str]:
    """Return the tables and every stored table that they were computed from, at any remove."""
    found = list(tables)
    for table in found:
        records = filter(None, map(provenance_of, result_files(folder, table)))
        inputs = dict.fromkeys(name for record in records for name in record.inputs)
        found += [name for name in inputs if name not in found and result_files(folder, name)]
    return found


def _is_due(folder: ExperimentFolder, table: str) -> bool:
    """Return whether an analysis is stale in itself, and not merely because an input is."""
    if (record := read_provenance(folder, table)) is None:
        return False
    return (
        not is_current(folder, replace(record, inputs={}))
        or any(table_version(folder, name) != version for name, version in record.inputs.items())
        or pools_prompt_lengths(folder, table)
    )


def _stale_files(folder: ExperimentFolder, table: str) -> list[tuple[str, Provenance]]:
    """Return the name and the record of each of a table's files that is out of date."""
    records = ((file.name, provenance_of(file)) for file in result_files(folder, table))
    stale = [(name, r) for name, r in records if r and not is_current(folder, r)]
    if table == "column_probes":
        # Of the probes that share a name, the last to be fitted gives the stored direction.
        stale.sort(key=lambda file: bool(_same_probes(folder, "directions", file[1].parameters)))
    return stale


def _same_probes(
    folder: ExperimentFolder, table: str, probe: dict[str, Any]
) -> list[dict[str, Any]]:
    """Return the parameters that `table` has recorded of this probe."""
    recorded = (record.parameters for record in parts_of(folder, table).values())
    keys = ("probe", "site", "method", "readout")
    return [other for other in recorded if all(other[key] == probe[key] for key in keys)]


def _command(folder: ExperimentFolder, table: str, recorded: dict[str, Any]) -> str:
    """Return the command that replaces the file of `table` that has these parameters."""
    name, part = folder.name, recorded.get("part", "")

    def kept(*options: str) -> dict[str, Any]:
        return {option: recorded.get(option) for option in options}

    match command_for(table):
        case "fcdb transfer":
            return _line("transfer", recorded.get("trained_on", ["OTHER"])[0], name)
        case "fcdb probe":
            if table == "directions":  # Only the scores' record has all the options.
                recorded = next(iter(_same_probes(folder, "column_probes", recorded)), recorded)
            options = kept("method", "site", "readout", "where", "groups", "permutations", "seed")
            return _line(
                "probe",
                name,
                recorded["target"],
                name=None if recorded["probe"] == recorded["target"] else recorded["probe"],
                layers=",".join(map(str, recorded["layers"])),
                test=recorded.get("trained_on", [None])[0],
                task="classification" if recorded["classes"] else "regression",
                **options,
            )
        case "fcdb encode":
            return _line("encode", name, "SAE", name=part, **kept("site", "layer", "readout"))
        case "fcdb compare":
            other, *values = json.loads(part)
            options = dict(zip(("site", "readout", "run", "where"), values, strict=True))
            return _line("compare", name, other, **options, keep_first=not recorded["skip_first"])
        case "fcdb circuit":
            return _line("circuit", name, **kept("metric", "steps"))
        case "fcdb attribute":
            tokens = repr(recorded["tokens"]) if recorded["tokens"] else ""
            return _call(folder, "attribution", tokens, run=part, **kept("readout"))
        case "exp.fit_lens":
            return _call(folder, "fit_lens", **kept("readout", "held_out", "seed"))
        case "exp.project":
            return _projection_call(folder, json.loads(part), recorded)
    return _line("steer", name, direction="DIRECTION", name=recorded.get("steer"), replace=True)


def _projection_call(
    folder: ExperimentFolder, labels: dict[str, Any], recorded: dict[str, Any]
) -> str:
    """A projection is named after its direction, unless the user gave it a name."""
    name, direction = labels.pop("projection"), "DIRECTION"
    if _NAMED_DIRECTION.fullmatch(name):
        direction = repr(name)
    elif re.fullmatch(r"unit:[0-9]+", name):
        direction = name.replace(":", "=")
    elif name.endswith((".npy", ".safetensors")):
        direction = "THE_SAME_FILE"
    else:
        labels["name"] = name
    options = {"where": recorded["where"], "run": recorded["run"], "skip_first": recorded["skip"]}
    return _call(folder, "project", direction, **labels, **options)


def _patch_commands(folder: ExperimentFolder, sweeps: Collection[Sweep]) -> Iterator[str]:
    """Yield the commands that run these sweeps on every query that they lack."""
    forward = sorted({sweep[:3] for sweep in sweeps})
    for name, variant, readout in forward:
        family, _, site = name.partition("_")
        options: dict[str, Any] = {"site": site or None}
        if family == "resample":
            options["site"] = variant
        elif family == "span":
            options["width"] = variant.removeprefix("width_")
        elif family == "path":
            options = {"to": variant}
        elif family == "direction":
            kind, _, mode = variant.rpartition("_")
            alike = [v for n, v, r in forward if (n, r) == (name, readout) and v.endswith(mode)]
            if kind == RANDOM and len(alike) > 1:
                continue  # Every other direction brings its random control.
            options = {"direction": "FILE" if kind.startswith("vector") else kind, "mode": mode}
        # By default the residual sweep reads at the end, and skips the answers of one token.
        if readout != ("end" if name == "residual" else "answer"):
            options["readout"] = readout
        is_one_way = family not in ONE_WAY and (name, variant, readout, True) not in sweeps
        yield _line("patch", folder.name, sweep=family, **options, no_reverse=is_one_way)


def _line(command: str, /, *arguments: str, **options: Any) -> str:
    """Return a command line.

    >>> _line("probe", "x", where="a > 1", groups=["b", "c"], test=None, quiet=True)
    "fcdb probe x --where 'a > 1' --groups b --groups c --quiet"
    """
    words = ["fcdb", command, *arguments]
    for option, given in options.items():
        flag = f"--{option.replace('_', '-')}"
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words += [flag, str(value).replace("\n", " ")]
    return shlex.join(words)


def _call(folder: ExperimentFolder, method: str, arguments: str = "", /, **options: Any) -> str:
    """Return a call in Python, where the command line cannot do the same."""
    keywords = (f"{name}={value!r}" for name, value in options.items() if value is not None)
    return f"db[{folder.name!r}].{method}({', '.join(filter(None, (arguments, *keywords)))})"
