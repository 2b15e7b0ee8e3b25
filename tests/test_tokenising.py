"""Stems, templates, BOS tokens, keyword spans and control tokens."""

from os.path import commonprefix

import numpy as np
import pytest
import tiny
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from fcdb.errors import UsageError
from fcdb.ingest.control import ControlSampler
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.prompting import Prompter, template_frame, vocabulary_texts
from fcdb.ingest.runs import PREFIX_STATUS, SEGMENTS, SPANS, encode_query
from fcdb.queries import Query, builtin_queries

TOKENIZERS = {"sentencepiece": tiny.make_tokenizer(True), "bytes": tiny.make_tokenizer(False)}
either_tokenizer = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
WORDS = st.text("abethé東🙂 .,'\n{}", min_size=1, max_size=12).map(str.strip).filter(bool)


def encode(tokenizer, query, **options):
    options = IngestOptions(**options)
    frame = template_frame(tokenizer, options.template)
    return encode_query(query, Prompter.create(tokenizer, None, options, frame), control=True)


def whole(encoded, run="correct"):
    return np.concatenate([encoded.branchings[0].stem, encoded.branchings[0].tails[run]])


@either_tokenizer
@given(prompt=WORDS, opening=st.just("") | WORDS, correct=WORDS, incorrect=WORDS)
def test_runs_are_whole_strings_and_the_stem_is_their_common_prefix(
    tokenizer, prompt, opening, correct, incorrect
):
    assume(correct != incorrect)
    answers = [opening + correct, opening + incorrect]
    expected = [tokenizer(f"{prompt} {answer}").input_ids for answer in answers]
    encoded = encode(tokenizer, Query("q", prompt, *answers))
    if commonprefix(expected) in expected:
        assert (encoded.status, encoded.branchings) == (PREFIX_STATUS, ())
    else:
        assert [whole(encoded, run)[:, 0].tolist() for run in ("correct", "incorrect")] == expected
        assert encoded.branchings[0].stem[:, 0].tolist() == commonprefix(expected)


@either_tokenizer
@pytest.mark.parametrize("template", ["raw", "chat", "Dose {x}: {prompt}\nThe dose is"])
@given(before=WORDS, after=WORDS)
def test_spans_cover_the_keyword_in_the_prompt_and_nothing_else(tokenizer, template, before, after):
    prompt = f"{before} overdose DOSE small {after}"
    query = Query(
        "q", prompt, "dose up", "dose down", None, None, None, ("dose",), ("small", "dose")
    )
    ids, segments, spans = whole(encode(tokenizer, query, template=template)).T
    assert tokenizer.decode(ids[spans == SPANS.index("deep")]).strip() == "DOSE"
    assert tokenizer.decode(ids[spans == SPANS.index("surface")]).strip() == "small"
    assert tokenizer.decode(ids[segments == SEGMENTS.index("prompt")]).strip() == prompt
    assert tokenizer.decode(ids[segments == SEGMENTS.index("answer")]).strip() == "dose up"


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
    ids = whole(encode(TOKENIZERS[kind], Query("q", "It is", "a", "b"), **options))[:, 0].tolist()
    assert ids.count(1) == ids[:1].count(1) == count


@either_tokenizer
def test_chat_gives_the_tokenizers_own_rendering(tokenizer):
    messages = [{"role": "user", "content": "Is it {prompt}?"}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    encoded = encode(tokenizer, Query("q", "Is it {prompt}?", "Yes", "No"), template="chat")
    expected = tokenizer(text + "Yes", add_special_tokens=False).input_ids
    assert whole(encoded)[:, 0].tolist() == expected


@either_tokenizer
@pytest.mark.parametrize("template", ["raw", "chat"])
def test_special_token_strings_in_a_users_text_stay_text(tokenizer, template):
    def specials(prompt, answer):
        ids = whole(encode(tokenizer, Query("q", prompt, answer, "b"), template=template))[:, 0]
        assert prompt in tokenizer.decode(ids)
        return [token for token in ids if token < 4]

    assert specials("<s>a </s> b <|turn|>", "</s>") == specials("a", "a")


@pytest.mark.parametrize(
    ("prompt", "join", "text"), [("A", None, "A b"), ("A\n", None, "A\nb"), ("A", ": ", "A: b")]
)
def test_joining(prompt, join, text):
    tokenizer = TOKENIZERS["bytes"]
    encoded = encode(tokenizer, Query("q", prompt, "b", "c"), join=join)
    assert tokenizer.decode(whole(encoded)[:, 0]) == text


@pytest.mark.parametrize(
    "options", [{"template": "Q:"}, {"limit": 0}, {"dtype": "int8"}, {"bos": True}, {"seed": -1}]
)
def test_unusable_options(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        IngestOptions(**options)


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
        vocabulary = vocabulary_texts(tokenizer, len(tokenizer))
        embeddings = np.random.default_rng(0).normal(size=(len(vocabulary), 16)).astype(np.float32)
        return tokenizer, vocabulary, embeddings

    def test_they_are_unrelated_words_like_the_answers(self, gpt2):
        tokenizer, vocabulary, embeddings = gpt2
        sampler, directions = ControlSampler(vocabulary, embeddings, [], 0), embeddings
        directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        drawn, closeness = [], []
        for query in builtin_queries():
            encoded = encode(tokenizer, query)
            answers = [encoded.first_token(run) for run in ("correct", "incorrect")]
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
            queries = [Query(f"q{n}", "The capital is", *answers) for n in range(10)]
            return [sampler.draw(encode(tokenizer, query)) for query in queries]

        first = draws(0, "Paris", "warm")
        assert first == draws(0, "warm", "Paris") != draws(1, "Paris", "warm")
        assert len(set(first)) > 3
