"""The time and peak memory of a probe of every token, beside a scikit-learn script.

Both fit the same six logistic regressions (five folds, and all rows) on the same simulated states.
fcdb also scores its baselines and stores its predictions.
"""

import argparse
import shutil
from pathlib import Path

from processes import run_python

TOKENS_PER_TEXT = 250


def build(folder, n_tokens, width):
    import numpy as np

    import fcdb

    rng, labels = np.random.default_rng(0), []
    # Correlated units with a power-law spectrum, as a model's states have.
    mixing = rng.normal(size=(width, width)) / np.arange(1, width + 1)[:, None] ** 0.5
    mixing = mixing.astype(np.float32)

    def texts():
        for _ in range(n_tokens // TOKENS_PER_TEXT):
            causes = rng.standard_normal((TOKENS_PER_TEXT, width), np.float32)
            labels.append(causes[:, :16].sum(axis=1) + rng.logistic(size=TOKENS_PER_TEXT) > 2)
            yield (causes @ mixing)[None]

    exp = fcdb.open(folder).import_activations(texts(), name="e", skip_first=False, quiet=True)
    tokens = exp.sql("""SELECT query_id, run, position FROM tokens JOIN queries USING (query_id)
                        ORDER BY ordinal, position""").df()
    exp.save("tags", tokens.assign(tag=np.concatenate(labels).astype(int)))


def with_fcdb(folder, permutations):
    import fcdb

    exp = fcdb.open(folder)["e"]
    exp.probe("tag", max_rows=None, permutations=permutations, quiet=True)


def with_scikit_learn(folder, _):
    """Read the layer with Zarr, and fit on the folds of fcdb's stored probe."""
    import duckdb
    import numpy as np
    import zarr
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    rows = duckdb.sql(f"""
        SELECT path_starts[1] + position AS place, label, fold, score
        FROM '{folder}/e/results/probe_predictions/*.parquet'
        JOIN '{folder}/e/plan/*/runs.parquet' USING (query_id, run) ORDER BY place""").df()
    states = zarr.open_group(folder / "e/activations.zarr", mode="r")["hidden"]
    x, y, largest = states.oindex[0, rows.place.to_numpy()], rows.label.to_numpy(), 0
    x = x.astype(np.float64)  # In float32, scikit-learn's Newton solver does not converge here.
    for fold in range(-1, 5):
        is_tested = (rows.fold == fold).to_numpy()
        scaler = StandardScaler(copy=False)
        model = LogisticRegression(solver="newton-cholesky", tol=1e-6)
        model.fit(scaler.fit_transform(x[~is_tested]), y[~is_tested])
        if is_tested.any():
            share = y[~is_tested].mean()
            scores = model.decision_function(scaler.transform(x[is_tested]))
            gap = scores - np.log(share / (1 - share)) - rows.score[is_tested]
            largest = max(largest, abs(gap).max())
    assert largest < 1e-2, largest
    (folder / "difference.txt").write_text(f"{largest:.1e}")


CASES = {
    "fcdb": (with_fcdb, 0),
    "scikit-learn": (with_scikit_learn, 0),
    "permutations": (with_fcdb, 19),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The store is built here, unless it exists.")
    parser.add_argument("--tokens", type=int, default=250_000)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    given = parser.parse_args()
    folder = given.folder.resolve()
    if given.child == "build":
        return build(folder, given.tokens, given.width)
    if given.child:
        return CASES[given.child][0](folder, CASES[given.child][1])
    if not (folder / "e").exists():
        run_python(
            __file__, folder, "--child=build", "--tokens", given.tokens, "--width", given.width
        )
    for case in given.cases:
        if case != "scikit-learn":
            for table in ("column_probes", "probe_predictions", "directions"):
                shutil.rmtree(folder / "e/results" / table, ignore_errors=True)
        seconds, processor, megabytes = run_python(__file__, folder, "--child", case)
        print(
            f"{case:<14}{seconds:6.1f} s{processor:7.1f} s of CPU{megabytes:8,.0f} MB", flush=True
        )
        if case == "scikit-learn":
            print(
                "Largest difference in a held-out score:", (folder / "difference.txt").read_text()
            )


if __name__ == "__main__":
    main()
