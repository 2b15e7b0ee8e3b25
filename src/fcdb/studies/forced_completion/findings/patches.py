"""The rules for the findings that come from patching."""

from typing import Any

import pandas as pd
from scipy.stats import false_discovery_control

from fcdb.analysis.statistics import ALPHA
from fcdb.errors import NotApplicableError
from fcdb.store.results import read_result, result_tables
from fcdb.store.staleness import is_stale
from fcdb.studies.forced_completion.findings.finding import (
    DESCRIPTIVE,
    INCONCLUSIVE,
    NOT_COMPUTED,
    NOT_SEEN,
    NOT_TESTABLE,
    SEEN,
    TOO_FEW,
    Finding,
    with_interval,
)
from fcdb.studies.forced_completion.measures.labels import has_one_run
from fcdb.studies.forced_completion.summaries import ResultReader

_RANDOM = "random"


def patching(reader: ResultReader, readout: str) -> Finding:
    """Return the finding on whether patching correct into incorrect differs from the reverse.

    It is read from the stored `patch_tests` of all sweeps at `readout`. The model is not run.
    """
    if has_one_run(reader.labels):
        raise NotApplicableError("it needs pairs of runs")
    return _compare_directions(reader, readout)[0]


def span_patching(reader: ResultReader, readout: str) -> Finding | None:
    if _curves(reader, "span", readout).empty:
        return None
    finding, top = _compare_directions(reader, readout, "span")
    if top is None:
        return finding
    width = top["variant"].removeprefix("width_")
    remark = (
        f" That patch replaces all that {width} block(s) add, from block {top['layer']} on. A span "
        "that only carries the forced word recovers as much in either direction."
    )
    return finding._replace(text=finding.text + remark)


def direction_patching(reader: ResultReader, readout: str) -> Finding | None:
    if (curves := _curves(reader, "direction", readout)).empty:
        return None
    finding, top = _compare_directions(reader, readout, "direction")
    if top is None:
        return finding
    kind, _, mode = top["variant"].rpartition("_")
    place: dict[str, Any] = {"sweep": "direction", "readout": readout, "layer": int(top["layer"])}
    text = f"{finding.text} That patch {mode}s the state's part along the {kind} direction."
    there = curves[(curves["variant"] == top["variant"]) & (curves["layer"] == top["layer"])]
    if pd.notna(change := there["probe_change"].mean()):
        text += f" It moves the last layer's probe score by {change:+.2f}."
    controls = read_result(reader.folder, "patch_tests", variant=f"{_RANDOM}_{mode}", **place)
    is_special = False
    for control in controls.dropna(subset="difference").itertuples():
        is_special = not top["low"] <= control.difference <= top["high"]
        text += (
            f" A random direction recovers {control.forward:.2f} there, with a difference of "
            f"{control.difference:.2f}."
        )
    verdict = INCONCLUSIVE if finding.verdict == SEEN and not is_special else finding.verdict
    return finding._replace(verdict=verdict, text=text)


def resample_patching(reader: ResultReader, readout: str) -> Finding | None:
    if (curves := _curves(reader, "resample", readout)).empty:
        return None
    top = curves.loc[curves["effect"].abs().idxmax()]
    alike = curves.loc[curves["variant"] == top["variant"], "effect"].abs()
    effect = {"mean": top["effect"], "low": top["effect_low"], "high": top["effect_high"]}
    text = (
        f"In the correct run of {top['n']:,} queries, one site at a time took its output from "
        f"another query. The lead of the right answer's logit changes most at "
        f"{_site(top['variant'], top)}, by {with_interval(effect, form='+.2f')}."
    )
    if alike.sum() > 0:
        text += (
            f" That is {alike.max() / alike.sum():.0%} of the change at all {len(alike)} such "
            f"sites, where an even spread gives {1 / len(alike):.0%}."
        )
    text += " A site that carries the forced word matters here with any labels."
    return Finding.of(DESCRIPTIVE, text, effect)


def _curves(reader: ResultReader, sweep: str, readout: str) -> pd.DataFrame:
    """Return a sweep's rows of `patch_curves` for `logit_diff`, patched from the correct run.

    The result is empty if the sweep has not been run.
    """
    if "patch_curves" not in result_tables(reader.folder):
        return pd.DataFrame()
    place: dict[str, Any] = {
        "sweep": sweep,
        "readout": readout,
        "metric": "logit_diff",
        "subset": "all",
    }
    return read_result(reader.folder, "patch_curves", reverse=False, **place).dropna(
        subset="effect"
    )


def _site(name: str, row: pd.Series) -> str:
    part = name if pd.isna(row["head"]) else f"head {row['head']:.0f}"
    return f"{part} in block {row['layer']}"


def _site_tests(reader: ResultReader, readout: str) -> pd.DataFrame:
    """Return one readout's rows of `patch_tests`, with a boolean column `differs`.

    `differs` says whether a site's test is significant after one false-discovery-rate correction
    over all sweeps. Random-direction controls and stale direction sweeps are left out.
    """
    if "patch_tests" not in result_tables(reader.folder):
        return pd.DataFrame({"sweep": []})
    tests = read_result(reader.folder, "patch_tests", readout=readout)
    tests = tests[~tests["variant"].str.startswith(_RANDOM)]
    if is_stale(reader.folder, "patch_tests"):  # Its direction sweeps used probes that are gone.
        tests = tests[tests["sweep"] != "direction"]
    # Across all sweeps, so that running more of them does not make a finding likelier.
    p = tests["p"].dropna()
    return tests.assign(differs=tests.index.isin(p.index[false_discovery_control(p) < ALPHA]))


def _compare_directions(
    reader: ResultReader, readout: str, sweep: str | None = None
) -> tuple[Finding, pd.Series | None]:
    """Test whether patching correct into incorrect differs from the reverse, in one sweep or all.

    Return the finding, and the row of `patch_tests` for the site that the finding's text quotes.
    The row is None if no site could be tested or measured.
    """
    folder, tests = reader.folder, _site_tests(reader, readout)
    if (tests := tests[tests["sweep"] == sweep] if sweep else tests).empty:
        command = f"fcdb patch {folder.name} --sweep {sweep or 'mlp'} --readout {readout}"
        return Finding(NOT_COMPUTED, f"Run `{command}` to fill this in."), None
    if (tests := tests.dropna(subset="p")).empty:
        return Finding(NOT_TESTABLE, TOO_FEW), None
    # Only the sweeps that ran in both directions are tested, so the others' queries do not count.
    keys = ["sweep", "variant"]
    rows = read_result(folder, "patching", ["query_id", *keys], readout=readout, reverse=True)
    patched = rows.merge(tests[keys].drop_duplicates())["query_id"]
    text = (
        f"{tests['differs'].sum()} of {len(tests)} sites act differently in the two directions, "
        f"with {patched.nunique():,} of the {reader.labels.size:,} queries patched."
    )
    if (measured := tests.dropna(subset=["forward", "difference"])).empty:
        text += " The runs differ too little for a recovery ratio."
        return Finding(INCONCLUSIVE, text), None
    clear = measured[measured["differs"]]
    top = tests.loc[(clear["difference"].abs() if len(clear) else measured["forward"]).idxmax()]
    text += (
        f" The site that {'differs' if len(clear) else 'recovers'} most, "
        f"{_site(top['sweep'], top)}, recovers {top['forward']:z.2f} from right into wrong and "
        f"{top['backward']:z.2f} in reverse, a difference of "
        f"{with_interval(top, 'difference', '+.2f')}, on {top['n']} independent groups."
    )
    return Finding.of(SEEN if tests["differs"].any() else NOT_SEEN, text, top, "difference"), top
