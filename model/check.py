"""The start-up check, which picks the fastest runner that agrees with plain forward passes."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from fcdb.memo import remembered
from fcdb.model.anatomy import Anatomy, context_length, fixed_tokens
from fcdb.model.gradients import last_read
from fcdb.model.inputs import Edit, ModelInput, Read, StoredStates
from fcdb.model.modifications import find_hooks
from fcdb.model.precision import (
    MARGIN,
    is_rounding,
    non_finite_state,
    rounding_noise,
    strict_tolerance,
)
from fcdb.model.runner import DESIGN_FAULTS, PlainRunner, Runner, describe_fault, plain_states
from fcdb.model.tree_runner import TreeRunner, tree_obstacle
from fcdb.store.layout import Floats, Indices
from fcdb.store.same_model import TOLERANCES, state_errors
from fcdb.store.sites import ATTENTION
from fcdb.terminal import Reporter

# The number of positions compared in each text. The last ones depend on all the others.
N_COMPARED = 32
# A shorter run is lengthened, so that one check serves every later set of short texts.
MIN_TOKENS, SHORT_TOKENS = 64, 24


class RunnerChoice(NamedTuple):
    """The runner that `choose_runner` picked, and an explanation of the choice for the user."""

    runner: Runner
    explanation: str


class _PassedCheck(NamedTuple):
    n_tokens: int
    n_blocks: int
    explanation: str


@remembered(lambda anatomy, *how: anatomy.signature and (anatomy.signature, *how))
def _passed_checks(anatomy: Anatomy, dtype: str, from_stored: bool) -> list[_PassedCheck]:
    """Return the cached, mutable list of checks that this model's fastest runner has passed.

    The arguments only form the cache key. The caller appends each check that passes.
    """
    return []


def start_runner(
    anatomy: Anatomy,
    longest: Indices,
    dtype: str,
    reporter: Reporter,
    n_blocks: int | None = None,
    *,
    from_stored: bool = False,
) -> Runner:
    """Choose a runner as `choose_runner` does, and tell the user which it is and why.

    This may run the model. The other arguments are those of `choose_runner`.
    """
    runner, why = choose_runner(anatomy, longest, dtype, n_blocks, from_stored=from_stored)
    if obstacle := tree_obstacle(anatomy):
        why += f"; tree cannot be used, because {obstacle}"
    reporter.say(f"{'Runner':<13} {runner.name}: {why}")
    runner.budget.reporter = reporter
    return runner


def choose_runner(
    anatomy: Anatomy,
    longest: Indices,
    dtype: str,
    n_blocks: int | None = None,
    *,
    from_stored: bool = False,
) -> RunnerChoice:
    """Run the model to find the fastest runner whose results match plain forward passes.

    `longest` has the token ids of the longest run. The runners are tried on it, on a text that
    shares a prefix with it, and on an unrelated text. Only the first `n_blocks` are compared. With
    `from_stored`, they are tried as patching uses them: on an edited run, starting from stored
    states. The check is skipped if the model has already passed it with at least as many tokens and
    blocks. A model with hooks always gets the plain runner.
    """
    plain = PlainRunner(anatomy)
    if hooks := find_hooks(anatomy.model):
        # A hook may act on texts that are not tried here, and expects one text at a time.
        return RunnerChoice(plain, f"the model has a {hooks[0]}")
    config = anatomy.model.config.get_text_config(decoder=True)
    if (n_lacking := min(MIN_TOKENS, context_length(config) or MIN_TOKENS) - len(longest)) > 0:
        longest = np.concatenate([longest, np.resize(fixed_tokens(anatomy.model), n_lacking)])
    n_blocks = anatomy.shape.n_layers if n_blocks is None else n_blocks
    passed = _passed_checks(anatomy, dtype, from_stored)
    for earlier in passed:
        if earlier.n_tokens >= len(longest) and earlier.n_blocks >= n_blocks:
            return RunnerChoice(next(_fast_runners(anatomy))(), earlier.explanation)
    inputs, stored = _branching(anatomy, longest), None
    if from_stored:
        inputs, stored = _edited(anatomy, longest)
    reads = _reads(anatomy, inputs, n_blocks, stored)

    def compute(runner: Runner) -> list[Floats]:
        return [values.cpu().numpy() for values in runner.run(inputs, reads, stored)]

    expected = compute(plain)
    for layer, states in zip(reads[0].layers, expected[0], strict=True):
        if not np.isfinite(states).all():
            raise non_finite_state(layer)

    @cache
    def rounding() -> Floats:
        with rounding_noise(anatomy.model):
            return np.asarray(MARGIN * _errors(compute(plain), expected))

    findings = []
    for make in _fast_runners(anatomy):
        runner = make()
        if isinstance(runner, TreeRunner):  # So that the longest run spans two passes.
            runner.budget.n_tokens = min(runner.budget.n_tokens, len(longest) - 1)
        try:
            errors = _errors(compute(runner), expected)
        except DESIGN_FAULTS as fault:
            findings.append(describe_fault(fault, runner.name))
            continue
        finding = f"differs from plain passes by {errors.max():.0e}"
        if is_rounding(errors, dtype, rounding):
            if errors.max() > TOLERANCES[dtype]:
                finding += ", which is within this model's own rounding"
            # Whether a model that rounds badly passes can depend on the text.
            if not findings and errors.max() <= strict_tolerance(dtype):
                passed.append(
                    _PassedCheck(len(longest), n_blocks, f"it {finding} (checked earlier)")
                )
            return RunnerChoice(make(), "; ".join([f"it {finding}", *findings]))
        findings.append(f"{runner.name} {finding}")
    return RunnerChoice(plain, "; ".join(findings))


def _fast_runners(anatomy: Anatomy) -> Iterator[Callable[[], Runner]]:
    if not tree_obstacle(anatomy):
        yield lambda: TreeRunner(anatomy, fused=True)
        yield lambda: TreeRunner(anatomy, fused=False)
    yield lambda: PlainRunner(anatomy, batched=True)


def _branching(anatomy: Anatomy, longest: Indices) -> list[ModelInput]:
    """Return test inputs: `longest`, a short text with the same prefix, and an unrelated one."""
    opening = longest[:SHORT_TOKENS]
    other = np.resize(fixed_tokens(anatomy.model), len(opening))
    branch = np.concatenate([opening[: len(opening) // 2], other[len(opening) // 2 : -1]])
    return [ModelInput(longest), ModelInput(branch), ModelInput(other)]


def _edited(anatomy: Anatomy, longest: Indices) -> tuple[list[ModelInput], StoredStates]:
    """Return two test inputs that patch `longest` near its end, and its unedited states."""
    states = torch.from_numpy(plain_states(anatomy, longest)).to(anatomy.device)
    places, n_layers = np.arange(len(longest)), anatomy.shape.n_layers
    edits = (Edit("resid", n, len(longest) - 3, states[n, 1:2]) for n in (n_layers // 2, 0))
    return [ModelInput(longest, (edit,), places) for edit in edits], StoredStates(states, places)


def _reads(
    anatomy: Anatomy, inputs: Sequence[ModelInput], n_blocks: int, stored: StoredStates | None
) -> list[Read]:
    lengths = [len(model_input.token_ids) for model_input in inputs]
    if stored:
        return [Read("resid", [n_blocks], np.arange(len(inputs)), np.array(lengths) - 1)]
    compared = [np.unique(np.linspace(0, n - 1, N_COMPARED).astype(np.int64)) for n in lengths]
    numbers = np.repeat(np.arange(len(inputs)), [len(some) for some in compared])
    positions = np.concatenate(compared)
    reads = [Read("resid", range(n_blocks + 1), numbers, positions)]
    if blocks := [block for block in anatomy.attention if block < n_blocks]:
        # Read only half of the tokens, so that both fused and explicit attention are tested.
        reads.append(Read(ATTENTION, blocks, numbers[::2], positions[::2]))
    return reads


def _errors(got: list[Floats], expected: list[Floats]) -> Floats:
    """Return the errors of `got` against `expected` as one vector, with infinity for NaN.

    It has each layer's largest relative error of a state, and then each block's largest absolute
    error of an attention weight.
    """
    errors = [state_errors(got[0], expected[0]).max(1)]
    errors += [np.abs(a - b).max((1, 2)) for a, b in zip(got[1:], expected[1:], strict=True)]
    return np.asarray(np.nan_to_num(np.concatenate(errors), nan=np.inf))


@remembered(lambda anatomy, dtype: anatomy.signature and (anatomy.signature, dtype))
def state_is_sufficient(anatomy: Anatomy, dtype: str) -> bool:
    """Return whether a token's residual stream alone determines its later activations.

    The test patches one token's state into another token. It fails for a model that feeds the
    token's embedding to every block, or whose blocks share keys.
    """
    *stem, one, other = fixed_tokens(anatomy.model)[:5]
    source, n_layers = plain_states(anatomy, [*stem, one])[:, -1:], anatomy.shape.n_layers
    edits = (
        Edit("resid", layer, len(stem), torch.from_numpy(source[layer]))
        for layer in {0, n_layers // 2, n_layers - 1}
    )
    inputs = [ModelInput(np.array([*stem, other]), (edit,)) for edit in edits]
    # In half precision, batching changes the rounding. A hook may expect one text at a time.
    runner = PlainRunner(anatomy, batched=dtype == "float32" and not find_hooks(anatomy.model))
    patched = runner.run(inputs, [last_read(inputs, n_layers)])[0][0].cpu().numpy()
    return bool(state_errors(patched, source[-1]).max() <= strict_tolerance(dtype))
