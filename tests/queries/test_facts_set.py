"""The built-in facts: twins whose words and prompts cancel, in many small groups."""

from collections import Counter
from pathlib import Path

import pytest

from fcdb.queries import load_queries
from fcdb.queries.schema import find_keyword

FOLDER = Path(__file__).parents[2] / "queries" / "builtin" / "facts"
FACTS = sorted(load_queries(FOLDER).queries, key=lambda fact: fact.id)
TWINS = list(zip(FACTS[::2], FACTS[1::2], strict=True))
DOMAINS = ["geography", "nature", "culture"]
TOKENIZERS = [
    "openai-community/gpt2",
    "EleutherAI/pythia-160m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


def test_ids_cycle_through_the_domains_a_twin_at_a_time():
    assert [fact.id for fact in FACTS] == [f"f{n:03d}" for n in range(1, 301)]
    assert [fact.domain for fact in FACTS] == [d for d in DOMAINS for _ in range(2)] * 50
    assert {fact.category for fact in FACTS} == {None}


def test_twins_reverse_the_labels_and_are_each_other_s_contrast():
    for first, second in TWINS:
        assert (first.correct, first.incorrect) == (second.incorrect, second.correct), first.id
        assert (first.contrast_prompt, second.contrast_prompt) == (second.prompt, first.prompt)
        assert first.extras["relation"] == second.extras["relation"], first.id


def test_no_two_twins_share_an_answer_or_a_prompt():
    assert len({fact.correct.lower() for fact in FACTS}) == len(FACTS)
    assert len({fact.prompt for fact in FACTS}) == len(FACTS)


def test_no_prompt_names_an_answer():
    for fact in FACTS:
        for answer in fact.answers:
            assert answer.isalpha(), fact.id
            assert not find_keyword(answer, fact.prompt), fact.id


def test_twins_differ_only_in_the_deep_keyword_which_is_never_first():
    def frame(fact):
        (keyword,) = fact.deep_keywords
        ((start, end),) = find_keyword(keyword, fact.prompt)
        assert start > 0, fact.id
        return fact.prompt[:start], fact.prompt[end:]

    for first, second in TWINS:
        assert frame(first) == frame(second), first.id
        assert first.surface_keywords == second.surface_keywords, first.id
        (surface,) = first.surface_keywords
        assert find_keyword(surface, " ".join(frame(first))), first.id


@pytest.mark.parametrize("domain", DOMAINS)
def test_a_domain_has_many_relations_and_none_dominates(domain):
    relations = Counter(fact.extras["relation"] for fact in FACTS if fact.domain == domain)
    assert len(relations) >= 10
    assert max(relations.values()) <= 25


@pytest.mark.hub
@pytest.mark.parametrize("name", TOKENIZERS)
def test_answers_are_one_token_and_twins_are_equally_long(name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    for fact in FACTS:
        prompt = encode(fact.prompt)
        assert len(prompt) == len(encode(fact.contrast_prompt)) <= 14, fact.id
        for answer in fact.answers:
            assert encode(f"{fact.prompt} {answer}")[:-1] == prompt, fact.id
