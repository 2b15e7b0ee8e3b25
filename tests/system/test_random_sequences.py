"""After any sequence of operations, a table that is marked current equals a fresh computation.

Each stored result says in its own columns how it was made. Features, projections, steering,
predictions and divergences are computed again from plain transformers passes. A probe is fitted
again in a new database, which has only the queries and the labels that the experiment has now.
"""

import os
import random
import shutil
import threading
import warnings
from collections import Counter
from contextlib import suppress
from functools import cache

import numpy as np
import pandas as pd
import plain_tokens as plain
import pytest
import saes
import tiny
import torch
from damage import DAMAGE
from plain_predictions import assert_divergences, assert_has_tokens, assert_predictions
from plain_tokens import assert_close, at, keys_of, matching

import fcdb
from fcdb import errors

no_catalog = plain.no_catalog
N_STEPS, LAYER, SIZES = 20, 1, (16, 20, 24, 28)
TEXTS = plain.texts(SIZES[-1])
VECTORS = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)
SAES = {n_features: plain.sae(n_features, n_features) for n_features in (8, 12)}
LIGHT = {"layers": LAYER, "permutations": 0, "quiet": True}
# Each condition in SQL, and on the rows of `plain_tokens` joined with the table `labels`.
CONDITIONS = {
    None: lambda tokens: tokens,
    "is_kept": lambda tokens: tokens[tokens.is_kept.eq(True)],
    "position > 2": lambda tokens: tokens[tokens.position > 2],
}
# A projection's direction and condition, by its name.
PROJECTIONS = {
    "of_probe": ("probe:p", None),
    "of_feature": ("feature:s:1", "position > 2"),
    "of_means": ("mean_difference:mark", "is_kept"),
    "pooled": ("mean_difference:mark", "position > 2"),
}
SEED_AND_SIZE = "SELECT max(seed), count(*) FROM queries"
INTERRUPTED = ["grow", "probe", "encode", "project", "steer", "copy", "predictions"]
INTERRUPTED += ["annotate", "extend"]
# What a user may be told, in place of a result.
REFUSALS = (errors.StaleError, errors.NotFoundError, errors.SettingsMismatchError)


@cache
def other_model(seed):
    """The model of the experiment `other`, with which `e` is compared."""
    return tiny.make_model("llama", seed=seed)


def labels(version):
    order, ids = np.random.default_rng(version).permutation(len(TEXTS)), [t["id"] for t in TEXTS]
    marks = np.arange(len(TEXTS)) // 2**version % 2
    return pd.DataFrame({"query_id": ids, "mark": marks, "is_kept": order >= 3})


def rows_of(exp, table):
    return exp.sql(f"SELECT * EXCLUDE (experiment) FROM {table} ORDER BY ALL").df()


class Killed(BaseException):
    pass


class User:
    """Does random things to the experiment `e`, and to its copy in another database."""

    def __init__(self, folder, model_folder, seed):
        self.folder, self.model_folder, self.rng = folder, model_folder, random.Random(seed)
        self.n_texts, self.layers, self.history = SIZES[0], [LAYER, 2, 3], []

    @property
    def db(self):
        return fcdb.open(self.folder / "db")

    @property
    def exp(self):
        return self.db["e"]

    def choose(self, *choices):
        self.history[-1].append(choice := self.rng.choice(choices))
        return choice

    def step(self, action):
        self.history.append([action])
        try:
            getattr(self, action)()
        except (*REFUSALS, errors.NotApplicableError, errors.SqlError) as refusal:
            # SQL fails only if a repair has set the labels aside.
            assert not isinstance(refusal, errors.SqlError) or "is_kept" in str(refusal)
            self.history[-1].append(f"refused: {refusal}")

    def ingest(self):
        options = {"layers": self.layers, "partition_tokens": 64, "quiet": True}
        options["predictions"] = self.choose(False, False, True)
        self.db.ingest(self.model_folder, TEXTS[: self.n_texts], name="e", **options)

    def grow(self):
        self.n_texts = min(self.n_texts + 4, SIZES[-1])
        if self.choose("whole", "append") == "whole":
            return self.ingest()
        new = TEXTS[self.exp.info()["n_queries"] - 1 : self.n_texts]  # One is stored already.
        self.db.ingest(self.model_folder, new, name="e", append=True, quiet=True)

    def save(self):
        self.exp.save("labels", labels(self.choose(0, 1, 2)), replace=True)

    def annotate(self):
        """Label the stored queries. Those that are added later have no `note`."""
        notes = labels(self.choose(0, 1, 2)).rename(columns={"mark": "note"})[["query_id", "note"]]
        stored = self.exp.sql("SELECT query_id FROM queries").df()
        self.exp.annotate(notes.merge(stored), replace=True)

    def extend(self):
        """Add a layer that was never stored, or that may have been dropped."""
        self.exp.extend(layers=self.choose(0, 3), quiet=True)

    def probe(self):
        annotated = ["note", "note"] if "note" in self.exp.sql("FROM queries").columns else []
        column, where = self.choose("topic", "mark", *annotated), self.choose(None, "is_kept")
        method = self.choose("mass_mean", "ridge")
        self.exp.probe(column, name="p", where=where, method=method, **LIGHT)

    def encode(self):
        sae, where = SAES[self.choose(*SAES)], self.choose(*CONDITIONS)
        options = {"site": "resid", "layer": LAYER, "centre": False, "quiet": True}
        self.exp.encode(
            sae, name="s", where=where, replace=self.choose(True, True, False), **options
        )

    def project(self):
        """Renew the projections that there are, since one stale part makes the table stale."""
        exp, names = self.exp, {self.choose(*PROJECTIONS)}
        if "projections" in exp.info()["results"]:
            names |= set(rows_of(exp, "projections").projection)
        for name in sorted(names):
            direction, where = PROJECTIONS[name]
            exp.project(
                direction,
                layers=[LAYER],
                name=name,
                **{"over" if name == "pooled" else "where": where},
            )

    def steer(self):
        direction = self.choose(0, 1, "probe:p", "feature:s:1", "mean_difference:mark")
        direction = direction if isinstance(direction, str) else VECTORS[direction]
        options = {"where": self.choose(None, "is_kept"), "replace": self.choose(True, True, False)}
        self.exp.steer(direction, LAYER, tokens=[" the", " a"], name="up", quiet=True, **options)

    def predictions(self):
        with suppress(errors.NotStoredError):  # The last layer may have been dropped.
            self.exp.predictions(
                top_k=self.choose(2, 6), where=self.choose(None, *CONDITIONS), quiet=True
            )

    def divergence(self):
        if "other" not in self.db.experiments:
            self.change_other()
        with suppress(errors.NotStoredError):
            self.db.divergence("e", "other", where=self.choose(None, *CONDITIONS), quiet=True)

    def change_other(self):
        """Grow the other experiment, or make it again with another model."""
        seed, n_texts = self.choose(1, 2), self.choose(*SIZES)
        if "other" in self.db.experiments:
            [(stored_seed, n_stored)] = self.db["other"].sql(SEED_AND_SIZE).fetchall()
            if seed != stored_seed or n_texts < n_stored:
                self.db.remove("other")
        (model, tokenizer), rows = other_model(seed), [t | {"seed": seed} for t in TEXTS[:n_texts]]
        self.db.ingest(model, rows, tokenizer=tokenizer, name="other", layers=-1, quiet=True)

    def drop(self):
        if len(self.layers) > 1:
            self.exp.drop(layers=self.layers[-1], quiet=True)
            self.layers.pop()

    def copy(self):
        self.exp.copy_to(self.folder / "copy", quiet=True)

    def repair(self):
        """Damage a result, or a partition's commit, and have it set aside."""
        pattern = self.choose("results/*/*.parquet", "results/*/*.parquet", "commits/*.json")
        files = sorted(self.exp.path.glob(pattern))[pattern.startswith("commits") :]
        if files:
            file = files[self.choose(*range(len(files)))]
            self.history[-1].append(file.parent.name)
            DAMAGE["truncated"](file)
            assert all(damage.repaired for damage in self.db.verify(repair=True, quiet=True))

    def interrupt(self):
        """Leave the files as a kill would, just before one of an action's renames."""
        action = self.choose(*INTERRUPTED)
        n_left, lock, rename = self.choose(*range(6)), threading.Lock(), os.replace
        remains = self.folder.with_name("remains")

        def rename_or_die(*paths):
            nonlocal n_left
            with lock:
                if (n_left := n_left - 1) == -1:
                    shutil.copytree(self.folder, remains)
                if n_left < 0:
                    raise Killed
                rename(*paths)

        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            patch.setattr(os, "replace", rename_or_die)
            getattr(self, action)()
        if remains.exists():
            shutil.rmtree(self.folder)
            remains.rename(self.folder)
            for journal in self.folder.glob("*/e/results/commit.json"):
                os.utime(journal, (0, 0))  # Readers would wait a second for its writer.


class Importer(User):
    """Imports `e` from plain passes. It has no model, and grows by being imported again."""

    def ingest(self):
        (model, tokenizer), rows = other_model(0), TEXTS[: self.n_texts]
        ids = [tokenizer(row["text"]).input_ids for row in rows]
        states = (plain.hidden_states(model, tuple(each))[self.layers] for each in ids)
        self.db.import_activations(
            states, rows, name="e", layers=self.layers, token_ids=ids, quiet=True
        )

    def grow(self):
        if self.choose(True, True, False):  # Otherwise the other rows are refused.
            self.db.remove("e")
            shutil.rmtree(self.folder / "copy", ignore_errors=True)  # It is of the old one.
        super().grow()


WEIGHTS = {"probe": 4, "encode": 3, "project": 4, "steer": 3, "copy": 3, "interrupt": 4}
WEIGHTS |= {"save": 2, "grow": 1, "ingest": 1, "repair": 2, "drop": 0.5}
WEIGHTS |= {"predictions": 2, "divergence": 3, "change_other": 1, "annotate": 3, "extend": 1.5}


class Memoised:
    """An experiment at one moment, whose tables are read only once."""

    def __init__(self, exp):
        self.sql, self.states = exp.sql, exp.info()["results"]
        self.root, self.n_queries = exp.path.parent, exp.info()["n_queries"]
        self.rows = cache(lambda table: rows_of(exp, table))


class Judge:
    """Compares an experiment's current tables with fresh computations."""

    def __init__(self, folder, llama, model_folder):
        self.folder, (self.model, self.tokenizer), self.model_folder = folder, llama, model_folder
        self.fresh_probe, self.logit_diff = cache(self._fresh_probe), cache(self._logit_diff)
        self.n_checked = Counter()

    def check(self, exp):
        exp = Memoised(exp)
        states, tokens = exp.states, None
        for table in (table for table in states if states[table] == "current"):
            if table != "labels":
                tokens = self._stored_tokens(exp, states) if tokens is None else tokens
                getattr(self, f"check_{table}")(exp, exp.rows(table), tokens)
                self.n_checked[table] += 1

    def check_batches(self, exp):
        """Batches store nothing, so they must always have the present tokens and labels."""
        tokens = plain.plain_tokens(exp, self.model)
        if len(tokens):
            layers = exp.states().layer.values.tolist()
            [(states, got)] = exp.batches(layers=layers, labels=[*plain.KEYS, "topic"])
            rows = matching(tokens, got)
            assert keys_of(got) == keys_of(tokens) and [*got["topic"]] == [*rows.topic]
            for number, layer in enumerate(layers):
                assert_close(states[:, number], at(rows, layer))

    def _stored_tokens(self, exp, states):
        tokens = plain.plain_tokens(exp, self.model)
        saved = exp.rows("labels") if "labels" in states else labels(0)[:0]
        return tokens.merge(saved, "left", "query_id")

    def _fresh_probe(self, ids, notes, version, column, where, method):
        db, name = fcdb.open(self.folder), f"e{hash((ids, notes)) % 2**32}"
        if name not in db.experiments:
            notes = dict(notes)
            texts = [t | {"note": notes.get(t["id"])} for t in TEXTS if t["id"] in ids]
            db.ingest(self.model_folder, texts, name=name, layers=LAYER, quiet=True)
        exp = db[name]
        exp.save("labels", labels(version), replace=True)
        for table in ("directions", "column_probes", "probe_predictions"):
            shutil.rmtree(exp.path / "results" / table, ignore_errors=True)
        result = exp.probe(column, where=where, method=method, **LIGHT)
        return rows_of(exp, "directions"), result

    def probe_like(self, exp, row, tokens):
        """Return the directions and the scores of a new probe with the options in a stored row."""
        version, where = 0, row.condition if isinstance(row.condition, str) else None
        if row.target == "mark" or where:
            saved = exp.rows("labels")
            [version] = [n for n in range(3) if saved.equals(labels(n).astype(saved.dtypes))]
        ids, notes = tuple(tokens.query_id.unique()), ()
        if row.target == "note":
            notes = tuple(exp.sql("SELECT query_id, note FROM queries ORDER BY ALL").fetchall())
        return self.fresh_probe(ids, notes, version, row.target, where, row.method)

    def check_directions(self, exp, rows, tokens):
        fresh, _ = self.probe_like(exp, rows.iloc[0], tokens)
        assert_close(np.stack(rows.weights), np.stack(fresh.weights))
        np.testing.assert_allclose(rows.intercept, fresh.intercept, rtol=1e-3, atol=1e-3)

    def check_column_probes(self, exp, rows, tokens):
        for row in rows.itertuples():
            _, fresh = self.probe_like(exp, row, tokens)
            assert (row.score, row.n) == (pytest.approx(fresh.score.item()), fresh.n)

    def check_probe_predictions(self, exp, rows, tokens):
        if exp.states.get("column_probes") != "current":  # Nothing says which options it had.
            return
        for row in exp.rows("column_probes").itertuples():
            own = rows[(rows.probe == row.probe) & (rows.method == row.method)]
            if len(own):  # A damaged file may have been set aside.
                _, fresh = self.probe_like(exp, row, tokens)
                recalls = (own.label == own.predicted).groupby(own.label).mean()
                assert (recalls.mean(), len(own)) == (pytest.approx(fresh.score.item()), fresh.n)

    def encoded(self, exp, tokens):
        """Return the row of `saes`, its SAE, the tokens that it should cover and their features."""
        [row] = exp.rows("saes").itertuples()
        tokens = CONDITIONS[row.condition if isinstance(row.condition, str) else None](tokens)
        sae = SAES[row.n_features]
        return row, sae, tokens, saes.standard(sae, at(tokens, LAYER))

    def check_saes(self, exp, rows, tokens):
        row, _, tokens, _ = self.encoded(exp, tokens)
        assert row.n_queries == tokens.query_id.nunique()

    def check_features(self, exp, rows, tokens):
        if "saes" in exp.states:  # Otherwise nothing says which SAE it was.
            row, _, tokens, values = self.encoded(exp, tokens)
            assert_close(saes.stored(exp, "s", tokens, row.n_features), values)

    def check_sae_features(self, exp, rows, tokens):
        assert_close(np.stack(rows.direction), SAES[len(rows)]["W_dec"])
        if "saes" in exp.states:
            _, _, tokens, values = self.encoded(exp, tokens)
            assert_close(rows.max_value.fillna(0), values[tokens.position > 0].max(0))

    def direction(self, exp, spec, tokens):
        """Return the vector and the intercept that a name stands for now."""
        if spec.startswith("probe:"):
            row = exp.rows("directions").iloc[-1]
            return row.weights, row.intercept
        if spec.startswith("feature:"):
            return SAES[exp.rows("saes").n_features[0]]["W_dec"][1], 0
        lasts = tokens.groupby("query_id").tail(1)
        return at(lasts[lasts.mark == 1], LAYER).mean(0) - at(lasts[lasts.mark == 0], LAYER).mean(
            0
        ), 0

    def check_projections(self, exp, rows, tokens):
        for name, own in rows.groupby("projection"):
            spec, where = PROJECTIONS[name]
            if spec.startswith("probe:"):
                self.check_directions(exp, exp.rows("directions"), tokens)
            vector, intercept = self.direction(exp, spec, tokens)
            chosen = CONDITIONS[where](tokens).query("position > 0")
            if name == "pooled":
                scores = pd.Series(at(chosen, LAYER) @ vector, chosen.query_id)
                assert_close(own.score, scores.groupby("query_id").mean())
                continue
            assert keys_of(own) == keys_of(chosen)
            assert_close(own.score, at(matching(chosen, own), LAYER) @ vector + intercept)

    def check_steers(self, exp, rows, tokens):
        [edit] = rows[rows.steer == "up"].itertuples()
        # A mean over all the queries stays right while a repair has some of them set aside.
        is_whole = tokens.query_id.nunique() == exp.n_queries
        if ":" in edit.direction and (is_whole or not edit.direction.startswith("mean")):
            assert_close(edit.vector, self.direction(exp, edit.direction, tokens)[0])

    def check_steering(self, exp, rows, tokens):
        assert not rows.duplicated(["steer", "query_id", "scale"]).any()
        if "steers" not in exp.states:  # Nothing says which edit it was.
            return
        self.check_steers(exp, edits := exp.rows("steers"), tokens)
        edits, ids = edits.set_index("steer"), tokens.groupby("query_id").prefix.last()
        # A row stays right while a repair has its query set aside.
        rows = rows[rows.query_id.isin(ids.index)]
        expected = [
            self.logit_diff(ids[row.query_id], tuple(row.scale * edits.vector[row.steer]))
            for row in rows.itertuples()
        ]
        assert_close(rows.logit_diff, expected)

    def check_predictions(self, exp, rows, tokens):
        # A row stays right while its query is set aside, or has yet to be committed.
        assert_has_tokens(exp, rows := rows[rows.query_id.isin(tokens.query_id)])
        for top_k, some in rows.groupby(rows.top_texts.dropna().map(len).reindex(rows.index)):
            assert_predictions(exp, some, self.model, int(top_k))

    def check_divergences(self, exp, rows, tokens):
        [(seed, n_texts)] = fcdb.open(exp.root)["other"].sql(SEED_AND_SIZE).fetchall()
        assert_has_tokens(exp, rows, f"query_id < 't{n_texts:02}'")
        assert_divergences(exp, rows, self.model, other_model(seed)[0])

    def _logit_diff(self, token_ids, vector):
        def add(_, given):
            return (given[0] + torch.tensor(vector, dtype=torch.float32), *given[1:])

        with self.model.model.layers[LAYER].register_forward_pre_hook(add), torch.no_grad():
            logits = self.model(torch.tensor([token_ids])).logits[0, -1]
        right, wrong = self.tokenizer.convert_tokens_to_ids(["▁the", "▁a"])
        return float(logits[right] - logits[wrong])


@pytest.fixture(scope="module")
def judge(tmp_path_factory, llama, llama_folder):
    return Judge(tmp_path_factory.mktemp("fresh") / "db", llama, llama_folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        pytest.param(kind, seed, marks=[pytest.mark.exhaustive] if seed >= n_quick else [])
        for kind, n_quick, n_seeds in [(User, 2, 40), (Importer, 1, 10)]
        for seed in range(n_seeds)
    ],
)
def test_a_current_table_equals_a_fresh_computation(kind, seed, judge, llama_folder, tmp_path):
    user, n_before = kind(tmp_path / "work", llama_folder, seed), judge.n_checked.total()
    first = ["ingest", "save", "annotate", *user.rng.sample(["probe", "encode", "steer"], 3)]
    with warnings.catch_warnings():
        # Replacements, stale tables and unfinished ingests are announced.
        warnings.simplefilter("ignore", UserWarning)
        for action in [*first, *user.rng.choices([*WEIGHTS], [*WEIGHTS.values()], k=N_STEPS)]:
            try:
                user.step(action)
                is_copy = "copy" in user.history[-1]
                if action not in first[3:] or len(user.history) >= len(first):
                    db = fcdb.open(user.folder / ("copy" if is_copy else "db"))
                    for name in {"e"}.intersection(db.experiments):
                        judge.check(db[name])
            except BaseException as error:
                error.add_note("\n".join(map(str, user.history)))
                raise
        if "e" not in user.db.experiments:  # The last import was interrupted.
            user.ingest()
        judge.check_batches(user.exp)
    assert judge.n_checked.total() - n_before >= 10
