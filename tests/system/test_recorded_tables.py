"""Every result table still holds the rows that were recorded for it."""

import pytest
import recorded_tables

RECORDED = recorded_tables.load()
# Rounding in float32, which differs between processors.
ROUNDING = {"rel": 2e-3, "abs": 2e-4}
# These tables rank or count. Where two values nearly tie, rounding moves a few rows by a step.
RANKED = {"tests", "probes", "probe_null", "transfer", "transfer_gap", "cross_transfer", "findings"}
ONE_STEP = {"rel": 0.02, "abs": 0.06}
# A small denominator magnifies rounding in these. Their terms are compared closely.
RATIOS, MAGNIFIED = {"recovery", "ratio_mean", "ratio_sd"}, {"rel": 0.05, "abs": 2e-3}
# The recorded probes stopped at scikit-learn's default tolerance, this far from the optimum. The
# direction sweep patches along them.
FITTED = {
    ("probe_scores", "score"),
    ("probe_directions", "weights"),
    ("probe_directions", "intercept"),
}
FITTED |= {
    ("patching", "probe_change"),
    ("patch_curves", "probe_change"),
    ("patch_bands", "probe_change"),
}
SOLVER = {"rel": 0.02, "abs": 0.03}
# A swap's accuracy moves by a row when one score lies within the solver's tolerance of zero.
SWAPPED, TWO_SWAPS = {("probe_null", "p"), ("probe_null", "p_fwer")}, {"abs": 0.0101}
# The recorded baseline was a plain bag of words. Today's also sees where each word is.
REDEFINED = {("cross_transfer", "words_auroc"), ("cross_transfer", "p")}
# A finding's verdict and figures are compared, but its wording may improve.
REDEFINED.add(("findings", "text"))


def is_close(new, old, tolerance):
    if isinstance(old, float | list):
        return new == pytest.approx(old, nan_ok=True, **tolerance)
    return new == old


def tolerance_of(table, column, variant):
    if column in RATIOS:
        return MAGNIFIED
    if (table, column) in FITTED or variant in ("probe_swap", "probe_remove"):
        return SOLVER
    return TWO_SWAPS if (table, column) in SWAPPED else ROUNDING


def differences(table, got, recorded):
    """Yield the table, the column, the row and both values, for each cell that has changed."""
    if (got["n_rows"], got["types"]) != (recorded["n_rows"], recorded["types"]):
        yield table, got["n_rows"], got["types"], recorded["n_rows"], recorded["types"]
        return
    for column, values in recorded["columns"].items():
        if (table, column) in REDEFINED:
            continue
        variants = recorded["columns"].get("variant", [""] * len(values))
        cells = list(zip(got["columns"][column], values, strict=True))
        changed = [
            (row, *pair)
            for row, pair in enumerate(cells)
            if not is_close(*pair, tolerance_of(table, column, variants[row]))
        ]
        if table in RANKED and len(changed) <= max(2, len(cells) // 20):
            changed = [(row, *pair) for row, *pair in changed if not is_close(*pair, ONE_STEP)]
        yield from ((table, column, *cell) for cell in changed)


@pytest.mark.slow
# One experiment of each kind. Llama's pairs are recorded too, but would add a minute.
@pytest.mark.parametrize("name", ["gemma2", "statements"])
def test_analysis_and_patching_give_the_recorded_rows(name, tmp_path):
    got = recorded_tables.compute(tmp_path, name, RECORDED["queries"])
    for table, recorded in RECORDED["tables"][name].items():
        assert list(differences(table, got[table], recorded)) == []
