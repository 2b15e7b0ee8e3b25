"""Taking activations elsewhere, and freeing their space."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fcdb.errors import UsageError
from fcdb.experiment.core import Core
from fcdb.keywords import checks_keywords
from fcdb.store.captures import Layers, Site
from fcdb.store.exports import Format
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import database_location, local_path
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    from fcdb.database import Database
    from fcdb.store.subsets import Sites


@checks_keywords
class Sharing(Core):
    def export(
        self,
        path: str | PathLike[str],
        format: Format | None = None,
        *,
        layers: Layers | None = None,
        site: Site | None = None,
        readout: str | None = None,
        where: str | None = None,
        overwrite: bool = False,
        quiet: bool = False,
    ) -> Path:
        """Write activations with their labels and provenance for other libraries; return the path.

        `format` is "parquet", "safetensors", "zarr" or "hf", for a Hugging Face dataset, and
        defaults to the path's suffix. There is a row for each token, or with a `readout` such as
        "last" for each run. `layers` defaults to all that are stored, and `site` to the first.

            exp.export("layer-6.safetensors", layers=6, where="topic = 'sport'")
        """
        from fcdb.store.exports.exporting import export, rows_to_export

        target = local_path(path, "the place for an export")
        ids, reserved = self._query_ids(where), self._reserved_names
        rows = rows_to_export(self._folder, self._site(site), layers, readout, ids, reserved)
        self._warn_if_unfinished()
        return export(rows, target, format, overwrite=overwrite, reporter=Reporter(quiet))

    def copy_to(
        self,
        database: "str | PathLike[str] | Database",
        *,
        name: str | None = None,
        layers: Layers | None = None,
        sites: "Sites | None" = None,
        quiet: bool = False,
    ) -> Self:
        """Copy the experiment with its lens and results to a folder or a bucket; return the copy.

        `layers` and `sites` pick a part of it, and `attention` counts as a site. A repeat resumes
        an interrupted copy, or brings a finished one up to date.

            exp.copy_to("s3://bucket/db", layers=[6, 9])
        """
        from fcdb.store.copies.copying import copy_experiment
        from fcdb.store.subsets import chosen_layers

        given: Any = getattr(database, "path", database)
        if not given:
            raise UsageError("Name the database to copy into: a folder, or a bucket's URL.")
        source, root = self._folder, database_location(given)
        target = ExperimentFolder(root, self.name if name is None else name)
        kept = chosen_layers(source.manifest, layers, sites)
        copy_experiment(source, target, kept, Reporter(quiet))
        return type(self)(target)

    def drop(
        self, *, layers: Layers | None = None, sites: "Sites | None" = None, quiet: bool = False
    ) -> int:
        """Delete stored activations for good, without asking, and return the bytes freed.

        It drops these `layers` of these `sites`, and either one alone stands for all of the other.
        `attention` counts as a site. Results stay. With neither, it finishes an interrupted drop.
        """
        from fcdb.store.dropping import drop

        return drop(self._folder, layers, sites, Reporter(quiet))
