"""What a researcher would write in place of fcdb's calls, on the same files. `plain.py` times them.

They follow docs/reference/format.md, and use only Zarr, Arrow, DuckDB, NumPy, pandas, SciPy and
scikit-learn. They may hold a layer in memory, and assume a finished experiment with one ingest.
Each returns its values by name.
"""

import json
import re
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import zarr
from scipy import sparse
from scipy.special import log_softmax, logit
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler

PATH = ["path_starts", "path_lengths"]
TOKEN_LABELS = {"token_ids": "token_id", "texts": "text", "segments": "segment", "spans": "span"}


class Files:
    """An experiment's folder, with its Zarr arrays open."""

    def __init__(self, path):
        self.path = Path(path)
        self.arrays = dict(zarr.open_group(self.path / "activations.zarr", mode="r").arrays())
        lens = json.loads((self.path / "manifest.json").read_text())["lens"]
        self.lens = self.path.parent / "lenses" / lens / "lens.zarr"

    def table(self, name, columns=None):
        return pq.ParquetFile(self.path / "plan" / "0000" / f"{name}.parquet").read(columns)

    def texts(self, columns=()):
        """Return the runs of plain texts in the order of the queries, with each query's topic."""
        queries = self.table("queries", ["query_id", "topic"])
        runs = self.table("runs", ["query_id", "run", "n_tokens", *PATH, *columns])
        runs = runs.take(pc.index_in(queries["query_id"], runs["query_id"]))
        return runs.append_column("topic", queries["topic"])

    def parts(self, layer):
        """Yield each partition's slice of the token axis, with its states at one layer."""
        # Zarr reads these faster than a list of offsets, or than one slice that spans their gaps.
        for row in self.table("partitions", ["token_start", "n_tokens"]).to_pylist():
            part = slice(row["token_start"], row["token_start"] + row["n_tokens"])
            yield part, self.arrays["hidden"][layer, part]

    def hidden(self, layer, places):
        """Return one layer's states (place, unit)."""
        values = np.empty((len(places), self.arrays["hidden"].shape[2]), np.float32)
        for part, states in self.parts(layer):
            inside = (places >= part.start) & (places < part.stop)
            values[inside] = states[places[inside] - part.start]
        return values

    def scores(self, layer, direction):
        """Return the dot product with a direction at each offset of the token axis."""
        scores = np.zeros(self.arrays["hidden"].shape[1], np.float32)
        for part, states in self.parts(layer):
            scores[part] = states @ direction
        return scores


def flat(lists):
    return pc.list_flatten(lists).to_numpy()


def ranges(starts, lengths):
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


def tokens_of(runs):
    """Return every token's offset in the arrays, its run's row number, and its position."""
    lengths = runs["n_tokens"].to_numpy()
    places = ranges(flat(runs["path_starts"]), flat(runs["path_lengths"]))
    return places, np.repeat(np.arange(len(runs)), lengths), ranges(0, lengths)


def token_labels(runs, owners, positions):
    labels = runs.select(["query_id", "run", "topic"]).take(owners)
    labels = labels.append_column("position", pa.array(positions))
    for lists, name in TOKEN_LABELS.items():
        labels = labels.append_column(name, pc.list_flatten(runs[lists]))
    return labels


def last_states(files, runs, layer):
    places, _, _ = tokens_of(runs)
    return files.hidden(layer, places[runs["n_tokens"].to_numpy().cumsum() - 1])


def states(exp, even_only=False):
    queries = exp.table("queries").to_pandas()
    if even_only:
        queries = queries[queries.ordinal % 2 == 0]
    runs = exp.table("runs", ["query_id", "run", "answer_row"]).to_pandas()
    rows = runs.pivot(index="query_id", columns="run", values="answer_row")
    rows = rows.loc[queries.query_id, runs.run.unique()].fillna(-1).to_numpy(int)
    values = exp.arrays["readout"][:, : rows.max() + 1][:, rows]
    values[:, rows < 0] = np.nan
    return {"states": values.transpose(1, 2, 0, 3), "domain": queries.domain}


def mean_states(texts):
    runs = texts.texts(["segments"])
    places, owners, positions = tokens_of(runs)
    is_own = pc.not_equal(pc.list_flatten(runs["segments"]), "template").to_numpy()
    kept = is_own & (positions > 0)
    places, owners = places[kept], owners[kept]
    weights = (1 / np.bincount(owners)[owners]).astype(np.float32)
    n_layers, n_places, _ = texts.arrays["hidden"].shape
    averaging = sparse.csc_array((weights, (owners, places)), (len(runs), n_places))
    means = [
        sum(averaging[:, part] @ states for part, states in texts.parts(layer))
        for layer in range(n_layers)
    ]
    return {"states": np.stack(means, 1), "topic": runs["topic"]}


def run(exp, query_id, name):
    runs = exp.table("runs")
    [row] = runs.filter((pc.field("query_id") == query_id) & (pc.field("run") == name)).to_pylist()
    lengths, n = np.array(row["path_lengths"]), row["n_tokens"]
    places, stops = ranges(np.array(row["path_starts"]), lengths), lengths.cumsum()
    values = {
        site: exp.arrays[site].oindex[:, places] for site in ("hidden", "mlp_out", "head_out")
    }
    pairs = ranges(np.array(row["path_pair_starts"]), np.diff(stops * (stops + 1) // 2, prepend=0))
    attention = np.zeros((*exp.arrays["attention"].shape[:2], n, n), np.float32)
    attention[:, :, *np.tril_indices(n)] = exp.arrays["attention"].oindex[:, :, pairs]
    return values | {"attention": attention, "text": row["texts"]}


def token_states(texts, layer):
    runs = texts.texts(TOKEN_LABELS)
    places, owners, positions = tokens_of(runs)
    labels = token_labels(runs, owners, positions).to_pandas()
    return {"states": texts.hidden(layer, places), **labels}


def batches(texts, layer, size):
    hidden = np.concatenate([states for _, states in texts.parts(layer)])
    order = np.random.default_rng(0).permutation(len(hidden))
    return [hidden[order[start : start + size]] for start in range(0, len(order), size)]


def top(texts, direction, layer, k=20, context=8):
    runs = texts.table("runs", ["query_id", "n_tokens", *PATH, "texts"])
    places, owners, positions = tokens_of(runs)
    scores = texts.scores(layer, np.load(direction))
    token_at = np.full(len(scores), -1)
    token_at[places[positions > 0]] = np.flatnonzero(positions > 0)
    scores[token_at < 0] = -np.inf
    best = np.argpartition(-scores, k)[:k]
    best = best[np.argsort(-scores[best])]
    rows = []
    for score, token in zip(scores[best], token_at[best], strict=True):
        words, at = runs["texts"][owners[token]].as_py(), positions[token]
        words[at] = f"⟦{words[at]}⟧"
        shown = "".join(words[max(at - context, 0) : at + context + 1])
        rows.append((runs["query_id"][owners[token]].as_py(), at, score, shown))
    return {**pd.DataFrame(rows, columns=["query_id", "position", "score", "context"])}


def project(texts, direction, layer, name):
    runs = texts.table("runs", ["query_id", "run", "n_tokens", *PATH])
    places, owners, positions = tokens_of(runs)
    scores = texts.scores(layer, np.load(direction))
    later, n = positions > 0, np.count_nonzero(positions)
    about = {"experiment": texts.path.name, "projection": name, "site": "resid", "layer": layer}
    columns = {column: pa.repeat(value, n) for column, value in about.items()}
    columns |= {column: runs[column].take(owners[later]) for column in ("query_id", "run")}
    columns |= {"position": positions[later], "score": scores[places[later]].astype(float)}
    pq.write_table(pa.table(columns), "projections.parquet")
    return duckdb.connect().sql("FROM 'projections.parquet'").fetchall()


def neighbours(texts, query_id, layer, k=10):
    runs = texts.table("runs", ["query_id", "n_tokens", *PATH])
    values, own = last_states(texts, runs, layer), pc.index(runs["query_id"], query_id).as_py()
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    similarity = values @ values[own]
    similarity[own] = -np.inf
    best = np.argsort(-similarity)[:k]
    return {"query_id": runs["query_id"].take(best), "similarity": similarity[best]}


def balanced_accuracy(is_right, labels):
    return (is_right[..., labels == 0].mean(-1) + is_right[..., labels == 1].mean(-1)) / 2


def probe(texts, layer, folds, labelings):
    """Cross-validate a logistic probe of the labels and of their permutations, and 3 baselines."""
    runs, labels = texts.texts(["token_ids", "texts"]), labelings[0]
    features, scores = last_states(texts, runs, layer), np.zeros(labelings.shape)
    for fold in range(folds.max() + 1):
        scaler = StandardScaler().fit(features[folds != fold])
        train, test = (scaler.transform(features[rows]) for rows in (folds != fold, folds == fold))
        for row, targets in zip(scores, labelings[:, folds != fold], strict=True):
            model = LogisticRegression(max_iter=1000).fit(train, targets)
            row[folds == fold] = model.decision_function(test) - logit(targets.mean())
    is_right = (scores > 0) == labelings
    accuracies = np.array([*map(balanced_accuracy, is_right, labelings)])
    scaler = StandardScaler().fit(features)
    weights = LogisticRegression(max_iter=1000).fit(scaler.transform(features), labels).coef_
    np.save("probe.npy", weights / scaler.scale_)

    rng, sides = np.random.default_rng(0), [is_right[0, labels == n] for n in (0, 1)]
    resampled = sum(rng.binomial(len(side), side.mean(), 2000) / len(side) for side in sides) / 2
    return {
        "score": accuracies[0],
        "p": np.mean(accuracies >= accuracies[0]),
        "auroc": roc_auc_score(labels, scores[0]),
        "baseline": max(0.5, *(baseline(each, labels, folds) for each in text_features(runs))),
        "interval": np.quantile(resampled, [0.025, 0.975]),
    }


def text_features(runs):
    """Yield the last token, the counts of words, and the counts of words by position."""

    def with_positions(words):
        return words + [f"{w} {n}" for i, w in enumerate(words) for n in (i, i - len(words))]

    lasts = flat(runs["token_ids"])[runs["n_tokens"].to_numpy().cumsum() - 1]
    yield OneHotEncoder().fit_transform(lasts[:, None])
    texts = pc.binary_join(runs["texts"], "").to_pylist()
    words = [re.findall(r"\w+|[^\w\s]", text.lower()) for text in texts]
    for analyzer in (list, with_positions):
        yield CountVectorizer(analyzer=analyzer, dtype=float).fit_transform(words)


def baseline(features, labels, folds):
    predicted = np.zeros_like(labels)
    for fold in range(folds.max() + 1):
        model = LogisticRegression(solver="newton-cg", class_weight="balanced")
        model.fit(features[folds != fold], labels[folds != fold])
        predicted[folds == fold] = model.predict(features[folds == fold])
    return balanced_accuracy(predicted == labels, labels)


def compare(first, second):
    """Compute the unbiased linear CKA of each pair of layers, from U-centred Gram matrices."""
    sides = []
    for exp in (first, second):
        runs = exp.table("runs", ["query_id", "run", "answer_row"])
        rows = runs.filter(pc.field("run") == "query").sort_by("query_id")["answer_row"].to_numpy()
        values, n = exp.arrays["readout"][:, : rows.max() + 1][:, rows].astype(float), len(rows)
        grams = values @ values.swapaxes(1, 2)
        grams[:, range(n), range(n)] = 0
        means = grams.sum(1) / (n - 2)
        grams -= means[:, None] + means[..., None] - means.sum(1)[:, None, None] / (n - 1)
        grams[:, range(n), range(n)] = 0
        grams = grams.reshape(len(grams), -1)
        lengths = np.linalg.norm(grams, axis=1, keepdims=True)
        sides.append(grams / np.where(np.ptp(values, axis=1).any(1)[:, None], lengths, np.nan))
    cka = sides[0] @ sides[1].T
    pq.write_table(pa.table({"cka": cka.ravel()}), "cka.parquet")
    return {"cka": cka}


class Lens:
    """The final RMSNorm and the unembedding."""

    def __init__(self, exp):
        group = zarr.open_group(exp.lens, mode="r")
        self.epsilon = group.attrs["epsilon"]
        self.gain, self.unembedding = group["gain"][:], group["unembedding"][:]

    def norm(self, states):
        return states / np.sqrt((states**2).mean(-1, keepdims=True) + self.epsilon) * self.gain

    def logits(self, states):
        normed = self.norm(states).astype(np.float32).reshape(-1, states.shape[-1])
        return (normed @ self.unembedding.T).reshape(*states.shape[:-1], -1)


def lens(exp):
    return {"logits": Lens(exp).logits(states(exp)["states"])}


def fit_lens(texts, fitting, tuning, test):
    """Fit a ridge regression from each layer to the last. The arguments are tokens' offsets."""
    lens, places, rows = Lens(texts), np.concatenate([fitting, tuning, test]), []
    tuning = slice(len(fitting), len(fitting) + len(tuning))
    fitting, test = slice(tuning.start), slice(tuning.stop, None)
    last, penalties = texts.hidden(-1, places), np.logspace(-5, 3, 17)
    wanted, model = lens.norm(last[tuning]), log_softmax(lens.logits(last[test]), -1)
    for layer in range(texts.arrays["hidden"].shape[0] - 1):
        values = texts.hidden(layer, places)
        inputs = values[fitting].astype(float)
        changes = last[fitting] - inputs
        mean, mean_change = inputs.mean(0), changes.mean(0)
        inputs -= mean
        variances, axes = np.linalg.eigh(inputs.T @ inputs)
        loadings, components = axes.T @ (inputs.T @ changes), (values[tuning] - mean) @ axes
        shrinkages = 1 / (variances + penalties[:, None] * variances.mean())
        estimates = (values[tuning] + mean_change + components * s @ loadings for s in shrinkages)
        best = np.argmin([np.square(lens.norm(each) - wanted).sum() for each in estimates])
        weights = axes * shrinkages[best] @ loadings
        bias = mean_change - mean @ weights
        np.savez(f"lens-{layer}.npz", weights=weights, bias=bias)
        kls = [
            (np.exp(model) * (model - log_softmax(lens.logits(each), -1))).sum(-1).mean()
            for each in (values[test], values[test] + values[test] @ weights + bias)
        ]
        rows.append((*kls, penalties[best]))
    return {**pd.DataFrame(rows, columns=["kl_plain", "kl_fitted", "penalty"])}


def encode(texts, file, layer, step=4096):
    """Store a top-k SAE's active features and their statistics, and measure its error."""
    sae, runs = np.load(file), texts.table("runs", ["query_id", "run", "n_tokens", *PATH])
    encoder, decoder, k = sae["W_enc"], sae["W_dec"], int(sae["k"])
    places, owners, positions = tokens_of(runs)
    hidden, features, values, errors = texts.hidden(layer, places), [], [], []
    for start in range(0, len(hidden), step):
        some = hidden[start : start + step]
        dense = some @ encoder
        features.append(np.argpartition(dense, -k, axis=1)[:, -k:].copy())
        values.append(np.take_along_axis(dense, features[-1], 1).clip(0))
        entries = values[-1].ravel(), features[-1].ravel(), np.arange(len(some) + 1) * k
        error = sparse.csr_array(entries, dense.shape) @ decoder - some
        errors.append(np.einsum("tu,tu->t", error, error))
    features, values, later = np.concatenate(features), np.concatenate(values), positions > 0
    tokens, _ = active = np.nonzero(values)
    table = runs.select(["query_id", "run"]).take(owners[tokens])
    columns = {"position": positions[tokens], "feature": features[active], "value": values[active]}
    for name, cells in columns.items():
        table = table.append_column(name, pa.array(cells))
    pq.write_table(table, "features.parquet")
    figures = table.group_by("feature").aggregate([("value", f) for f in ("count", "mean", "max")])
    pq.write_table(figures, "sae_features.parquet")
    variance = hidden[later].var(0, dtype=float).sum()
    return {
        "fvu": np.concatenate(errors)[later].mean(dtype=float) / variance,
        "l0": np.count_nonzero(values[later]) / later.sum(),
        "n_dead": len(decoder) - len(figures),
    }


def export(texts, file):
    runs = texts.texts(TOKEN_LABELS)
    places, owners, positions = tokens_of(runs)
    table = token_labels(runs, owners, positions)
    labels, (n_layers, _, n_units) = table.column_names, texts.arrays["hidden"].shape
    for layer in range(n_layers):
        vectors = pa.FixedSizeListArray.from_arrays(texts.hidden(layer, places).ravel(), n_units)
        table = table.append_column(f"layer_{layer}", vectors)
    pq.write_table(table, file, compression="none", use_dictionary=labels)
    return Path(file)


def count_tokens(database):
    texts = f"SELECT unnest(texts) AS text FROM '{database}/*/plan/*/runs.parquet'"
    return duckdb.connect().sql(f"SELECT text, count(*) FROM ({texts}) GROUP BY text").fetchall()


def result_table(exp, name):
    statement = f"SELECT '{exp.path.name}', * FROM '{exp.path}/results/{name}/*.parquet'"
    return duckdb.connect().sql(statement).fetchall()
