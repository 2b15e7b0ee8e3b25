"""Reading states as logits."""

from typing import TYPE_CHECKING

from fcdb.experiment.core import Core
from fcdb.keywords import checks_keywords

if TYPE_CHECKING:
    import xarray as xr

    from fcdb.analysis.lens import Tokens


@checks_keywords
class Lenses(Core):
    def lens(self, states: "xr.DataArray", tokens: "Tokens | None" = None) -> "xr.DataArray":
        """The logits of any states, with `vocab` in place of `unit`.

        `tokens` picks some by id or by exact text, such as [" Paris", " London"].
        """
        from fcdb.analysis import apply_lens

        return apply_lens(states, self.load_lens(), tokens=tokens)
