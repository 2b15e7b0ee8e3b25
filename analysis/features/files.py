"""Reading an SAE from a folder, a file, the Hugging Face hub or memory, without torch or pickle.

An SAE in memory is also checked against its own methods. Only methods of the given objects are
called, so torch is never imported here.
"""

import copy
import glob
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fcdb.analysis.features import libraries
from fcdb.analysis.features.formats import (
    ARRAY_OPTIONS,
    LOAD_WITH_SAELENS,
    Arrays,
    SavedSae,
    from_arrays,
    sparsify_module_folder,
)
from fcdb.analysis.features.libraries import (
    DICTIONARY_CLASSES,
    from_dictionary_learning,
    from_sparsify,
)
from fcdb.analysis.features.saelens import from_saelens, from_saelens_folder
from fcdb.errors import NotFoundError, UsageError
from fcdb.store.checked_json import digest
from fcdb.store.layout import Floats
from fcdb.terminal import quiet_downloads

SAELENS, SPARSIFY = "sae_weights.safetensors", "sae.safetensors"
GEMMA_SCOPE = ("params.npz", "params.safetensors")
LLAMA_SCOPE = "checkpoints/final.safetensors"
WEIGHTS = (SAELENS, SPARSIFY, *GEMMA_SCOPE, LLAMA_SCOPE)
CONFIG, SCALER = "cfg.json", "activation_scaler.json"
RUN_CONFIG, HYPERPARAMS = "config.json", "hyperparams.json"
_HUB_NAME = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?((?:/\w[^/]*)*)/?", re.ASCII)
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_DTYPES |= {"I64": "<i8", "I32": "<i4", "BOOL": "?"}
_UNREADABLE = (
    *(OSError, ValueError, EOFError, MemoryError, RecursionError),
    *(zlib.error, zipfile.BadZipFile, SafetensorError),
)


class Module(Protocol):
    """The protocol for an SAE in memory: any object with a `state_dict`, such as a torch module."""

    def state_dict(self) -> Mapping[str, Any]: ...


SaeSource = str | os.PathLike[str] | Mapping[str, Any] | Module
MEMORY = "memory"
# The largest allowed difference from a module's own results, as a share of a token's largest value.
# Rounding in float32 gives about 1e-6.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Origin:
    """An SAE's default name, a label for its source, and an identifier of that source.

    None of them holds a full local path, since a database may be shared.
    """

    name: str
    label: str
    identity: str


def read_sae(source: SaeSource) -> tuple[SavedSae, Origin]:
    """Read an SAE from a path, from OWNER/REPO/FOLDER on the hub, or from arrays in memory."""
    if not isinstance(source, str | os.PathLike):
        with _naming_errors("The SAE"):
            return from_memory(source), Origin("sae", MEMORY, MEMORY)
    text = os.fspath(source)
    if is_local := os.path.exists(local := os.path.expanduser(text)):  # noqa: PTH110, PTH111
        # Links are not followed: those in the hub's cache lead to files that have lost their names.
        file = _find_weights(Path(os.path.abspath(local)), text)  # noqa: PTH100
    else:
        file = _find_weights(_download(source), text)
    with _naming_errors(f"The SAE in {text}"):
        saved = _from_file(file)
    folder = file.parents[1] if _is_llama_scope(file) else file.parent
    is_named_by_file = file.name not in WEIGHTS and Path(text).name == file.name
    name = file.stem if is_named_by_file else folder.name
    if is_local:
        return saved, Origin(name, f"{file.parent.name}/{file.name}", digest(str(file.resolve())))
    label = text.removeprefix("hf://").rstrip("/")
    # At a repository's top, the cache names the folder after the commit.
    name = label.split("/")[1] if folder.parent.name == "snapshots" else name
    return saved, Origin(name, label, label)


@contextmanager
def _naming_errors(subject: str) -> Iterator[None]:
    """Re-raise errors from reading an SAE as `UsageError`s that begin with `subject`."""
    try:
        yield
    except UsageError as fault:
        raise UsageError(f"{subject} cannot be used. {fault}") from fault
    except _UNREADABLE as error:
        raise UsageError(
            f"{subject} cannot be read ({error}). Check that it is whole, and holds only numbers."
        ) from error


def _download(source: str | os.PathLike[str]) -> Path:
    """Download one SAE's files from the hub, given OWNER/REPO/FOLDER, and return the local path."""
    match = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    # A mistyped local path is not sent to the hub.
    if match is None or os.path.isdir(str(source).partition("/")[0]):  # noqa: PTH112
        raise NotFoundError(
            f"There is no SAE at {os.fspath(source)!r}. Give a folder or a file, or "
            "OWNER/REPO/FOLDER for one on the Hugging Face hub."
        )
    from huggingface_hub import snapshot_download

    repository, revision, inside = match[1], match[2], Path(match[3].lstrip("/"))
    is_weights = inside.suffix in (".safetensors", ".npz")
    folder = inside.parent if is_weights or inside.name in (CONFIG, HYPERPARAMS) else inside
    files = [inside] if is_weights else [folder / name for name in WEIGHTS]
    files += [folder / name for name in (CONFIG, SCALER, RUN_CONFIG, HYPERPARAMS)]
    files += [folder.parent / HYPERPARAMS, sparsify_module_folder(folder).parent / RUN_CONFIG]
    patterns = [glob.escape(file.as_posix()) for file in files]
    try:
        with quiet_downloads():
            snapshot = snapshot_download(repository, revision=revision, allow_patterns=patterns)
        return Path(snapshot, inside)
    except Exception as error:  # The hub's client raises those of its HTTP library too.
        reason = str(error).strip().partition("\n")[0][:200]
        raise NotFoundError(
            f"{source!r} is not a local path, and the hub did not serve {repository} ({reason}). "
            "Check the name and your connection. A gated repository also needs `hf auth login`."
        ) from error


def _find_weights(path: Path, given: str) -> Path:
    """Return the weights file at or in `path`. Messages call the path by the name `given`."""
    folder = path.parent if path.name in (CONFIG, HYPERPARAMS) else path
    if folder.is_file():
        if folder.suffix not in (".safetensors", ".npz"):
            raise UsageError(
                f"{given} is not a .safetensors or .npz file. fcdb opens no pickle, which can run "
                "code. If you trust it, load it with its library and pass the SAE to `exp.encode`."
            )
        return folder
    if len(found := [folder / name for name in WEIGHTS if (folder / name).is_file()]) == 1:
        return found[0]
    if found:
        raise UsageError(f"{given} holds both {found[0].name} and {found[1].name}. Name one file.")
    inner = sorted(f.relative_to(folder).parts[0] for n in WEIGHTS for f in folder.glob(f"*/{n}"))
    example = f", such as {inner[0]}" if inner else ""
    raise NotFoundError(
        f"{given} holds none of {', '.join(WEIGHTS)}. Name the folder of one SAE{example}. For "
        f"another layout, {LOAD_WITH_SAELENS}."
    )


def _is_llama_scope(file: Path) -> bool:
    return file.parent.name == "checkpoints" and (file.parents[1] / HYPERPARAMS).exists()


def _from_file(file: Path) -> SavedSae:
    """Read a weights file in the layout that its name and the config files around it identify."""
    folder = file.parent
    arrays = _read_npz(file) if file.suffix == ".npz" else _read_safetensors(file)
    if _is_llama_scope(file):
        return libraries.from_llama_scope(_read_json(folder.parent / HYPERPARAMS), arrays)
    if (file.name in GEMMA_SCOPE or "gemma-scope" in str(file)) and libraries.is_gemma_scope(
        arrays
    ):
        return libraries.from_gemma_scope(_read_json(folder / RUN_CONFIG), arrays, folder)
    config = _read_json(folder / CONFIG) if file.suffix == ".safetensors" else {}
    if file.name not in (SAELENS, SPARSIFY) and (not config or _has_array_options(arrays)):
        return _from_plain_file(file, arrays)
    if not config:
        raise UsageError(
            f"It has no {CONFIG} to say how it encodes. Put that beside the weights, or "
            f"{LOAD_WITH_SAELENS}."
        )
    if "d_in" in config and "encoder.weight" in arrays:
        run = _read_json(sparsify_module_folder(folder).parent / RUN_CONFIG)
        return libraries.from_sparsify_folder(config, arrays, folder, run)
    if "d_in" in config and "d_sae" in config:
        return from_saelens_folder(config, arrays, folder, _read_json(folder / SCALER))
    raise UsageError(
        f"Its {CONFIG} is not one that SAELens or sparsify wrote, so fcdb cannot tell how it "
        "encodes. Pass `exp.encode` a dict of its arrays, with its k or threshold."
    )


def _has_array_options(arrays: Arrays) -> bool:
    """Return whether `arrays` has `k` or `apply_b_dec_to_input`, which a user adds for fcdb."""
    return any(name in arrays for name in ARRAY_OPTIONS)


def _from_plain_file(file: Path, arrays: Arrays) -> SavedSae:
    """Read a file of plain arrays, and set `doubts` if an unknown library may have saved it.

    Many libraries use the same array names, but keep a threshold, a k or a scale in another file.
    """
    saved = from_arrays(arrays)
    if _has_array_options(arrays):
        return saved
    names = (CONFIG, RUN_CONFIG, HYPERPARAMS, "config.yaml", f"{file.stem}.json")
    configs = [name for name in names if file.with_name(name).exists()]
    if file.name == Path(LLAMA_SCOPE).name:
        sign = f"is named like Llama Scope's {LLAMA_SCOPE}, which needs {HYPERPARAMS} above it"
    elif configs:
        sign = f"has a {configs[0]} beside it that fcdb cannot read"
    elif any(part.startswith("models--") for part in file.parts):
        sign = "was published in a layout that fcdb does not know"
    else:
        return saved
    doubt = f"its file {sign}, so it may have a k, a threshold or a scale that fcdb would miss"
    return replace(saved, doubts=[doubt])


def _read_json(file: Path) -> dict[str, Any]:
    """Return the options in a JSON config file, or an empty dict if there is no such file."""
    if not file.exists():
        return {}
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise UsageError(f"Its {file.name} is not valid JSON ({error}). Restore it.") from error
    if not isinstance(config, dict):
        raise UsageError(f"Its {file.name} does not hold options by name.")
    return config


def _read_npz(file: Path) -> dict[str, NDArray[Any]]:
    with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        return dict(archive)


def _read_safetensors(file: Path) -> dict[str, NDArray[Any]]:
    """Read a safetensors file. The library only checks it, because NumPy has no bfloat16."""
    with safe_open(file, "numpy") as checked, file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start, arrays = stream.tell(), {}
        for name in checked.keys():  # noqa: SIM118 (It is not a dict.)
            kind, shape = header[name]["dtype"], header[name]["shape"]
            if kind not in _DTYPES:
                raise UsageError(f"Its {name} is in {kind}. Save it in float32 or bfloat16.")
            stream.seek(start + header[name]["data_offsets"][0])
            values = np.fromfile(stream, _DTYPES[kind], math.prod(shape)).reshape(shape)
            if kind == "BF16":  # It is the upper half of a float32.
                values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
            arrays[name] = values
    return arrays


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
    """Raise `UsageError` if a torch SAE's features or output on `inputs` differ from fcdb's.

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
    """Return a module's features and output, computed in float32 on the CPU as fcdb's are.

    The output is None for sparsify's own decoder, which may run only on a GPU.
    """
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
    """Return a mask of the rows that differ by over `TOLERANCE` times their largest value."""
    allowed = TOLERANCE * np.abs(ours).max(-1, keepdims=True)
    is_close: NDArray[np.bool_] = (np.abs(ours - theirs) <= allowed).all(-1)
    return ~is_close
