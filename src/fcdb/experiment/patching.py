"""Activation patching and circuits, which return to the model."""

from typing import TYPE_CHECKING, Any, Unpack

from fcdb.errors import NotApplicableError
from fcdb.experiment.core import Core
from fcdb.keywords import checked_options, checks_keywords
from fcdb.patching.options import (
    CircuitKeywords,
    CircuitOptions,
    PatchKeywords,
    PatchOptions,
    SweepName,
)
from fcdb.store.results import (
    read_provenance,
    result_tables,
)
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    from fcdb.patching.circuit_tables import Circuit
    from fcdb.store.selection import Selection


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
        everything = self._pairs("Patching")
        checked = checked_options(PatchOptions, {"sweep": sweep, **options})
        query_ids = self._query_ids(where)
        if sweep == "direction":
            self.analyze("probes", quiet=quiet)
        from fcdb.patching.pipeline import patch

        n_rows = patch(everything, query_ids, model, checked, Reporter(quiet))
        if "patching" in result_tables(self._folder):
            self.analyze("patch_curves", quiet=quiet)
        if read_provenance(self._folder, "findings"):
            self.analyze("findings", quiet=quiet)
        return n_rows

    def circuit(
        self,
        *,
        where: str | None = None,
        test: str | None = None,
        model: Any = None,
        quiet: bool = False,
        **options: Unpack[CircuitKeywords],
    ) -> "Circuit":
        """Score every edge between heads and MLPs, and try the best of them on held-out prompts.

        This fills `edges` and `faithfulness`, and loads the model unless they are stored for these
        options. Of the queries that `where` selects, it holds out those that the SQL condition
        `test` selects, or else a seeded half. The options are those of `fcdb circuit`.
        """
        everything, checked = self._pairs("A circuit"), checked_options(CircuitOptions, options)
        query_ids, test_ids = self._query_ids(where), self._query_ids(test)
        from fcdb.patching.circuits import find_circuit

        chosen = everything if query_ids is None else everything.only(query_ids)
        return find_circuit(chosen, test_ids, model, checked, Reporter(quiet))

    def _pairs(self, what: str) -> "Selection":
        from fcdb.studies.forced_completion.selection import has_pairs, study_selection

        if not has_pairs(self.manifest):
            raise NotApplicableError(
                f"{what} needs pairs of runs, with a right and a wrong answer, but "
                f"{self.name!r} has none."
            )
        return study_selection(self._folder)
