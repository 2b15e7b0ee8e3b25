"""Chat runs against `apply_chat_template`, with the real templates that TRL ships."""

import re
from importlib.metadata import distribution
from os.path import commonprefix

import numpy as np
import pytest
import tiny
import torch

from fcdb.errors import UsageError
from fcdb.ingest.options import IngestOptions
from fcdb.model.generation import greedy_responses
from fcdb.model.prompting import Prompter
from fcdb.queries import load_queries
from fcdb.queries.responses import with_response
from fcdb.studies.forced_completion.encoding import encode_query
from fcdb.terminal import Reporter

TEMPLATES = (
    *("qwen3", "qwen3_5_think", "gptoss", "deepseekv3", "deepseek_r1_distill", "llama3_2"),
    *("gemma3", "glm4moe", "mistral_7b_v0_3", "phi4", "smollm2"),
)
MARKER = r"<\|\w+\|>|<\uff5c[^<>]+\uff5c>|<\w+_of_turn>|\[/?INST\]"
ROWS = [
    dict(prompt="Is the sun a star?", correct="Yes.", incorrect="No.", deep_keywords="sun"),
    dict(prompt="\n  The sun is \n", correct=" hot \n", incorrect="\ncold", deep_keywords="sun"),
    dict(prompt="Sun?", correct="<think>Hm.</think>Up", incorrect="Down", deep_keywords="sun"),
]


def real_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text("utf-8")


@pytest.fixture(scope="module")
def model():
    return tiny.make_model(vocab_size=900)[0]


def with_template(template, sentencepiece=False):
    tokenizer = tiny.make_tokenizer(sentencepiece)
    tokenizer.add_tokens(sorted(set(re.findall(MARKER, template))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template
    return tokenizer


def conversation(tokenizer, prompt, answer=None):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    if answer is None:
        return tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
    return tokenizer.apply_chat_template(turns)["input_ids"]


def up_to_the_answers_end(tokenizer, prompt, answer):
    closing = commonprefix([conversation(tokenizer, prompt, other)[::-1] for other in "xy"])
    ids = conversation(tokenizer, prompt, answer)
    return ids[: len(ids) - len(closing)]


def planned(db, model, tokenizer, rows, run, **options):
    """Each row's token ids, segments and spans."""
    plan = db.plan(model, rows, tokenizer=tokenizer, template="chat", **options)
    runs = (query.runs[run] for queries, _ in plan.part.windows() for query in queries)
    return [tuple(map(np.array, (r.token_ids, r.segments, r.spans))) for r in runs]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_forced_answer_has_the_ids_of_the_templates_own_turn(db, model, name):
    tokenizer = with_template(real_template(name), sentencepiece=name.startswith(("gem", "mis")))
    for run in ("correct", "incorrect"):
        for row, (ids, _, spans) in zip(
            ROWS, planned(db, model, tokenizer, ROWS, run), strict=True
        ):
            assert ids.tolist() == up_to_the_answers_end(tokenizer, row["prompt"], row[run])
            assert tokenizer.decode(ids[spans == "deep"]).strip().lower() == "sun"


def test_a_template_may_rewrite_the_messages(db, model):
    tokenizer = with_template(tiny.CHAT.replace("m.content", "m.content | replace('s', 'ss')"))
    row = dict(prompt="Is this a car?", correct="Yes", incorrect="No", deep_keywords="car")
    [(ids, segments, spans)] = planned(db, model, tokenizer, [row], "correct")
    assert ids.tolist() == up_to_the_answers_end(tokenizer, row["prompt"], "Yes")
    parts = (ids[segments == "prompt"], ids[segments == "answer"], ids[spans == "deep"])
    assert [tokenizer.decode(part) for part in parts] == ["Iss thiss a car?", "Yess", " car"]


def test_a_statement_ends_with_the_generation_prompt(db, model):
    tokenizer, rows = (
        with_template(real_template("qwen3_5_think")),
        [dict(statement=" A ", label=1)],
    )
    [(ids, _, _)] = planned(db, model, tokenizer, rows, "statement")
    assert ids.tolist() == conversation(tokenizer, " A ")


def test_a_join_follows_the_templates_header(db, model):
    tokenizer = with_template(real_template("gptoss"))
    [(ids, _, _)] = planned(db, model, tokenizer, ROWS[:1], "correct", join="Answer: ")
    assert ids.tolist() == up_to_the_answers_end(tokenizer, ROWS[0]["prompt"], "Answer: Yes.")


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ messages[0].content }}", "drops or repeats the answer"), ("{{ a.b.c }}", "fails")],
)
def test_a_template_that_cannot_hold_an_answer_is_refused(db, model, template, cause):
    with pytest.raises(UsageError, match=f"{cause}.*--template raw"):
        planned(db, model, with_template(template), ROWS, "correct")


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "mistral_7b_v0_3", "raw"])
def test_a_response_is_generated_and_stored_where_a_forced_answer_stands(db, model, name):
    tokenizer, prompt = with_template(real_template(name.replace("raw", "qwen3"))), "The sun is "
    if name == "raw":
        header = tokenizer("The sun is").input_ids
    else:
        header = commonprefix([conversation(tokenizer, prompt, word) for word in ("the", "a")])
    given, word = [], tokenizer(" the").input_ids[0]
    watching = model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: given.append(inputs[0].flatten().tolist())
    )
    bias = 100 * torch.eye(900)[word]
    steering = model.lm_head.register_forward_hook(lambda *call: call[2] + bias)
    rows = [dict(prompt=prompt, correct="the", incorrect="a")]
    options = IngestOptions(template="raw" if name == "raw" else "chat", join="")
    prompter = Prompter.create(tokenizer, model.config, options)
    with watching, steering:
        [response] = greedy_responses(model, prompter, [prompt], 2, Reporter(quiet=True))
    assert header in given
    answered = with_response(load_queries(rows).queries[0], response)
    [stored] = encode_query(answered, prompter, control=False).runs.values()
    assert stored.token_ids == [*header, word, word] and stored.readouts["answer"] == len(header)
