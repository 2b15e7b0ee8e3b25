"""Reading an SAE that is already in memory, and checking the result against its own methods.

Only methods of the given objects are called, so torch is never imported here.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fcdb.analysis.features.formats import SavedSae, from_arrays
from fcdb.analysis.features.libraries import (
    DICTIONARY_CLASSES,
    from_dictionary_learning,
    from_sparsify,
)
from fcdb.analysis.features.saelens import from_saelens
from fcdb.errors import UsageError
from fcdb.store.layout import Floats

# As a share of a token's largest value. Rounding in float32 gives about 1e-6.
TOLERANCE = 1e-3


class Module(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


def from_memory(source: Any) -> SavedSae:
    """Read a dict of arrays, or an SAE of SAELens, sparsify or dictionary_learning."""
    if isinstance(source, Mapping):
        return from_arrays(_as_numpy(source))
    if hasattr(source, "state_dict"):
        arrays = _as_numpy(source.state_dict())
        if hasattr(getattr(source, "cfg", None), "to_dict"):
            read = from_sparsify if "encoder.weight" in arrays else from_saelens
            return read(source.cfg.to_dict(), arrays)
        for base in type(source).__mro__:
            if base.__name__ in DICTIONARY_CLASSES and "dictionary_learning" in base.__module__:
                return from_dictionary_learning(base.__name__, arrays)
    raise UsageError(
        f"Its type is {type(source).__name__}. Give a path, an SAE of SAELens, sparsify or "
        "dictionary_learning, or a dict of arrays such as a module's state_dict(), with the entry "
        "k for a top-k SAE."
    )


def _as_numpy(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Turn any torch tensors, on any device and in any precision, into arrays."""

    def converted(tensor: Any) -> Any:
        if tensor.is_meta:
            raise UsageError("Its weights are on the meta device. Load them first.")
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)

    return {name: converted(v) if hasattr(v, "detach") else v for name, v in entries.items()}


def require_same_as_module(module: Any, saved: SavedSae, inputs: Floats) -> None:
    """Refuse a module whose own features or output differ from fcdb's on some of its inputs.

    Its weights and config do not show what a subclass, a hook or a newer library computes.
    """
    sae, name = replace(saved.sae, centred=False, input_scale=1.0), type(module).__name__
    # Rounding decides a feature that lies on its threshold or ties for the k-th place. A small
    # change of the input ends such a tie, so only a token that differs both times counts.
    jitter = np.random.default_rng(0).normal(1, 0.01, inputs.shape).astype(np.float32)
    differs = np.ones((2, len(inputs)), bool)
    for states in (inputs, inputs * jitter):
        features, output = sae.run(states)
        try:
            own_features, own_output = _run_module(module, saved, states)
            differs[0] &= _rows_differ(features.toarray(), own_features)
            differs[1] &= own_output is not None and _rows_differ(output, own_output)
        except Exception as error:  # The module's code can raise anything.
            raise UsageError(
                f"The {name} could not be run to check fcdb's reading of it ({error!r:.200}). "
                "Save it with its library, and give the folder instead."
            ) from error
    for what, tokens in zip(("features", "reconstructions"), differs, strict=True):
        if tokens.any():
            raise UsageError(
                f"The {name} computes other {what} than a plain {saved.architecture} SAE with its "
                f"weights, on {tokens.sum()} of {len(tokens)} sampled tokens. fcdb cannot "
                "reproduce it. Remove any hooks from it, or apply it to `exp.batches` yourself."
            )


def _run_module(module: Any, saved: SavedSae, states: Floats) -> tuple[Floats, Floats | None]:
    """Return a module's features and output, computed in float32 on the CPU as fcdb's are."""
    # The copy leaves the user's module as it is. It shares any weights that need no conversion.
    weights = {id(t): t.detach().cpu() for t in (*module.parameters(), *module.buffers())}
    module = copy.deepcopy(module, weights).float().eval()
    inputs = next(module.parameters()).new_tensor(states)
    if saved.format == "sparsify":
        values, indices, *_ = module.encode(inputs)
        features = inputs.new_zeros(len(inputs), saved.sae.n_features).scatter(1, indices, values)
        # Where Triton is installed, sparsify's own decoder runs only on a GPU.
        methods = (module.decode, module.forward)
        is_plain = all(method.__module__.startswith("sparsify.") for method in methods)
        return features.numpy(), None if is_plain else module(inputs).sae_out.numpy()
    if saved.format == "saelens":
        module.turn_off_forward_pass_hook_z_reshaping()  # The heads are already side by side.
        module.use_error_term = False
    return module.encode(inputs).to_dense().numpy(), module(inputs).numpy()


def _rows_differ(ours: Floats, theirs: Floats) -> NDArray[np.bool_]:
    allowed = TOLERANCE * np.abs(ours).max(-1, keepdims=True)
    is_close: NDArray[np.bool_] = (np.abs(ours - theirs) <= allowed).all(-1)
    return ~is_close
