"""`char_start` and `char_end`, against the characters that each token's bytes belong to."""

import re

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import processors

from fcdb.model.decoding import Decoder

TEXTS = ["It is  due\non the first day ", "naïve 日本語 is 🙂🙂!", "a \ufffd b"]
LIGHT = {"layers": 0, "attention": "none", "quiet": True}


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def made(request):
    return tiny.make_model(request.param)


def offsets(exp, query_id, run="text"):
    return exp.sql(
        f"""SELECT char_start, char_end FROM tokens
            WHERE query_id = '{query_id}' AND run = '{run}' ORDER BY position"""
    ).fetchall()


def by_bytes(tokenizer, ids, text):
    """Count each token's bytes, and look up the characters of its first and its last."""
    is_byte_level = "Ġ" in tokenizer.get_vocab()
    lengths = [
        len(piece)
        if is_byte_level
        else 1
        if re.fullmatch("<0x..>", piece)
        else len(piece.replace("▁", " ").encode())
        for piece in tokenizer.convert_ids_to_tokens(ids)
    ]
    owners = [n for n, character in enumerate(text) for _ in character.encode()]
    ends = np.cumsum(lengths) - (sum(lengths) - len(owners))  # SentencePiece adds a first space.
    return [
        (owners[max(end - length, 0)], owners[end - 1] + 1) if end else (0, 0)
        for end, length in zip(ends, lengths, strict=True)
    ]


def covered(text, ranges):
    """The characters that some token covers, in order."""
    return "".join(text[n] for n in sorted({n for a, b in ranges if b for n in range(a, b)}))


def test_texts_and_their_ids_have_the_offsets_of_their_bytes(db, made):
    model, tokenizer = made
    ids = [tokenizer(text, add_special_tokens=False).input_ids for text in TEXTS]
    assert any("\ufffd" in tokenizer.decode([id]) for id in ids[1])
    texts = db.ingest(model, TEXTS, tokenizer=tokenizer, name="texts", bos="yes", **LIGHT)
    rows = [{"input_ids": row} for row in ids]
    given_ids = db.ingest(model, rows, tokenizer=tokenizer, name="ids", **LIGHT)
    for n, text in enumerate(TEXTS):
        expected, (bos, *got) = by_bytes(tokenizer, ids[n], text), offsets(texts, f"q00{n + 1}")
        assert bos == (None, None) and got[1:] == expected[1:] and got[0][0] == 0
        assert offsets(given_ids, f"q00{n + 1}") == expected


@settings(max_examples=200, deadline=None)
@given(text=st.text(st.sampled_from("ab .\né日本🙂\ufffd"), min_size=1))
def test_decoded_offsets_of_any_text(made, text):
    tokenizer, text = made[1], "a" + text
    ids = tokenizer(text, add_special_tokens=False).input_ids
    decoded = Decoder(tokenizer).whole_text(ids)
    assert decoded.text == text
    assert list(zip(*decoded[1:], strict=True)) == by_bytes(tokenizer, ids, text)


@settings(max_examples=200, deadline=None)
@given(ids=st.lists(st.integers(0, 299), min_size=1))
def test_broken_bytes_do_not_move_later_tokens(made, ids):
    tokenizer = made[1]
    text, starts, ends = Decoder(tokenizer).continuation(ids)
    assert starts == sorted(starts) and ends == sorted(ends) and ends[-1] == len(text)
    for id, start, end in zip(ids, starts, ends, strict=True):
        piece = tokenizer.convert_ids_to_tokens(id)
        if piece.isascii() and piece.isalpha():
            assert text[start:end] == piece


def test_a_token_has_its_space_even_if_the_tokenizer_trims_offsets(db):
    model, tokenizer = tiny.make_model("gpt2")
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    exp = db.ingest(model, TEXTS[:1], tokenizer=tokenizer, **LIGHT)
    pieces = [text for (text,) in exp.sql("SELECT text FROM tokens ORDER BY position").fetchall()]
    assert [TEXTS[0][a:b] for a, b in offsets(exp, "q001")] == pieces


@pytest.mark.parametrize("template", ["raw", "Question: {prompt}\nAnswer:", "chat"])
def test_a_pair_counts_its_prompt_and_then_its_answer(db, llama, template):
    pair = {"prompt": "Snow in 日本 is", "correct": "cold", "incorrect": "very hot"}
    pair["contrast_prompt"] = "A fire is"
    exp = db.ingest(llama[0], [pair], tokenizer=llama[1], template=template, **LIGHT)
    tokens = exp.sql("SELECT * FROM tokens ORDER BY run, position").df()
    assert (tokens.char_start.isna() == tokens.segment.isin(["template", "control"])).all()
    incorrect = tokens.query("run == 'incorrect' and segment == 'answer'")
    text = pair["prompt"] + "".join(incorrect.text)
    assert text.endswith("very hot") and covered(text, offsets(exp, "q001", "incorrect")) == text
    assert [text[a:b] for a, b in incorrect[["char_start", "char_end"]].values] == [*incorrect.text]
    assert covered("A fire is", offsets(exp, "q001", "contrast")) == "A fire is"


def test_a_chat_counts_its_transcript_even_if_the_template_trims_it(db):
    model, tokenizer = tiny.make_model("gpt2")
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]\n{{ m.content | trim }}\n{% endfor %}"
    )
    turns = [("user", "  It is 日本 "), ("assistant", "It is"), ("user", "user: It is")]
    chat = [{"role": role, "content": content} for role, content in turns]
    exp = db.ingest(model, [chat], tokenizer=tokenizer, system="Be brief.", **LIGHT)
    [(text,)] = exp.sql("SELECT text FROM queries").fetchall()
    ranges = exp.sql("""SELECT min(char_start), max(char_end) FROM tokens
                        WHERE char_start IS NOT NULL GROUP BY span ORDER BY 1""").fetchall()
    assert [text[a:b] for a, b in ranges] == [content.strip() for _, content in turns]
    assert ranges[-1][1] == len(text)
    start = text.index("日本")
    exp.annotate([{"id": "q001", "start": start, "end": start + 2, "place": True}])
    ids = exp.sql("SELECT token_id FROM tokens WHERE place ORDER BY position").df().token_id
    assert tokenizer.decode(ids.tolist()) == "日本"


def test_a_generated_response_follows_its_prompt(db, llama):
    options = {"tokenizer": llama[1], "template": "raw", "max_new_tokens": 6}
    exp = db[db.generate(llama[0], ["It is "], **options, **LIGHT).name]
    [(text, response)] = exp.sql("SELECT text, response FROM queries").fetchall()
    ranges = exp.sql("SELECT char_start, char_end FROM tokens WHERE span = 'generated'").fetchall()
    assert response and covered(text + response, ranges) == response
