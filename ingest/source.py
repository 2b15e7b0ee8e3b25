"""Finding a model, and describing it before any weight is loaded."""

import copy
import hashlib
import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto import modeling_auto
from transformers.utils.hub import resolve_revision

from fcdb.errors import ModelError, UsageError
from fcdb.ingest.aliases import hub_id
from fcdb.ingest.hardware import choose_device, gpus_to_spread_over, weight_budget
from fcdb.ingest.load_errors import explained
from fcdb.ingest.options import ALL_GPUS
from fcdb.ingest.precision import HALVES, computing_in
from fcdb.store.manifest import Shape
from fcdb.terminal import human_size

_MODEL_FILES = ("config.json", "*.safetensors", "pytorch_model*.bin", "*.py")


class ModelSource(ABC):
    """A model's name, configuration and tokenizer, and a way to its weights."""

    def __init__(self, name: str, config: Any, tokenizer: Any) -> None:
        self.name, self._given_tokenizer = name, tokenizer
        self.config = config.get_text_config(decoder=True)

    @cached_property
    def tokenizer(self) -> Any:
        given = self._given_tokenizer
        tokenizer = self._own_tokenizer() if given is None else given
        if not getattr(tokenizer, "is_fast", False) or not tokenizer.tokenize("The answer"):
            raise ModelError(
                f"{self.name} has no usable tokenizer. Save its tokenizer.json beside the model."
            )
        return tokenizer

    @abstractmethod
    def _own_tokenizer(self) -> Any: ...

    @property
    @abstractmethod
    def revision_kind(self) -> str:
        """What comes before the dash in `revision`. A hub commit has nothing."""

    @property
    @abstractmethod
    def revision(self) -> str:
        """What identifies the weights: a hub commit, or a digest of them."""

    @abstractmethod
    def placement(self, dtype: str, device: str | None) -> tuple[torch.device, torch.dtype]:
        """Where the weights would be held, and in which type."""

    @abstractmethod
    def opened(self, dtype: str, device: str | None) -> AbstractContextManager[Any]:
        """The model, ready to capture from."""

    @cached_property
    def tokenizer_digest(self) -> str:
        vocabulary = json.dumps(self.tokenizer.get_vocab(), sort_keys=True)
        return hashlib.sha256(vocabulary.encode()).hexdigest()[:16]

    @property
    def expected_shape(self) -> Shape:
        """The sizes that the configuration states. Running the model confirms them."""
        config, n_layers = self.config, self.config.num_hidden_layers
        kinds = getattr(config, "layer_types", None) or ["attention"] * n_layers
        blocks = [i for i, kind in enumerate(kinds) if "attention" in kind and "linear" not in kind]
        n_heads = getattr(config, "num_attention_heads", 1)
        return Shape(n_layers, config.hidden_size, n_heads, config.vocab_size, tuple(blocks))

    @property
    def context_length(self) -> int | None:
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length, a token's state depends on how many tokens follow it.
            return int(rope["original_max_position_embeddings"])
        names = ("max_position_embeddings", "max_seq_len")
        return next(filter(None, (getattr(self.config, name, None) for name in names)), None)


class SavedModel(ModelSource):
    """A model on the hub or in a folder."""

    def __init__(
        self, given: str, revision: str | None, trust_remote_code: bool, tokenizer: Any = None
    ) -> None:
        folder = Path(given).expanduser()
        self._folder = folder.resolve() if (folder / "config.json").is_file() else None
        name = str(self._folder or hub_id(given))
        if self._folder is None and (Path(name).exists() or given.startswith((".", "/", "~"))):
            raise ModelError(
                f"{given} is not a folder with a config.json. Give the folder that "
                "save_pretrained wrote, a Hugging Face id, or an alias from `fcdb models`."
            )
        if self._folder and revision:
            raise UsageError("--revision picks a commit on the hub. Leave it out for a folder.")
        with explained(name):
            self._commit = resolve_revision(name, revision)
            self._loading = {"revision": self._commit, "trust_remote_code": trust_remote_code}
            self._full_config = AutoConfig.from_pretrained(name, **self._loading)
            _require_decoder(name, self._full_config)
            with torch.device("meta"):
                self._n_parameters = self._from_config().num_parameters()
        super().__init__(name, self._full_config, tokenizer)

    def _own_tokenizer(self) -> Any:
        with explained(self.name):
            return AutoTokenizer.from_pretrained(self.name, **self._loading)

    @property
    def revision_kind(self) -> str:
        return "files" if self._folder else ""

    @cached_property
    def revision(self) -> str:
        if self._folder is None:
            if commit := getattr(self._commit, "resolved", None):
                return str(commit)
            raise ModelError(
                f"The hub did not say which commit of {self.name} this is, so it cannot be "
                "recorded. Try again, or download the model and give its folder."
            )
        digest = hashlib.sha256()
        for path in sorted(path for files in _MODEL_FILES for path in self._folder.glob(files)):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return f"files-{digest.hexdigest()[:32]}"

    def placement(self, dtype: str, device: str | None) -> tuple[torch.device, torch.dtype]:
        place, asked = choose_device(device), getattr(torch, dtype)
        # A half-precision checkpoint can stay as it is, and be widened a weight at a time.
        saved = self.config.dtype if dtype == "float32" and self.config.dtype in HALVES else asked
        room = sum(map(weight_budget, gpus_to_spread_over(device) or [place]))
        for weights in (asked, saved):
            if self._n_parameters * weights.itemsize <= room:
                return place, weights
        narrower = ", or pass --dtype bfloat16" if saved == torch.float32 else ""
        raise ModelError(
            f"{self.name} needs {human_size(self._n_parameters * saved.itemsize)} for its weights, "
            f"but {place} has room for {human_size(room)}. "
            f"Use --device-map auto, --device cpu or a smaller model{narrower}."
        )

    @contextmanager
    def opened(self, dtype: str, device: str | None) -> Iterator[Any]:
        place, weights = self.placement(dtype, device)
        # Only GPUs are offered, so that no weight is left on the disk.
        budgets = {gpu.index: int(weight_budget(gpu)) for gpu in gpus_to_spread_over(device)}
        with explained(self.name):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=weights,
                device_map="auto" if device == ALL_GPUS else place,
                max_memory=budgets or None,
                attn_implementation="eager",
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # So that they are reported below.
                **self._loading,
            )
            model, report = loaded
            _require_all_weights(self.name, report)
            if weights != getattr(torch, dtype):
                self._restore_float32_constants(model)
        with computing_in(model, dtype):
            yield model

    def _from_config(self) -> Any:
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(self._full_config),
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=self._loading["trust_remote_code"],
        )

    def _restore_float32_constants(self, model: Any) -> None:
        """Loading in half precision also rounds constants, such as Gemma's embedding scale."""
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            exact = self._from_config()
        saved = set(exact.state_dict())
        for name, constant in exact.named_buffers():
            if name not in saved:
                owner, _, attribute = name.rpartition(".")
                setattr(
                    model.get_submodule(owner),
                    attribute,
                    constant.to(model.get_buffer(name).device),
                )


class LoadedModel(ModelSource):
    """A model that the caller holds. It is handed back as it was."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        if not hasattr(model, "get_output_embeddings"):
            raise UsageError("model must be a name, a folder or a transformers model.")
        name = model.name_or_path or model.config.model_type
        _require_decoder(name, model.config)
        if model.get_output_embeddings() is None:
            raise ModelError(f"{name} has no LM head. Load it with AutoModelForCausalLM.")
        self._model = model
        super().__init__(name, model.config, tokenizer)

    def _own_tokenizer(self) -> Any:
        raise UsageError("Give a loaded model's tokenizer too, with tokenizer=.")

    @property
    def revision_kind(self) -> str:
        return "weights"

    @cached_property
    def revision(self) -> str:
        # Its weights may have been trained or edited since they were loaded.
        settings = self.config.to_dict() | {"transformers_version": None, "_name_or_path": None}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        for _, weight in sorted(self._model.state_dict().items()):
            digest.update(weight.cpu().contiguous().flatten().view(torch.uint8).numpy())
        return f"weights-{digest.hexdigest()[:32]}"

    def placement(self, dtype: str, device: str | None) -> tuple[torch.device, torch.dtype]:
        place, weights = self._model.device, self._model.dtype
        if device is not None and choose_device(device).type != place.type:
            raise UsageError(f"The model is on {place}. Move it to {device}, or leave out device.")
        if weights not in (getattr(torch, dtype), *(HALVES if dtype == "float32" else ())):
            raise UsageError(f"The model is in {weights}. Load it in {dtype}, or leave out dtype.")
        return place, weights

    @contextmanager
    def opened(self, dtype: str, device: str | None) -> Iterator[Any]:
        self.placement(dtype, device)
        with computing_in(self._model, dtype):
            yield self._model


def _require_all_weights(name: str, report: dict[str, Any]) -> None:
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would "
            "be random. Use a checkpoint that was saved as a causal language model."
        )
    if mismatched := sorted(report["mismatched_keys"]):
        raise ModelError(
            f"The weight {mismatched[0][0]} of {name} has another shape than its config.json "
            "gives. Use the configuration that the weights were saved with."
        )
    if unused := sorted(report["unexpected_keys"]):
        message = f"{name} has {len(unused)} weights that are not used, such as {unused[0]}."
        warnings.warn(message, stacklevel=2)


def _require_decoder(name: str, config: Any) -> None:
    kind = config.model_type
    masked = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    causal = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or (
        "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    )
    if config.is_encoder_decoder:
        what = "an encoder-decoder model"
    elif masked and not getattr(config, "is_decoder", False):
        what = "an encoder model"
    elif not causal:
        what = "not a causal language model"
    else:
        return
    raise ModelError(
        f"{name} is {what} ({kind}). fcdb needs a decoder-only language model; "
        "`fcdb models` lists some."
    )
