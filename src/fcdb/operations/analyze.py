"""Filling a study's result tables, and writing the report on them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.errors import NotApplicableError
from fcdb.operation import Doc, Flag, command, operation
from fcdb.parameters import FilePath, Scheduler
from fcdb.printing import print_text
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    from fcdb.handles import DatabaseHandle, ExperimentHandle
    from fcdb.store.locations import Location

Experiments = Annotated[
    str | Sequence[str] | None,
    Flag(kind=list[str]),
    Doc("The experiments' names. The default is all."),
]


@operation(stores_results=True)
def analyze(
    exp: "ExperimentHandle",
    only: Annotated[str | Sequence[str] | None, Flag(metavar="TABLE,...")] = None,
    *,
    scheduler: Scheduler = None,
    quiet: bool = False,
) -> list[str]:
    """Compute the study's result tables that are missing or stale.

    Plain texts and chats have no such tables.

    Parameters
    ----------
    only
        The tables to compute, along with those that they need. The default is all.

    Returns
    -------
    The names of the tables that were computed.
    """
    from fcdb.analysis.jobs import run_jobs
    from fcdb.studies.study import study_named

    tables = [name.strip() for name in only.split(",")] if isinstance(only, str) else only
    jobs = study_named(exp.manifest.settings.kind)().jobs(exp)
    return run_jobs(exp.folder, jobs, tables, scheduler, Reporter(quiet))


@command(analyze, "analyze", ["experiments"])
def _analyze(
    db: "DatabaseHandle", call: Callable[..., Any], experiments: Experiments = None
) -> None:
    for exp in (chosen := db.select(experiments)):
        try:
            computed = call(exp)
        except NotApplicableError as obstacle:
            if len(chosen) == 1 or experiments:
                raise
            print_text(f"{exp.name}: passed over. {obstacle}")
            continue
        print_text(f"{exp.name}: computed {', '.join(computed) or 'nothing new'}")


@operation()
def headline(exp: "ExperimentHandle") -> str:
    """Return the study's main results as text, once `analyze` has run.

    Only the built-in studies of right and wrong answers have a headline. Other experiments raise
    an error.
    """
    return exp.study().headline(exp)


@operation(command="report", arguments=["experiments"])
def report(
    db: "DatabaseHandle",
    experiments: Experiments = None,
    *,
    out: Annotated[FilePath | None, Flag(metavar="DIR")] = None,
    quiet: bool = False,
) -> "Location":
    """Write one HTML page on some experiments, with its figures and tables beside it.

    Parameters
    ----------
    out
        The folder to write to. The default is `report` in the database.

    Returns
    -------
    The page's path.
    """
    chosen = db.select([experiments] if isinstance(experiments, str) else experiments)
    from fcdb.report.page import write_report
    from fcdb.report.results import Results
    from fcdb.store.folder import REPORT
    from fcdb.store.locations import local_path

    studies = {exp.folder: exp.study() for exp in chosen}
    reports = [study.report_contents(Results(f, list(studies))) for f, study in studies.items()]
    folder = local_path(out, "a report") if out else db.path / REPORT
    return write_report(reports, folder, Reporter(quiet))
