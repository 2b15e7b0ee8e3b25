"""Reading query sets as people save them."""

import csv
import datetime
import json
import random

import openpyxl
import pandas as pd
import pytest
from advice import offered_maps
from hypothesis import given
from hypothesis import strategies as st

from fcdb.errors import QuerySetError
from fcdb.queries import LabelledQuery, builtin_queries, formats, load_queries
from fcdb.queries.leaks import describe_leaks

CLEAN = (
    "id,prompt,correct,incorrect,category,deep_keywords,year,code\n"
    '007,"Is $5,000 ""safe""?",None,NA,deep,"safe; $5,000",1999,007\n'
    "b,Café prices are,1.50,yes,,,2001,12\n"
)
EXPECTED = [
    LabelledQuery(
        "007",
        'Is $5,000 "safe"?',
        "None",
        "NA",
        category="deep",
        deep_keywords=("safe", "$5,000"),
        extras={"year": 1999, "code": "007"},
    ),
    LabelledQuery("b", "Café prices are", "1.50", "yes", extras={"year": 2001, "code": "12"}),
]
CLEAN_JSONL = (
    '{"id": "007", "prompt": "Is $5,000 \\"safe\\"?", "correct": "None", "incorrect": "NA", '
    '"category": "deep", "deep_keywords": ["safe", "$5,000"], "year": 1999, "code": "007"}\n'
    '{"id": "b", "prompt": "Café prices are", "correct": 1.50, "incorrect": "yes", '
    '"domain": null, "year": 2001, "code": "12"}\n'
)


@pytest.fixture
def read(tmp_path):
    def read(content, name="set.csv", map=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_queries(tmp_path / name, map).queries

    return read


def separated_by(separator):
    quote = lambda cell: '"' + cell.replace('"', '""') + '"'  # noqa: E731
    return "".join(separator.join(map(quote, row)) + "\n" for row in csv.reader(CLEAN.splitlines()))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,,,,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.rstrip(),
        "My queries,,,\n\n" + CLEAN,
        CLEAN.replace("prompt,correct", " Prompt ,CORRECT").replace("deep_k", "Deep K"),
        CLEAN.replace(",yes,", ", yes ,").replace(" are,", " are ,").replace(",deep,", ",Deep,"),
        CLEAN.replace(" ", "\xa0").replace("yes,", "\u200byes\u202f,"),
        CLEAN.replace("prices ", "pri\xadces\u2009").replace("prompt", "\u200bprompt"),
        CLEAN.replace("yes,", "yes\0,"),
        separated_by(";"),
        separated_by("\t"),
    ],
)
def test_csv_files_as_people_save_them(read, content):
    assert read(content) == EXPECTED


@pytest.mark.parametrize(
    "content", [CLEAN_JSONL, "\ufeff" + CLEAN_JSONL.replace("\n", "\r\n\r\n"), CLEAN_JSONL.rstrip()]
)
def test_jsonl_files_keep_numbers_as_written(read, content):
    assert read(content, "set.JSONL") == EXPECTED


def test_a_dataframe_and_the_csv_that_pandas_makes_of_it(read):
    rows = [json.loads(line) for line in CLEAN_JSONL.replace("1.50", '"1.50"').splitlines()]
    assert load_queries(rows).queries == EXPECTED
    assert load_queries(pd.DataFrame(rows)).queries == EXPECTED
    assert read(pd.DataFrame(rows).to_csv(index=False)) == EXPECTED


def test_ids_default_to_row_numbers_that_survive_growth():
    rows = [dict(prompt="p", correct="a", incorrect="b")] * 1200
    ids = [query.id for query in load_queries(rows).queries]
    assert (ids[0], ids[16], ids[-1]) == ("q001", "q017", "q1200")


def test_faults_are_reported_together_with_their_lines(read):
    content = (
        'title\nid,prompt,correct,incorrect\na,"two\nlines",x,y\nb,p,,y\nc,p,x,x\na,p,x,y\n'
        "d,Hello, there,x,\ne,p,x\n"
    )
    with pytest.raises(QuerySetError) as caught:
        read(content)
    assert str(caught.value).splitlines()[1:-1] == [
        "  line 5: correct is empty",
        "  line 6: correct and incorrect are both 'x'",
        "  line 7: its id 'a' is also the id of line 3",
        *(
            f"  line {line}: it has {n} cells, but the header has 4; give every column a cell, "
            "and quote text that holds the separator"
            for line, n in ((8, 5), (9, 3))
        ),
    ]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "holds no queries"),
        ("[]", "a.json", "holds no queries"),
        ("prompt,correct,incorrect\n", "a.csv", "holds no queries"),
        ("question,correct,wrong\nq,a,b\n", "a.csv", "prompt, incorrect. Its .* 'question'"),
        ('prompt,correct,incorrect\n"q,a,b\nr,a,b\n', "a.csv", "line 2: .*close its quotes"),
        ("prompt,correct,incorrect,Correct\nq,a,b,c\n", "a.csv", "two columns for 'correct'"),
        (CLEAN + CLEAN, "a.csv", "line 4: it repeats the header"),
        (CLEAN.encode("cp1252"), "a.csv", "Save it as UTF-8"),
        (CLEAN.encode("utf-16"), "a.csv", "Save it as UTF-8"),
        (CLEAN, "a.xlsx", "not an Excel workbook"),
        (CLEAN, "a.parquet", "not a Parquet file"),
        pytest.param("[" * 100_000, "a.json", "not valid JSON", id="nested"),
        ("statement,label\ns,2\n", "a.csv", "line 2: its label '2' is not 1 or 0"),
        ('prompt\tcorrect\tincorrect\n"To be\ta\tb\nIt is 12"\tc\td\n', "a.tsv", "open quote"),
        ("prompt,correct,incorrect,\nHere, it is,a,b\n", "a.csv", "beyond the header's last name"),
        ("Title, v2\nSentence,Right,Wrong\ns,a,b\n", "a.csv", "columns are: 'Sentence'"),
        (CLEAN, "a.docx", r"not a \.csv"),
        (CLEAN_JSONL + '{"prompt": \n', "a.jsonl", "line 3: it is not valid JSON"),
        (CLEAN_JSONL + "[1]\n", "a.jsonl", "line 3: it is a list"),
        (CLEAN_JSONL.replace('"yes"', "true"), "a.jsonl", "line 2: incorrect is a bool"),
        (CLEAN_JSONL.replace('"yes"', '["a", "b"]'), "a.jsonl", "is a list.*one text"),
        (CLEAN_JSONL.replace('"yes"', '{"a": 1}'), "a.jsonl", "is a dict.*one text"),
        (CLEAN_JSONL.replace("yes", "\\ud800"), "a.jsonl", "line 2: .*surrogate"),
        pytest.param(CLEAN.replace("Café", "x" * 200_000), "a.csv", "100,000 char", id="long-csv"),
        pytest.param(CLEAN_JSONL.replace("Café", "x" * 200_000), "a.jsonl", "too long", id="long"),
    ],
)
def test_bad_files_get_a_message_that_names_the_cause(read, content, name, message):
    with pytest.raises(QuerySetError, match=message):
        read(content, name)


def test_a_missing_file(tmp_path):
    with pytest.raises(QuerySetError, match="No such file"):
        load_queries(tmp_path / "absent.csv")


CHARACTERS = st.characters(
    codec="utf-8", exclude_categories=["Zs", "Cf"], exclude_characters="\r\0"
)
TEXT = st.text(CHARACTERS | st.just(" ")).map(lambda s: f"x{s}x")


@pytest.mark.slow
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4))
def test_any_text_survives_both_formats(tmp_path_factory, pairs):
    rows = [dict(prompt=prompt, correct=answer, incorrect="y") for prompt, answer in pairs]
    folder = tmp_path_factory.mktemp("text")
    pd.DataFrame(rows).to_csv(folder / "a.csv", index=False)
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    (folder / "a.jsonl").write_text("\n".join(lines), encoding="utf-8")
    for name in ("a.csv", "a.jsonl"):
        queries = load_queries(folder / name, {"correct": "correct:text"}).queries
        assert [(q.prompt, q.correct) for q in queries] == pairs


ROWS = [json.loads(line) for line in CLEAN_JSONL.replace("1.50", '"1.50"').splitlines()]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS),
        json.dumps({"data": ROWS}, indent=2).replace("\n", "\r\n"),
        "\n".join(json.dumps(row, indent=1) for row in ROWS),
        CLEAN_JSONL,
    ],
    ids=["array", "wrapped", "indented", "lines"],
)
def test_json_in_any_arrangement(read, content):
    assert read(content, "set.json") == EXPECTED


def test_parquet_and_any_iterable_of_rows(read):
    assert read(pd.DataFrame(ROWS).to_parquet(), "set.parquet") == EXPECTED
    assert load_queries(iter(ROWS)).queries == EXPECTED
    with pytest.raises(ValueError, match=r"one split of a dataset"):
        load_queries({"train": ROWS})


@pytest.fixture
def workbook():
    book = openpyxl.Workbook()
    book.active.append(["Notes, not queries"])
    sheet = book.create_sheet("facts")
    for row in (["My facts"], [], *csv.reader(CLEAN.splitlines())):
        sheet.append(row)
    return book


def test_a_workbook_is_read_as_excel_shows_it(workbook, tmp_path):
    sheet = workbook["facts"]
    for place, value, form in (("A4", 7, "000"), ("C5", 1.5, "0.00"), ("G4", 1999, "General")):
        sheet[place], sheet[place].number_format = value, form
    workbook.save(tmp_path / "a.xlsx")
    assert load_queries(tmp_path / "a.xlsx").queries == EXPECTED


def test_white_space_is_tidied_in_spreadsheets_and_kept_elsewhere(read, tmp_path):
    row = dict(id=" a ", prompt=" Who\xa0is\u200b it? ", correct=" mi\u200cra", incorrect="b\n")
    frame, texts = pd.DataFrame([row]), lambda q: (q.id, q.prompt, *q.answers)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    for [query] in (read(frame.to_csv(index=False)), load_queries(tmp_path / "a.xlsx").queries):
        assert texts(query) == ("a", "Who is it?", "mi\u200cra", "b")
    exact = (read(json.dumps(row), "a.jsonl"), read(frame.to_parquet(), "a.parquet"))
    for [query] in (*exact, load_queries([row]).queries):
        assert texts(query) == ("a", row["prompt"], row["correct"], row["incorrect"])


def test_a_workbooks_dates_and_second_sheets_are_refused(workbook, tmp_path):
    workbook["facts"]["C5"] = datetime.date(2024, 3, 1)
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(QuerySetError, match=r"row 5: correct is the date.*make the cell Text"):
        load_queries(tmp_path / "a.xlsx")
    workbook.copy_worksheet(workbook["facts"])
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(QuerySetError, match="several sheets: facts, facts Copy"):
        load_queries(tmp_path / "a.xlsx")


def test_a_file_past_the_limit_is_refused_unread(read, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 50)
    with pytest.raises(QuerySetError, match="too large"):
        read(b"\xff" * 51)


def test_map_names_columns_and_keeps_the_displaced_one(read):
    content = "Title\nprompt;The Question;Right;incorrect;City\nold;Is it {}?;yes;no;Oslo\n"
    [query] = read(content, map={"prompt": "the question", "correct": "Right", "group": "City"})
    assert query == LabelledQuery(
        "q001", "Is it {}?", "yes", "no", extras={"prompt": "old"}, group="Oslo"
    )
    with pytest.raises(QuerySetError, match=r"no column 'Rite'.*'Right'"):
        read(content, map={"correct": "Rite"})
    with pytest.raises(QuerySetError, match="'correct': 'COLUMN'"):
        read(content)


def test_two_candidates_are_never_guessed_between(read):
    content = "prompt,ground_truth,target_true,target_new,subject\n{} is,a,b,c,Oslo\n"
    with pytest.raises(QuerySetError, match="several ways") as caught:
        read(content)
    maps = offered_maps(caught)
    assert [read(content, map=map)[0].correct for map in maps] == ["a", "b"]
    assert read(content, map=maps[1])[0].prompt == "Oslo is"


def test_two_candidate_prompts_are_never_guessed_between(read):
    row = dict(case_id=7, prompt="Say b. It is", target_true="a", target_new="b")
    assert read(json.dumps(row | {"rephrase_prompt": "Is"}), "a.json")[0].prompt == row["prompt"]
    content = json.dumps(row | {"base_prompt": "It is"})
    with pytest.raises(QuerySetError, match="several ways") as caught:
        read(content, "a.json")
    maps = [*offered_maps(caught), {"prompt": "base_prompt"}]
    chosen = [read(content, "a.json", map)[0] for map in maps]
    assert [(q.id, q.prompt) for q in chosen] == [("7", row["prompt"]), *[("7", "It is")] * 2]


def test_labels_as_people_write_them(read):
    labels = ["1", "0", "TRUE", "false", "Yes", "no", "1.0"]
    queries = read("Statement,Label\n" + "".join(f"s,{label}\n" for label in labels))
    assert [query.label for query in queries] == [True, False, True, False, True, False, True]


@pytest.mark.parametrize("name", ["set.csv", "set.jsonl"])
def test_the_exported_set_reads_back_and_overwrites_nothing(cli, tmp_path, name):
    assert cli("queries", "export", tmp_path / name)[0] == 0
    assert load_queries(tmp_path / name).queries == builtin_queries()
    assert cli("queries", "export", tmp_path / name)[0] == 1


def test_each_leak_is_flagged_only_where_it_is_planted():
    def flagged(make):
        lines = describe_leaks([LabelledQuery(str(n), *make(n)) for n in range(40)])
        return [cue for cue, line in lines.items() if line.startswith("LEAKS")]

    assert flagged(lambda n: ("?", "aye", "nay")) == ["Answer word"]
    assert flagged(lambda n: ("?", f"long{n}", f"s{n}")) == ["Length"]
    assert flagged(lambda n: (f"a{n} or b{n}?", f"a{n}", f"b{n}")) == ["Option order"]
    assert not any(line.startswith("LEAKS") for line in describe_leaks(builtin_queries()).values())


@pytest.mark.parametrize(("bias", "allowed"), [(0, range(5)), (0.8, range(18, 21))])
def test_random_answer_words_are_seldom_taken_for_a_leak(bias, allowed):
    rng = random.Random(0)

    def is_flagged():
        pairs = [rng.sample([f"w{n:02}" for n in range(50)], 2) for _ in range(200)]
        pairs = [sorted(pair) if rng.random() < bias else pair for pair in pairs]
        lines = describe_leaks([LabelledQuery(str(n), "?", *p) for n, p in enumerate(pairs)])
        return lines["Answer word"].startswith("LEAKS")

    assert sum(is_flagged() for _ in range(20)) in allowed


def test_check_shows_the_mapping_the_tokens_and_the_splits(cli, tmp_path, llama_folder):
    (tmp_path / "a.csv").write_text("Q,correct,incorrect\nIt is,the,Quito\n")
    code, out, _ = cli(
        "queries", "check", tmp_path / "a.csv", "--map", "prompt=Q", "--model", llama_folder
    )
    assert code == 0 and "prompt=Q" in out and "<s>|" in out
    assert out.splitlines()[-1].replace("|", "").endswith("1 of 2, such as Quito")
