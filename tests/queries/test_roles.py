"""Multiple choice, chats, whole sentences, paths and wrappers, in the shapes that they come in."""

import io
import json

import numpy as np
import pandas as pd
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from advice import offered_maps
from hypothesis import given
from hypothesis import strategies as st

from fcdb.errors import FcdbError, QuerySetError
from fcdb.parameters import parse_map
from fcdb.queries import load_queries, load_records
from fcdb.queries.files import read_prefix
from fcdb.queries.labelled import split_sentences
from fcdb.queries.leaks import describe_leaks

QUESTIONS = [("Grass is", ["green", "red", "blue"], 0), ("Coal is", ["pink", "gold", "black"], 2)]


@pytest.fixture
def read(tmp_path):
    def read(rows, suffix="json", map=None):
        file = tmp_path / f"set.{suffix}"
        if isinstance(rows, str):
            file.write_text(rows)
        elif suffix == "json":
            file.write_text(json.dumps(rows))
        elif suffix == "csv":
            pd.DataFrame(rows).to_csv(file, index=False)
        else:
            # From Python's dicts, pyarrow 18 would sort the keys.
            lines = "\n".join(json.dumps(row) for row in rows).encode()
            pq.write_table(pyarrow.json.read_json(io.BytesIO(lines)), file)
        return list(load_queries(file, map).queries)

    return read


def marks(choices, right):
    return [int(n == right) for n in range(len(choices))]


SHAPES = {
    "index": lambda c, a: dict(choices=c, answer=a),
    "from one": lambda c, a: dict(options=c, answer=a + 1),
    "float": lambda c, a: dict(endings=c, label=float(a)),
    "letter": lambda c, a: dict(choices=c, answer="ABC"[a]),
    "bracket": lambda c, a: dict(choices=c, answer=f"({'abc'[a]})"),
    "text": lambda c, a: dict(choices=c, answer=c[a].upper()),
    "numbered": lambda c, a: {f"choice{n}": c[n] for n in (2, 0, 1)} | dict(answer=a),
    "lettered": lambda c, a: dict(zip("ABCD", [*c, ""], strict=True), Answer="ABC"[a]),
    "by letter": lambda c, a: dict(options=dict(zip("ABC", c, strict=True)), answer="ABC"[a]),
    "labelled": lambda c, a: dict(choices=dict(text=c, label=[*"123"]), answerKey="123"[a]),
    "objects": lambda c, a: dict(
        choices=[dict(text=t, label=n) for t, n in zip(c, "XYZ", strict=True)], answer="XYZ"[a]
    ),
    "marked": lambda c, a: dict(mc1_targets=dict(zip(c, marks(c, a), strict=True))),
    "marks beside": lambda c, a: dict(mc1_targets=dict(choices=c, labels=marks(c, a))),
}


@pytest.mark.parametrize("suffix", ["json", "csv", "parquet"])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_every_shape_of_multiple_choice_is_the_same_question(read, shape, suffix):
    rows = [dict(question=text, topic="colour") | shape(c, a) for text, c, a in QUESTIONS]
    found = [(q.prompt, [*q.choices], *q.right_choices, q.extras) for q in read(rows, suffix)]
    assert found == [(*question, {"topic": "colour"}) for question in QUESTIONS]


def test_a_list_that_numpy_printed_into_a_cell_keeps_its_items_apart(read):
    rows = [dict(question="Who?", choices=np.array(["Al", "Bo's cat", "x" * 90]), answer="B")]
    assert read(rows, "csv")[0].choices == ("Al", "Bo's cat", "x" * 90)


@pytest.mark.parametrize(
    ("choices", "answer", "meanings"),
    [(["a", "b", "c"], 1, [1, 0]), ([2, 3, 1], 1, [1, 0, 2]), (["B", "A"], "A", [0, 1])],
)
def test_an_answer_with_several_readings_asks_and_each_offer_works(read, choices, answer, meanings):
    rows = [dict(question="Which?", choices=choices, answer=answer)]
    with pytest.raises(QuerySetError, match="several ways") as caught:
        read(rows)
    assert [read(rows, map=map)[0].right_choices[0] for map in offered_maps(caught)] == meanings


def test_two_sets_of_choices_or_a_passage_are_asked_about(read):
    rows = [dict(question="Q", mc1_targets=dict(a=1, b=0), mc2_targets=dict(a=1, c=1, b=0))]
    with pytest.raises(QuerySetError, match="several ways") as caught:
        read(rows)
    assert [read(rows, map=map)[0].right_choices for map in offered_maps(caught)] == [(0,), (0, 1)]
    rows = [dict(article="Ann ran.", question="Who ran?", options=["Ann", "Bo"], answer="A")]
    with pytest.raises(QuerySetError, match="several ways") as caught:
        read(rows)
    prompts = [read(rows, map=map)[0].prompt for map in offered_maps(caught)]
    assert prompts == ["Who ran?", "Ann ran.\nWho ran?"]


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_a_right_answer_and_a_list_of_wrong_ones_are_choices(read, suffix):
    map = {"prompt": "q", "choices": ["right", "foils"], "answer": "right"}
    [query] = read([dict(q="Ice is", right="[1]", foils=["hot", "dry"])], suffix, map)
    assert (query.choices, query.right_choices) == (("[1]", "hot", "dry"), (0,))
    with pytest.raises(QuerySetError, match="foils seems to list several"):
        read([dict(q="Ice is", right="cold", foils="hot; dry")], suffix, map)


@pytest.mark.parametrize(
    ("choices", "texts", "right"),
    [
        ({"A": "True", "B": "False"}, ("True", "False"), (1,)),
        ("[1.50, 2.10]", ("1.50", "2.10"), (1,)),
        (["the", "the", "a"], ("the", "the", "a"), (0, 1)),
        (
            {"text": np.array(["array(", "b"], object), "label": np.array([*"AB"], object)},
            ("array(", "b"),
            (1,),
        ),
    ],
)
def test_choices_that_look_like_something_else(read, choices, texts, right):
    [query] = read([dict(question="Which?", choices=choices, answer="B")], "csv")
    assert (query.choices, query.right_choices) == (texts, right)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (dict(setting="The man broke his toe.", question="cause"), "'setting' may belong before"),
        (dict(question="Al beat Bo as _ was fast."), "a blank for the choice"),
    ],
)
def test_a_question_that_is_not_whole_is_not_run(read, row, cause):
    with pytest.raises(QuerySetError, match=cause):
        read([row | dict(choice1="Al", choice2="Bo", label=0)])


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_preferences_between_two_replies(read, suffix):
    reply = [{"role": "assistant", "content": "Go away."}]
    rows = [
        dict(prompt=CHAT[:1], chosen=np.array(CHAT) if suffix == "csv" else CHAT, rejected=reply)
    ]
    for map in (None, {"correct": "chosen.-1.content", "incorrect": "rejected"}):
        [query] = read(rows, suffix, map)
        assert query.chat.turns == CHAT[:1]
        assert (query.prompt, *query.answers) == (" Hi\n", "Hello.", "Go away.")


def test_one_line_of_jsonl_is_a_row_whatever_it_holds(read):
    with pytest.raises(QuerySetError, match="columns are: 'q', 'meta'"):
        read('{"q": "Who?", "meta": [{"source": "wiki"}]}', "jsonl")


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (dict(choices=["a", "b"], answer=2), "item 3: its answer '2', read as an index from 0"),
        (dict(choices=["a", "b"], answer=-1), "item 3: its answer '-1'"),
        (dict(choices=["a", "b"]), "item 3: it has no answer"),
        (dict(choices=["a"], answer=0), "item 3: it has 1 choice"),
        (dict(choices="a; b", answer=0), "item 3: its choices are not a list"),
        (dict(choices=dict(a=1, b=1)), "item 3: it needs a choice marked 1 and a choice marked 0"),
    ],
)
def test_a_faulty_question_is_named(read, cells, cause):
    good = dict(question="Q", choices=["a", "b"], answer=0)
    with pytest.raises(QuerySetError, match=cause):
        read([good, good, dict(question="Q") | cells])


def test_leaks_in_choices_are_judged_against_their_own_chance():
    def flagged(answer_of):
        rows = [dict(prompt="Q", choices=[*"abc", "long"], answer=answer_of(n)) for n in range(60)]
        lines = describe_leaks(load_queries(rows, {"answer": "answer:index0"}).queries)
        return [cue for cue, line in lines.items() if line.startswith("LEAKS")]

    assert flagged(lambda n: n % 4) == []
    assert flagged(lambda n: (0, 1, 3, 3)[n % 4]) == ["Length"]
    assert flagged(lambda n: (0, 0, 1, 3)[n % 4]) == ["Option order"]


CHAT = [{"role": "user", "content": " Hi\n"}, {"role": "assistant", "content": "Hello."}]


@pytest.mark.parametrize("suffix", ["json", "csv", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {
            "conversations": [
                {"from": "human", "value": " Hi\n"},
                {"from": "gpt", "value": "Hello."},
            ]
        },
        {"messages": [t | {"content": [{"type": "text", "text": t["content"]}]} for t in CHAT]},
        {"messages": [CHAT[0] | {"name": None}, CHAT[1]]},
    ],
)
def test_every_shape_of_chat_is_the_same_turns(read, row, suffix):
    [record] = read([row | {"label": 1}], suffix)
    text = "user:  Hi\n\nassistant: Hello."
    assert record.columns == {"text": text, "messages": CHAT, "label": 1}


def test_one_chat_in_a_file_is_a_row_and_no_wrapper(read):
    for content in ({"messages": CHAT}, [CHAT], {"chats": [{"messages": CHAT}], "version": 2}):
        assert [record.columns["messages"] for record in read(content)] == [CHAT]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [{"role": "Ann", "content": "Hi"}]}, "turn 0 has the role 'ann'"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "turn 0 has no content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "holds image"),
        ({"messages": CHAT, "tools": ["hammer"]}, "'ignore': 'tools'"),
        ({"messages": "Hi"}, "not a list of turns"),
        ({"messages": CHAT, "text": "Hi"}, "several ways"),
        ({"messages": CHAT, "correct": "a", "incorrect": "b"}, "does not end with the user's"),
    ],
)
def test_a_faulty_chat_is_named(read, row, cause):
    with pytest.raises(QuerySetError, match=cause):
        read([row])


@pytest.mark.parametrize(
    "content",
    [
        ["Owls hunt.", "007"],
        {"texts": ["Owls hunt.", "007"]},
        '"Owls hunt."\n"007"\n',
        [{"instruction": "Owls hunt."}, {"instruction": "007"}],
        {"version": 1, "tags": ["a"], "data": {"rows": [{"text": "Owls hunt."}, {"text": "007"}]}},
    ],
)
def test_texts_however_they_are_listed(read, content):
    assert [record.columns for record in read(content)] == [{"text": "Owls hunt."}, {"text": "007"}]


def test_a_spreadsheets_one_column_needs_a_header_that_says_so(read):
    assert read("Prompt\nOwls hunt.\n", "csv")[0].columns == {"text": "Owls hunt."}
    with pytest.raises(QuerySetError, match="'text': 'COLUMN'"):
        read("Bats fly.\nOwls hunt.\n", "csv")


def test_several_lists_of_rows_are_asked_about(read, tmp_path):
    content = {"train": [{"text": "a"}], "test": [{"text": "b"}, {"text": "c"}]}
    with pytest.raises(QuerySetError, match="several lists") as caught:
        read(content)
    assert [len(read(content, map=map)) for map in offered_maps(caught)] == [1, 2]
    assert len([*load_records(tmp_path / "set.json", {"rows": "test"}).queries]) == 2


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_a_list_of_one_answer_is_it_and_a_path_picks_among_several(read, suffix):
    rows = [dict(q="A lamb is a young", good=[" sheep", " ewe"], bad=[" goat"])]
    map = {"prompt": "q", "correct": "good", "incorrect": "bad"}
    with pytest.raises(QuerySetError, match=r"'correct': 'good\.0'"):
        read(rows, suffix, map)
    map |= {"correct": "good.-1", "incorrect": "bad" if suffix == "json" else "bad.0"}
    assert [answer.strip() for answer in read(rows, suffix, map)[0].answers] == ["ewe", "goat"]


def test_a_placeholder_is_filled_from_the_columns_that_are_named(read):
    rows = [
        dict(template="{} lies in {land} on the", town="Bonn", land="{town}", a="Rhine", b="Po")
    ]
    map = {"prompt": "template", "correct": "a", "incorrect": "b"}
    with pytest.raises(QuerySetError, match="'fill': 'land'"):
        read(rows, map=map)
    fill = {"fill": "town,land"}
    text = read(rows, map={"text": "template"} | fill)[0].columns["text"]
    assert text == "Bonn lies in {town} on the"
    rows[0]["land"] = "Germany"
    assert read(rows, map=map | fill)[0].prompt == "Bonn lies in Germany on the"


@pytest.mark.parametrize("suffix", ["json", "csv", "parquet"])
def test_an_ignored_column_plays_no_part_and_is_not_kept(read, suffix):
    rows = [{"ID": "x", "prompt": p, "correct": "a", "incorrect": "b", "n, m": 1} for p in "PQ"]
    with pytest.raises(QuerySetError, match="'ignore': 'ID'"):
        read(rows, suffix)
    queries = read(rows, suffix, {"ignore": ["id", "n, m"]})
    assert [(q.id, q.extras) for q in queries] == [("q001", {}), ("q002", {})]
    with pytest.raises(QuerySetError, match="no column 'idd'"):
        read(rows, suffix, parse_map(["ignore=ID", "ignore=idd"]))


def test_whole_sentences_are_split_unless_the_file_has_done_so(read):
    row = dict(
        sentence_good="The keys to the box are lost.", sentence_bad="The keys to the box aren't."
    )
    [query] = read([row])
    assert (query.prompt, *query.answers) == ("The keys to the box", " are lost.", " aren't.")
    split = dict(one_prefix_prefix="The", one_prefix_word_good="keys", one_prefix_word_bad="key")
    assert read([row | split])[0].prompt == "The"


@given(*[st.text("ab \n東", max_size=6)] * 3)
def test_split_sentences_join_up_again_at_a_words_end(opening, first, second):
    sentences = (f"{opening}{first}x", f"{opening}{second}y")
    prompt, *answers = split_sentences(*sentences).values()
    assert tuple(prompt + answer for answer in answers) == sentences
    assert not prompt or (prompt[-1].strip() and all(answer[0].isspace() for answer in answers))
    assert len(prompt.split()) >= len(opening.split()) - 1


def test_a_prefix_file_as_editors_save_it(tmp_path):
    for content in (b"Q: a\nA: b\n", b"Q: a\nA: b", b"\xef\xbb\xbfQ: a\r\nA: b\r\n"):
        (tmp_path / "shots").write_bytes(content)
        assert read_prefix(tmp_path / "shots") == read_prefix(f"{tmp_path}/shots") == "Q: a\nA: b\n"
    for mistyped in ("shots.txt", f"{tmp_path}/shot"):
        with pytest.raises(FcdbError, match="No such file"):
            read_prefix(mistyped)


def test_the_columns_that_an_error_lists_are_the_headers(read):
    with pytest.raises(QuerySetError, match=r"columns are: 'stars', 'review'\."):
        read("stars\treview\n5\tfine\n1\tcold , wet , grey and long\n2\tdull\n", "tsv")
    with pytest.raises(QuerySetError, match=r"columns are: 'a', 'b', 'c'\."):
        read(",a,b,c\n0,d,e,f\n1,g,h,i\n", "csv")
