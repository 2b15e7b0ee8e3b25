"""Columns of ids, indices, lists or templates are not forced as text, and ordinary ones are."""

import pandas as pd
import pytest
from advice import offered_maps

from fcdb.errors import QuerySetError
from fcdb.queries import load_queries

ROLES = ("prompt", "correct", "incorrect")
SIDES = "How many sides has a square?"


def read(tmp_path, suffix, rows, map):
    frame, file = pd.DataFrame(rows), tmp_path / f"set.{suffix}"
    frame.to_csv(file, index=False) if suffix == "csv" else frame.to_json(file, orient="records")
    return load_queries(file, map).queries


def first_columns(rows):
    return dict(zip(ROLES, rows[0], strict=False))


MISREAD = {
    "ids": ("token ids", [dict(text="It is", right_idx=318, wrong_idx=389)]),
    "listed ids": ("token ids", [dict(text="It is", rightTokens="[318, 9]", wrong="b")]),
    "prompt ids": ("token ids", [dict(input_ids="464 3797", right="a", wrong="b")]),
    "index": ("indices", [dict(q=SIDES, answer=1, choice0="Three", choice1="Four")]),
    "letter": ("indices", [dict(q=SIDES, answer="B", A="Three", B="Four", C="Five")]),
    "both indices": ("indices", [dict(q=SIDES, key=1, foil=0, choices=["Three", "Four"])]),
    "numeric choices": ("indices", [dict(q=SIDES, key=1, foil=0, choices=[3, 4])]),
    "template": ("placeholder", [dict(template="The home of {} is", a="Oslo", b="Rome")]),
    "subject": ("placeholder", [dict(q="Is {} red?", a="Yes", b="No", subject="Mars")]),
    "every row": ("placeholder", [dict(q=f"The {x} of {{}} is", a="c", b="d") for x in "ef"]),
    "named": ("placeholder", [dict(q="{city} is in", a="Peru", b="Chad", city="Lima")]),
    "cloze": ("placeholder", [dict(q="[X] was born in [Y].", a="Oslo", b="Rome")]),
    "mask": ("placeholder", [dict(q="Ibsen was born in [MASK].", a="Skien", b="Rome")]),
    "numbered": ("placeholder", [dict(q="{0} was born in", a="Oslo", b="Rome")]),
    "unnamed ids": ("token ids", [dict(q="It is", a="[3290, 13]", b="c")]),
    "plural": ("several", [dict(q="Why?", answers="It is wet there.; It rains.", foil="No.")]),
    "quoted": ("several", [dict(prompt="It is in", correct="['UK', 'Britain']", incorrect="US")]),
    "one row": ("several", [dict(q="It is", a=a, b="c") for a in ("red", "grey|gray")]),
}
ORDINARY = {
    "a list as the answer": [dict(q="sorted([300, 100]) gives", a="[100, 300]", b="[300, 100]")],
    "an index in code": [dict(q="The value of table[X] is", a="one", b="two")],
    "years": [dict(prompt="From 1841 to 18", correct=47, incorrect=33)],
    "words": [dict(text="It", right_token="is", wrong_token="are")],
    "numbers among choices": [dict(q=SIDES, key=4, foil=3, choices=[3, 4, 5])],
    "lettered prompt": [dict(q="A. Three B. Four", key="B", foil="A", choices=["Three", "Four"])],
    "operands": [dict(prompt="2 + 3 =", correct=5, incorrect=6, a=2, b=3)],
    "code": [dict(q=f"{x} = {{}}\ntype({x}) is", a="dict", b="set", subject="cs") for x in "xy"],
    "braces in prose": [dict(q=q, a="dict", b="set") for q in ("In Python, {} is a", "A", "B")],
    "code's list": [dict(q="sorted('ba') gives", a="['a', 'b']", b="['b', 'a']")],
    "sentences": [dict(q="Why?", a="It is not so; the sea is salty.", b="Paris, Texas")],
    "plural, one each": [dict(q="It is", answers="1,000", wrong_answers="New York")],
}


@pytest.mark.parametrize("suffix", ["csv", "json"])
@pytest.mark.parametrize(("cause", "rows"), MISREAD.values(), ids=MISREAD)
def test_it_stops_with_the_cause_and_a_way_through(tmp_path, suffix, cause, rows):
    map = first_columns(rows)
    with pytest.raises(QuerySetError, match=cause) as caught:
        read(tmp_path, suffix, rows, map)
    advised = offered_maps(caught)[-1]
    query = read(tmp_path, suffix, rows, map | advised)[-1]
    assert [query.prompt, *query.answers] == [str(rows[-1][name]) for name in map.values()]


@pytest.mark.parametrize("suffix", ["csv", "json"])
@pytest.mark.parametrize("rows", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_numbers_code_and_sentences_pass(tmp_path, suffix, rows):
    map = first_columns(rows)
    query = read(tmp_path, suffix, rows, map)[0]
    assert [query.prompt, *query.answers] == [str(rows[0][name]) for name in map.values()]


def test_the_index_of_a_choice_is_not_a_label():
    rows = [dict(goal=SIDES, sol1="Three", sol2="Four", label=1)]
    with pytest.raises(QuerySetError, match="indices of choices"):
        load_queries(rows, {"statement": "goal"})
    assert load_queries(rows, {"statement": "goal", "label": "label:text"}).queries[0].label


def test_a_row_that_lacks_its_subject_is_not_run_with_braces():
    row = dict(prompt="The home of {} is", target_true="a", target_new="b")
    with pytest.raises(QuerySetError, match=r"row 4: subject is empty"):
        load_queries([row | {"subject": "Al"}] * 3 + [row])
