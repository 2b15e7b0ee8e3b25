"""Searching the store: the top tokens along a direction, and the nearest queries."""

from dataclasses import replace
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING

import duckdb

from fcdb.errors import UsageError
from fcdb.experiment.core import Core
from fcdb.frames import PrintableFrame
from fcdb.keywords import checks_keywords, require_count, require_name
from fcdb.store.captures import Site
from fcdb.store.views import sql_text

if TYPE_CHECKING:
    import pandas as pd

    from fcdb.analysis.directions import Direction
    from fcdb.analysis.token_search import Axis
    from fcdb.store.token_scan import TokenScan


@checks_keywords
class Searching(Core):
    def top(
        self,
        direction: "Direction | None" = None,
        layer: int | None = None,
        k: int = 20,
        *,
        unit: int | None = None,
        site: Site | None = None,
        where: str | None = None,
        run: str | None = None,
        lowest: bool = False,
        one_per_query: bool = False,
        skip_first: bool = True,
        context: int = 8,
        scheduler: str | None = None,
    ) -> "pd.DataFrame":
        """Return the `k` tokens that score highest: query_id, run, position, score and context.

        The score is the state's dot product with `direction`, or the value of one `unit`. The
        direction is an array, a file, "probe:NAME" or "mean_difference:COLUMN". With
        "feature:SAE:N", the score is the feature's value, as `encode` stored it. Position 0 is
        left out unless `skip_first` is false, and a token that runs share is listed once.
        """
        from fcdb.analysis import token_search as search
        from fcdb.analysis.features.directions import names_feature
        from fcdb.report.highlights import TopTokens
        from fcdb.store.token_scan import require_runs

        folder, ranking = self._folder, search.Ranking(k, lowest, one_per_query)
        require_count("context", context, least=0)
        if names_feature(direction) and unit is None:
            feature = search.encoded_feature(folder, direction, site, layer)
            if run is not None:
                require_runs([run], self.sql("SELECT DISTINCT run FROM runs").df()["run"].tolist())
            ids = self._query_ids(where)
            rows = search.top_of_feature(
                folder, self.sql, feature, ranking, ids=ids, run=run, skip_first=skip_first
            )
        else:
            scan, axis = self._along(direction, unit, site, layer, where, run, skip_first)
            rows = search.top_tokens(scan, axis, ranking, scheduler)
        return TopTokens.of(search.with_contexts(folder, rows, context), self._warn_if_unfinished())

    def project(
        self,
        direction: "Direction | None" = None,
        layer: int | None = None,
        *,
        name: str | None = None,
        unit: int | None = None,
        site: Site | None = None,
        where: str | None = None,
        run: str | None = None,
        skip_first: bool = True,
        scheduler: str | None = None,
    ) -> duckdb.DuckDBPyRelation:
        """Save every token's dot product with a direction in `projections`, and return the rows.

        They replace any of the same name, site and layer. `name` is needed for an array, and
        otherwise defaults to `direction` as it is written, or to "unit:N".
        """
        from fcdb.analysis.token_search import save_projection
        from fcdb.store.result_parts import provenance_now

        if name is not None:
            require_name(name)
        record = provenance_now(self._folder, {"where": where, "run": run, "skip": skip_first})
        scan, axis = self._along(direction, unit, site, layer, where, run, skip_first)
        if name is None and isinstance(direction, str | PathLike | None):
            name = f"unit:{unit}" if direction is None else str(direction)
        if name is None:
            raise UsageError('Give the projection a name, as in name="sentiment".')
        self._warn_if_unfinished()
        save_projection(scan, axis, name, record, scheduler)
        own = f"projection = {sql_text(name)} AND site = '{scan.capture.site}'"
        return self.sql(f"FROM projections WHERE {own} AND layer = {scan.layer}")

    def neighbours(
        self,
        query: "Direction",
        layer: int | None = None,
        k: int = 10,
        *,
        readout: str | None = None,
        site: Site | None = None,
        where: str | None = None,
        run: str | None = None,
        centred: bool = False,
    ) -> "pd.DataFrame":
        """Return the `k` runs nearest to a query or a vector: query_id, run and similarity.

        The similarity is the cosine between vectors of `states`, after subtracting their mean if
        `centred`. A query stands for its first run, and is not its own neighbour. `run` picks
        another, and searches only the runs of that name.
        """
        from fcdb.analysis.directions import find_direction
        from fcdb.analysis.neighbours import nearest
        from fcdb.store.readouts import Readouts

        require_count("k", k)
        folder, ids = self._folder, self._query_ids(where)
        candidates = Readouts.of(folder, self._site(site), self._readout(readout), ids, run)
        layer = candidates.stored_layer(layer)
        if query_id := str(query) if isinstance(query, str | Integral) else None:
            own = replace(candidates, selection=self._select_one(query_id))
            own = own if run is None else own.of_run(run)
            [vector] = own.of_run(own.first_run).at(layer).compute()
        else:
            vector = find_direction(folder, query, candidates.site, layer)
        rows = nearest(candidates, layer, vector, k, centred=centred, but=query_id)
        return PrintableFrame.of(rows, self._warn_if_unfinished())

    def _along(
        self,
        direction: "Direction | None",
        unit: int | None,
        site: str | None,
        layer: int | None,
        where: str | None,
        run: str | None,
        skip_first: bool,
    ) -> "tuple[TokenScan, Axis]":
        from fcdb.analysis.directions import find_direction
        from fcdb.analysis.features.directions import find_feature, names_feature
        from fcdb.analysis.token_search import unit_axis
        from fcdb.store.token_scan import TokenScan

        if (direction is None) == (unit is None):
            raise UsageError("Give either a direction or a unit.")
        if names_feature(direction):
            sae, _ = find_feature(self._folder, direction)
            site, layer = site or sae["site"], sae["output_layer"] if layer is None else layer
        folder, site, runs = self._folder, self._site(site), None if run is None else [run]
        ids = self._query_ids(where)
        scan = TokenScan.of(folder, site, layer, ids, runs=runs, skip_first=skip_first)
        if unit is not None:
            return scan, unit_axis(scan, unit)
        assert direction is not None
        return scan, find_direction(folder, direction, site, scan.layer)
