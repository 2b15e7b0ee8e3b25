"""Labels of tokens that come with the texts: spans, words with tags, CoNLL and CoNLL-U."""

import gzip
import json

import datasets
import pandas as pd
import pytest
import tiny

from fcdb import errors
from fcdb.queries import load_queries

TEXT = "The Bank of 日本 is due"
SPANS = [{"start": 4, "end": 14, "label": "ORG"}, {"start": 12, "end": 14, "label": "LOC"}]
WORDS, TAGS = ["Aspirin", "is", "safe", "."], ["NOUN", "AUX", "ADJ", "PUNCT"]
CONLLU = """\
# newdoc id = d1
# sent_id = a
# text = It isn't  due.
1	It	it	PRON	PRP	_	4	nsubj	_	_
2-3	isn't	_	_	_	_	_	_	_	_
2	is	be	AUX	VBZ	Tense=Pres	4	cop	_	_
3	n't	not	PART	RB	_	4	advmod	_	_
4	due	due	ADJ	JJ	_	0	root	_	SpaceAfter=No
4.1	is	be	AUX	_	_	_	_	4:cop	_
5	.	.	PUNCT	.	_	4	punct	_	_

# sent_id = b
1-2	Du	_	_	_	_	_	_	_	_
1	De	de	ADP	_	_	3	case	_	_
2	le	le	DET	_	_	3	det	_	_
3	pain	pain	NOUN	_	_	0	root	_	Gloss=bread|SpaceAfter=No
4	#	#	SYM	_	_	3	dep	_	_
"""


@pytest.fixture(scope="module")
def gpt2():
    return tiny.make_model("gpt2")


@pytest.fixture
def ingest(db, gpt2):
    def run(rows, **options):
        defaults = {"name": "e", "layers": 1, "quiet": True}
        return db.ingest(gpt2[0], rows, tokenizer=gpt2[1], **defaults | options)

    return run


@pytest.fixture
def spelled(gpt2):
    """Decode the tokens that meet a condition."""

    def spell(exp, condition):
        rows = exp.sql(f"SELECT token_id FROM tokens WHERE {condition} ORDER BY query_id, position")
        return gpt2[1].decode(rows.df().token_id.tolist()).strip()

    return spell


def read(source, map=None):
    """Each row's text, and the text of each of its words or spans with their labels."""
    return [
        (
            text := record.columns["text"],
            [
                (text[start:end], *values)
                for labels in record.labels
                for (start, end), *values in zip(
                    labels.ranges, *labels.columns.values(), strict=True
                )
            ],
        )
        for record in load_queries(source, map).queries
    ]


@pytest.mark.parametrize("name", ["entity", "spans"])
def test_overlapping_spans_give_the_best_label_and_all_of_them(ingest, spelled, name):
    rows = [{"text": TEXT, name: SPANS}, {"text": "It is", name: []}]
    exp = ingest(rows, map={"spans": name}, template="Q: {prompt}")
    assert (
        spelled(exp, f"{name} = 'ORG'") == "Bank of" and spelled(exp, f"{name} = 'LOC'") == "日本"
    )
    assert spelled(exp, f"list_contains({name}_all, 'ORG')") == "Bank of 日本"
    assert spelled(exp, f"{name}_all = ['LOC', 'ORG']") == "日本"
    assert spelled(exp, f"{name} IS NULL AND {name}_all = []") == "Q: The is dueQ: It is"
    states = exp.token_states(1, where=f"list_contains({name}_all, 'ORG')")
    assert set(states[name].values) == {"ORG", "LOC"}


@pytest.mark.parametrize(
    "spans",
    [
        [[4, 14, "ORG"], (12, 14, "LOC")],
        {"start": [4, 12], "end": [14, 14], "type": ["ORG", "LOC"]},
        [
            {"start": 4, "end": 14, "kind": "ORG"},
            {"start": 12, "end": 14, "text": "日本", "labels": ["LOC"], "id": 7},
        ],
        json.dumps(SPANS),
    ],
)
def test_forms_of_spans(spans):
    [(_, found)] = read([{"text": TEXT, "e": spans}], {"spans": "e"})
    assert found == [("Bank of 日本", "ORG"), ("日本", "LOC")]


def test_a_tokens_leading_space_does_not_give_it_to_the_outer_span(ingest):
    exp = ingest(
        [{"text": "It is the", "e": [[0, 9, "outer"], [6, 9, "inner"]]}], map={"spans": "e"}
    )
    assert exp.sql("SELECT text FROM tokens WHERE e = 'inner'").fetchall() == [(" the",)]


def test_a_spreadsheets_text_is_not_trimmed_under_its_spans(tmp_path):
    (tmp_path / "a.csv").write_text('text,e\n" It\u200b is","[[5, 7]]"\n')
    assert read(tmp_path / "a.csv", {"spans": "e"})[0][1] == [("is", True)]


def test_words_label_their_tokens_as_annotate_does(ingest, spelled):
    exp = ingest([{"tokens": WORDS, "pos_tags": TAGS, "rank": [3, 2, 1, None], "word": "mine"}])
    assert exp.sql("SELECT text, user_word FROM queries").fetchall() == [
        ("Aspirin is safe .", "mine")
    ]
    for n, (word, tag) in enumerate(zip(WORDS, TAGS, strict=True)):
        assert spelled(exp, f"word = {n}") == spelled(exp, f"pos_tags = '{tag}'") == word
    assert spelled(exp, "rank > 1") == "Aspirin is"
    tokens = exp.sql("SELECT * FROM tokens ORDER BY position").df()
    assert len(tokens) > 4 and tokens.char_end[tokens.ends_word].tolist() == [7, 10, 15, 17]
    edges = zip([0, 8, 11, 16], [7, 10, 15, 17], TAGS, strict=True)
    exp.annotate([{"id": "q001", "start": a, "end": b, "again": tag} for a, b, tag in edges])
    assert not exp.sql("SELECT * FROM tokens WHERE again IS DISTINCT FROM pos_tags").fetchall()


def test_labels_work_in_probes_batches_and_exports(ingest, tmp_path):
    rows = [{"words": [str(n), "is", "due"], "text_kind": ["number", "a", "a"]} for n in range(30)]
    exp = ingest(rows)
    expected = exp.sql("SELECT text_kind FROM tokens ORDER BY query_id, position").df().text_kind
    assert exp.probe("text_kind", method="mass_mean", permutations=0, quiet=True).score > 0.8
    exported = pd.read_parquet(exp.export(tmp_path / "out.parquet", quiet=True))
    exported = exported.sort_values(["query_id", "position"])
    assert exported.text_kind.tolist() == expected.tolist()
    batches = exp.batches(1, size=7, where="text_kind = 'number'")
    assert sum(map(len, batches)) == (expected == "number").sum()
    kinds = [kind for _, of_batch in exp.batches(1, labels="text_kind") for kind in of_batch]
    assert sorted(kinds) == sorted(expected)


@pytest.mark.parametrize("form", ["dataset", "streamed", "parquet"])
def test_a_datasets_classes_get_their_names(tmp_path, form):
    classes = datasets.Sequence(datasets.ClassLabel(names=sorted(TAGS)))
    numbers = [sorted(TAGS).index(tag) for tag in TAGS[:3]] + [-1]
    rows = datasets.Dataset.from_list([{"id": "0", "tokens": WORDS, "ner_tags": numbers, "n": 1}])
    rows = rows.cast_column("ner_tags", classes)
    rows.to_parquet(tmp_path / "a.parquet")
    source = {"dataset": rows, "streamed": rows.to_iterable_dataset()}.get(
        form, tmp_path / "a.parquet"
    )
    assert read(source, {"ignore": "n"})[0][1] == list(zip(WORDS, [*TAGS[:3], None], strict=True))


def test_rows_with_a_text_take_words_only_when_they_are_mapped():
    rows = [{"text": "Aspirin is  safe.", "tokens": WORDS, "upos": TAGS}]
    assert read(rows) == [(rows[0]["text"], [])] and "words" in load_queries(rows).mapping
    tagged = list(zip(WORDS, TAGS, strict=True))
    assert read(rows, {"text": "text", "words": "tokens"}) == [(rows[0]["text"], tagged)]
    assert read(rows, {"words": "tokens"}) == [("Aspirin is safe .", tagged)]


@pytest.mark.parametrize(
    ("row", "map", "message"),
    [
        ({"tokens": WORDS, "ner_tags": TAGS[1:]}, None, "4 words, but 3 values in ner_tags"),
        ({"w": [1, 2]}, {"words": "w"}, "not a word"),
        ({"w": "a b"}, {"words": "w"}, "not a list"),
        ({"text": "a b", "w": ["a", "c"]}, {"text": "text", "words": "w"}, "'b' where its words"),
        ({"text": TEXT, "e": [[4, 99, "A"]]}, {"spans": "e"}, "no span from 4 to 99"),
        ({"text": TEXT, "e": [[4, 4, "A"]]}, {"spans": "e"}, "no span from 4 to 4"),
        ({"text": TEXT, "e": ["Bank"]}, {"spans": "e"}, "a span is"),
        ({"text": TEXT, "e": [SPANS[1] | {"text": "is"}]}, {"spans": "e"}, "'日本' from 12 to 14"),
        ({"text": TEXT, "e": [dict(start=1, end=2, a=1, b=2)]}, {"spans": "e"}, "name one `label`"),
        ({"text": TEXT}, {"spans": "e"}, "has no column 'e'"),
        ({"text": TEXT, "t": TAGS}, {"tags": "t"}, "Tags need the words"),
        ({"q": TEXT, "e": SPANS}, {"prompt": "q", "spans": "e"}, "only plain texts"),
    ],
)
def test_labels_that_do_not_fit_their_text_are_refused(row, map, message):
    with pytest.raises(errors.FcdbError, match=message):
        read([row], map)


def test_a_label_with_a_name_of_fcdbs_gets_a_prefix(ingest, spelled):
    exp = ingest([{"words": WORDS, "span": TAGS, "Position": TAGS, "word": TAGS}])
    assert (
        spelled(exp, "user_span = 'ADJ' AND user_position = 'ADJ' AND user_word = 'ADJ'") == "safe"
    )


def test_growing_keeps_labels_and_refuses_changed_ones_until_they_are_annotated(ingest, spelled):
    first, corrected = ({"words": ["It", "is"], "tags": ["A", tag]} for tag in "BC")
    second = {"words": ["safe"], "tags": ["B"]}
    exp = ingest([first])
    with pytest.raises(errors.SettingsMismatchError, match="differs in 'tags'"):
        ingest([corrected, second])
    exp.annotate([{"id": "q001", "start": 3, "end": 5, "tags": "C"}], replace=True)
    ingest([corrected, second])
    exp = ingest([first, second])
    assert spelled(exp, "tags = 'C'") == "is" and spelled(exp, "tags = 'B'") == "safe"


@pytest.mark.parametrize("name", ["a.conllu", "windows.conllu", "a.conllu.gz", "a.conll"])
def test_conllu(tmp_path, name):
    saved = "\ufeff" + CONLLU.replace("\n", "\r\n").rstrip() if "windows" in name else CONLLU
    (tmp_path / name).write_bytes(gzip.compress(saved.encode()) if "gz" in name else saved.encode())
    (text, words), (rebuilt, fused) = read(tmp_path / name, {"ignore": "lemma,xpos,deprel"})
    assert (text, rebuilt) == ("It isn't  due.", "Du pain#")
    assert words == [
        *(("It", "PRON", None, 3), ("is", "AUX", "Tense=Pres", 3), ("n't", "PART", None, 3)),
        *(("due", "ADJ", None, None), (".", "PUNCT", None, 3)),
    ]
    assert [word[:2] for word in fused] == [
        ("Du", "ADP"),
        ("Du", "DET"),
        ("pain", "NOUN"),
        ("#", "SYM"),
    ]
    records = load_queries(tmp_path / name).queries
    assert [(r.id, r.columns["document"]) for r in records] == [("a", "d1"), ("b", "d1")]


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (
            "-DOCSTART- -X- O\n\nOslo NNP B-LOC\n# # O\n \n\n# SYM O\n",
            [("Oslo #", [("Oslo", "NNP", "B-LOC"), ("#", "#", "O")]), ("#", [("#", "SYM", "O")])],
        ),
        (
            "# id 7\n#go\tO\nNew York\tLOC\n",
            [("#go New York", [("#go", "O"), ("New York", "LOC")])],
        ),
        ("1\tGo\tO\n2\ton\t_\n", [("Go on", [("Go", "O"), ("on", None)])]),
    ],
)
def test_conll(tmp_path, contents, expected):
    (tmp_path / "a.conll").write_text(contents)
    assert read(tmp_path / "a.conll") == expected


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.conll", "It O\nis\n", "line 2: it has 1 columns"),
        ("a.conllu", CONLLU.replace("\n\n", "\n"), "line 12: its ID is '1-2', not 6"),
        ("a.conllu", CONLLU.replace("\t", " "), "line 4: it has 1 tab-separated fields"),
        ("a.conllu", "# Only a comment\n", "holds no queries"),
    ],
)
def test_a_faulty_line_is_named(tmp_path, name, contents, message):
    (tmp_path / name).write_text(contents)
    with pytest.raises(errors.QuerySetError, match=message):
        read(tmp_path / name)


def test_a_public_treebank_reads_alike_with_and_without_its_text_lines(public_data, tmp_path):
    lines = public_data("ud_english_pud.conllu").read_text("utf-8").splitlines(keepends=True)
    (tmp_path / "bare.conllu").write_text(
        "".join(line for line in lines if line[0] != "#"), "utf-8"
    )
    sentences = read(public_data("ud_english_pud.conllu"))
    assert sentences == read(tmp_path / "bare.conllu")
    assert [text for text, _ in sentences] == [x[9:-1] for x in lines if x.startswith("# text = ")]
    fields = (line.split("\t") for line in lines)
    expected = [(cells[1], cells[3]) for cells in fields if cells[0].isdigit()]
    assert [(word[0], word[2]) for _, words in sentences for word in words] == expected
