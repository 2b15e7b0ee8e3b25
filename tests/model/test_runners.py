"""Seeded properties: any trials, reads, edits and sizes of pass give plain hooks' values."""

from functools import cache

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import plain_pass, relative_error
from torch.overrides import TorchFunctionMode

from fcdb.model import attention, runner, tree_attention
from fcdb.model.anatomy import dissect
from fcdb.model.inputs import InputEdit, ModelInput, Read, StoredStates
from fcdb.model.runner import PlainRunner
from fcdb.model.tree_runner import TreeRunner
from fcdb.store.layout import ranges

PHRASE = st.sampled_from([[*range(10, 28)], [*range(10, 19), 50], [7], [8, 9, 8]])
TEXT = st.lists(PHRASE, min_size=1, max_size=3).map(np.concatenate)
TEXTS = st.lists(TEXT, min_size=1, max_size=4)
RUNNERS = {
    "tree": lambda anatomy: TreeRunner(anatomy, fused=True),
    "batched": lambda anatomy: PlainRunner(anatomy, batched=True),
}
each_runner = pytest.mark.parametrize("kind", RUNNERS)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@cache
def anatomy_of(family="qwen2"):
    with torch.no_grad():
        return dissect(tiny.make_model(family)[0])


@cache
def expected(token_ids):
    return plain_pass(anatomy_of().model, token_ids)


@each_runner
@settings(max_examples=25)
@given(st.lists(TEXTS, min_size=1, max_size=3), st.sampled_from([5, 23, 500]), st.randoms())
def test_reads_over_several_calls(kind, calls, max_tokens, random):
    chosen = RUNNERS[kind](anatomy_of())
    chosen.budget.n_tokens = max_tokens
    for texts in calls:
        # Late positions more often, so that a prefix is carried over unread.
        entries = [
            (n, max(random.randrange(len(t)), len(t) - random.choice([1, 3, 99])))
            for n, t in enumerate(texts)
        ] * 2
        numbers, positions = np.array(random.sample(entries, random.randint(1, len(entries)))).T
        layer = random.randint(1, 3)
        reads = [Read("resid", [0, layer], numbers, positions)]
        reads.append(Read("attention", [layer - 1], numbers[:1], positions[:1]))
        states, [weights] = chosen.run([ModelInput(text) for text in texts], reads)
        plain = [expected((*texts[n].tolist(),)) for n in numbers]
        wanted = [hidden[[0, layer], at] for (hidden, *_), at in zip(plain, positions, strict=True)]
        assert relative_error(states, np.stack(wanted, 1)) < 1e-4
        at = positions[0]
        np.testing.assert_allclose(weights, plain[0][1][layer - 1, :, at, : at + 1], atol=1e-4)


def last_state_under_a_hook(token_ids, edit):
    model, ids = anatomy_of().model, (*token_ids.tolist(),)

    def replace(_, args):
        states = args[0].clone()
        states[0, edit.position : edit.position + len(edit.values)] = edit.values
        return (states, *args[1:])

    with model.model.layers[edit.layer].register_forward_pre_hook(replace):
        return plain_pass(model, ids)[0][-1, -1]


@each_runner
@settings(max_examples=20)
@given(TEXTS, st.sampled_from([4, 500]), st.booleans(), st.randoms())
def test_edits_with_and_without_stored_states(kind, texts, max_tokens, from_stored, random):
    chosen = RUNNERS[kind](anatomy_of())
    chosen.budget.n_tokens = max_tokens
    lengths = np.array([len(text) for text in texts])
    states = np.concatenate([expected((*text.tolist(),))[0] for text in texts], 1)
    stored = StoredStates(torch.from_numpy(states), ranges(0 * lengths, lengths))
    places, trials = np.split(np.arange(lengths.sum()), np.cumsum(lengths)), []
    for n in random.choices(range(len(texts)), k=4):
        position = random.randrange(len(texts[n]))
        values = stored.states[1, : random.randint(1, len(texts[n]) - position)].flip(1)
        trials.append(
            ModelInput(
                texts[n], (InputEdit("resid", random.randrange(3), position, values),), places[n]
            )
        )
    ends = np.array([len(trial.token_ids) - 1 for trial in trials])
    [[got]] = chosen.run(
        trials, [Read("resid", [3], np.arange(4), ends)], stored if from_stored else None
    )
    wanted = [last_state_under_a_hook(trial.token_ids, trial.edits[0]) for trial in trials]
    assert relative_error(got, np.stack(wanted)) < 1e-4


@pytest.mark.parametrize("family", ["gemma2", "qwen2", "gpt2", "lfm2"])
def test_a_long_text_never_has_a_square_of_attention(family, monkeypatch):
    anatomy, text, scores = anatomy_of(family), np.arange(10, 210), []
    hidden, weights, _ = plain_pass(anatomy.model, text)
    monkeypatch.setattr(runner, "MAX_SQUARE_TOKENS", 50)
    monkeypatch.setattr(attention, "MAX_STRIP_SCORES", 4 * 16 * 200)
    monkeypatch.setattr(tree_attention, "MAX_SCORES", 4 * 16 * 200)

    class CountingScores(TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            if function.__name__ == "softmax":
                scores.append(args[0].numel())
            return function(*args, **kwargs or {})

    some = np.array([0, 77, 199])
    reads = [Read.of_one("resid", range(4), np.arange(200))]
    reads.append(Read.of_one("attention", list(anatomy.attention), some))
    trees = [TreeRunner(anatomy, fused=fused) for fused in (False, True) if family != "lfm2"]
    for chosen in [PlainRunner(anatomy), *trees]:
        with CountingScores():
            states, rows = chosen.run([ModelInput(text)], reads)
        assert relative_error(states, hidden) < 1e-4
        wanted = np.concatenate([weights[:, :, at, : at + 1] for at in some], -1)
        np.testing.assert_allclose(rows, wanted, atol=1e-4)
    assert 4 * 8 * 200 < max(scores) <= 4 * 16 * 200


@each_runner
@pytest.mark.parametrize(("site", "n_blocks"), [("resid", 1), ("mlp_act", 2)])
def test_a_pass_stops_after_the_last_layer_that_is_read(kind, site, n_blocks):
    anatomy, ran = anatomy_of(), []
    hooks = [b.mlp.register_forward_hook(lambda *_: ran.append(1)) for b in anatomy.blocks]
    RUNNERS[kind](anatomy).run([ModelInput(np.arange(9))], [Read.of_one(site, [1], np.array([8]))])
    for hook in hooks:
        hook.remove()
    assert len(ran) == n_blocks
