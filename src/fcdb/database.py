"""`Database` and `Experiment`: the handles, with every operation as a method."""

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import fcdb.operations  # noqa: F401 (Importing it declares the operations.)
from fcdb.handles import DatabaseHandle, ExperimentHandle
from fcdb.operation import METHODS
from fcdb.store.manifest import describe_layers
from fcdb.studies.forced_completion import operations as paper
from fcdb.terminal import printable

if TYPE_CHECKING:
    import pandas as pd

    from fcdb.figures import Figures
    from fcdb.operations import analyze as _analyze
    from fcdb.operations import annotate as _annotate
    from fcdb.operations import attention as _attention
    from fcdb.operations import attribution as _attribution
    from fcdb.operations import compare as _compare
    from fcdb.operations import describe as _describe
    from fcdb.operations import encode as _encode
    from fcdb.operations import explore as _explore
    from fcdb.operations import extend as _extend
    from fcdb.operations import intervene as _intervene
    from fcdb.operations import lens as _lens
    from fcdb.operations import maintain as _maintain
    from fcdb.operations import patch as _patch
    from fcdb.operations import probe as _probe
    from fcdb.operations import read as _read
    from fcdb.operations import search as _search
    from fcdb.operations import share as _share
    from fcdb.operations import steer as _steer
    from fcdb.studies.early_warning import operations as _warning

_LISTED = ("experiment", "model", "n_queries", "status")


class Experiment(ExperimentHandle, paper.PaperMethods):
    """One model's activations on one set of queries. Get one from a database, as `db["name"]`.

    Each call sees what has been committed by then.
    """

    if TYPE_CHECKING:  # For editors only. An operation that is not listed works all the same.
        analyze = _analyze.analyze
        analyze_warning = _warning.analyze_warning
        annotate = _annotate.annotate
        attention = _attention.attention
        attribution = _attribution.attribution
        batches = _read.batches
        circuit = _patch.circuit
        copy_to = _share.copy_to
        dataset = _read.dataset
        drop = _maintain.drop
        encode = _encode.encode
        explore = _explore.explore
        export = _share.export
        extend = _extend.extend
        fit_lens = _lens.fit_lens
        head_scores = _attention.head_scores
        headline = _analyze.headline
        info = _describe.info
        intervene = _intervene.intervene
        lens = _lens.lens
        lens_tokens = _lens.lens_tokens
        load_lens = _lens.load_lens
        neighbours = _search.neighbours
        patch = _patch.patch
        pca = _search.pca
        probe = _probe.probe
        project = _search.project
        promoted_tokens = _search.promoted_tokens
        provenance = _describe.provenance
        run = _read.run
        save = _describe.save
        show = _describe.show
        states = _read.states
        steer = _steer.steer
        token_states = _read.token_states
        top = _search.top

    @property
    def plot(self) -> "Figures":
        """Its figures, as methods that take and return matplotlib axes."""
        from fcdb.figures import Figures

        return Figures(self)

    def __repr__(self) -> str:
        lines = (f"  {label:<8} {printable(text)}" for label, text in _overview(self))
        return "\n".join([f"<fcdb.Experiment {self.name}>", *lines])

    def _repr_html_(self) -> str:
        return _html_table(f"fcdb.Experiment {self.name}", [], _overview(self))


class GeneratedExperiment(Experiment):
    """The experiment that `db.generate` returns, with a summary of its responses."""

    counts: dict[str, int]
    """The number of responses with each grade, or else by how they ended."""
    transfer: "pd.DataFrame | None" = None
    """The rows that `db.transfer` gave, or None if no probe was tested on the responses."""
    details: Sequence[str] = ()
    """Lines of text in which the study describes its results."""

    def __str__(self) -> str:
        total = sum(self.counts.values())
        shares = ", ".join(f"{n:,} {kind} ({n / total:.0%})" for kind, n in self.counts.items())
        return "\n".join([f"{self.name}: the model's own answers are {shares}.", *self.details])


class Database(DatabaseHandle):
    """A folder or a bucket of experiments. Get one from `fcdb.open`.

    `db["name"]` gives an experiment, and iterating gives their names.
    """

    _experiment_type, _generated_type = Experiment, GeneratedExperiment

    if TYPE_CHECKING:  # For editors only, as above.
        clean = _maintain.clean
        compare = _compare.compare
        early_warning = _warning.early_warning
        explore = _explore.explore_database
        remove = _maintain.remove
        report = _analyze.report
        transfer = paper.transfer
        verify = _maintain.verify
        write_index = _share.write_index

        def __getitem__(self, name: str) -> Experiment: ...

        def ingest(self, model: Any, queries: Any = None, **options: Any) -> Experiment: ...

        def import_activations(
            self, source: Any, queries: Any = None, **options: Any
        ) -> Experiment: ...

        def generate(
            self, model: Any, queries: Any = None, **options: Any
        ) -> GeneratedExperiment: ...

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
        return _html_table(f"fcdb.Database {self.path}", _LISTED, self._listing())

    def _ipython_key_completions_(self) -> list[str]:
        return self.experiments


def _html_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    def line(cells: Sequence[Any], tag: str) -> str:
        opening = f'<{tag} style="text-align: left">'
        return "<tr>" + "".join(f"{opening}{escape(str(c))}</{tag}>" for c in cells) + "</tr>"

    body = "".join(line(row, "td") for row in rows)
    if header:
        body = line(header, "th") + body
    return f"<table><caption>{escape(caption)}</caption>{body}</table>"


def _overview(experiment: Experiment) -> list[tuple[str, str]]:
    [(n_stored, n_queries)] = experiment.sql(
        "SELECT n_stored, n_queries FROM experiments"
    ).fetchall()
    manifest, tables = experiment.manifest, experiment.sql("SHOW TABLES").fetchall()
    shape, settings = manifest.shape, manifest.settings
    calls = [".states()", ".token_states(layer)", ".run(query_id, run)", ".sql(...)"]
    sizes = f"layers 0 to {shape.n_layers}, {shape.n_units} units, {shape.n_heads} heads"
    return [
        ("model", f"{manifest.model}, in {manifest.precision}"),
        ("shape", f"{manifest.stored[0].width} units" if manifest.origin else sizes),
        ("queries", f"{n_stored:,} of {n_queries:,} stored ({settings.kind})"),
        ("stored", "; ".join(f"{c.name} at {describe_layers(c.layers)}" for c in manifest.stored)),
        ("tables", ", ".join(name for (name,) in tables)),
        ("try", ", ".join([*calls, *experiment.study.example_calls])),
    ]


for _owner, _class in (("exp", Experiment), ("db", Database)):
    for _name, _method in METHODS[_owner].items():
        setattr(_class, _name, _method)
