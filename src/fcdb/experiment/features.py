"""Reading states as the features of a sparse autoencoder."""

from typing import TYPE_CHECKING, Any

from fcdb.experiment.core import Core
from fcdb.keywords import checks_keywords
from fcdb.store.captures import Site
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    from fcdb.analysis.features.files import SaeSource


@checks_keywords
class Features(Core):
    def encode(
        self,
        sae: "SaeSource",
        *,
        name: str | None = None,
        site: Site | None = None,
        layer: int | None = None,
        where: str | None = None,
        readout: str | None = None,
        centre: bool | None = None,
        input_scale: float | None = None,
        force: bool = False,
        scheduler: str | None = None,
        quiet: bool = False,
    ) -> dict[str, Any]:
        """Store a sparse autoencoder's active features in `features`, and return its row of `saes`.

        `sae` is a folder or file of SAELens, sparsify or Gemma Scope, OWNER/REPO/FOLDER on the hub,
        a loaded SAE of the first two, or a dict of arrays such as a state dict.

        `name` defaults to the folder's. `site` and `layer` are needed only if the files do not
        say. `where` is a SQL condition on `queries`, and `readout` takes one token of each run.
        `centre` subtracts each state's mean over units, and by default follows how the SAE was
        trained. `input_scale` multiplies the states. `force` goes ahead against the SAE's config.
        """
        from fcdb.analysis.features.pipeline import EncodeOptions, encode

        options = EncodeOptions(
            name, site, layer, where, readout, centre, input_scale, force, scheduler
        )
        return encode(self._folder, sae, self._query_ids(where), options, Reporter(quiet))
