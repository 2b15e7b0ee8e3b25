"""Activation patching, which returns to the model."""

from typing import TYPE_CHECKING, Any, Unpack

from fcdb.errors import NotApplicableError
from fcdb.experiment.core import Core
from fcdb.keywords import checked_options, checks_keywords
from fcdb.patching.options import PatchKeywords, PatchOptions, SweepName
from fcdb.store.results import (
    read_provenance,
    result_tables,
)
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    pass


@checks_keywords
class Patching(Core):
    def patch(
        self,
        sweep: "SweepName | None" = None,
        *,
        where: str | None = None,
        model: Any = None,
        quiet: bool = False,
        **options: Unpack[PatchKeywords],
    ) -> int:
        """Run the patches that are not stored yet, summarise them, and count the new rows.

        This loads the recorded model, unless `model` gives a loaded one or its new folder.
        The options are those of `fcdb patch`.
        """
        from fcdb.studies.forced_completion.selection import has_pairs, study_selection

        if not has_pairs(self.manifest):
            raise NotApplicableError(
                f"Patching needs pairs of runs, with a right and a wrong answer, but "
                f"{self.name!r} has none."
            )
        checked = checked_options(PatchOptions, {"sweep": sweep, **options})
        query_ids = self._query_ids(where)
        if sweep == "direction":
            self.analyze("probes", quiet=quiet)
        from fcdb.patching.pipeline import patch

        n_rows = patch(study_selection(self._folder), query_ids, model, checked, Reporter(quiet))
        if "patching" in result_tables(self._folder):
            self.analyze("patch_curves", quiet=quiet)
        if read_provenance(self._folder, "findings"):
            self.analyze("findings", quiet=quiet)
        return n_rows
