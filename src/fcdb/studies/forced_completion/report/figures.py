"""The paper's figures, as methods of `exp.plot`."""

from typing import Any

from matplotlib.axes import Axes

from fcdb.errors import UsageError
from fcdb.report.parts import ReportFigure
from fcdb.report.results import Results
from fcdb.studies.forced_completion.report import (
    comparisons,
    forced_runs,
    knowledge,
    patching,
    probes,
)
from fcdb.studies.forced_completion.report.common import PLACES
from fcdb.studies.forced_completion.selection import has_pairs
from fcdb.studies.forced_completion.tables import READOUTS
from fcdb.validation import validated


def _checked(readout: str) -> str:
    """Return the readout, or raise an error if the study has no readout of that name."""
    if readout not in READOUTS:
        raise UsageError(f"There is no readout {readout!r}. Use 'answer' or 'end'.")
    return readout


@validated
class PaperFigures:
    """The figures of the forced-completion study. They need the tables that `analyze` fills.

    Bands are 95% intervals unless their label says otherwise.
    """

    _experiment: Any

    def _results(self) -> Results:
        self._experiment.require_forced_completion("This figure")
        return Results(self._experiment.folder)

    def _plot(self, figure: ReportFigure, ax: Axes | None, readout: str = "answer") -> Axes:
        chart = figure.chart(self._results(), _checked(readout))
        if figure.by_readout:
            chart = chart.at(PLACES[readout])
        return chart.draw(ax)

    def commitment(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Plot κ by depth in the correct and incorrect runs (the paper's Figures 2 and 4B).

        κ is the right answer's share of the two answers' probability under the logit lens. The
        correct run also has a line for each category of query.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.
        readout
            Where the states are read: "answer" is the answer's first token, and "end" is its last.

        Returns
        -------
        The matplotlib axes.
        """
        return self._plot(forced_runs.COMMITMENT, ax, readout)

    def geometry(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Plot how similar the correct and incorrect runs are, by depth.

        The lines are the cosine of the two states, the cosine of the two displacements, and the
        ratio of the displacements' lengths. A displacement is a run's state minus the state at the
        prompt's last token.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.
        readout
            Where the states are read: "answer" is the answer's first token, and "end" is its last.

        Returns
        -------
        The matplotlib axes.
        """
        return self._plot(forced_runs.GEOMETRY, ax, readout)

    def displacements(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw the two answers' displacements as arrows, at four depths (the paper's Figure 4A).

        A displacement is a run's state minus the state at the prompt's last token. Each pair of
        arrows has the measured angle and ratio of lengths.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.
        readout
            Where the states are read: "answer" is the answer's first token, and "end" is its last.

        Returns
        -------
        The matplotlib axes.
        """
        return self._plot(forced_runs.DISPLACEMENTS, ax, readout)

    def probes(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Plot the truth probe's accuracy by depth (the left of the paper's Figure 3).

        Each way of splitting the folds has a line, with a band of one standard deviation over the
        folds. The label-swap null and the best baseline are drawn too.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.
        readout
            Where the states are read: "answer" is the answer's first token, and "end" is its last.

        Returns
        -------
        The matplotlib axes.
        """
        return self._plot(probes.PROBES, ax, readout)

    def transfer(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Plot the truth probe's AUROC within and across domains (the right of Figure 3).

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.
        readout
            Where the states are read: "answer" is the answer's first token, and "end" is its last.

        Returns
        -------
        The matplotlib axes.
        """
        return self._plot(probes.TRANSFER, ax, readout)

    def transfer_matrix(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw a heat map of the last layer's AUROC for each training and test domain.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.
        readout
            Where the states are read: "answer" is the answer's first token, and "end" is its last.

        Returns
        -------
        The matplotlib axes.
        """
        return self._plot(probes.MATRIX, ax, readout)

    def cross_transfer(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Plot the AUROC of other experiments' truth probes on this experiment, by depth.

        Run `db.transfer` first. For generated answers, the AUROC of the answer's log-probability is
        drawn as a baseline.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.
        readout
            Where the states are read: "answer" is the answer's first token, and "end" is its last.

        Returns
        -------
        The matplotlib axes.
        """
        return self._plot(probes.CROSS_TRANSFER, ax, readout)

    def attention(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Plot the deep keywords' share of all attention on keywords, in each forced run.

        Deep keywords are the words of a prompt that decide its answer.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.
        readout
            Where the states are read: "answer" is the answer's first token, and "end" is its last.

        Returns
        -------
        The matplotlib axes.
        """
        return self._plot(forced_runs.ATTENTION, ax, readout)

    def deep_against_neutral(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Plot how far deep queries differ from neutral ones in each measure, by depth.

        In a deep query a surface cue favours the wrong answer, and a neutral query has no wrong
        answer. Each line is the probability that a deep query has the higher value of a measure, so
        0.5 is no difference. Dots mark the layers where the difference is significant.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.
        readout
            Where the states are read: "answer" is the answer's first token, and "end" is its last.

        Returns
        -------
        The matplotlib axes.
        """
        return self._plot(comparisons.DEEP_AGAINST_NEUTRAL, ax, readout)

    def random_token(self, ax: Axes | None = None) -> Axes:
        """Plot the cosine between each answer's displacement and an unrelated token's, by depth.

        A displacement is a run's state minus the state at the prompt's last token.

        A third line is the asymmetry: the wrong answer's cosine minus the right answer's.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.

        Returns
        -------
        The matplotlib axes.
        """
        return self._plot(knowledge.RANDOM_TOKEN, ax)

    def surprise(self, ax: Axes | None = None) -> Axes:
        """Plot each query's asymmetry against the log-probability margin of its right answer.

        The asymmetry is the cosine between the wrong answer's displacement and an unrelated
        token's, minus the same for the right answer. The margin is the right answer's lead over the
        wrong one. A rising trend suggests that the asymmetry reflects surprise and not falsehood.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.

        Returns
        -------
        The matplotlib axes.
        """
        return self._plot(knowledge.SURPRISE, ax)

    def query_lens(self, ax: Axes | None = None) -> Axes:
        """Plot κ by depth at the prompt's last token, before any answer is forced.

        κ is the right answer's share of the two answers' probability under the logit lens.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.

        Returns
        -------
        The matplotlib axes.
        """
        return self._plot(knowledge.QUERY_LENS, ax)

    def patching(
        self,
        ax: Axes | None = None,
        *,
        sweep: str = "mlp",
        readout: str = "answer",
        reverse: bool = False,
        heads: bool = False,
        variant: str | None = None,
        metric: str = "logit_diff",
    ) -> Axes:
        """Draw a heat map of one patching sweep's recovery, by block.

        Recovery is 1 if a patch moves the metric all the way to its value in the source run, and 0
        if it changes nothing. If the two runs differ too little to define a recovery, the map shows
        the change in the metric.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.
        sweep
            The name of a stored sweep, as in the `sweep` column of the table `patching`.
        readout
            Where the states are read: "answer" is the answer's first token, and "end" is its last.
        reverse
            Show the patches from the incorrect run into the correct one. This applies only to maps
            by head, since other maps have a row for each direction.
        heads
            If a `resample` sweep has both single heads and other sites, show the heads and not the
            other sites. This has no effect on other sweeps.
        variant
            The variant to show if several are stored, such as the receivers of a path.
        metric
            The stored metric to show, such as "logit_diff" or "logit".

        Returns
        -------
        The matplotlib axes.
        """
        chosen = patching.SweepChoice(sweep, _checked(readout), reverse, heads, variant, metric)
        results = self._results()
        if not has_pairs(results.folder.manifest):
            raise results.inapplicable()
        patching.require_stored(results, chosen)
        return patching.heat_map(results, chosen).draw(ax)
