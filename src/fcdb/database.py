"""`Database` and `Experiment`: the handles, with every operation as a method."""

from typing import TYPE_CHECKING, Any

import fcdb.operations  # noqa: F401 (Importing it declares the operations.)
from fcdb.display import html_table, overview
from fcdb.handles import DatabaseHandle, ExperimentHandle
from fcdb.operation import METHODS
from fcdb.terminal import printable

if TYPE_CHECKING:
    from fcdb.figures import Figures

_LISTED = ("experiment", "model", "n_queries", "status")


class Experiment(ExperimentHandle):
    """One model's activations on one set of queries. Get one from a database, as `db["name"]`.

    Each call sees what has been committed by then.
    """

    @property
    def plot(self) -> "Figures":
        """Its figures, as methods that take and return matplotlib axes."""
        from fcdb.figures import Figures

        return Figures(self)

    def __repr__(self) -> str:
        lines = (f"  {label:<8} {printable(text)}" for label, text in overview(self))
        return "\n".join([f"<fcdb.Experiment {self.name}>", *lines])

    def _repr_html_(self) -> str:
        return html_table(f"fcdb.Experiment {self.name}", [], overview(self))


class Database(DatabaseHandle):
    """A folder or a bucket of experiments. Get one from `fcdb.open`.

    `db["name"]` gives an experiment, and iterating gives their names.
    """

    _experiment_type = Experiment

    if TYPE_CHECKING:

        def __getitem__(self, name: str) -> Experiment: ...

    def _listing(self) -> list[tuple[Any, ...]]:
        statement = f"SELECT {', '.join(_LISTED)} FROM experiments"
        return self.sql(statement).fetchall() if self.experiments else []

    def __repr__(self) -> str:
        lines = [
            f"  db[{name!r}]: {printable(model)}, {n_queries:,} queries, {status}"
            for name, model, n_queries, status in self._listing()
        ]
        return "\n".join([f"<fcdb.Database {self.path}>", *(lines or ["  no experiments yet"])])

    def _repr_html_(self) -> str:
        return html_table(f"fcdb.Database {self.path}", _LISTED, self._listing())

    def _ipython_key_completions_(self) -> list[str]:
        return self.experiments


for _owner, _class in (("exp", Experiment), ("db", Database)):
    for _name, _method in METHODS[_owner].items():
        setattr(_class, _name, _method)
