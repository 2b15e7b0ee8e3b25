"""Summarise a query set, and detect surface cues in its text that predict the label."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from scipy import stats

from fcdb.queries.readers import LabelledSet, QuerySet
from fcdb.queries.responses import answer_word
from fcdb.queries.schema import LabelledQuery, find_keyword, repeated_ids

# A cue is flagged if it is this far from chance, and unlikely to be so by luck.
MIN_BIAS = 0.1
SIGNIFICANCE = 0.05


def describe_leaks(queries: Sequence[LabelledQuery]) -> dict[str, str]:
    """Return a verdict for each surface cue, such as length, that could predict the label.

    Queries in the neutral category are left out.
    """
    queries = [query for query in queries if query.category != "neutral"]
    if queries and queries[0].label is not None:
        median = sorted(len(query.prompt) for query in queries)[len(queries) // 2]
        longer = [query.label == (len(query.prompt) > median) for query in queries]
        return {
            "Balance": _leak_verdict("the label is true", [bool(query.label) for query in queries]),
            "Length": _leak_verdict("'true if longer than the median' is right", longer),
        }
    if queries and queries[0].choices:
        return _multiple_choice_leaks(queries)
    if queries and queries[0].true_answers:
        return {"Answer word": _describe_word_balance(queries)}
    lengths = ([len(answer.strip()) for answer in query.answers] for query in queries)
    return {
        # Leaving a query out biases a nearly balanced set below chance, which is no leak.
        "Answer word": _leak_verdict(
            "a word's record elsewhere names the correct one",
            _predicted_by_word(queries),
            one_sided=True,
        ),
        "Length": _leak_verdict(
            "the correct answer is longer", [a > b for a, b in lengths if a != b]
        ),
        "Option order": _leak_verdict(
            "the prompt names the correct answer first", _predicted_by_order(queries)
        ),
    }


def _multiple_choice_leaks(queries: Sequence[LabelledQuery]) -> dict[str, str]:
    chance = sum(len(query.right_choices) / len(query.choices) for query in queries) / len(queries)
    longest = [
        max(range(len(lengths)), key=lengths.__getitem__) in query.right_choices
        for query in queries
        if (lengths := [len(text.strip()) for text in query.choices]).count(max(lengths)) == 1
    ]
    first = [0 in query.right_choices for query in queries]
    return {
        "Length": _leak_verdict("the longest choice is right", longest, chance),
        "Option order": _leak_verdict("the first choice is right", first, chance),
    }


def _describe_word_balance(queries: Sequence[LabelledQuery]) -> str:
    true = {word for query in queries for word in query.true_answers}
    false = {word for query in queries for word in query.false_answers}
    verdict = "ok" if true == false else "LEAKS"
    return (
        f"{verdict}: {len(true & false):,} of {len(true | false):,} words are true for one prompt "
        "and false for another"
    )


def _predicted_by_word(queries: Sequence[LabelledQuery]) -> Iterator[bool]:
    """Yield, per query, whether its correct word has a better record than its incorrect word.

    A word's record is the number of queries in which it is correct, minus the number in which it is
    incorrect, not counting the query itself. A query is skipped if the two records differ by 2 or
    less, as they do in a balanced set.
    """
    pairs = [[answer_word(answer).lower() for answer in query.answers] for query in queries]
    record = Counter(correct for correct, _ in pairs)
    record.subtract(incorrect for _, incorrect in pairs)
    for correct, incorrect in pairs:
        lead = (record[correct] - 1) - (record[incorrect] + 1)
        if abs(lead) > 2:
            yield lead > 0


def _predicted_by_order(queries: Sequence[LabelledQuery]) -> Iterator[bool]:
    """Yield, for each prompt that names an answer, whether it names the correct one first.

    A prompt that names only the correct answer counts as naming it first.
    """
    for query in queries:
        correct, incorrect = (find_keyword(answer_word(a), query.prompt) for a in query.answers)
        if correct or incorrect:
            yield bool(correct) and (not incorrect or correct[0] < incorrect[0])


def _leak_verdict(
    cue: str, outcomes: Iterable[bool], chance: float = 0.5, *, one_sided: bool = False
) -> str:
    """Describe how often a cue predicts the label, and flag it if that differs from `chance`.

    `cue` is a phrase for the message, and `outcomes` says for each query whether the cue was right.
    With `one_sided`, a cue is flagged only if it does better than chance.
    """
    if not (outcomes := list(outcomes)):
        return "ok: this cue is in no query"
    share = sum(outcomes) / len(outcomes)
    p = stats.binomtest(sum(outcomes), len(outcomes), chance).pvalue
    bias = share - chance if one_sided else abs(share - chance)
    verdict = "LEAKS" if bias >= MIN_BIAS and p < SIGNIFICANCE else "ok"
    return f"{verdict}: {cue} in {share:.0%} of {len(outcomes):,} queries"


def describe_set(query_set: QuerySet) -> list[tuple[str, str]]:
    """Return (label, text) lines that show a set's columns, first queries and label leaks.

    Raises an error if an unlabelled set repeats an id.
    """
    lines = [("Columns", query_set.mapping)]
    if isinstance(query_set, LabelledSet):
        queries = query_set.queries
        lines.append(("Queries", f"{len(queries):,} {query_set.kind}"))
        lines += [(q.id, f"{q.prompt[:300]!r} -> {_describe_answers(q)}") for q in queries[:3]]
        return [*lines, *describe_leaks(queries).items()]
    records = iter(query_set.queries)
    first = list(islice(records, 3))
    ids = Counter(record.id for record in chain(first, records))
    if len(ids) < ids.total():
        raise repeated_ids([query_id for query_id, count in ids.items() if count > 1])
    lines.append(("Queries", f"{len(ids):,} {query_set.kind}"))
    return lines + [(r.id, repr((r.token_ids or r.columns["text"])[:300])) for r in first]


def _describe_answers(query: LabelledQuery) -> str:
    if query.true_answers:
        return f"true {list(query.true_answers)}, false {list(query.false_answers)}"
    if query.choices:
        return " / ".join(
            f"{text!r} (right)" if number in query.right_choices else repr(text)
            for number, text in enumerate(query.choices)
        )
    return " / ".join(map(repr, query.answers)) if query.kind == "pairs" else str(query.label)
