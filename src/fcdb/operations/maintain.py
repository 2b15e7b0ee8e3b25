"""Checking a database for damage, and deleting from it."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.operation import Flag, command, operation
from fcdb.parameters import Layers, SiteNames, Yes
from fcdb.printing import confirm, print_records, print_text
from fcdb.terminal import Reporter, human_size

if TYPE_CHECKING:
    from fcdb.handles import DatabaseHandle, ExperimentHandle
    from fcdb.store.leftovers import Leftover
    from fcdb.store.maintenance import Damage


@operation()
def verify(
    db: "DatabaseHandle",
    experiments: Annotated[Sequence[str] | None, Flag(kind=list[str])] = None,
    *,
    repair: bool = False,
    quiet: bool = False,
) -> "list[Damage]":
    """Read every stored byte, and list what is damaged.

    Parameters
    ----------
    experiments
        The experiments to check. The default is all.
    repair
        Set aside damaged commits, results and lenses, so that rerunning their command remakes them.

    Returns
    -------
    An entry for each fault, with its `experiment` and `message`, whether it was `repaired`, and the
    name that the damaged file is `kept_as`.
    """
    from fcdb.store import maintenance
    from fcdb.store.catalog_file import refresh_catalog

    folders = [db._folder(name) for name in experiments or db.experiments or [""]]
    check = partial(maintenance.verify, repair=repair, reporter=Reporter(quiet))
    found = [damage for folder in folders for damage in check(folder)]
    refresh_catalog(db.path)
    return found


@command(verify, "verify", ["experiments"])
def _verify(db: "DatabaseHandle", call: Callable[..., Any]) -> None:
    """Read every stored byte, and list what is damaged. Exit with status 1 if any remains."""
    for damage in (found := call(db)):
        cause = damage.message.partition(" Restore it")[0] if damage.repaired else damage.message
        kept = f" Set aside: {damage.kept_as}" if damage.kept_as else ""
        print_text(f"{damage.experiment}: {cause}{kept}")
    if any(damage.repaired for damage in found):
        print_text(
            "Run the ingest, analysis or patching again, which computes only what was damaged. "
            "Save a table of your own again, or restore it from a copy."
        )
    if not found:
        print_text("No damage was found.")
    if not all(damage.repaired for damage in found):
        sys.exit(1)


@operation()
def remove(db: "DatabaseHandle", name: str) -> None:
    """Delete an experiment permanently.

    Other experiments' results that were computed from it go too, as does its part of the report.
    Its lens stays until `clean`, since other experiments may share it. The command asks for
    confirmation, but the Python method does not.

    Parameters
    ----------
    name
        The experiment's name.
    """
    from fcdb.store.catalog_file import refresh_catalog
    from fcdb.store.maintenance import remove_experiment

    remove_experiment(db._folder(name))
    refresh_catalog(db.path)


@command(remove, "rm", ["name"])
def _rm(db: "DatabaseHandle", call: "partial[Any]", yes: Yes = False) -> None:
    name = call.keywords["name"]
    if name in db.experiments and not yes:
        confirm(f"Delete {db.path / name} for good?")
    call(db)
    print_text(f"Deleted {name}.")


@operation()
def drop(
    exp: "ExperimentHandle",
    *,
    layers: Layers = None,
    sites: SiteNames = None,
    quiet: bool = False,
) -> int:
    """Delete some layers or sites of an experiment permanently. Its results stay.

    With neither option, it finishes an interrupted drop. The command asks for confirmation, but the
    Python method does not.

    Parameters
    ----------
    layers
        The layers to delete, as in 6,9 or 8:16. The default is all the layers of `sites`.
    sites
        The sites to delete, where attention counts as one. The default is every site at `layers`.

    Returns
    -------
    The number of bytes freed.

    Notes
    -----
    With both options, only those layers of those sites are deleted. The work is done one shard at a
    time, and needs free space for only one. Afterwards the experiment is as if it had been ingested
    with what remains:

    - Asking for a dropped layer or site raises an error. Select any lazy array again.
    - Results stay readable and current, but the study's analyses cannot be computed again without
      `resid` at every layer.
    - To add queries, give `ingest` the `layers`, `sites` and `attention` that remain. No ingest is
      possible if `layers` cannot name the remaining layers for all sites at once.
    - `extend` can capture the layers or sites again.
    - An experiment in format 1 becomes format 2, as does a copy of a part of one.

    After an interruption, the remaining layers can still be read. Until the drop is finished, the
    experiment cannot be ingested into, copied, verified or read by plain xarray.
    """
    from fcdb.store import dropping

    return dropping.drop(exp.folder, layers, sites, Reporter(quiet))


@command(drop, "drop", ["experiment"])
def _drop(exp: "ExperimentHandle", call: "partial[Any]", yes: Yes = False) -> None:
    from fcdb.store.dropping import layers_to_drop
    from fcdb.store.subsets import describe_choice

    dropped = layers_to_drop(exp.manifest, call.keywords.get("layers"), call.keywords.get("sites"))
    if dropped and not yes:
        confirm(f"Delete {describe_choice(dropped)} from {exp.path} for good?")
    freed = call(exp)
    kept = describe_choice(exp.manifest.layers_by_site)
    print_text(f"Freed {human_size(freed)}. {exp.name} now holds {kept}.")


@operation()
def clean(db: "DatabaseHandle", *, dry_run: bool = False, quiet: bool = False) -> "list[Leftover]":
    """Delete unused lenses, and the temporary files of interrupted commands.

    It is safe beside a running ingest or copy. The command asks for confirmation, but the Python
    method does not.

    Parameters
    ----------
    dry_run
        List what would be deleted, and delete nothing.

    Returns
    -------
    An entry for each file or folder, with its `path`, `kind` and size in `bytes`.

    Notes
    -----
    It deletes lenses that no experiment uses; unfinished copies, which then cannot resume;
    unfinished writes and shards that were never committed; copies of tables that `annotate` has
    superseded; and the commits, shards and lenses that
    `verify` has set aside.

    It leaves any experiment that is being written to; files that fcdb did not write; the targets of
    symbolic links; and results that were set aside, since you may have saved them yourself. It
    leaves every lens while an experiment is being created or cannot be read.
    """
    from fcdb.store import leftovers

    return leftovers.clean(db.path, dry_run=dry_run, reporter=Reporter(quiet))


@command(clean, "clean")
def _clean(db: "DatabaseHandle", call: "partial[Any]", yes: Yes = False) -> None:
    dry_run = call.keywords.get("dry_run", False)
    if not (found := call(db, dry_run=dry_run or not yes)):
        return print_text("There is nothing to clean.")
    print_records([{"what": f.kind, "size": human_size(f.bytes), "path": f.path} for f in found])
    if dry_run:
        return print_text(f"Deleting them would free {human_size(sum(f.bytes for f in found))}.")
    if not yes:
        confirm("Delete them for good?")
        found = call(db, quiet=True)
    print_text(f"Freed {human_size(sum(f.bytes for f in found))}.")
