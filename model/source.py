"""Finding a model, and describing it before any weight is loaded."""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import cached_file, resolve_revision
from transformers.utils.peft_utils import find_adapter_config_file

from fcdb.errors import ModelError, UsageError
from fcdb.model.aliases import hub_id
from fcdb.model.exact_weights import exact_constants, restore_wider_weights
from fcdb.model.hardware import choose_device, gpus_to_spread_over, weight_budget
from fcdb.model.load_errors import explained, require_all_weights, require_decoder
from fcdb.model.modifications import find_hooks, require_exact_quantisation
from fcdb.model.options import ALL_GPUS
from fcdb.model.precision import HALVES, computing_in, has_replaceable_attention
from fcdb.store.captures import ATTENTION
from fcdb.store.manifest import Shape
from fcdb.terminal import human_size

_MODEL_FILES = ("config.json", "*.safetensors", "pytorch_model*.bin", "*.py")


class ModelSource(ABC):
    """A model's name, configuration and tokenizer, and a way to its weights."""

    def __init__(self, name: str, config: Any, tokenizer: Any, model: Any) -> None:
        """`model` need not have its weights."""
        self.name, self._given_tokenizer, self.hooks = name, tokenizer, find_hooks(model)
        self.has_replaceable_attention = has_replaceable_attention(model)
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

    def recognise(self, revision: str) -> None:  # noqa: B027
        """Take a recorded revision as its own, if that is another name for the same weights."""

    def describe_weights(self) -> list[str]:
        """Short phrases for how the weights differ from those that `name` stands for."""
        return []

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

    def expected_width(self, site: str) -> int:
        """Return how many values a site has for each token, as far as the configuration says."""
        shape = self.expected_shape
        if site == "mlp_act":
            return self.block_size("intermediate_size", "n_inner", "ffn_dim") or 4 * shape.n_units
        if site == "head_out":
            return shape.n_heads * self.block_size("v_head_dim", "head_dim") or shape.n_units
        return shape.n_heads if site == ATTENTION else shape.n_units

    def block_size(self, *names: str) -> int:
        """Return the first of these settings that is a number, at its largest, or else 0."""
        varies = getattr(self.config, "is_heterogeneous", False)
        configs = list(self.config.per_layer_config) if varies else [self.config]
        for name in names:
            if sizes := [
                n for config in configs if isinstance(n := getattr(config, name, None), int)
            ]:
                return max(sizes)
        return 0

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
        if (folder / "adapter_config.json").is_file():
            raise _holds_adapter(given)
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
            if find_adapter_config_file(name, revision=self._commit):
                raise _holds_adapter(name)
            self._full_config = AutoConfig.from_pretrained(name, **self._loading)
            require_decoder(name, self._full_config)
            with torch.device("meta"):
                empty = self._from_config()
        self._n_parameters = empty.num_parameters()
        super().__init__(name, self._full_config, tokenizer, empty)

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
            require_all_weights(self.name, report)
            require_exact_quantisation(model, self.name, dtype)
            if is_narrowed := weights != getattr(torch, dtype):
                config = cached_file(self.name, "config.json", revision=self._commit)
                restore_wider_weights(model, Path(str(config)).parent, report["unexpected_keys"])
        with (
            exact_constants(model, dtype) if is_narrowed else nullcontext(),
            computing_in(model, dtype),
        ):
            yield model

    def _from_config(self) -> Any:
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(self._full_config),
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=self._loading["trust_remote_code"],
        )


def _holds_adapter(name: str) -> ModelError:
    return ModelError(
        f"{name} holds a PEFT adapter (adapter_config.json), which fcdb does not load by name. "
        "Merge it into its base model with merge_and_unload() and save that in a new folder, or "
        "load it in Python and give the loaded model."
    )
