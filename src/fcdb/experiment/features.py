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

        Parameters
        ----------
        sae
            A folder or file of SAELens, sparsify, Gemma Scope or Llama Scope, or OWNER/REPO/FOLDER
            on the Hugging Face hub. Or an SAE that SAELens, sparsify or dictionary_learning has
            loaded, which is checked against its own `encode`. Or a dict of arrays.
        name
            The SAE's name in the tables. It defaults to the name of the folder or file.
        site, layer
            The states to encode. They are needed only if the SAE's config does not say.
        where
            A SQL condition on `queries`.
        readout
            Encode only this token of each run, instead of every token.
        centre
            Whether to subtract each state's mean over units. The default follows the training.
        input_scale
            A factor by which the states are multiplied first.
        force
            Go ahead although the SAE's config has unknown options or names another site or model.
        scheduler
            The address of a Dask scheduler to run on.
        quiet
            Print no progress or summary.

        Returns
        -------
        The row of `saes`. `fvu` is the reconstruction error, and `mismatch` says how the tokens
        differ from those that the SAE was trained on, if they do.
        """
        from fcdb.analysis.features.pipeline import EncodeOptions, encode

        options = EncodeOptions(
            name, site, layer, where, readout, centre, input_scale, force, scheduler
        )
        return encode(self._folder, sae, self._query_ids(where), options, Reporter(quiet))
