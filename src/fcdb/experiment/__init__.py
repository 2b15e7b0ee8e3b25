"""One model's activations on one query set. Each module here holds its methods for one job."""

from fcdb.display import html_table, overview
from fcdb.experiment.attributing import Attributing
from fcdb.experiment.features import Features
from fcdb.experiment.lenses import Lenses
from fcdb.experiment.patching import Patching
from fcdb.experiment.plotting import Plotting
from fcdb.experiment.probing import Probing
from fcdb.experiment.searching import Searching
from fcdb.experiment.sharing import Sharing
from fcdb.experiment.steering import Steering
from fcdb.experiment.training import Training
from fcdb.keywords import checks_keywords
from fcdb.studies import BUILT_IN
from fcdb.terminal import printable


@checks_keywords
class Experiment(
    Attributing,
    Features,
    Lenses,
    Patching,
    Plotting,
    Probing,
    Searching,
    Steering,
    Training,
    Sharing,
):
    """Get one from a database, as `db["name"]`. Every call sees what is committed by then."""

    def __repr__(self) -> str:
        lines = (f"  {label:<8} {printable(text)}" for label, text in overview(self))
        return "\n".join([f"<fcdb.Experiment {self.name}>", *lines])

    def _repr_html_(self) -> str:
        return html_table(f"fcdb.Experiment {self.name}", [], overview(self))

    def headline(self) -> str:
        """The main figures as text, once `analyze` has run."""
        self.require_forced_completion("A headline")
        return BUILT_IN[self.manifest.settings.kind]().headline(self)
