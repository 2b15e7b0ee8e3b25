"""The start-up check, which picks the fastest runner that agrees with plain forward passes."""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

from fcdb.memo import remembered
from fcdb.model.anatomy import Anatomy, context_length, fixed_tokens
from fcdb.model.encoders import text_config
from fcdb.model.fingerprint import kind_and_settings
from fcdb.model.gradients import last_read
from fcdb.model.inputs import InputEdit, ModelInput, Read, StartingStates, StoredStates
from fcdb.model.modifications import find_hooks, has_only_library_code, has_remote_code
from fcdb.model.precision import (
    MARGIN,
    SAFETY_FACTOR,
    excess_error,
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

# The number of positions compared in the longest run. The last ones depend on all the others.
N_COMPARED = 32
# Every block is tried on this many of the longest run's first tokens.
OPENING_TOKENS = 16
# A shorter run is lengthened, so that one check serves every later set of short texts.
MIN_TOKENS = 64
# The longest run's last tokens are computed apart from the others, as those after a prefix are.
ENDING_TOKENS = 8
_BLOCK_NUMBER = re.compile(r"layer_(idx|id|index|num|number)")


class RunnerChoice(NamedTuple):
    """The runner that `choose_runner` picked, and an explanation of the choice for the user."""

    runner: Runner
    explanation: str


class _Trial(NamedTuple):
    """The arguments of `Runner.run` for one comparison."""

    inputs: list[ModelInput]
    reads: list[Read]
    stored: StoredStates | None = None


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

    `longest` has the token ids of the longest run. All of the first `n_blocks` blocks are compared
    on its opening. With `from_stored`, that is done as patching does it: on an edited run, starting
    from stored states. Masks and positions are then tested in one block of each kind, on the whole
    run, on texts that share prefixes with it, and on an unrelated text.

    The check is skipped if the model has already passed it with at least as many tokens and blocks.
    A model with hooks always gets the plain runner.
    """
    plain = PlainRunner(anatomy)
    if hooks := find_hooks(anatomy.model):
        # A hook may act on texts that are not tried here, and expects one text at a time.
        return RunnerChoice(plain, f"the model has a {hooks[0]}")
    config = text_config(anatomy.model.config)
    if (n_lacking := min(MIN_TOKENS, context_length(config) or MIN_TOKENS) - len(longest)) > 0:
        longest = np.concatenate([longest, np.resize(fixed_tokens(anatomy.model), n_lacking)])
    n_blocks = anatomy.shape.n_layers if n_blocks is None else n_blocks
    passed = _passed_checks(anatomy, dtype, from_stored)
    for earlier in passed:
        if earlier.n_tokens >= len(longest) and earlier.n_blocks >= n_blocks:
            return RunnerChoice(next(iter(_fast_runners(anatomy).values()))(), earlier.explanation)
    opening = (_edited if from_stored else _unedited)(anatomy, longest[:OPENING_TOKENS], n_blocks)
    branching = _branching(anatomy, longest, _blocks_of_every_kind(anatomy, n_blocks))
    reads = opening.reads + branching.reads

    def compute(make: Callable[[], Runner]) -> list[Floats]:
        results, runner = make().run(*opening), make()
        if isinstance(runner, TreeRunner):  # So that the texts span two passes.
            runner.budget.n_tokens = min(runner.budget.n_tokens, len(longest) - ENDING_TOKENS)
        return [values.cpu().numpy() for values in results + runner.run(*branching)]

    reference = partial(PlainRunner, anatomy, sparing=True)
    expected = compute(reference)
    for read, values in zip(reads, expected, strict=True):
        for layer, states in zip(read.layers, values, strict=True):
            if read.site == "resid" and not np.isfinite(states).all():
                raise non_finite_state(layer)

    @cache
    def rounding() -> Floats:
        with rounding_noise(anatomy.model):
            return np.asarray(MARGIN * _errors(reads, compute(reference), expected))

    # Rounding has few blocks in which to grow in the second trial, so that one is judged strictly.
    counts = [sum(len(read.layers) for read in trial.reads) for trial in (opening, branching)]
    tolerances = np.repeat([strict_tolerance(dtype), TOLERANCES[dtype] / SAFETY_FACTOR], counts)
    findings = []
    for name, make in _fast_runners(anatomy).items():
        try:
            errors = _errors(reads, compute(make), expected)
        except DESIGN_FAULTS as fault:
            findings.append(describe_fault(fault, name))
            continue
        finding = f"differs from plain passes by {errors.max():.0e}"
        if is_rounding(errors, tolerances, rounding):
            if errors.max() > TOLERANCES[dtype]:
                finding += ", which is within this model's own rounding"
            # Whether a model that rounds badly passes can depend on the text.
            if not findings and errors.max() <= strict_tolerance(dtype):
                passed.append(
                    _PassedCheck(len(longest), n_blocks, f"it {finding} (checked earlier)")
                )
            return RunnerChoice(make(), "; ".join([f"it {finding}", *findings]))
        findings.append(f"{name} {finding}")
    return RunnerChoice(plain, "; ".join(findings))


def _fast_runners(anatomy: Anatomy) -> dict[str, Callable[[], Runner]]:
    """Return functions that make the runners which may suit the model, by name, fastest first."""
    makers: dict[str, Callable[[], Runner]] = {}
    if not tree_obstacle(anatomy):
        makers["tree"] = partial(TreeRunner, anatomy, fused=True)
        makers["unfused tree"] = partial(TreeRunner, anatomy, fused=False)
    return makers | {"batched": partial(PlainRunner, anatomy, batched=True)}


def _blocks_of_every_kind(anatomy: Anatomy, n_blocks: int) -> int:
    """Return how many blocks must run in order to meet every kind among the first `n_blocks`.

    Blocks are of one kind if they have the same type of layer, modules and settings, and so differ
    only in their weights. In a model with remote code or a user's own, any block may be special.
    """
    if has_remote_code(anatomy.model) or not has_only_library_code(anatomy.model):
        return n_blocks
    config = text_config(anatomy.model.config)
    layer_types = getattr(config, "layer_types", None) or [None] * n_blocks
    firsts: dict[Hashable, int] = {}
    for number, block in enumerate(anatomy.blocks[:n_blocks]):
        modules = tuple(
            (kind, frozenset(item for item in settings if not _BLOCK_NUMBER.fullmatch(item[0])))
            for kind, settings in map(kind_and_settings, block.modules())
        )
        firsts.setdefault((layer_types[number], modules), number)
    return max(firsts.values(), default=-1) + 1


def _unedited(anatomy: Anatomy, opening: Indices, n_blocks: int) -> _Trial:
    """Return a trial of one short text, at all of its tokens."""
    positions = np.arange(len(opening))
    return _Trial([ModelInput(opening)], _reads(anatomy, n_blocks, 0 * positions, positions))


def _branching(anatomy: Anatomy, longest: Indices, n_blocks: int) -> _Trial:
    """Return a trial of `longest`, with texts that share much, little and none of it."""
    other = np.array(fixed_tokens(anatomy.model))
    branch = np.concatenate([longest[: len(other) // 2], other[len(other) // 2 : -1]])
    texts = [longest[:-ENDING_TOKENS], longest, branch, other]
    compared = [
        np.unique(np.linspace(0, len(texts[0]) - 1, N_COMPARED).astype(np.int64)),
        np.arange(len(texts[0]), len(longest)),
        np.arange(len(branch)),
        np.arange(len(other)),
    ]
    numbers = np.repeat(np.arange(len(texts)), [len(some) for some in compared])
    positions = np.concatenate(compared)
    reads = _reads(anatomy, n_blocks, numbers, positions)
    # A fault in attention shows far more in its own output than in the residual stream.
    # Each block has its own read, because the width can differ between them, as in Gemma 4.
    blocks = (block for block in anatomy.sites["head_out"] if block < n_blocks)
    reads += [Read("head_out", [block], numbers, positions) for block in blocks]
    return _Trial([ModelInput(text) for text in texts], reads)


def _edited(anatomy: Anatomy, opening: Indices, n_blocks: int) -> _Trial:
    """Return a trial of two inputs that patch `opening` near its end, from its stored states."""
    states = torch.from_numpy(plain_states(anatomy, opening)).to(anatomy.device)
    places, n_layers = np.arange(len(opening)), anatomy.shape.n_layers
    edits = (InputEdit("resid", n, len(opening) - 3, states[n, 1:2]) for n in (n_layers // 2, 0))
    inputs = [ModelInput(opening, (edit,), places) for edit in edits]
    return _Trial(inputs, [last_read(inputs, n_blocks)], StoredStates(states, places))


def _reads(anatomy: Anatomy, n_blocks: int, numbers: Indices, positions: Indices) -> list[Read]:
    """Return reads of the states and the attention weights at `positions` of inputs `numbers`."""
    reads = [Read("resid", range(n_blocks + 1), numbers, positions)]
    blocks = [block for block in anatomy.attention if block < n_blocks]
    if blocks and not anatomy.is_encoder:
        # Read only a third of the tokens, so that the fused kernels are tested on the others.
        reads.append(Read(ATTENTION, blocks, numbers[::3], positions[::3]))
    return reads


def _errors(reads: Sequence[Read], got: list[Floats], expected: list[Floats]) -> Floats:
    """Return the errors of `got` against `expected` as one vector, with infinity for NaN.

    For each read and layer, it has the largest relative error of a state, or the largest absolute
    error of an attention weight.
    """
    errors = [
        np.abs(a - b).max((1, 2)) if read.site == ATTENTION else state_errors(a, b).max(1)
        for read, a, b in zip(reads, got, expected, strict=True)
    ]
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
        InputEdit("resid", layer, len(stem), torch.from_numpy(source[layer]))
        for layer in {0, n_layers // 2, n_layers - 1}
    )
    inputs = [ModelInput(np.array([*stem, other]), (edit,)) for edit in edits]
    # In half precision, batching changes the rounding. A hook may expect one text at a time.
    runner = PlainRunner(anatomy, batched=dtype == "float32" and not find_hooks(anatomy.model))
    patched = runner.run(inputs, [last_read(inputs, n_layers)])[0][0].cpu().numpy()
    return bool(state_errors(patched, source[-1]).max() <= strict_tolerance(dtype))


def can_skip_blocks(
    runner: Runner, token_ids: Indices, first: int, n_blocks: int, dtype: str
) -> bool:
    """Return whether a runner gets the right states when it starts at the block `first`.

    They are compared after `n_blocks` blocks, on the opening of `token_ids`. The test fails for a
    model whose blocks share keys, or hand each other more than the residual stream.
    """
    anatomy, model_input = runner.anatomy, ModelInput(token_ids[:OPENING_TOKENS])
    if find_hooks(anatomy.model):  # A hook may depend on what it saw in earlier blocks.
        return False
    positions = np.arange(len(model_input.token_ids))
    read = Read.of_one("resid", [first, n_blocks], positions)
    compute = partial(PlainRunner(anatomy).read_one, model_input, read)
    expected = compute()
    start = StartingStates(first, torch.from_numpy(expected[0]).to(anatomy.device), [positions])
    try:
        [states] = runner.run([model_input], [read], start=start)
    except DESIGN_FAULTS as fault:
        describe_fault(fault, "block skipping")
        return False
    tolerance = strict_tolerance(dtype)
    return not excess_error(anatomy.model, compute, states.cpu().numpy(), expected, tolerance)
