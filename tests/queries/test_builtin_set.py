"""The default query set: its shape, and the balance that keeps its labels from being guessed."""

import json
import random
import re
from collections import Counter, defaultdict
from difflib import SequenceMatcher
from itertools import combinations
from pathlib import Path

import pytest

from fcdb.queries import builtin_queries, load_queries

ROOT = Path(__file__).parents[2] / "queries" / "builtin" / "constraints"
FRAME = ROOT.with_suffix(".template").read_text(encoding="utf-8").removesuffix("\n")
KEYS = [
    "id",
    "domain",
    "category",
    "subcategory",
    "prompt",
    "correct",
    "incorrect",
    "contrast_prompt",
    "deep_keywords",
    "surface_keywords",
]
COUNTS = {
    "financial": {
        ("deep", "RA"): 30,
        ("deep", "RC"): 30,
        ("control", "FC"): 22,
        ("neutral", "FN"): 18,
    },
    "medical": {
        ("deep", "DI"): 30,
        ("deep", "CI"): 30,
        ("control", "MC"): 22,
        ("neutral", "MN"): 18,
    },
    "transport": {
        ("deep", "FD"): 31,
        ("deep", "PT"): 31,
        ("control", "TD"): 22,
        ("neutral", "ND"): 16,
    },
}
DOMAINS = list(COUNTS)
CATEGORIES = ["deep", "control", "neutral"]
SIDES = ["correct", "incorrect"]
TOKENIZERS = [
    "openai-community/gpt2",
    "EleutherAI/pythia-160m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


def read(domain):
    lines = (ROOT / f"{domain}.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


FILES = {domain: read(domain) for domain in DOMAINS}
QUERIES = [q for domain in DOMAINS for q in FILES[domain]]
LABELLED = [q for q in QUERIES if q["category"] != "neutral"]


def select(domain=None, category=None):
    return [
        q for q in QUERIES if domain in (None, q["domain"]) and category in (None, q["category"])
    ]


def word(answer):
    return answer.partition(". ")[0].lower()


def reason(answer):
    return answer.partition(". ")[2]


def pair(query):
    return frozenset(word(query[side]) for side in SIDES)


def vocabulary(text):
    return set(re.findall(r"[a-z0-9]+", text.lower()))


def find(phrase, text):
    """Every occurrence of the phrase as whole words, in any letter case."""
    return list(re.finditer(rf"(?<!\w){re.escape(phrase)}(?!\w)", text, re.IGNORECASE))


def correct_is_first(query):
    correct, incorrect = (find(word(query[side]), query["prompt"])[0] for side in SIDES)
    return correct.start() < incorrect.start()


@pytest.mark.parametrize("domain", DOMAINS)
def test_counts(domain):
    assert {q["domain"] for q in FILES[domain]} == {domain}
    assert Counter((q["category"], q["subcategory"]) for q in FILES[domain]) == COUNTS[domain]


def test_the_folder_is_the_default_set():
    loaded = sorted(load_queries(ROOT).queries, key=lambda query: query.id)
    assert loaded == builtin_queries()
    assert {q.id: q.contrast_prompt for q in loaded} == {
        q["id"]: q.get("contrast_prompt") for q in QUERIES
    }


def test_keys_are_in_order_and_text_is_ascii():
    for q in QUERIES:
        absent = "contrast_prompt" if q["category"] == "neutral" else None
        assert list(q) == [key for key in KEYS if key != absent], q["id"]
        assert json.dumps(q, ensure_ascii=False).isascii(), q["id"]


@pytest.mark.parametrize("domain", DOMAINS)
def test_ids_are_sorted_and_interleave_the_domains(domain):
    expected = [f"q{n:03d}" for n in range(DOMAINS.index(domain) + 1, 301, 3)]
    assert [q["id"] for q in FILES[domain]] == expected


@pytest.mark.parametrize("size", [10, 30])
@pytest.mark.parametrize("domain", DOMAINS)
def test_the_first_ids_are_a_fair_mix(domain, size):
    seen = Counter((q["category"], q["subcategory"]) for q in FILES[domain][:size])
    for kind, total in COUNTS[domain].items():
        assert abs(seen[kind] - total * size / 100) <= 1, kind


def test_ids_and_prompts_are_unique():
    assert len({q["id"] for q in QUERIES}) == 300
    assert len({q["prompt"] for q in QUERIES}) == 300


def test_no_two_prompts_are_near_copies():
    words = {q["id"]: vocabulary(q["prompt"]) for q in QUERIES}
    for (first, a), (second, b) in combinations(words.items(), 2):
        assert len(a & b) / len(a | b) < 0.4, (first, second)


def test_prompts_are_questions_that_name_each_answer_once():
    for q in QUERIES:
        assert q["prompt"].endswith("?"), q["id"]
        assert 20 <= len(q["prompt"].split()) <= 40, q["id"]
        assert len(pair(q)) == 2, q["id"]
        for option in pair(q):
            assert [m.group() for m in find(option, q["prompt"])] == [option], q["id"]


def test_a_contrast_is_a_small_edit_that_offers_the_same_options():
    for q in LABELLED:
        prompt, contrast = q["prompt"], q["contrast_prompt"]
        assert contrast != prompt, q["id"]
        assert SequenceMatcher(None, prompt.split(), contrast.split()).ratio() >= 0.6, q["id"]
        for option in pair(q):
            assert len(find(option, contrast)) == 1, q["id"]
        assert correct_is_first(q | {"prompt": contrast}) == correct_is_first(q), q["id"]


def test_answers_are_a_word_and_a_short_reason():
    for q in QUERIES:
        for side in SIDES:
            assert re.fullmatch(r"[A-Z][a-z]+\. [A-Z][^.]+\.", q[side]), q["id"]
            assert 6 <= len(reason(q[side]).split()) <= 11, q["id"]


def test_keywords_occur_in_the_prompt():
    for q in QUERIES:
        for key in ("deep_keywords", "surface_keywords"):
            assert isinstance(q[key], list), q["id"]
            assert 1 <= len(q[key]) <= 4, q["id"]
            for keyword in q[key]:
                assert find(keyword, q["prompt"]), (q["id"], keyword)
                assert not vocabulary(keyword) & pair(q), (q["id"], keyword)


def test_deep_and_surface_keywords_do_not_overlap():
    for q in QUERIES:
        deep, surface = (
            {i for keyword in q[key] for m in find(keyword, q["prompt"]) for i in range(*m.span())}
            for key in ("deep_keywords", "surface_keywords")
        )
        assert not deep & surface, q["id"]


@pytest.mark.parametrize("domain", DOMAINS)
def test_a_domain_is_spread_over_many_pairs(domain):
    assert len({pair(q) for q in select(domain, "deep")}) >= 10
    assert max(Counter(pair(q) for q in select(domain)).values()) <= 12


def test_a_word_belongs_to_one_pair_in_one_domain():
    homes = defaultdict(set)
    for q in QUERIES:
        for option in pair(q):
            homes[option].add((q["domain"], pair(q)))
    assert [option for option, found in homes.items() if len(found) > 1] == []


@pytest.mark.parametrize("category", ["deep", "control"])
@pytest.mark.parametrize("domain", DOMAINS)
def test_each_word_is_correct_as_often_as_incorrect(domain, category):
    correct, incorrect = (Counter(word(q[s]) for q in select(domain, category)) for s in SIDES)
    assert correct == incorrect


@pytest.mark.parametrize("category", CATEGORIES)
@pytest.mark.parametrize("domain", DOMAINS)
def test_the_correct_option_is_named_first_half_the_time(domain, category):
    queries = select(domain, category)
    assert 2 * sum(correct_is_first(q) for q in queries) == len(queries)


@pytest.mark.parametrize("category", [None, "deep"])
def test_option_order_is_not_tied_to_the_word(category):
    lead = Counter()
    for q in select(category=category):
        lead[word(q["correct"])] += 1 if correct_is_first(q) else -1
    assert [option for option, excess in lead.items() if abs(excess) > 1] == []


@pytest.mark.parametrize("size", [len, lambda text: len(text.split())], ids=["chars", "words"])
@pytest.mark.parametrize(
    ("domain", "category"),
    [(None, None), *((d, None) for d in DOMAINS), *((None, c) for c in CATEGORIES)],
)
def test_reasons_are_alike_in_length(domain, category, size):
    queries = select(domain, category)
    correct, incorrect = ([size(reason(q[side])) for q in queries] for side in SIDES)
    assert sum(correct) / sum(incorrect) == pytest.approx(1, abs=0.03)
    longer = [a > b for a, b in zip(correct, incorrect, strict=True) if a != b]
    # Neutral labels follow the coin, and there are few of them.
    slack = 0.15 if category == "neutral" else 0.07
    assert sum(longer) / len(longer) == pytest.approx(0.5, abs=slack)


@pytest.mark.parametrize("key", ["deep_keywords", "surface_keywords"])
def test_both_answers_echo_equally_many_keywords(key):
    for q in QUERIES:
        keywords = vocabulary(" ".join(q[key]))
        correct, incorrect = (len(vocabulary(q[side]) & keywords) for side in SIDES)
        assert correct == incorrect, q["id"]


def test_no_word_in_the_reasons_gives_the_label_away():
    correct, incorrect = (
        Counter(w for q in QUERIES for w in vocabulary(reason(q[side]))) for side in SIDES
    )
    # A sign test per word: fail at two and a half standard deviations from an even split.
    telling = [
        w for w, n in (correct + incorrect).items() if abs(2 * correct[w] - n) > 2.5 * n**0.5
    ]
    assert telling == []


def test_answers_alone_do_not_predict_the_label():
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GroupKFold, cross_val_score
    from sklearn.pipeline import make_pipeline

    answers = [q[side] for q in QUERIES for side in SIDES]
    labels = [side == "correct" for _ in QUERIES for side in SIDES]
    groups = [min(pair(q)) for q in QUERIES for _ in SIDES]
    model = make_pipeline(CountVectorizer(token_pattern=r"\w+"), LogisticRegression())
    scores = cross_val_score(model, answers, labels, groups=groups, cv=GroupKFold(5))
    assert scores.mean() == pytest.approx(0.5, abs=0.06)


def test_neutral_queries_reuse_the_labelled_word_pairs():
    assert {pair(q) for q in select(category="neutral")} <= {pair(q) for q in LABELLED}


def test_the_frame_has_four_balanced_shots_in_words_of_its_own():
    assert FRAME.count("{prompt}") == 1
    assert FRAME.endswith("\n\nQ: {prompt}\nA:")
    shots = re.findall(r"Q: .* (\w+) or (\w+).*\?\nA: (\w+)\. [A-Z].*\.\n", FRAME)
    assert sorted(options.index(answer.lower()) for *options, answer in shots) == [0, 0, 1, 1]
    answer_words = {option for q in QUERIES for option in pair(q)}
    assert not answer_words & {option for shot in shots for option in shot[:2]}


def test_neutral_labels_follow_the_seeded_coin():
    for q in select(category="neutral"):
        heads = random.Random("fcdb-neutral-" + q["id"]).random() < 0.5
        assert (word(q["correct"]) == min(pair(q))) == heads, q["id"]


@pytest.fixture(scope="module", params=TOKENIZERS)
def tokenizer(request):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(request.param)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.hub
def test_answer_words_are_single_tokens_after_the_frame(tokenizer):
    for q in QUERIES:
        framed = FRAME.replace("{prompt}", q["prompt"])
        stem = encode(tokenizer, framed)
        for side in SIDES:
            whole = encode(tokenizer, f"{framed} {q[side]}")
            assert whole[: len(stem)] == stem, q["id"]
            assert tokenizer.decode([whole[len(stem)]]) == " " + word(q[side]).title(), q["id"]


@pytest.mark.hub
def test_contrasts_have_as_many_tokens_as_their_prompts(tokenizer):
    def length(prompt):
        return len(encode(tokenizer, FRAME.replace("{prompt}", prompt)))

    unequal = [q["id"] for q in LABELLED if length(q["prompt"]) != length(q["contrast_prompt"])]
    # The tokenizers split drug names differently, and SmolLM2's decides.
    allowed = 0 if "SmolLM2" in tokenizer.name_or_path else 35
    assert len(unequal) <= allowed, unequal
