"""Finding files among an experiment's data that fcdb did not write, and so does not read."""

from collections.abc import Iterator
from contextlib import suppress

from fcdb.errors import StoreError, UnreadableError
from fcdb.store.arrays import GROUP
from fcdb.store.files import lexists, names_in
from fcdb.store.folder import PLAN_FILES, ExperimentFolder
from fcdb.store.lens import lens_files
from fcdb.store.locations import Location
from fcdb.store.results import JOURNAL, STAGED, TABLE_NAME, final_file, result_files, stem_of


def stray_files(folder: ExperimentFolder) -> Iterator[Location]:
    """Yield each such file, or the folder that holds nothing else."""
    activations = folder.activations()
    arrays = list(activations.metadata_names())
    arrays += (name for each in folder.partitions() for name in activations.shard_names(each))
    files = {folder.path / GROUP / name for name in arrays}
    files.update(part / name for part in folder.plan_parts() for name in PLAN_FILES)
    files.update(map(folder.commit_file, folder.written()))
    tops = [folder.path / name for name in ("plan", "commits", GROUP, "results")]
    with suppress(StoreError):  # The check of the lens reports that.
        files.update(folder.lens_folder / name for name in lens_files(folder.lens_folder))
        tops.append(folder.lens_folder / "lens.zarr")
    folders = {parent for file in files for parent in file.parents}
    results = folder.path / "results"
    files.add(results / JOURNAL)
    for table in filter(TABLE_NAME.fullmatch, _names(results)):
        folders.add(results / table)
        with suppress(UnreadableError):
            files.update(final_file(folder, table, stem_of(f)) for f in result_files(folder, table))

    def unknown_in(directory: Location) -> Iterator[Location]:
        for path in (directory / name for name in _names(directory)):
            if path in folders:
                yield from unknown_in(path)
            # Zarr writes a `.partial` file and renames it, so a crash can leave one.
            elif path not in files and path.suffix not in (".partial", STAGED) and lexists(path):
                yield path  # A bucket may still list the empty folder of a dropped array.

    for top in tops:
        yield from unknown_in(top)


def _names(directory: Location) -> list[str]:
    try:
        return names_in(directory)
    except UnreadableError:  # The checks of its files report that.
        return []
