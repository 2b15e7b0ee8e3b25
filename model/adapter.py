"""A saved PEFT adapter: finding its base model, and putting it on that model."""

import json
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fcdb.errors import ModelError
from fcdb.model.checkpoint import ADAPTER_CONFIG, CONFIG, WEIGHT_FILES, Checkpoint, local_folder
from fcdb.model.load_errors import explained
from fcdb.model.modifications import require_adapter_in_blocks
from fcdb.model.precision import HALVES

_NAME = "default"


class SavedAdapter:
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
        """Return the weights that lie beside the adapter, or else the model that it names."""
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
        """Each saved weight's shape and type, on the meta device. This downloads them."""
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
        """Whether its weights have the names that a model's vision-and-text class gives."""
        return any(".language_model." in name for name in self._weights)

    def apply(self, model: Any, dtype: str) -> None:
        """Add the adapter's layers to `model`, and refuse weights that find no place in it."""
        from peft import PeftModel

        name, embedding = self.checkpoint.name, model.get_input_embeddings()
        table = next(path for path, module in model.named_modules() if module is embedding)
        keys = (f"{table}.weight", f"{table}.base_layer.weight")
        sizes = [len(saved) for key, saved in self._weights.items() if key.endswith(keys)]
        with explained(f"The adapter {name}"), torch.random.fork_rng(devices=[]):
            if sizes and sizes[0] != embedding.num_embeddings:  # It was tuned with added tokens.
                model.resize_token_embeddings(sizes[0], mean_resizing=False)
            wrapper = PeftModel(model, self._config, _NAME)
            if dtype == "float32":
                self._widen_what_is_loaded(wrapper)
            renames = getattr(model, "_checkpoint_conversion_mapping", {})
            report = wrapper.load_adapter(
                self._folder, _NAME, torch_device="cpu", key_mapping=renames
            )
        for keys, fault in (
            (report.unexpected_keys, "has {} weights with no place in its base model"),
            (report.missing_keys, "lacks {} weights"),
        ):
            if keys:
                raise ModelError(
                    f"The adapter {name} {fault.format(len(keys))}, such as {min(keys)}. Use an "
                    "adapter that was saved whole from this causal language model."
                )

    def _widen_what_is_loaded(self, wrapper: Any) -> None:
        """Keep the adapter's weights from being rounded to a half-precision base's type."""
        for path, weight in wrapper.named_parameters():
            saved = self._weights.get(path, weight)  # An adapter may hold some of the base's too.
            if weight.dtype in HALVES and (_NAME in path.split(".") or saved.dtype != weight.dtype):
                weight.data = weight.data.float()
