"""Corpora of many files, and Hugging Face datasets."""

import gzip
import json
import shlex
from itertools import count, islice

import datasets
import pandas as pd
import pytest

from fcdb.errors import QuerySetError, UsageError
from fcdb.queries import Record, formats, load_queries, load_records, streams

PAIR = {"prompt": "p", "correct": "a", "incorrect": "b"}


def jsonl(*rows):
    return "".join(json.dumps({"text": r} if isinstance(r, str) else r) + "\n" for r in rows)


def parquet(*texts, **options):
    return pd.DataFrame({"text": list(texts)}).to_parquet(**options)


def ids_and_texts(source):
    return [(record.id, record.columns["text"]) for record in load_queries(source).queries]


@pytest.fixture
def folder(tmp_path):
    def folder(files):
        for name, content in files.items():
            (path := tmp_path / "web.v2" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "web.v2"

    return folder


def test_a_folder_is_read_in_sorted_order_without_its_sidecars(folder):
    sidecars = ["README.md", "LICENSE.txt", "dataset_info.json", "._b.jsonl", ".cache/a.jsonl"]
    corpus = folder(
        {
            "c.json.gz": gzip.compress(jsonl("four", "five").encode()),
            "b/x.ndjson": jsonl("three"),
            "a.jsonl": jsonl("one", "two"),
            "0-empty.jsonl": "",
            "d-empty.jsonl": "",
        }
        | dict.fromkeys(sidecars, jsonl("sidecar"))
    )
    (corpus / "link").symlink_to(corpus / "b")
    words = ["one", "two", "three", "four", "five"]
    assert ids_and_texts(corpus) == [(f"q00{n}", word) for n, word in enumerate(words, 1)]
    assert [load_records(path).stem for path in (corpus, corpus / "c.json.gz")] == ["web.v2", "c"]


def test_a_glob_chooses_files_and_an_existing_path_wins(folder, monkeypatch):
    corpus = folder({f"{name}.parquet": parquet(name) for name in ("a", "b", "[a]", "sub/c")})
    assert ids_and_texts(corpus / "[ab].parquet") == [("q001", "a"), ("q002", "b")]
    assert ids_and_texts(corpus / "[a].parquet") == [("q001", "[a]")]
    assert ids_and_texts(corpus / "**" / "c.*") == [("q001", "sub/c")]
    monkeypatch.chdir(corpus)
    assert [load_queries(path).stem for path in ("*.parquet", "sub/*", ".")] == [
        "web.v2",
        "sub",
        "web.v2",
    ]
    with pytest.raises(QuerySetError, match="matches no"):
        load_queries("*.jsonl")


def test_mixed_formats_are_refused_with_globs_that_work(folder):
    corpus = folder({"a.jsonl": jsonl("j"), "x/a.parquet": parquet("p"), "a.csv": "text\nc\n"})
    for source in (corpus, corpus / "**" / "a.*"):
        with pytest.raises(QuerySetError, match="mixes formats") as caught:
            load_queries(source)
        globs = [shlex.split(line)[0].rstrip(",") for line in str(caught.value).splitlines()[1:]]
        assert [ids_and_texts(glob) for glob in globs] == [[("q001", text)] for text in "cjp"]


def test_a_folder_of_txt_files_is_ambiguous(folder):
    corpus = folder({"a.txt": "one\ntwo", "b.txt": "three", "README.txt": "Notes"})
    with pytest.raises(QuerySetError, match=r"a line or a whole file.*\*\*/\*\.txt"):
        load_queries(corpus)
    assert [text for _, text in ids_and_texts(corpus / "**/*.txt")] == ["one", "two", "three"]


@pytest.mark.parametrize("name", ["README.md", "a.csv"])
def test_a_folder_with_no_corpus(folder, name):
    with pytest.raises(QuerySetError, match="holds no JSONL or Parquet file"):
        load_queries(folder({name: "text\na\n"}))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": jsonl("a"), "b.jsonl": jsonl({"body": "b"})}, "has no column 'text'"),
        ({"a.csv": "text\na\n", "b.csv": "body\nb\n"}, "has no column 'text'"),
        ({"a.jsonl": jsonl("a"), "b.jsonl": jsonl("b", "c") + "{"}, "line 3: it is not valid"),
        ({"a.parquet": parquet("a"), "b.parquet": parquet("b")[:-9]}, "not a Parquet file"),
    ],
)
def test_a_later_file_is_opened_when_it_is_reached_and_named_in_its_fault(folder, files, message):
    records = iter(load_queries(folder(files) / "*").queries)
    assert next(records) == Record("q001", {"text": "a"})
    with pytest.raises(QuerySetError, match=rf"(?s)/b\.\w+ .*{message}"):
        next(records)


def test_parquet_is_read_a_batch_at_a_time(folder):
    content = bytearray(parquet(*(f"text {n}" for n in range(30_000)), row_group_size=10_000))
    middle = len(content) // 2
    content[middle : middle + len(content) // 4] = b"\xff" * (len(content) // 4)
    records = iter(load_queries(folder({"a.parquet": bytes(content)})).queries)
    assert list(islice(records, 5000))[-1] == Record("q5000", {"text": "text 4999"})
    with pytest.raises(QuerySetError, match=r"a\.parquet"):
        list(records)


def test_the_limits_on_size_hold_for_labelled_sets_alone(folder, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 200)
    monkeypatch.setattr(formats, "MAX_ROWS", 5)
    corpus = folder(
        {
            "a.jsonl": jsonl(*"x" * 50),
            "a.parquet": parquet(*"x" * 50),
            "pairs.jsonl.gz": gzip.compress(jsonl(*[PAIR] * 50).encode()),
        }
        | {f"pairs/{n}.jsonl": jsonl(PAIR) for n in range(9)}
    )
    assert [len(ids_and_texts(corpus / name)) for name in ("a.jsonl", "a.parquet")] == [50, 50]
    for name in ("pairs.jsonl.gz", "pairs"):
        with pytest.raises(QuerySetError, match="too large"):
            load_queries(corpus / name)


def test_a_labelled_folder_is_one_set(folder):
    rows = [PAIR | {"n": n} for n in range(100)]
    corpus = folder({"a.jsonl": jsonl(*rows[:60]), "b.jsonl": jsonl(*rows[60:])})
    query_set = load_queries(corpus)
    assert (query_set.kind, query_set.stem) == ("pairs", "web.v2")
    assert query_set.queries == load_queries(rows).queries
    folder({"c.jsonl": jsonl(PAIR | {"id": "q061"})})
    with pytest.raises(QuerySetError, match=r"c\.jsonl, line 1: .*the id of .*b\.jsonl, line 1"):
        load_queries(corpus)


def test_no_labelled_file_is_dropped_for_lack_of_a_header(folder):
    corpus = folder({"a.csv": "prompt,correct,incorrect\np,a,b\n", "b.csv": "q,a,b\n"})
    with pytest.raises(QuerySetError, match=r"b\.csv lacks the columns"):
        load_queries(corpus / "*.csv")


ROWS = [{"text": f"text {n}", "label": n % 3, "tags": ["a", str(n)]} for n in range(1000)]


@pytest.mark.parametrize(
    "view",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.with_format("numpy"),
        lambda dataset: dataset.to_iterable_dataset(),
    ],
    ids=["plain", "numpy", "iterable"],
)
def test_a_dataset_gives_its_rows_in_its_own_order(view):
    dataset = datasets.Dataset.from_list(ROWS).select(range(999, -1, -1))
    query_set = load_queries(view(dataset))
    assert query_set.kind == "texts"
    assert json.dumps([record.columns for record in query_set.queries]) == json.dumps(ROWS[::-1])


def test_a_dataset_is_read_a_batch_at_a_time(monkeypatch):
    sizes, iterate = [], datasets.Dataset.iter

    def counted(dataset, batch_size):
        for batch in iterate(dataset, batch_size):
            sizes.append(len(batch["text"]))
            yield batch

    monkeypatch.setattr(datasets.Dataset, "iter", counted)
    assert len(list(islice(load_queries(datasets.Dataset.from_list(ROWS)).queries, 50))) == 50
    assert sizes == [streams.BATCH_ROWS]


def endless_rows():
    yield from ({"body": f"text {n}"} for n in count())


def test_an_endless_iterable_dataset():
    dataset = datasets.IterableDataset.from_generator(endless_rows)
    records = load_queries(dataset, {"text": "body"}).queries
    assert list(islice(records, 2000))[-1] == Record("q2000", {"text": "text 1999"})


def test_a_datasets_column_its_export_and_its_labelled_rows(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_json(tmp_path / "a.json")
    expected = [(f"q{n:03d}", row["text"]) for n, row in enumerate(ROWS, 1)]
    assert ids_and_texts(dataset["text"]) == ids_and_texts(tmp_path / "a.json") == expected
    assert load_queries(datasets.Dataset.from_list([PAIR] * 300)) == load_queries([PAIR] * 300)
    with pytest.raises(UsageError, match=r"train.*one split"):
        load_queries(datasets.DatasetDict(train=dataset))
