"""Reading states as logits."""

from typing import TYPE_CHECKING

from fcdb.experiment.core import Core
from fcdb.keywords import checks_keywords
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from fcdb.analysis.lens import Tokens


@checks_keywords
class Lenses(Core):
    def lens(
        self, states: "xr.DataArray", tokens: "Tokens | None" = None, *, fitted: bool = False
    ) -> "xr.DataArray":
        """The logits of any states, with `vocab` in place of `unit`.

        `tokens` picks some by id or by exact text, such as [" Paris", " London"]. With `fitted`,
        states of `resid` first go through the map that `fit_lens` stored for their `layer`.
        """
        from fcdb.analysis.fitted_lens.stored_maps import to_last_layer
        from fcdb.analysis.lens import apply_lens, whole_states

        lens = self.load_lens()
        if fitted:
            states = to_last_layer(whole_states(states, lens), self._folder)
        return apply_lens(states, lens, tokens=tokens)

    def fit_lens(
        self,
        *,
        where: str | None = None,
        readout: str | None = None,
        held_out: float = 0.2,
        seed: int = 0,
        scheduler: str | None = None,
        quiet: bool = False,
    ) -> "pd.DataFrame":
        """Fit an affine map from each stored layer to the last, for `lens(states, fitted=True)`.

        It returns the rows of `fitted_lenses`: by layer, the KL divergence of the plain and the
        fitted lens from the model's own prediction, on the share `held_out` of the queries.
        `where` is a SQL condition on `queries`, and `readout` takes one token of each run.
        """
        from fcdb.analysis.fitted_lens.pipeline import fit_lens

        self._warn_if_unfinished()
        return fit_lens(
            self._folder,
            self._query_ids(where),
            readout=readout,
            held_out=held_out,
            seed=seed,
            scheduler=scheduler,
            reporter=Reporter(quiet),
        )
