"""What the study adds to the API and the command line, apart from its figures.

`fcdb --help` imports this module, so it imports large libraries only inside its functions.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fcdb.errors import NotApplicableError
from fcdb.operation import command, operation
from fcdb.parameters import Save, TextFormat
from fcdb.printing import print_json, print_records
from fcdb.validation import validated

if TYPE_CHECKING:
    import pandas as pd


class PaperMethods:
    """The members that `Experiment` has for this study."""

    @property
    def is_forced_completion(self: Any) -> bool:
        """Whether it holds pairs, multiple choice, labelled statements or responses to pairs."""
        from fcdb.studies.forced_completion.study import ForcedCompletion

        return issubclass(self.study, ForcedCompletion)

    @validated
    def require_forced_completion(self: Any, what: str) -> None:
        """Raise an error unless `is_forced_completion`.

        Parameters
        ----------
        what
            The subject of the error's sentence, such as "A transfer".
        """
        if not self.is_forced_completion:
            raise NotApplicableError(
                f"{what} needs right and wrong answers or labelled statements, but {self.name!r} "
                f"holds {self.manifest.settings.kind}. Explore it with states, token_states or SQL."
            )


@operation(stores_results=True)
def transfer(
    db: Any, train: Any, test: Any, *, save: Save = True, quiet: bool = False
) -> "pd.DataFrame":
    """Test one experiment's probes, which tell right from wrong answers, on another experiment.

    A query that both have is scored by a probe that never saw it. The rows are stored in the test
    experiment's table `cross_transfer`. Missing or stale probes are first fitted and stored, even
    with `save=False`.

    Parameters
    ----------
    train
        The experiment whose probes are used.
    test
        The experiment to score. It must be of the same model.

    Returns
    -------
    One row for each readout and layer, with the `auroc`, its 95% interval and the baselines.
    """
    from fcdb.store.same_model import require_same_model
    from fcdb.studies.forced_completion.cross_experiment import cross_transfer, generation_geometry

    trained, tested = db[train], db[test]
    for exp in (trained, tested):
        exp.require_forced_completion("A transfer")
    require_same_model(trained.folder, tested.folder)
    is_generated = tested.manifest.settings.kind == "generated"
    trained.analyze("probes", quiet=quiet)
    if is_generated:
        tested.analyze("responses", quiet=quiet)
    rows = cross_transfer(trained.folder, tested.folder, save)
    if is_generated and save:
        generation_geometry(trained.folder, tested.folder)
    if "findings" in tested.provenance():
        tested.analyze("findings", quiet=quiet)
    return rows


@command(transfer, "transfer", ["train", "test"])
def _transfer(db: Any, call: Callable[..., Any], output: TextFormat = "table") -> None:
    records = (
        call(db).sort_values(["readout", "layer"]).dropna(axis=1, how="all").to_dict("records")
    )
    print_json(records) if output == "json" else print_records(records)
