"""Direct logit attribution, which needs no model."""

from typing import TYPE_CHECKING

from fcdb.experiment.core import Core
from fcdb.frames import PrintableFrame
from fcdb.keywords import checks_keywords
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    import pandas as pd

    from fcdb.analysis.lens import Tokens


@checks_keywords
class Attributing(Core):
    def attribution(
        self,
        tokens: "Tokens | None" = None,
        *,
        run: str | None = None,
        readout: str | None = None,
        where: str | None = None,
        quiet: bool = False,
    ) -> "pd.DataFrame":
        """Split each query's logit difference among the embedding, the heads and the MLPs.

        This replaces the run's rows in the table `attribution`, and returns each part's mean over
        the queries, with its 95% interval. It needs an ingest with `sites="resid,head_out"`.

        The difference is between the first tokens of the right and the wrong answer, or between
        two `tokens`, such as [" Paris", " Rome"]. It is read at the last token, or at `readout`,
        of `run`, which defaults to `query` or to the only one.
        """
        from fcdb.analysis.attribution import attribute

        query_ids = self._query_ids(where)
        attrs = self._warn_if_unfinished()
        means = attribute(self._folder, query_ids, tokens, run, readout, Reporter(quiet))
        return PrintableFrame.of(means, attrs)
