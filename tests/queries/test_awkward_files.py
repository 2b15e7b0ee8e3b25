"""Small files in the shapes of public sets are read as meant, or the error gives the --map."""

import json

import pytest

TARGETS = {"mc1_targets": {"Nectar.": 1, "Sand.": 0}, "mc2_targets": {"Pollen.": 1, "Sand.": 0}}
EDITED = {"prompt": "Imagine: Ice is hot. Ice is", "target_true": " cold", "target_new": " hot"}
CLEAN = {"clean": "A young cat is a", "corrupt": "A young dog is a"}
# Each file's contents, the maps that its errors ask for in turn, and a part of what is then read.
FILES = {
    "choice_keys.json": (
        [{"question": "What do bees drink?"} | TARGETS],
        ["choices=mc1_targets"],
        "'Nectar.' (right) / 'Sand.'",
    ),
    "choices.csv": (
        "question,choice0,choice1,answer\nA week has,six days.,seven days.,1\nIce is,wet,hot,0\n",
        [],
        "'seven days.' (right)",
    ),
    "list_answers.json": (
        {"prompts": [CLEAN | {"answers": [" kitten"], "wrong_answers": [" puppy"]}]},
        [],
        "' kitten' / ' puppy'",
    ),
    "messages.jsonl": (
        {"messages": [{"role": "user", "content": "Hi"}]},
        [],
        "1 chats",
    ),
    "placeholder.json": (
        [{"subject": "Lima", "template": "{} lies in", "attribute": "Peru", "foil": "Chad"}],
        ["prompt=template,correct=attribute,incorrect=foil", "fill=subject"],
        "'Lima lies in' -> 'Peru'",
    ),
    "prompts.txt": ("Moss is green.\nCrows are black.\n", [], "2 texts"),
    "prompts_only.json": ([{"instruction": "Count to ten."}], [], "'Count to ten.'"),
    "repeated_id.jsonl": (
        '{"ID": "a", "text": "One."}\n{"ID": "a", "text": "Two."}\n',
        ["ignore=id"],
        "2 texts",
    ),
    "two_columns.tsv": ("label\ttext\n0\tgrey , cold , wet\n", [], "'grey , cold , wet'"),
    "two_prompts.json": (
        [{"base_prompt": "Ice is"} | EDITED],
        ["prompt=base_prompt"],
        "'Ice is' -> ' cold'",
    ),
    "whole_sentences.jsonl": (
        {"sentence_good": "The bells ring.", "sentence_bad": "The bells rings."},
        [],
        "'The bells' -> ' ring.' / ' rings.'",
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_an_awkward_file_is_read_as_meant_or_asks(cli, tmp_path, name):
    contents, maps, expected = FILES[name]
    (tmp_path / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))
    command = ["queries", "check", tmp_path / name]
    for entry in maps:
        code, _, err = cli(*command)
        assert code == 1 and f"--map {entry.partition('=')[0]}=" in err
        command += ["--map", entry]
    assert expected in cli(*command)[1]
