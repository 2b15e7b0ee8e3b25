"""The design of a column probe's test: its rows, labels, groups, folds and permutations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from fcdb.analysis.probe_options import Task
from fcdb.analysis.probes.cross_validation import (
    NO_FOLD,
    VARIANCE_INFLATION,
    Split,
    are_enough_groups,
    grouped_folds,
)
from fcdb.analysis.probes.label_rows import ANSWER_PREFIX
from fcdb.analysis.probes.permutations import (
    WithinRun,
    permuted_labels,
    rotated,
    shuffled_spans,
    swapped_labels,
)
from fcdb.analysis.probes.targets import Target, class_names, listing
from fcdb.analysis.statistics import (
    MIN_GROUPS,
    MIN_QUERIES,
    Array,
    connected_groups,
    percentile_interval,
)
from fcdb.errors import NotApplicableError
from fcdb.queries.responses import without_options

MAX_CLASSES = 100
MIN_CLASS_GROUPS = 2
# With n groups, 2 of the 2**n label swaps give the true score, so fewer cannot reach p = 0.05.
MIN_SWAPPED_GROUPS = 6


@dataclass(frozen=True, eq=False)
class Design:
    """The examples for a probe, with their labels, groups and cross-validation folds.

    Each of `rows` is one run or one token, and each array has one value for each row. Training rows
    come before those of a separate test experiment, which `is_test` marks. Rows with the same
    number in `groups` are not independent. `notes` holds messages for the user, such as which rows
    were dropped.
    """

    rows: pd.DataFrame
    target: Target
    labels: Array
    groups: Array
    folds: Array
    """The fold that holds each row out. It is -1 for a test row whose group has no training row."""
    is_test: Array
    answer_groups: Array
    """Each row's group by shared answer tokens, or -1 if its experiment has no such groups."""
    notes: list[str]

    @classmethod
    def of(
        cls,
        train: pd.DataFrame,
        test: pd.DataFrame | None,
        task: Task,
        *,
        of_tokens: bool,
        seed: int,
    ) -> Self:
        """Filter, group and split the rows of `train`, and those of a `test` experiment.

        Both frames have the columns of `labelled_rows` and of `with_text_features`. `of_tokens`
        says whether each row is a token, and not a whole run.
        """
        notes: list[str] = []
        if of_tokens:
            train = _drop_repeated_contexts(train, seed, notes)
            test = None if test is None else _drop_seen_contexts(test, train, seed, notes)
        if task == "classification":
            train = _drop_rare_classes(train, of_tokens, notes)
        target = Target.of(train["label"], task)
        parts = [train.assign(label=target.encode(train["label"]), is_test=False)]
        if test is not None:
            parts.append(_drop_unknown_classes(test, target, notes).assign(is_test=True))
        if any(part["label"].nunique() < 2 for part in parts):
            raise NotApplicableError("The column has only one value in these rows. Choose others.")
        rows = pd.concat(parts, ignore_index=True)
        labels, is_test = rows["label"].to_numpy(), rows["is_test"].to_numpy()
        groups, answer_groups = _with_answer_groups(rows, of_tokens, notes)
        folds = _folds(groups, is_test, seed)
        if n_shared := np.count_nonzero(folds[is_test] != NO_FOLD):
            notes.append(
                f"{n_shared:,} test rows share a text or a group with training rows. Each is "
                "scored by the fold's probe that never saw those."
            )
        n_folds_by_class = pd.Series(folds[~is_test]).groupby(labels[~is_test]).nunique()
        if unsplit := [name for n, name in enumerate(target.classes) if n_folds_by_class[n] == 1]:
            notes.append(
                f"One fold holds every row of {listing(unsplit)}, which lowers the score. "
                "Another `--seed` may spread them."
            )
        return cls(rows, target, labels, groups, folds, is_test, answer_groups, notes)

    @property
    def scored(self) -> Array:
        """A mask of the rows that are reported on: the test experiment's, or else all."""
        return self.is_test if self.is_test.any() else ~self.is_test

    @property
    def split(self) -> Split:
        """The rows' folds. The rows of a test experiment are scored, but never trained on."""
        return Split(self.folds, ~self.is_test)

    def interval(self, value: float, resampled: Array) -> Array:
        """Return the 95% interval of a `value` of the scored rows, from its resamples."""
        n_groups = len(np.unique(self.groups[self.scored]))
        bounds = percentile_interval(resampled[:, None], np.array([n_groups]))[:, 0]
        if (self.folds[self.scored] == NO_FOLD).all():
            return bounds
        return np.asarray(value + VARIANCE_INFLATION**0.5 * (bounds - value))

    @cached_property
    def permutation_kinds(self) -> list[WithinRun]:
        """The functions that permute labels within a run, for the permutation test.

        Labels are rotated. If they vary within a run, shuffling their spans is used as well,
        because neither method keeps all of their structure.
        """
        n_labels = self.rows.groupby(["is_test", "query_id", "run"])["label"].nunique()
        return [rotated, shuffled_spans] if n_labels.max() > 1 else [rotated]

    def labelings(self, n_permutations: int, seed: int) -> Array:
        """Return the true labels followed by their permutations, as (labeling, row).

        There are `n_permutations` for each of `permutation_kinds`. The training rows and a test
        experiment's rows are permuted separately.
        """
        rng, kinds, parts = np.random.default_rng([seed, 1]), self.permutation_kinds, []
        for _, rows in self.rows.groupby("is_test"):
            queries = pd.factorize(rows["query_id"])[0]
            runs = rows.groupby(["query_id", "run"]).ngroup().to_numpy()
            texts = connected_groups(queries, rows["whole"].to_numpy())
            groups = connected_groups(texts, self.groups[rows.index])
            labels, levels = self.labels[rows.index], [groups, texts, queries, runs]
            if (swapped := self.answer_groups[rows.index]).min() >= 0:
                permuted = [swapped_labels(labels, swapped, n_permutations, rng) for _ in kinds]
            else:
                permuted = [permuted_labels(labels, levels, n_permutations, rng, k) for k in kinds]
            parts.append(np.vstack([labels, *permuted]))
        return np.concatenate(parts, axis=1)


def _groups(rows: pd.DataFrame, of_tokens: bool) -> Array:
    """Return each row's group number. Rows that share a query, text or prompt are one group.

    So are rows that share a value of a `groups` column. If the rows are tokens (`of_tokens`), whole
    runs' texts are compared, and otherwise the texts up to the token that is read.
    """
    links = rows.filter(regex="^link_").copy()
    if "link_prompt" in links:
        links["link_prompt"] = links["link_prompt"].map(without_options, na_action="ignore")
    # Two experiments can give one id to different queries.
    links["query"] = rows.groupby(["query_id", *rows.columns.intersection(["is_test"])]).ngroup()
    links["text"] = rows["whole" if of_tokens else "context"]
    return connected_groups(*(cells.to_numpy() for _, cells in links.items()))


def _with_answer_groups(
    rows: pd.DataFrame, of_tokens: bool, notes: list[str]
) -> tuple[Array, Array]:
    """Return the `groups` and `answer_groups` of a `Design`.

    If the label tells a query's answers apart, queries that share an answer token are one group. A
    probe that saw a word in training would learn how often that word is right. This inflates its
    score if some words are usually right, and pushes it below chance if the words are balanced.
    """
    groups, is_test = _groups(rows, of_tokens), rows["is_test"].to_numpy()
    tokens = rows.filter(regex=f"^{ANSWER_PREFIX}").to_numpy(float, na_value=np.nan, copy=True)
    for side in (~is_test, is_test):
        if tokens.size and not _label_separates_answers(rows[side]):
            tokens[side] = np.nan
    if np.isnan(tokens).all():
        return groups, np.full(len(rows), -1)
    links = _usable_links(tokens, groups, is_test)
    if not np.array_equal(links, tokens, equal_nan=True):
        notes.append(
            "Too many queries share answer tokens to hold those words out of training, so compare "
            "the score with the baseline, and not with chance."
        )
    # The user's `groups` only keep rows in one fold, and are often too few to swap.
    finest = _groups(rows.drop(columns=rows.filter(regex="^link_by_").columns), of_tokens)
    answer_groups = connected_groups(finest, links)
    for side in (~is_test, is_test):
        if np.isnan(links[side]).all():
            answer_groups[side] = -1
    n_groups = len(np.unique(answer_groups[answer_groups >= 0]))
    if 0 < n_groups < MIN_SWAPPED_GROUPS:
        notes.append(
            f"Answer tokens link the queries into {n_groups} groups, so even a perfect probe has a "
            f"p of about {2 / 2**n_groups:.2g}. Add queries with other answers."
        )
    return connected_groups(groups, links), answer_groups


def _label_separates_answers(rows: pd.DataFrame) -> bool:
    """Return whether there are two labels, and at least half of the queries have both."""
    n_labels = rows.groupby("query_id")["label"].nunique()
    return bool(rows["label"].nunique() == 2 and (n_labels == 2).mean() >= 0.5)


def _usable_links(tokens: Array, groups: Array, is_test: Array) -> Array:
    """Return the answer `tokens` (row, answer), with NaN for any that would leave too few groups.

    All are kept if the training rows still fill the folds, or if none of their groups is merged.
    Failing that, the test experiment's tokens are dropped, and then all, as for yes and no answers.
    """
    for links in (tokens, np.where(is_test[:, None], np.nan, tokens)):
        trained = connected_groups(groups, links)[~is_test]
        if trained.max() == groups[~is_test].max() or are_enough_groups(trained):
            return links
    return np.full_like(tokens, np.nan)


def _folds(groups: Array, is_test: Array, seed: int) -> Array:
    """Return each row's cross-validation fold, keeping the rows of each group together.

    `is_test` marks the rows of a separate test experiment. Such a row gets the fold of the training
    rows in its group, or `NO_FOLD` if there are none. Labels play no part, which keeps the
    permutation test exact. Raise `NotApplicableError` if there are too few training rows or groups.
    """
    trained = groups[~is_test]  # Training rows come first, so their numbers are the lowest.
    if (n_groups := trained.max() + 1) < MIN_GROUPS or len(trained) < 2 * MIN_QUERIES:
        raise NotApplicableError(
            f"A probe needs {2 * MIN_QUERIES} rows in {MIN_GROUPS} independent groups, but has "
            f"{len(trained):,} in {n_groups}. Rows with the same query, text, prompt or value of "
            "`--groups` are one group. Add queries, or choose finer groups."
        )
    fold_of = np.full(groups.max() + 1, NO_FOLD)
    fold_of[trained] = grouped_folds(trained, np.zeros_like(trained), seed)
    return np.asarray(fold_of[groups])


def _drop_repeated_contexts(rows: pd.DataFrame, seed: int, notes: list[str]) -> pd.DataFrame:
    """Keep one random token of each set with the same prefix, since their states are equal."""
    shuffled = rows["context"].sample(frac=1, random_state=np.random.default_rng([seed, 2]))
    kept = rows[~shuffled.duplicated().sort_index()]
    if n_repeats := len(rows) - len(kept):
        notes.append(f"{n_repeats:,} tokens that repeat another's whole context are left out.")
    return kept


def _drop_seen_contexts(
    test: pd.DataFrame, train: pd.DataFrame, seed: int, notes: list[str]
) -> pd.DataFrame:
    """Drop repeated test tokens, and those whose prefix also occurs in a different training text.

    Such a token has the same state as a training row, but no fold would hold that row out.
    """
    test = _drop_repeated_contexts(test, seed, notes)
    source = test["context"].map(train.set_index("context")["whole"])
    is_seen = source.notna() & (source != test["whole"])
    if is_seen.any():
        notes.append(f"{is_seen.sum():,} test tokens with a training token's context are left out.")
    return test[~is_seen]


def _drop_rare_classes(rows: pd.DataFrame, of_tokens: bool, notes: list[str]) -> pd.DataFrame:
    """Drop the rows of classes with too few rows or groups, and append a message to `notes`.

    Raise `NotApplicableError` if fewer than two classes remain, or more than `MAX_CLASSES`.
    """
    names = class_names(rows["label"])
    sizes = pd.Series(_groups(rows, of_tokens), rows.index).groupby(names).agg(["size", "nunique"])
    is_rare = (sizes["size"] < MIN_QUERIES) | (sizes["nunique"] < MIN_CLASS_GROUPS)
    rule = f"{MIN_QUERIES} rows in {MIN_CLASS_GROUPS} independent groups"
    if (n_classes := int((~is_rare).sum())) < 2:
        counts = f"these are too rare: {listing(sizes.index[is_rare])}"
        raise NotApplicableError(
            f"A probe needs two classes that each have {rule}, but "
            f"{counts if is_rare.any() else 'the column has one value'}. Add queries, or choose "
            "another column or finer groups. For a quantity, use `--task regression`."
        )
    if n_classes > MAX_CLASSES:
        raise NotApplicableError(
            f"The column has {n_classes:,} classes, and the limit is {MAX_CLASSES}. Select some "
            "with `--where`, or save a table of coarser labels."
        )
    if is_rare.any():
        notes.append(
            f"{sizes['size'][is_rare].sum():,} rows are left out because their classes lack "
            f"{rule}: {listing(sizes.index[is_rare])}."
        )
    return rows[~names.map(is_rare).to_numpy(bool)]


def _drop_unknown_classes(test: pd.DataFrame, target: Target, notes: list[str]) -> pd.DataFrame:
    """Encode the test rows' labels, and drop those of classes that the probe does not have.

    A message about dropped rows is appended to `notes`. Raise `NotApplicableError` if fewer than
    two classes remain. For regression, no row is dropped.
    """
    labels = target.encode(test["label"])
    if not target.classes:
        return test.assign(label=labels)
    names, is_known = class_names(test["label"]), labels >= 0
    if len(np.unique(labels[is_known])) < 2:
        raise NotApplicableError(
            f"The probe's classes are {listing(target.classes)}, but the test experiment has "
            f"{listing(names.unique())}. It needs two of them. Save a table with the probe's "
            "names there, and give it as `--test-column`."
        )
    if not is_known.all():
        notes.append(
            f"{np.count_nonzero(~is_known):,} test rows are left out because the probe lacks "
            f"their classes: {listing(names[~is_known].unique())}."
        )
    return test.assign(label=labels)[is_known]
