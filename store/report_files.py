"""Writing and deleting a report's files, in a folder that may hold the user's own as well."""

import re
from collections.abc import Iterable
from contextlib import suppress

from fcdb.errors import StoreError, UsageError
from fcdb.store.files import lexists, linked_folder, remove_abandoned_drafts, replace_file, writing
from fcdb.store.folder import REPORT, ExperimentFolder, experiment_names
from fcdb.store.locations import Location
from fcdb.store.remote.outages import RequestPool

# Lists the files of the last report, and shows that the folder is fcdb's to write in.
MARKER = ".fcdb-report"
PAGE = "index.html"
_SHOWN = re.compile(r'<meta name="fcdb-experiments" content="([^"]+)">')


def write_report_files(out: Location, files: dict[str, bytes]) -> None:
    """Replace the report in `out` with `files`, which are keyed by their paths within it."""
    with writing(out, "Choose another `--out`."):
        earlier = _listed(out)
        _require_free(out, files, earlier)
        # Both reports are listed meanwhile, so that a crash leaves no file looking like the user's.
        _list(out, earlier | files.keys())
        with RequestPool() as pool:  # Each write waits for the disk, and there are hundreds.
            beside = files.keys() - {PAGE}
            list(pool.map(lambda name: replace_file(out / name, files[name]), beside))
        replace_file(out / PAGE, files[PAGE])
        _delete(out, earlier - files.keys())
        _list(out, files)


def delete_report_of(root: Location, experiment: str) -> None:
    """Delete the report in the database's `report` folder, if it may show `experiment`.

    It is kept only if all that it shows are other experiments that still exist.
    """
    out = root / REPORT
    if out.is_symlink() or not (listed := _listed(out)):
        return
    page = (out / PAGE).read_text("utf-8", "replace") if (out / PAGE).exists() else ""
    others = [ExperimentFolder(root, name) for name in experiment_names(root) if name != experiment]
    if not _is_of(others, page, listed) or _mentions(page, experiment):
        _delete(out, listed)
        (out / MARKER).unlink()


def _is_of(folders: list[ExperimentFolder], page: str, listed: set[str]) -> bool:
    """Return whether a report shows only experiments in `folders`, under their current names.

    `page` is the report's HTML, and `listed` has the paths of its files within its folder.
    """
    if shown := _SHOWN.search(page):
        labels = set()
        for folder in folders:
            with suppress(StoreError):
                labels.add(experiment_label(folder))
        return labels >= set(shown[1].split())
    # An older page does not list them, but its figures' names begin with theirs.
    prefixes = tuple(f"figures/{folder.name}-" for folder in folders)
    figures = [name for name in listed if name.startswith("figures/")]
    return bool(figures) and all(name.startswith(prefixes) for name in figures)


def experiment_label(folder: ExperimentFolder) -> str:
    """Return the NAME:ID label by which a report's page lists an experiment that it shows."""
    return f"{folder.name}:{folder.manifest.id}"


def _mentions(text: str, experiment: str) -> bool:
    """Return whether `text` has an experiment's name, other than as a part of a longer one."""
    return bool(re.search(rf"(?<![\w.+-]){re.escape(experiment)}(?![\w+-]|\.\w)", text))


def _require_free(out: Location, names: Iterable[str], earlier: set[str]) -> None:
    if out.is_file() or (lexists(out / PAGE) and not earlier):
        taken = out if out.is_file() else out / PAGE
        raise UsageError(f"{taken} exists and is not an fcdb report. Choose another `--out`.")
    is_in_database = out.name == REPORT and bool(experiment_names(out.parent))
    for name in names:
        if link := linked_folder(out / name, out.parent if is_in_database else out):
            raise UsageError(
                f"{link} is a link, and fcdb does not write through one. Choose another `--out`."
            )
        if name not in earlier and lexists(out / name):
            raise UsageError(f"{out / name} exists and is not fcdb's. Choose another `--out`.")


def _listed(out: Location) -> set[str]:
    """Return the paths of the files of the report in the folder `out`, relative to that folder.

    They come from its marker file, so the set is empty if there is none. Paths that would leave
    `out` are ignored.
    """
    if not (out / MARKER).is_file():
        return set()
    lines = (out / MARKER).read_text("utf-8", "replace").splitlines()
    names = (line for line in lines if not {"", ".", ".."}.intersection(line.split("/")))
    return {PAGE, *(name for name in names if not linked_folder(out / name, out))}


def _list(out: Location, names: Iterable[str]) -> None:
    replace_file(out / MARKER, "".join(f"{name}\n" for name in sorted(names)).encode())


def _delete(out: Location, names: set[str]) -> None:
    for name in names:
        with suppress(FileNotFoundError, IsADirectoryError):
            (out / name).unlink()
    for folder in (out, out / "figures", out / "tables"):
        remove_abandoned_drafts(folder)
