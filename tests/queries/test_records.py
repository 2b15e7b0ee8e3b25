"""Plain texts and general rows: which sources give them, and what their records hold."""

import json
from dataclasses import replace
from itertools import count, islice

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from fcdb.errors import QuerySetError, UsageError
from fcdb.queries import Record, load_queries, load_records
from fcdb.queries.streams import N_OPENING_ROWS

TEXTS = ['Café, "au lait"; hot', "None", "007"]
ROWS = [
    {"id": "a", "text": TEXTS[0], "label": 1, "day": "2024-03-01T10:00:00", "score": 1.1},
    {"id": "007", "text": TEXTS[1], "label": 0, "day": "2024-03-02T10:00:00", "score": None},
    {"id": "c", "text": TEXTS[2], "label": 2, "day": "2024-03-03T10:00:00", "score": 2.5},
]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = pd.DataFrame(ROWS).to_csv(index=False)
PLAIN = [Record(f"q00{n}", {"text": text}) for n, text in enumerate(TEXTS, 1)]


def texts(source, map=None):
    query_set = load_queries(source, map)
    assert query_set.kind == "texts"
    return list(query_set.queries)


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        with pa.output_stream(tmp_path / name) as file:  # It compresses as the suffix says.
            file.write(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("collect", [list, tuple, iter, pd.Series, np.array])
def test_strings_in_any_collection(collect):
    records = texts(collect(TEXTS))
    assert records == PLAIN
    assert {type(record.columns["text"]) for record in records} == {str}


@pytest.mark.parametrize("name", ["a.txt", "a.TXT", "a.txt.gz"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \t\n\n", "\n\ufeff"])
def test_a_txt_file_has_one_text_a_line(save, name, newline):
    assert texts(save(name, "\ufeff" + newline.join(TEXTS))) == PLAIN


def test_only_line_endings_are_taken_from_a_txt_file(save):
    text = " one\u2028text\x0c\x85 still\xa0"
    assert texts(save("a.txt", f"{text}\r\n")) == [Record("q001", {"text": text})]


FILES = {
    "a.csv": CSV,
    "titled.csv": "My corpus\n\n" + CSV.replace("text", " Text "),
    "a.tsv": pd.DataFrame(ROWS).to_csv(index=False, sep="\t"),
    "semicolons.csv": pd.DataFrame(ROWS).to_csv(index=False, sep=";"),
    "a.json": json.dumps(ROWS),
    "wrapped.jsonl": json.dumps({"data": ROWS}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "a.jsonl": JSONL,
    "windows.ndjson": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "a.jsonl.gz": JSONL,
    "a.json.zst": JSONL,
    "a.parquet": pd.DataFrame(ROWS).astype({"score": "float32"}).to_parquet(),
}


@pytest.mark.parametrize("name", [*FILES, "a.xlsx", "rows", "frame"])
def test_every_table_gives_the_same_texts_and_records(save, tmp_path, name):
    if name == "a.xlsx":
        pd.DataFrame(ROWS).to_excel(source := tmp_path / name, index=False)
    elif name in FILES:
        source = save(name, FILES[name])
    else:
        source = ROWS if name == "rows" else pd.DataFrame(ROWS)
    records = texts(source)
    assert records == [Record(r["id"], {k: v for k, v in r.items() if k != "id"}) for r in ROWS]
    assert list(map(type, records[0].columns.values())) == [str, int, str, float]
    general = load_records(source)
    assert general.kind == "records"
    lowered = [(r.id, {k.lower(): v for k, v in r.columns.items()}) for r in general.queries]
    assert lowered == [(row["id"], row) for row in ROWS]


def test_empty_texts_are_passed_on_and_keep_their_numbers():
    blanks = [None, "", " \n", float("nan"), pd.NA]
    assert [r.columns["text"] for r in texts([*blanks, " a\n"])] == [""] * 5 + [" a\n"]
    rows = [{"text": None}, {"other": 1}, {"text": "a", "query_id": ""}, {"query_id": 9}]
    assert [(r.id, r.columns["text"]) for r in texts(rows)] == [
        ("q001", ""),
        ("q002", ""),
        ("q003", "a"),
        ("9", ""),
    ]


def test_json_values_stay_as_written_and_columns_may_come_late(save):
    last = '{"id": 1.50, "text": 1.50, "meta": {"tags": [1, 2.5, NaN], "ok": true}}\n'
    record = texts(save("a.jsonl", '{"text": "a"}\n' * 100 + last))[-1]
    assert record == Record("1.50", {"text": "1.50", "meta": {"tags": [1, 2.5, None], "ok": True}})


def test_numpy_values_become_python_ones():
    [record] = texts([{"text": "a", "id": np.int64(4), "n": np.int32(2), "v": np.arange(2)}])
    assert json.dumps([record.id, record.columns]) == '["4", {"text": "a", "n": 2, "v": [0, 1]}]'


def test_a_mapped_text_displaces_the_rows_own():
    row = {"Body": "b", "text": "t", "key": 5, "doc": {"body": "nested"}}
    query_set = load_queries([row], {"text": "body", "id": "key"})
    assert query_set.mapping == "plain texts: text=body, id=key"
    assert list(query_set.queries) == [
        Record("5", {"text": "b", "user_text": "t", "doc": row["doc"]})
    ]
    [record] = texts([row | {"user_text": "u"}], {"text": "doc.body"})
    assert [record.columns[f"{'user_' * n}text"] for n in range(3)] == ["nested", "u", "t"]


def test_maps_that_cannot_be_used():
    with pytest.raises(UsageError, match="cannot have both text and label"):
        load_queries(ROWS, {"text": "text", "label": "label"})
    with pytest.raises(UsageError, match="only id, ignore, rows, verbatim, decimal can"):
        load_records(ROWS, {"text": "day"})
    for load, map in ((load_queries, {"text": "body"}), (load_records, {"id": "body"})):
        with pytest.raises(QuerySetError, match=r"no column 'body'.*'day'"):
            load(ROWS, map)
    with pytest.raises(QuerySetError, match=r"map={'text': 'COLUMN'}"):
        load_queries([{"body": "a", "day": 1}])


def test_a_labelled_layout_wins_over_a_text_column(save):
    pairs = load_queries(save("a.csv", "text\nprompt,correct,incorrect,text\np,a,b,t\n"))
    assert (pairs.kind, pairs.queries[0].extras) == ("pairs", {"text": "t"})
    assert replace(pairs, queries=[replace(pairs.queries[0], response="a")]).kind == "generated"
    assert load_queries([{"text": "t", "label": 1}], {"statement": "text"}).kind == "statements"


@pytest.mark.parametrize(
    "header", ["prompt,correct,text", "promt,corect,text", "statement,lable,text"]
)
def test_a_mistyped_labelled_set_is_not_taken_for_texts(save, header):
    path = save("a.csv", f"{header}\np,a,b\n")
    with pytest.raises(QuerySetError, match=r"(?s)'incorrect': 'COLUMN'.*'text': 'text'"):
        load_queries(path)
    assert texts(path, {"text": "text"})[0].columns["text"] == "b"


def test_a_row_that_holds_the_word_text_is_not_taken_for_the_header(save):
    path = save("a.csv", "kind,body\nimage,a\ntext,b\ncode,c\n")
    with pytest.raises(QuerySetError, match="two lines that could be its header: 'kind'"):
        load_queries(path)
    assert [r.columns["text"] for r in texts(path, {"text": "body"})] == ["a", "b", "c"]


def test_a_spreadsheet_of_one_column(save):
    assert texts(save("a.tsv", "text\na, b; c\n")) == [Record("q001", {"text": "a, b; c"})]
    assert [r.columns for r in texts(save("a.csv", "text\n1\n2\n"))] == [
        {"text": "1"},
        {"text": "2"},
    ]
    with pytest.raises(QuerySetError, match="line 3: it has 2 cells"):
        load_queries(save("a.csv", "text\na\nb, c\n"))


@pytest.mark.parametrize("separator", ",;\t")
def test_records_need_no_known_column(save, separator):
    path = save("a.csv", "\n,\ncity,rank\nOslo,1\nRome,2\n".replace(",", separator))
    rows = [{"city": "Oslo", "rank": 1}, {"city": "Rome", "rank": 2}]
    assert list(load_records(path).queries) == [Record("q001", rows[0]), Record("q002", rows[1])]
    assert [r.id for r in load_records(path, {"id": "city"}).queries] == ["Oslo", "Rome"]


@pytest.mark.parametrize("title", ["Cities", "Cities,,", "Place,,Rank", "sep=,"])
def test_a_title_above_unknown_columns_is_named_as_the_cause(save, title):
    path = save("a.csv", f"{title}\ncity,country,rank\nOslo,Norway,1\n")
    with pytest.raises(QuerySetError, match="lines above the header"):
        load_records(path)
    assert [record.id for record in load_records(path, {"id": "city"}).queries] == ["Oslo"]


def test_a_workbooks_notes_are_passed_over_and_its_dates_are_not_texts(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "on", "this"])
    sheet = book.create_sheet("corpus")
    for row in (["text", "n"], ["a", 1]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert texts(tmp_path / "a.xlsx") == [Record("q001", {"text": "a", "n": 1})]
    sheet.append([pd.Timestamp("2024-03-01"), 2])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(QuerySetError, match="row 3: text is the date"):
        load_queries(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.txt", "{}\r\n"), ("a.csv", "text\n{}\n"), ("a.jsonl", '{{"text": "{}"}}')],
)
def test_a_text_may_have_ten_million_characters(save, name, form):
    [record] = texts(save(name, form.format("x" * 10**7)))
    assert len(record.columns["text"]) == 10**7
    with pytest.raises(QuerySetError, match=r"line \d: .*10,000,000 characters"):
        load_queries(save(name, form.format("x" * (10**7 + 1))))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": ', "it is not valid JSON"),
        (b"[1]", "it is a list"),
        (b'{"text": ["a"]}', "text is a list"),
        (b'{"text": "caf\xe9"}', "it is not UTF-8"),
        (b'{"text": "a", "note": "\\ud800"}', "note holds half of a Unicode surrogate"),
        (b'{"text": "a", "Text": "b"}', "it has two columns for 'text'"),
        (b'{"text": "a", "meta": {"n": 1, "n": 2}}', "it has two columns for 'n'"),
        pytest.param(b'{"n": ' + b"9" * 5000 + b"}", "n has too many digits", id="digits"),
        pytest.param(b"[" * 100_000, "it is nested too deeply", id="nested"),
    ],
)
def test_a_fault_names_its_line_at_once_or_when_it_is_reached(save, line, message):
    good = b'{"text": "a"}\n'
    with pytest.raises(QuerySetError, match=rf"(?s)a\.jsonl.*line 1: {message}"):
        load_queries(save("a.jsonl", line + b"\n" + good * 100))
    records = iter(load_queries(save("a.jsonl", good * 100 + b"\n" + line + b"\n" + good)).queries)
    assert len(list(islice(records, 100))) == 100
    with pytest.raises(QuerySetError, match=rf"(?s)a\.jsonl.*line 102: {message}"):
        next(records)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "holds no queries"),
        ("a.csv", "text\n", "holds no queries"),
        ("a.txt", "café".encode("cp1252"), "line 1: it is not UTF-8"),
        ("a.txt", "a\nb\n".encode("utf-16"), "line 1: it is not UTF-8"),
        ("a.jsonl.gz", JSONL, "may be damaged"),
        ("a.jsonl.zst", JSONL, "may be damaged"),
        ("a.parquet", JSONL, "not a Parquet file"),
    ],
)
@pytest.mark.parametrize("load", [load_queries, load_records])
def test_unusable_files(tmp_path, load, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(QuerySetError, match=message):
        load(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst"])
def test_a_compressed_file_that_was_cut_short_is_not_taken_for_whole(save, name):
    path = save(name, "".join(json.dumps({"text": str(n**3)}) + "\n" for n in range(50_000)))
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(QuerySetError, match="may be damaged"):
        texts(path)


def test_objects_that_are_not_rows():
    for source, message in (({"a", "b"}, "Sort it"), (7, "of type int")):
        with pytest.raises(UsageError, match=message):
            load_queries(source)
    with pytest.raises(QuerySetError, match="row 2: text is a list"):
        load_queries(["a", ["b"]])


@pytest.mark.parametrize("load", [load_queries, load_records])
def test_an_endless_generator_is_read_lazily_and_once(load):
    numbers = count()
    query_set = load(f"text {n}" for n in numbers)
    records = list(islice(query_set.queries, 1000))
    assert records[-1] == Record("q1000", {"text": "text 999"})
    assert next(numbers) == 1000
    with pytest.raises(UsageError, match="read already"):
        iter(query_set.queries)


def test_unknown_columns_are_reported_from_the_opening_rows():
    numbers = count()
    with pytest.raises(QuerySetError, match="'body'"):
        load_queries({"n": 1, "body": n} for n in numbers)
    assert next(numbers) == N_OPENING_ROWS
