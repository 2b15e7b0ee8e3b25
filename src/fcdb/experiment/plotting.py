"""An experiment's figures."""

from typing import TYPE_CHECKING

from fcdb.experiment.core import Core
from fcdb.keywords import checks_keywords

if TYPE_CHECKING:
    from fcdb.experiment.figures import Figures


@checks_keywords
class Plotting(Core):
    @property
    def plot(self) -> "Figures":
        """Its figures, as functions that take and return matplotlib axes."""
        from fcdb.experiment.figures import Figures

        return Figures(self)
