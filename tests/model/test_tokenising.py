"""Stems, templates, BOS tokens, keyword spans and control tokens."""

import json
from os.path import commonprefix

import numpy as np
import pytest
import tiny
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedConfig

from fcdb.errors import QuerySetError, UsageError
from fcdb.ingest.options import IngestOptions
from fcdb.model.prompting import Prompter, TokenizerContents
from fcdb.queries import LabelledQuery, builtin_queries, load_queries
from fcdb.studies.forced_completion.control_token import ControlSampler
from fcdb.studies.forced_completion.encoding import PREFIX_STATUS, encode_query

TOKENIZERS = {"sentencepiece": tiny.make_tokenizer(True), "bytes": tiny.make_tokenizer(False)}
either_tokenizer = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
WORDS = st.text("abethé東🙂 .,'\n{}", min_size=1, max_size=12).map(str.strip).filter(bool)


def encode(tokenizer, query, **options):
    options = IngestOptions(**options)
    return encode_query(
        query, Prompter.create(tokenizer, PreTrainedConfig(), options), control=True
    )


def whole(encoded, run="correct"):
    return encoded.runs[run].token_ids


@either_tokenizer
@given(prompt=WORDS, opening=st.just("") | WORDS, correct=WORDS, incorrect=WORDS)
def test_runs_are_whole_strings_and_the_stem_is_their_common_prefix(
    tokenizer, prompt, opening, correct, incorrect
):
    assume(correct != incorrect)
    answers = [opening + correct, opening + incorrect]
    expected = [tokenizer(f"{prompt} {answer}").input_ids for answer in answers]
    encoded = encode(tokenizer, LabelledQuery("q", prompt, *answers))
    if commonprefix(expected) in expected:
        assert (encoded.status, encoded.runs) == (PREFIX_STATUS, {})
    else:
        assert [whole(encoded, run) for run in ("correct", "incorrect")] == expected
        assert whole(encoded, "query") == commonprefix(expected)


@either_tokenizer
@pytest.mark.parametrize("template", ["raw", "chat", "Dose {x}: {prompt}\nThe dose is"])
@given(before=WORDS, after=WORDS)
def test_spans_cover_the_keyword_in_the_prompt_and_nothing_else(tokenizer, template, before, after):
    prompt = f"{before} overdose DOSE small {after}"
    query = LabelledQuery(
        "q", prompt, "dose up", "dose down", None, None, None, ("dose",), ("small", "dose")
    )
    run = encode(tokenizer, query, template=template).runs["correct"]
    ids, segments, spans = map(np.array, (run.token_ids, run.segments, run.spans))
    assert tokenizer.decode(ids[spans == "deep"]).strip() == "DOSE"
    assert tokenizer.decode(ids[spans == "surface"]).strip() == "small"
    assert tokenizer.decode(ids[segments == "prompt"]).strip() == prompt
    assert tokenizer.decode(ids[segments == "answer"]).strip() == "dose up"


@pytest.mark.parametrize(
    ("kind", "options", "count"),
    [
        ("sentencepiece", {}, 1),
        ("sentencepiece", {"bos": "no"}, 0),
        ("sentencepiece", {"template": "chat"}, 1),
        ("sentencepiece", {"template": "chat", "bos": "yes"}, 1),
        ("sentencepiece", {"template": "<s>{prompt}"}, 1),
        ("bytes", {}, 0),
        ("bytes", {"bos": "yes"}, 1),
    ],
)
def test_the_bos_token_is_never_doubled(kind, options, count):
    ids = whole(encode(TOKENIZERS[kind], LabelledQuery("q", "It is", "a", "b"), **options))
    assert ids.count(1) == ids[:1].count(1) == count


@either_tokenizer
def test_chat_gives_the_tokenizers_own_rendering(tokenizer):
    messages = [{"role": "user", "content": "Is it {prompt}?"}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    encoded = encode(tokenizer, LabelledQuery("q", "Is it {prompt}?", "Yes", "No"), template="chat")
    expected = tokenizer(text + "Yes", add_special_tokens=False).input_ids
    assert whole(encoded) == expected


@either_tokenizer
@pytest.mark.parametrize("template", ["raw", "chat"])
def test_special_tokens_read_as_text_are_spelled_out(tokenizer, template):
    def specials(prompt, answer):
        query = LabelledQuery("q", prompt, answer, "b")
        ids = whole(encode(tokenizer, query, template=template, special_tokens="text"))
        assert prompt in tokenizer.decode(ids)
        return [token for token in ids if token < 4]

    assert specials("<s>a </s> b <|turn|>", "</s>") == specials("a", "a")


@either_tokenizer
@pytest.mark.parametrize("ending", ["<|turn|>assistant\n", "<|turn|>"])
def test_special_tokens_read_as_tokens_give_a_rendered_chat_its_own_ids(tokenizer, ending):
    prompt = f"<s><|turn|>user\nIs it?</s>{ending}"
    encoded = encode(
        tokenizer, LabelledQuery("q", prompt, "Yes</s>", "No"), special_tokens="tokens"
    )
    expected = tokenizer(prompt + "Yes</s>", add_special_tokens=False).input_ids
    assert whole(encoded) == expected


@pytest.mark.parametrize("column", ["prompt", "incorrect", "contrast_prompt"])
def test_a_special_tokens_name_stops_until_a_reading_is_chosen(db, llama, column):
    model, tokenizer = llama
    rows = [dict(prompt="It is", correct="a", incorrect="b") | {column: "c <|turn|> d"}]
    with pytest.raises(QuerySetError, match=r"(?s)<\|turn\|>.*tokens='tokens'.*tokens='text'"):
        db.plan(model, rows, tokenizer=tokenizer)
    assert db.plan(model, rows, tokenizer=tokenizer, special_tokens="text").work


def test_an_unknown_character_or_a_near_miss_is_no_special_tokens_name():
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.model.byte_fallback = False
    ids = whole(encode(tokenizer, LabelledQuery("q", "東 <|turn| <b>", "a", "b")))
    assert ids == tokenizer("東 <|turn| <b> a").input_ids and tokenizer.unk_token_id in ids


def test_a_response_that_spells_a_special_token_stays_text():
    query = LabelledQuery("q", "<|turn|>a", "b", "c", response=" <|turn|>")
    encoded = encode(TOKENIZERS["bytes"], query, special_tokens="tokens")
    assert whole(encoded, "statement").count(3) == 1


def test_each_command_takes_the_reading(cli, llama_folder, db, tmp_path):
    (file := tmp_path / "a.csv").write_text("prompt,correct,incorrect\n<|turn|>It is,a,b\n")
    options = ("--model", llama_folder, "--db", db.path)
    for command in (
        ("queries", "check", file),
        ("ingest", "--dry-run", "--queries", file),
        ("generate", "--max-new-tokens", 1, "--queries", file),
    ):
        code, _, err = cli(*command, *options)
        assert code == 1 and "--special-tokens text" in err
        assert cli(*command, *options, "--special-tokens", "tokens")[0] == 0


@pytest.mark.parametrize(
    ("prompt", "answer", "options", "text"),
    [
        ("A", "b", {}, "A b"),
        ("A\n", "b", {}, "A\nb"),
        ("A", "b", {"join": ": "}, "A: b"),
        ("called a ", "kid", {}, "called a kid"),
        ("called a", " kid", {}, "called a kid"),
        ("called a ", " kid", {}, "called a kid"),
        ("called a ", "kid", {"join": ""}, "called a kid"),
        ("called a", " kid", {"join": ""}, "called a kid"),
        ("called a ", " kid", {"join": ""}, "called a  kid"),
        ("year 18", "47", {"join": ""}, "year 1847"),
        ("if a:\n    ", "pass", {}, "if a:\n    pass"),
        ("  if a:\n", "    pass\n", {}, "  if a:\n    pass\n"),
        ("if a:", "\n", {}, "if a:\n"),
        ("A", " b", {"template": "Q: {prompt} A: "}, "Q: A A: b"),
        ("A", "b", {"template": "{prompt}<|turn|>"}, "A<|turn|>b"),
        ("A", "b", {"template": "{prompt}</think>"}, "A</think>b"),
        ("A", "b", {"template": "{prompt}<|turn|>", "join": " "}, "A<|turn|> b"),
        ("A", "b", {"template": "<|turn|>{prompt} ->"}, "<|turn|>A -> b"),
    ],
)
def test_joining_keeps_the_white_space_that_was_written(prompt, answer, options, text):
    tokenizer = tiny.make_tokenizer(False)
    tokenizer.add_tokens(["</think>"])  # As in Qwen3, it is not flagged as special.
    [query] = load_queries([dict(prompt=prompt, correct=answer, incorrect="c")]).queries
    assert whole(encode(tokenizer, query, **options)) == tokenizer(text).input_ids


def test_a_files_white_space_reaches_the_preview_and_the_store(cli, llama_folder, db, tmp_path):
    texts = [("It is the ", "car"), ("It is", " the"), ("In 19", "45"), ("if a:\n    ", "pass")]
    rows = [dict(prompt=prompt, correct=answer, incorrect=" a") for prompt, answer in texts]
    (file := tmp_path / "a.json").write_text(json.dumps(rows))
    exp = db.ingest(llama_folder, file, join="")
    tokenizer = AutoTokenizer.from_pretrained(llama_folder)
    stored = exp.sql(
        "select list(token_id order by position) from tokens where run = 'correct' "
        "group by query_id order by query_id"
    )
    assert stored.fetchall() == [(tokenizer("".join(text)).input_ids,) for text in texts]

    file.write_text(json.dumps(rows[1:2]))
    _, out, _ = cli("queries", "check", file, "--model", llama_folder, "--join", "")
    assert out.splitlines()[-1].endswith("0 of 2")


@pytest.mark.parametrize(
    "options",
    [
        {"template": "Q:"},
        {"limit": 0},
        {"dtype": "int8"},
        {"bos": True},
        {"seed": -1},
        {"special_tokens": "yes"},
    ],
)
def test_unusable_options(db, llama_folder, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        db.plan(llama_folder, tiny.QUERIES, **options)


def test_stored_tokens_read_as_the_text(stored):
    exp = stored["tiny"]
    query = tiny.QUERIES[0]
    text = "".join(exp.run("capital", "correct").text.values)
    assert text == f"<s> {query['prompt']} {query['correct']}"
    assert exp.sql("select missing_keywords from queries").fetchall()[0] == (["absent"],)


@pytest.mark.hub
class TestControlTokens:
    @pytest.fixture(scope="class")
    @classmethod
    def gpt2(cls):
        tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
        vocabulary = TokenizerContents(tokenizer).texts(len(tokenizer))
        embeddings = np.random.default_rng(0).normal(size=(len(vocabulary), 16)).astype(np.float32)
        return tokenizer, vocabulary, embeddings

    def test_they_are_unrelated_words_like_the_answers(self, gpt2):
        tokenizer, vocabulary, embeddings = gpt2
        sampler, directions = ControlSampler(vocabulary, embeddings, [], 0), embeddings
        directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        drawn, closeness = [], []
        for query in builtin_queries():
            encoded = encode(tokenizer, query)
            answers = [
                whole(encoded, run)[len(whole(encoded, "query"))]
                for run in ("correct", "incorrect")
            ]
            drawn.append(token := sampler.draw(encoded))
            space, word = vocabulary[token][0], vocabulary[token][1:]
            assert space == " " and word.isalpha() and word[0].isupper()
            assert word.lower() not in f"{query.prompt} {query.correct} {query.incorrect}".lower()
            assert min(abs(token - answer) for answer in answers) < 3000
            closeness.append((directions[answers] @ directions[token]).max())
        assert len(set(drawn)) > 200
        assert max(closeness) < 0.35  # One random token in six is closer than this.

    def test_they_follow_the_seed_and_the_id_but_not_the_labels(self, gpt2):
        tokenizer, vocabulary, embeddings = gpt2

        def draws(seed, *answers):
            sampler = ControlSampler(vocabulary, embeddings, [], seed)
            queries = [LabelledQuery(f"q{n}", "The capital is", *answers) for n in range(10)]
            return [sampler.draw(encode(tokenizer, query)) for query in queries]

        first = draws(0, "Paris", "warm")
        assert first == draws(0, "warm", "Paris") != draws(1, "Paris", "warm")
        assert len(set(first)) > 3
