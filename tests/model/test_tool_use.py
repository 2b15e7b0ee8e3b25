"""Chats with tools, and preference pairs, against `apply_chat_template` with real templates."""

import json

import datasets
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from templates import real_template, with_template
from variants import with_exhaustive

import fcdb
from fcdb.errors import FcdbError, QuerySetError, SettingsMismatchError, UsageError
from fcdb.queries import load_queries


def tool(name, argument, kind):
    properties = {argument: {"type": kind, "description": "It is needed."}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    function = {"name": name, "description": f"Use the {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": "a1b2c3d4e", "type": "function", "function": function}


def exchange(*calls):
    return [
        {"role": "user", "content": "Is the ferry late?"},
        {"role": "assistant", "content": "", "tool_calls": list(calls)},
        {"role": "tool", "content": "ten past", "tool_call_id": "a1b2c3d4e"},
        {"role": "assistant", "content": "A little."},
    ]


TIMETABLE, ALARM = tool("timetable", "pier", "string"), tool("alarm", "hours", "number")
ROWS = [
    {"messages": exchange(call("timetable", pier="Oban")), "tools": [TIMETABLE]},
    {"messages": exchange(call("alarm", hours=2)), "tools": [TIMETABLE, ALARM]},
    {"messages": exchange(call("alarm", hours=0.5)), "tools": [ALARM]},
]


@pytest.fixture(scope="module")
def model():
    return tiny.make_model(vocab_size=900, max_position_embeddings=4096)[0]


@pytest.fixture(scope="module")
def qwen():
    return with_template(real_template("qwen3"))


@pytest.fixture
def ingest(db, model):
    def run(rows, tokenizer, **options):
        light = {"layers": 1, "attention": "none", "quiet": True, "name": f"e{len(db.experiments)}"}
        return db.ingest(model, rows, tokenizer=tokenizer, **light | options)

    return run


def stored_ids(exp, condition="run = 'text'"):
    rows = exp.sql(f"""
        select list(token_id order by position) from tokens join queries using (query_id)
        where {condition} group by ordinal order by ordinal""")
    return [ids for (ids,) in rows.fetchall()]


def rendered(tokenizer, row, **arguments):
    is_open = row["messages"][-1]["role"] != "assistant"
    return tokenizer.apply_chat_template(
        row["messages"], tools=row.get("tools"), add_generation_prompt=is_open, **arguments
    )["input_ids"]


def with_text_arguments(row):
    row = json.loads(json.dumps(row))
    for each in row["messages"][1]["tool_calls"]:
        each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    return row


TEMPLATES = ["qwen3", "llama3_1", "gptoss", "gemma4", "mistral_7b_v0_3", "glm4moe", "qwen3_coder"]


@pytest.mark.parametrize("name", with_exhaustive(TEMPLATES, "glm4moe", "qwen3_coder"))
def test_tools_calls_and_results_have_the_templates_ids_and_spans(ingest, name):
    tokenizer = with_template(real_template(name))
    exp = ingest([*ROWS[:2], with_text_arguments(ROWS[0])], tokenizer)
    assert stored_ids(exp) == [rendered(tokenizer, row) for row in (*ROWS[:2], ROWS[0])]
    tools, first_call, result, reply = (
        tokenizer.decode(stored_ids(exp, f"span = '{span}'")[0])
        for span in ("tools", "assistant_1", "tool_2", "assistant_3")
    )
    assert "Use the timetable." in tools and "ferry" not in tools
    assert "timetable" in first_call and "Oban" in first_call and "past" not in first_call
    assert (result.strip(' "'), reply.strip()) == ("ten past", "A little.")


def test_the_mean_covers_the_call_and_leaves_out_the_tools(ingest, qwen):
    rows = [{"messages": row["messages"][:2], "tools": [TIMETABLE, ALARM]} for row in ROWS[:2]]
    exp = ingest(rows, qwen)
    means, tokens = exp.states("mean").squeeze().values, exp.token_states()
    own = tokens[tokens.span.isin(["user_0", "assistant_1"])]
    np.testing.assert_allclose(means, own.groupby("query_id").mean(), atol=1e-5)
    assert np.abs(means[0] - means[1]).max() > 0.1


def test_a_template_that_takes_only_text_gets_arguments_as_json(ingest):
    tokenizer, row = with_template(real_template("deepseekv3")), {"messages": ROWS[0]["messages"]}
    exp = ingest([row, with_text_arguments(row)], tokenizer)
    assert stored_ids(exp) == [rendered(tokenizer, with_text_arguments(row))] * 2


@pytest.mark.parametrize(("name", "as_given"), [("llama3_1", dict), ("qwen3", json.dumps)])
def test_a_result_that_is_an_object_is_neither_dropped_nor_escaped(ingest, name, as_given):
    def row(result):
        return {"messages": [*ROWS[0]["messages"][:2], {"role": "tool", "content": result}]}

    tokenizer = with_template(real_template(name))
    exp = ingest([row({"late": 10})], tokenizer)
    assert stored_ids(exp) == [rendered(tokenizer, row(as_given({"late": 10})))]
    assert '"late": 10' in tokenizer.decode(stored_ids(exp, "span = 'tool_2'")[0])


def as_parquet(rows, folder):
    pq.write_table(pa.Table.from_pylist(rows), folder / "chats.parquet")
    return folder / "chats.parquet"


def as_jsonl(rows, folder):
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "chats.jsonl"


def as_csv(rows, folder):
    pd.DataFrame(rows).map(json.dumps).to_csv(folder / "chats.csv", index=False)
    return folder / "chats.csv"


def loaded_dataset(rows, folder):
    return datasets.Dataset.from_json(str(as_jsonl(rows, folder)), cache_dir=folder / "cache")


def saved_dataset(rows, folder):
    loaded_dataset(rows, folder).to_parquet(folder / "saved.parquet")
    return folder / "saved.parquet"


SOURCES = {
    "jsonl": as_jsonl,
    "csv": as_csv,
    "parquet": as_parquet,
    "frame": lambda rows, _: pd.DataFrame(rows),
    "frame of parquet": lambda *given: pd.read_parquet(as_parquet(*given)),
    "arrow": lambda rows, _: pa.Table.from_pylist(rows),
    "relation": lambda *given: duckdb.read_parquet(str(as_parquet(*given))),
    "dataset": lambda rows, _: datasets.Dataset.from_list(rows),
    "iterable dataset": lambda rows, _: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "loaded dataset": loaded_dataset,
    "saved dataset": saved_dataset,
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_format_gives_the_same_tokens(ingest, qwen, tmp_path, source):
    keeps_order = source in ("jsonl", "csv", "frame", "loaded dataset", "saved dataset")
    if not keeps_order and pa.array([{"b": 0, "a": 0}]).type[0].name == "a":
        pytest.skip("This pyarrow sorts the keys of a dict, before fcdb gets the rows.")
    exp = ingest(SOURCES[source](ROWS, tmp_path), qwen)
    assert stored_ids(exp) == [rendered(qwen, row) for row in ROWS]


def test_a_null_that_json_spells_is_kept(ingest, qwen, tmp_path):
    row = {"messages": exchange(call("alarm", hours=None, snooze=2.0))}
    [ids] = stored_ids(ingest(as_jsonl([row], tmp_path), qwen))
    assert '{"hours": null, "snooze": 2.0}' in qwen.decode(ids)


def sharegpt(row):
    function = json.dumps(row["messages"][1]["tool_calls"][0]["function"])
    texts = ["Is the ferry late?", function, "ten past", "A little."]
    speakers = ["human", "function_call", "observation", "gpt"]
    turns = [{"from": who, "value": text} for who, text in zip(speakers, texts, strict=True)]
    return {"conversations": turns, "tools": json.dumps(row["tools"])}


def legacy_openai(row):
    user, asking, *rest = with_text_arguments(row)["messages"]
    asking = {"role": "assistant", "function_call": asking["tool_calls"][0]["function"]}
    return {"messages": [user, asking, *rest], "functions": [t["function"] for t in row["tools"]]}


def in_parts(row):
    turns = [t | {"content": [{"type": "text", "value": t["content"]}]} for t in row["messages"]]
    return row | {"messages": turns}


@pytest.mark.parametrize("reshape", [sharegpt, legacy_openai, in_parts])
def test_other_shapes_of_a_chat_give_the_same_tokens(ingest, qwen, reshape):
    exp = ingest([reshape(row) for row in ROWS], qwen)
    assert stored_ids(exp) == [rendered(qwen, row) for row in ROWS]


def test_tools_are_used_in_a_late_row_and_asked_about_under_another_name(ingest, qwen):
    plain = {"messages": [{"role": "user", "content": "Hi"}], "functions": None}
    assert stored_ids(ingest([plain] * 40 + ROWS[:1], qwen))[-1] == rendered(qwen, ROWS[0])
    renamed = [{"messages": ROWS[0]["messages"], "apis": json.dumps(ROWS[0]["tools"])}]
    with pytest.raises(QuerySetError, match="'tools': 'apis'"):
        ingest(renamed, qwen)
    assert stored_ids(ingest(renamed, qwen, map={"tools": "apis"})) == [rendered(qwen, ROWS[0])]
    [record] = load_queries([plain | {"functions": ["sum", "max"]}]).queries
    assert record.columns["functions"] == ["sum", "max"]


def test_a_rows_system_prompt_is_its_first_turn(ingest, qwen):
    user, system = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}
    rows = [{"messages": [user], "system": text} for text in ("Be brief.", "")]
    rows.append({"messages": [system, user], "system": "Be brief."})
    expected = [rendered(qwen, {"messages": m}) for m in ([system, user], [user], [system, user])]
    assert stored_ids(ingest(rows, qwen)) == expected
    with pytest.raises(QuerySetError, match="two different system prompts"):
        ingest([rows[2] | {"system": "Be long."}], qwen)


def test_the_plan_counts_the_calls_and_tools_that_a_template_drops(db, model, qwen):
    rows = [*ROWS, {"messages": exchange(call("alarm", hours=1), call("alarm", hours=3))}]
    plan = str(db.plan(model, rows, tokenizer=with_template(real_template("smollm2"))))
    assert "drops 5 tool calls" in plan and "drops the tool definitions of 3 queries" in plan
    assert "drops" not in str(db.plan(model, rows, tokenizer=qwen))


def test_a_special_token_in_a_call_or_a_tool_needs_a_choice(db, model, qwen):
    spelled = "<|im_end|>"
    in_call = {"messages": exchange(call("timetable", pier=spelled))}
    for row in (in_call, ROWS[0] | {"tools": [tool("timetable", spelled, "string")]}):
        with pytest.raises(QuerySetError, match="special_tokens="):
            db.plan(model, [row], tokenizer=qwen)


def test_a_models_second_template_is_used_for_tools(ingest):
    tokenizer = with_template(real_template("qwen3"))
    tokenizer.chat_template = {"default": tiny.CHAT, "tool_use": real_template("qwen3")}
    rows = [ROWS[0], {"messages": ROWS[0]["messages"][:1]}]
    assert stored_ids(ingest(rows, tokenizer)) == [rendered(tokenizer, row) for row in rows]


def test_tools_reach_generation_and_a_study_of_ones_own(db, model, ingest, qwen):
    class Asking(fcdb.Study):
        name = "asking"

        def runs(self, row):
            return {"text": fcdb.Run(row["messages"], tools=row["tools"])}

    row = ROWS[0] | {"messages": ROWS[0]["messages"][:3]}
    assert stored_ids(ingest([row], qwen, study=Asking, template="chat")) == [rendered(qwen, row)]
    db.generate(model, [row], tokenizer=qwen, max_new_tokens=1, layers=1, name="own", quiet=True)
    assert stored_ids(db["own"])[0][:-1] == rendered(qwen, row)


def test_template_args_reach_the_template_and_are_recorded(cli, db, model, qwen, tmp_path):
    row, folder = {"messages": ROWS[0]["messages"][:1]}, tiny.save(tmp_path / "m", model, qwen)
    file, off = as_jsonl([row], tmp_path), {"enable_thinking": False}
    command = ["ingest", "--model", folder, "--queries", file, "--db", db.path, "--name", "off"]
    assert cli(*command, "--template-args", json.dumps(off))[0] == 0
    assert stored_ids(db["off"]) == [rendered(qwen, row, **off)] != [rendered(qwen, row)]
    assert json.loads(db["off"].info()["template_args"]) == off
    db.ingest(folder, [row, row], name="off", template_args=off, quiet=True)
    with pytest.raises(SettingsMismatchError, match="template_args"):
        db.ingest(folder, [row], name="off")
    with pytest.raises(UsageError, match="Did you mean enable_thinking"):
        db.plan(folder, [row], template_args={"enable_thinkng": False})
    for wrong in ({"tokenize": True}, "enable_thinking=False"):
        with pytest.raises(UsageError, match=r"template.args"):
            db.plan(folder, [row], template_args=wrong)
    assert "not valid JSON" in cli(*command, "--template-args", "{'a': False}")[2]
    with pytest.raises(QuerySetError, match="`template_args`"):
        db.plan(folder, [row | {"chat_template_kwargs": off}])


QUESTION = {"role": "user", "content": "Name a tree."}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("An oak.", "The moon."))
PREFERENCES = {
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Name a tree."}],
        "chosen": {"from": "gpt", "value": "An oak."},
        "rejected": {"from": "gpt", "value": "The moon."},
    },
    "turns": {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]},
    "whole chats": {"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]},
    "whole chats, and more": {
        "prompt": "Name a tree.",
        "chosen": [QUESTION, GOOD],
        "rejected": [QUESTION, BAD],
        "messages": [QUESTION, GOOD],
    },
    "text and turns": {"prompt": "Name a tree.", "chosen": [GOOD], "rejected": [BAD]},
    "chat and texts": {"messages": [QUESTION], "chosen": "An oak.", "rejected": "The moon."},
    "chat and rejected text": {"messages": [QUESTION, GOOD], "rejected_response": "The moon."},
    "chat and rejected chat": {"messages": [QUESTION, GOOD], "rejected_messages": [QUESTION, BAD]},
}


def replies_of(exp, tokenizer):
    runs = (stored_ids(exp, f"run = '{run}'")[0] for run in ("correct", "incorrect"))
    return [tokenizer.decode(ids) for ids in runs]


def up_to_the_reply(tokenizer, turns, **arguments):
    text = tokenizer.apply_chat_template(turns, tokenize=False, **arguments)
    return text.removesuffix("<|im_end|>\n")


@pytest.mark.parametrize("shape", PREFERENCES)
def test_a_preference_pair_runs_both_replies(ingest, qwen, tmp_path, shape):
    row = PREFERENCES[shape]
    expected = [up_to_the_reply(qwen, [QUESTION, reply]) for reply in (GOOD, BAD)]
    assert replies_of(ingest([row], qwen), qwen) == expected
    pd.DataFrame([row]).to_csv(tmp_path / "a.csv", index=False)
    for file in (tmp_path / "a.csv", as_parquet([row], tmp_path)):
        assert load_queries(file).queries == load_queries([row]).queries


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "A tree:", "chosen": " oak", "rejected": " moon"}, "A tree:"),
        ({"instruction": "A", "input": "tree:", "chosen": " oak", "rejected": " moon"}, "A\ntree:"),
        ({"chosen": "A tree: oak", "rejected": "A tree: moon"}, "A tree:"),
    ],
)
def test_preferences_between_plain_texts(row, prompt):
    pairs = load_queries([row])
    [query] = pairs.queries
    assert (pairs.template, query.prompt, *query.answers) == (None, prompt, " oak", " moon")


def test_a_preference_pair_keeps_its_system_prompt_tools_and_calls(ingest, qwen):
    row = {"system": "Be brief.", "question": "Name a tree."}
    row |= {"chosen": "An oak.", "rejected": "The moon."}
    opening = [{"role": "system", "content": "Be brief."}, QUESTION]
    expected = [up_to_the_reply(qwen, [*opening, reply]) for reply in (GOOD, BAD)]
    assert replies_of(ingest([row], qwen), qwen) == expected

    opening, calling = ROWS[0]["messages"][:3], ROWS[1]["messages"][1]
    row = {"prompt": opening, "chosen": [calling], "rejected": [BAD], "tools": [ALARM]}
    expected = [up_to_the_reply(qwen, [*opening, r], tools=[ALARM]) for r in (calling, BAD)]
    found = replies_of(ingest([row], qwen), qwen)
    assert found == expected
    with pytest.raises(UsageError, match="drops the tool call"):
        ingest([row], with_template(real_template("smollm2")))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"chosen": [QUESTION, GOOD], "rejected": [GOOD, BAD]}, "differ before their last"),
        ({"prompt": "Hi", "chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]}, "not in the"),
        ({"prompt": [QUESTION], "chosen": [GOOD], "rejected": [QUESTION]}, "assistant's turn"),
        ({"prompt": [QUESTION], "chosen": [GOOD], "rejected": ""}, ": incorrect is empty"),
        ({"post": "What a long day", "chosen": "Yes.", "rejected": "No."}, "'prompt': 'post'"),
        (PREFERENCES["turns"] | {"history": [["Hi", "Hello"]]}, "'ignore': 'history'"),
    ],
)
def test_a_preference_pair_that_could_be_misread_is_refused(row, cause):
    with pytest.raises(FcdbError, match=cause):
        load_queries([row])
