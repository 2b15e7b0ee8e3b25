"""An experiment's figures."""

from typing import TYPE_CHECKING

from fcdb.experiment.core import Core
from fcdb.keywords import checks_keywords

if TYPE_CHECKING:
    from fcdb.report.plots import Plots


@checks_keywords
class Plotting(Core):
    @property
    def plot(self) -> "Plots":
        """The report's figures, as functions that take and return matplotlib axes."""
        self.require_forced_completion("Each of these figures")
        from fcdb.report.plots import Plots
        from fcdb.report.results import Results

        return Plots(Results(self._folder))
