"""Chat runs against `apply_chat_template`, with the real templates that TRL ships."""

from os.path import commonprefix

import numpy as np
import pytest
import tiny
import torch
from templates import real_template, with_template

from fcdb.errors import FcdbError, UsageError
from fcdb.ingest.options import IngestOptions
from fcdb.model.anatomy import dissect
from fcdb.model.generation import Generator
from fcdb.model.inputs import ModelInput
from fcdb.model.options import Decoding
from fcdb.model.prompting import Prompter
from fcdb.model.runner import PlainRunner
from fcdb.model.sampling import Request
from fcdb.queries import load_queries
from fcdb.queries.responses import with_response
from fcdb.studies.forced_completion.encoding import encode_query

TEMPLATES = (
    *("qwen3", "qwen3_5_think", "gptoss", "deepseekv3", "deepseek_r1_distill", "llama3_2"),
    *("gemma3", "glm4moe", "mistral_7b_v0_3", "phi4", "smollm2"),
)
ROWS = [
    dict(prompt="Is the sun a star?", correct="Yes.", incorrect="No.", deep_keywords="sun"),
    dict(prompt="\n  The sun is \n", correct=" hot \n", incorrect="\ncold", deep_keywords="sun"),
    dict(prompt="Sun?", correct="<think>Hm.</think>Up", incorrect="Down", deep_keywords="sun"),
]


@pytest.fixture(scope="module")
def model():
    return tiny.make_model(vocab_size=900)[0]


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


CHATS = [
    [("user", "Name a star.")],
    [("user", " Name a star. "), ("assistant", "Vega.\n"), ("user", "Name a star.")],
    [("system", "Be brief."), ("user", "7"), ("assistant", "7"), ("user", "user")],
    [("user", "Hi"), ("assistant", "<think>Hm.</think>Yes"), ("user", "And?"), ("assistant", "No")],
    [("user", "Up or down?"), ("assistant", "<think>Hm.</think>Up")],
]


def turns(chat):
    return [{"role": role, "content": content} for role, content in chat]


def rendered(tokenizer, messages):
    is_open = messages[-1]["role"] != "assistant"
    return tokenizer.apply_chat_template(messages, add_generation_prompt=is_open)["input_ids"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_has_the_templates_ids_and_a_span_for_each_turn(db, model, name):
    tokenizer = with_template(real_template(name), sentencepiece=name.startswith(("gem", "mis")))
    runs = planned(db, model, tokenizer, [turns(chat) for chat in CHATS], "text")
    for chat, (ids, segments, spans) in zip(CHATS, runs, strict=True):
        assert ids.tolist() == rendered(tokenizer, turns(chat))
        assert ((segments == "template") == (spans == None)).all()  # noqa: E711
        for number, (role, content) in enumerate(chat):
            found = tokenizer.decode(ids[spans == f"{role}_{number}"]).strip()
            # A template may drop or rearrange the reasoning.
            has_reasoning = "<think>" in content and found.endswith(content.rpartition(">")[2])
            assert found == content.strip() or has_reasoning


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma3", "llama3_2"])
def test_system_prefix_and_earlier_turns_go_through_the_template(db, model, name):
    tokenizer = with_template(real_template(name))
    earlier = turns([("user", "Name a star."), ("assistant", "Vega."), ("user", "Is it hot?")])
    options = {"system": "Be brief.", "prefix": "Think of space.\n"}
    given = turns([("system", "Be brief."), ("user", "Think of space.\nName a star.")])
    given += earlier[1:]
    [(ids, segments, spans)] = planned(db, model, tokenizer, [earlier], "text", **options)
    assert ids.tolist() == rendered(tokenizer, given)
    texts = [tokenizer.decode(ids[spans == n]).strip() for n in ("system", "prefix", "user_0")]
    assert texts == ["Be brief.", "Think of space.", "Name a star."]
    assert set(segments[spans == "system"]) == {"template"}

    row = dict(messages=earlier, correct="Yes", incorrect="No")
    [(ids, segments, spans)] = planned(db, model, tokenizer, [row], "correct", **options)
    whole = rendered(tokenizer, given + turns([("assistant", "Yes")]))
    assert ids.tolist() == whole[: len(ids)]
    parts = (ids[spans == "assistant_1"], ids[segments == "answer"])
    assert [tokenizer.decode(part) for part in parts] == ["Vega.", "Yes"]


def test_reasoning_and_tool_calls_beside_a_content_reach_the_template(db, model):
    tokenizer = with_template(real_template("qwen3"))
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    chat = [*turns([("user", "Add.")]), {"role": "assistant", "content": "", "tool_calls": [call]}]
    chat += [
        *turns([("tool", "2")]),
        {"role": "assistant", "content": "Two", "reasoning_content": "Hm."},
    ]
    [(ids, _, spans)] = planned(db, model, tokenizer, [chat], "text")
    assert ids.tolist() == rendered(tokenizer, chat)
    assert [tokenizer.decode(ids[spans == n]) for n in ("tool_2", "reasoning_3")] == ["2", "Hm."]


def test_what_a_template_leaves_out_is_never_lost_in_silence(db, model):
    tokenizer = with_template(tiny.CHAT.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(UsageError, match="leaves `system` out"):
        db.plan(model, ["Hi"], tokenizer=tokenizer, system="Be brief.")
    assert "drops a turn of 1 queries, such as system_0" in str(
        db.plan(model, [turns(CHATS[2])], tokenizer=tokenizer)
    )


@pytest.mark.parametrize(
    ("chat", "options", "cause"),
    [
        (CHATS[2], {"system": "Be long."}, "'q001'.*its own system turn"),
        (CHATS[0], {"template": "raw"}, "need `template='chat'`"),
        (CHATS[0], {"template": "raw", "system": "Hi"}, "system needs the chat template"),
        ([("user", "Is </s> a tag?")], {}, "special_tokens="),
    ],
)
def test_a_chat_that_could_be_misread_is_refused(db, model, chat, options, cause):
    with pytest.raises(FcdbError, match=cause):
        db.plan(model, [turns(chat)], tokenizer=tiny.make_tokenizer(), **options)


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
    with pytest.raises(UsageError, match=f"{cause}.*template='raw'"):
        planned(db, model, with_template(template), ROWS, "correct")


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "mistral_7b_v0_3", "raw"])
def test_a_response_is_generated_and_stored_where_a_forced_answer_stands(db, model, name):
    tokenizer, prompt = with_template(real_template(name.replace("raw", "qwen3"))), "The sun is "
    if name == "raw":
        header = tokenizer("The sun is").input_ids
    else:
        header = commonprefix([conversation(tokenizer, prompt, word) for word in ("the", "a")])
    with torch.no_grad():
        anatomy = dissect(model)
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
        opening = [token.id for token in prompter.tokens(prompt, "")]
        generator = Generator(PlainRunner(anatomy), tokenizer, None, Decoding(2))
        response = generator.responses([Request(ModelInput(np.array(opening)))])[0].text
    assert header in given
    answered = with_response(load_queries(rows).queries[0], response)
    [stored] = encode_query(answered, prompter, control=False).runs.values()
    assert stored.token_ids == [*header, word, word] and stored.readouts["answer"] == len(header)
