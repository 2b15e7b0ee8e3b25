"""Find the base model of a saved PEFT adapter, and load the adapter into that model."""

import json
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fcdb.errors import ModelError
from fcdb.model.checkpoint import (
    ADAPTER_CONFIG,
    CONFIG,
    WEIGHT_FILES,
    Checkpoint,
    explained,
    local_folder,
)
from fcdb.model.hardware import execution_device
from fcdb.model.modifications import require_adapter_in_blocks
from fcdb.model.precision import HALVES

_NAME = "default"


class SavedAdapter:
    """A PEFT adapter in a folder or on the hub. Its weights are loaded by `apply`."""

    def __init__(self, checkpoint: Checkpoint, config_file: Path) -> None:
        self.checkpoint, self._folder = checkpoint, str(config_file.parent)
        if not find_spec("peft"):
            raise ModelError(
                f"{checkpoint.name} holds a PEFT adapter, and the package peft is not installed. "
                "Run `pip install peft`."
            )
        from peft import PeftConfig

        with explained(f"The adapter {checkpoint.name}"):
            self._config: Any = PeftConfig.from_pretrained(self._folder)
            # peft drops the settings that it does not know, and only warns.
            saved = json.loads(config_file.read_bytes())
            unknown = [name for name in saved.keys() - vars(self._config).keys() if saved[name]]
        require_adapter_in_blocks(checkpoint.name, self._config)
        if unknown:
            raise ModelError(
                f"The adapter {checkpoint.name} has the setting {min(unknown)!r}, which this "
                f"version of peft would ignore. Upgrade peft, or remove it from {ADAPTER_CONFIG}."
            )

    def find_base(self, commit: str | None) -> Checkpoint:
        """Return the base model: the weights saved beside the adapter, or the model it names.

        `commit` pins a base model on the hub, in place of the revision in the adapter's config.
        Raise `ModelError` if the base model cannot be found.
        """
        own, name = self.checkpoint, self._config.base_model_name_or_path
        has_weights = own.folder and any(any(own.folder.glob(files)) for files in WEIGHT_FILES)
        if (has_weights or name == own.name) and own.file(CONFIG):
            return own
        remedy = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to a hub id or a folder."
        if not name:
            raise ModelError(f"The adapter {own.name} does not name its base model. {remedy}")
        revision = None if local_folder(name) else commit or self._config.revision
        try:
            base = Checkpoint(name, revision, own.keywords["trust_remote_code"])
            if base.file(CONFIG):
                return base
        except ModelError as error:
            message = f"The adapter {own.name} needs its base model. {error} {remedy}"
            raise ModelError(message) from error
        raise ModelError(f"The adapter {own.name} needs {name}, which has no {CONFIG}. {remedy}")

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        """The adapter's weights as meta tensors (shapes and types). Reading this downloads them."""
        from peft import load_peft_weights

        own = self.checkpoint
        if not (own.file("adapter_model.safetensors") or own.file("adapter_model.bin")):
            raise ModelError(
                f"The adapter {own.name} has no adapter_model.safetensors. Save it again."
            )
        with explained(f"The adapter {own.name}"):
            weights: dict[str, Tensor] = load_peft_weights(self._folder, device="cpu")
        return {name: weight.to("meta") for name, weight in weights.items()}

    @property
    def is_for_multimodal_class(self) -> bool:
        """Whether the adapter's weights are named as in the model's vision-and-text class."""
        return any(".language_model." in name for name in self._weights)

    def apply(self, model: Any, dtype: str, n_vocab: int) -> None:
        """Add the adapter's layers to `model`, and raise if any weight is missing or unused.

        `dtype` is the precision in which the model will compute. The embedding is resized to
        `n_vocab` rows, or to the size of the adapter's own embedding if it has saved one.
        """
        from peft import PeftModel

        name = self.checkpoint.name
        with explained(f"The adapter {name}"), torch.random.fork_rng(devices=[]):
            _resize_embeddings(model, self._saved_vocabulary_size(model) or n_vocab)
            wrapper = PeftModel(model, self._config, _NAME)
            if dtype == "float32":
                self._upcast_adapter_weights(wrapper)
            report = wrapper.load_adapter(
                self._folder,
                _NAME,
                torch_device="cpu",
                key_mapping=getattr(model, "_checkpoint_conversion_mapping", {}),
                strict_adapter_check="ignore",  # The keys are checked below.
            )
        unused = self._without_copies(report.unexpected_keys)
        for keys, fault in (
            (unused, "has {} weights with no place in its base model"),
            (report.missing_keys, "lacks {} weights"),
        ):
            if keys:
                raise ModelError(
                    f"The adapter {name} {fault.format(len(keys))}, such as {min(keys)}. Use an "
                    "adapter that was saved whole from this causal language model."
                )

    def require_added_tokens(self, model: Any, token_ids: range) -> None:
        """Raise unless each of `token_ids` has an embedding and a row in the LM head."""
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if token_ids.stop <= model.config.get_text_config(decoder=True).vocab_size:
            ids = torch.arange(token_ids.start, token_ids.stop, device=execution_device(model))
            states = embedding(ids[None])
            if states.isfinite().all() and head(torch.zeros_like(states[:, :1])).isfinite().all():
                return
        raise ModelError(
            f"The tokenizer of {self.checkpoint.name} has added tokens, but the adapter has no "
            "embeddings for them, or no rows of the LM head. Save it with "
            "save_embedding_layers=True, or list both layers in modules_to_save."
        )

    def _saved_vocabulary_size(self, model: Any) -> int | None:
        """Return the number of rows in the adapter's saved embedding, or None if it has none."""
        embedding = model.get_input_embeddings()
        path = next(path for path, module in model.named_modules() if module is embedding)
        wrappers = ("", ".base_layer", ".token_adapter.base_layer")
        names = tuple(f"{path}{wrapper}.weight" for wrapper in wrappers)
        return next(
            (len(saved) for key, saved in self._weights.items() if key.endswith(names)), None
        )

    def _without_copies(self, unused: list[str]) -> list[str]:
        """Filter out the names in `unused` whose weights are copies of a weight that was loaded.

        PEFT saves a resized embedding or LM head under several names, and loads only one of them.
        """
        from peft import load_peft_weights

        saved = load_peft_weights(self._folder, device="cpu") if unused else {}
        loaded = [weight for key, weight in saved.items() if key not in unused]
        return [key for key in unused if key not in saved or not any(map(saved[key].equal, loaded))]

    def _upcast_adapter_weights(self, wrapper: Any) -> None:
        """Cast the adapter's parameters to float32, so a half-precision base won't round them."""
        for path, weight in wrapper.named_parameters():
            saved = self._weights.get(path, weight)  # An adapter may include base weights.
            if weight.dtype in HALVES and (_NAME in path.split(".") or saved.dtype != weight.dtype):
                weight.data = weight.data.float()


def _resize_embeddings(model: Any, n_vocab: int) -> None:
    """Resize the embedding and the LM head. New rows are NaN until the adapter fills them."""
    n_before = model.get_input_embeddings().num_embeddings
    if n_vocab != n_before:
        model.resize_token_embeddings(n_vocab, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[n_before:] = torch.nan
