"""Finding an SAE in a folder, a file, the hub or memory, and reading it without torch or pickle."""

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

from fcdb.analysis.features.formats import SavedSae, from_arrays, from_saelens, from_sparsify
from fcdb.analysis.features.hooks import gemma_scope_hook, sparsify_hook
from fcdb.errors import NotFoundError, UsageError
from fcdb.store.checked_json import digest

SAELENS, SPARSIFY = "sae_weights.safetensors", "sae.safetensors"
GEMMA_SCOPE = ("params.npz", "params.safetensors")
WEIGHTS = (SAELENS, SPARSIFY, *GEMMA_SCOPE)
CONFIG, SCALER = "cfg.json", "activation_scaler.json"
# SAELens's list of releases says that these need centred states, and their own files do not.
CENTRED_RELEASES = (
    "GPT2-Small-SAEs-Reformatted",
    "GPT2-Small-Feature-Splitting-Experiment-Layer-8",
    "gpt2-small-mlp-out-saes",
)
_HUB_NAME = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?((?:/\w[^/]*)*)/?", re.ASCII)
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "BOOL": "?"}
_UNREADABLE = (
    *(OSError, ValueError, EOFError, MemoryError, RecursionError),
    *(zlib.error, zipfile.BadZipFile, SafetensorError),
)


class Module(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


SaeSource = str | os.PathLike[str] | Mapping[str, Any] | Module


@dataclass(frozen=True)
class Origin:
    """Where an SAE came from. It holds no local path, since a database may be shared."""

    name: str
    label: str
    identity: str


def read_sae(source: SaeSource) -> tuple[SavedSae, Origin]:
    """Read an SAE from a path, from OWNER/REPO/FOLDER on the hub, or from arrays in memory."""
    if not isinstance(source, str | os.PathLike):
        with _explained("The SAE"):
            return _from_memory(source), Origin("sae", "memory", "memory")
    text = os.fspath(source)
    if is_local := os.path.exists(local := os.path.expanduser(text)):  # noqa: PTH110, PTH111
        # Links are not followed: those in the hub's cache lead to files that have lost their names.
        file = _weights_in(Path(os.path.abspath(local)), text)  # noqa: PTH100
    else:
        file = _weights_in(_download(source), text)
    with _explained(f"The SAE in {text}"):
        saved = _from_file(file)
    name = file.parent.name if file.name in WEIGHTS else file.stem
    if is_local:
        return saved, Origin(name, f"{file.parent.name}/{file.name}", digest(str(file.resolve())))
    label = text.removeprefix("hf://").rstrip("/")
    # At a repository's top, the cache names the folder after the commit.
    name = label.split("/")[1] if file.parents[1].name == "snapshots" else name
    return saved, Origin(name, label, label)


@contextmanager
def _explained(subject: str) -> Iterator[None]:
    try:
        yield
    except UsageError as fault:
        raise UsageError(f"{subject} cannot be used. {fault}") from fault
    except _UNREADABLE as error:
        raise UsageError(
            f"{subject} cannot be read ({error}). Check that it is whole, and holds only numbers."
        ) from error


def _download(source: str | os.PathLike[str]) -> Path:
    match = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    # A slip in a local path is not sent to the hub.
    if match is None or os.path.isdir(str(source).partition("/")[0]):  # noqa: PTH112
        raise NotFoundError(
            f"There is no SAE at {os.fspath(source)!r}. Give a folder or a file, or "
            "OWNER/REPO/FOLDER for one on the Hugging Face hub."
        )
    from huggingface_hub import snapshot_download

    repository, revision, inside = match[1], match[2], Path(match[3].lstrip("/"))
    is_file = inside.name == CONFIG or inside.suffix in (".safetensors", ".npz")
    folder, weights = (inside.parent, (inside.name,)) if is_file else (inside, WEIGHTS)
    names = (*(WEIGHTS if inside.name == CONFIG else weights), CONFIG, SCALER)
    patterns = [glob.escape((folder / name).as_posix()) for name in names]
    try:
        return Path(
            snapshot_download(repository, revision=revision, allow_patterns=patterns), inside
        )
    except Exception as error:  # The hub's client raises those of its HTTP library too.
        reason = str(error).strip().partition("\n")[0][:200]
        raise NotFoundError(
            f"{source!r} is not a local path, and the hub did not serve {repository} ({reason}). "
            "Check the name and your connection. A gated repository also needs `hf auth login`."
        ) from error


def _weights_in(path: Path, given: str) -> Path:
    folder = path.parent if path.name == CONFIG else path
    if folder.is_file():
        if folder.suffix not in (".safetensors", ".npz"):
            raise UsageError(
                f"{given} is not a .safetensors or .npz file. fcdb opens no pickle, which can run "
                "code. If you trust it, load it yourself and give `exp.encode` its arrays."
            )
        return folder
    if len(found := [folder / name for name in WEIGHTS if (folder / name).is_file()]) == 1:
        return found[0]
    if found:
        raise UsageError(f"{given} holds both {found[0].name} and {found[1].name}. Name one file.")
    inner = sorted(file.parent.name for name in WEIGHTS for file in folder.glob(f"*/{name}"))
    example = f", such as {inner[0]}" if inner else ""
    raise NotFoundError(
        f"{given} holds none of {', '.join(WEIGHTS)}. Name the folder of one SAE{example}."
    )


def _from_file(file: Path) -> SavedSae:
    config = file.with_name(CONFIG)
    if file.name in (SAELENS, SPARSIFY) and not config.exists():
        raise UsageError(f"It has no {CONFIG} to say how it encodes. Put that beside the weights.")
    arrays = _read_npz(file) if file.suffix == ".npz" else _read_safetensors(file)
    if file.name in GEMMA_SCOPE or (file.suffix == ".npz" and "threshold" in arrays):
        return replace(from_arrays(arrays, is_gemma_scope=True), hook=gemma_scope_hook(file))
    if file.suffix == ".npz" or not config.exists():
        return from_arrays(arrays)
    if "encoder.weight" in arrays:
        return replace(from_sparsify(_read_json(config), arrays), hook=sparsify_hook(file))
    saved = from_saelens(_read_json(config), arrays)
    if saved.centred is None and any(release in str(file) for release in CENTRED_RELEASES):
        saved = replace(saved, centred=True)
    if (scaler := file.with_name(SCALER)).exists():
        saved = _with_scaler(saved, _read_json(scaler))
    return saved


def _with_scaler(saved: SavedSae, scaler: Mapping[str, Any]) -> SavedSae:
    """Apply what a checkpoint from the middle of training keeps beside its weights."""
    if scaler.get("has_whitening"):
        raise UsageError(
            "It is a checkpoint whose whitening is not yet folded into its weights. Use the SAE "
            "that SAELens saves when training ends."
        )
    if not saved.may_need_scale or (scale := scaler.get("scaling_factor")) is None:
        return saved
    return replace(saved, sae=replace(saved.sae, input_scale=checked_scale(scale)))


def checked_scale(scale: Any) -> float:
    if not isinstance(scale, int | float | np.floating) or not 1e-30 < scale < 1e30:
        raise UsageError(f"The input's scale must be a positive number, not {scale!r:.80}.")
    return float(scale)


def _from_memory(source: Any) -> SavedSae:
    if isinstance(source, Mapping):
        return from_arrays(_as_numpy(source))
    if not (hasattr(source, "state_dict") and hasattr(getattr(source, "cfg", None), "to_dict")):
        raise UsageError(
            f"Its type is {type(source).__name__}. Give a path, an SAE of SAELens or sparsify, or "
            "a dict of arrays such as a module's state_dict(), with the entry k for a top-k SAE."
        )
    arrays = _as_numpy(source.state_dict())
    read = from_sparsify if "encoder.weight" in arrays else from_saelens
    return read(source.cfg.to_dict(), arrays)


def _as_numpy(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Turn any torch tensors, on any device and in any precision, into arrays."""

    def converted(tensor: Any) -> Any:
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)

    return {name: converted(v) if hasattr(v, "detach") else v for name, v in entries.items()}


def _read_json(file: Path) -> dict[str, Any]:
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
    """Read the arrays one at a time. The library checks the file, but NumPy has no bfloat16."""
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
