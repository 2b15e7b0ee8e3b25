"""Real chat templates, which TRL ships, on tiny tokenizers."""

import re
from importlib.metadata import distribution

import tiny

MARKER = r"<\|\w+\|>|<\uff5c[^<>]+\uff5c>|<\w+_of_turn>|\[/?INST\]|<\|\"\|>"


def real_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text("utf-8")


def with_template(template, sentencepiece=False):
    tokenizer = tiny.make_tokenizer(sentencepiece)
    tokenizer.add_tokens(sorted(set(re.findall(MARKER, template))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template
    return tokenizer
