"""A model that the caller has loaded, and may have changed since."""

import hashlib
import json
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from numpy.typing import NDArray

from fcdb.errors import ModelError, UsageError
from fcdb.memo import remembered
from fcdb.model.checkpoint import auto_class, file_versions, require_supported
from fcdb.model.encoders import is_encoder, part_to_run
from fcdb.model.hardware import choose_device, execution_device, host_weight
from fcdb.model.modifications import (
    require_adapter_in_blocks,
    require_exact_quantisation,
)
from fcdb.model.options import asks_to_stream
from fcdb.model.precision import HALVES, computing_in
from fcdb.model.source import ModelSource
from fcdb.model.weights import Placement, WeightCounts, describe_weights, exact_constants


class LoadedModel(ModelSource):
    """A model object that the caller passed in. It is restored to its original state after use."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        if not hasattr(model, "get_output_embeddings"):
            raise UsageError("model must be a name, a folder or a transformers model.")
        name = model.name_or_path or model.config.model_type
        if model.name_or_path and (Path(name).is_dir() or name.startswith((".", "/", "~"))):
            name = str(Path(name).expanduser().resolve())
        require_supported(name, model.config)
        if model.get_output_embeddings() is None and not is_encoder(model.config):
            raise ModelError(
                f"{name} has no LM head. Load it with {auto_class(model.config).__name__}."
            )
        for adapter, config in getattr(model, "peft_config", {}).items():
            require_adapter_in_blocks(adapter, config)
        self._model = part_to_run(model)
        super().__init__(name, self._model.config, tokenizer, self._model)

    def _own_tokenizer(self) -> Any:
        raise UsageError("Give a loaded model's tokenizer too, with tokenizer=.")

    @property
    def generation_config(self) -> Any:
        return self._model.generation_config

    @property
    def revision_kind(self) -> str:
        return "weights"

    @cached_property
    def revision(self) -> str:
        # Its weights may have been trained or edited since they were loaded.
        return self._digest()

    def recognise(self, revision: str) -> None:
        # save_pretrained fills these in, which changes the digest and not the model.
        unsaved = ({"architectures": None}, {"architectures": None, "dtype": None})
        is_comparable = revision.startswith(self.revision_kind) and revision != self.revision
        if is_comparable and any(self._digest(**settings) == revision for settings in unsaved):
            self.revision = revision

    def _digest(self, **changes: None) -> str:
        unhashed = {"transformers_version": None, "_name_or_path": None}
        settings = self.config.to_dict() | unhashed | changes
        return self._digest_with(json.dumps(settings, sort_keys=True, default=str))

    @remembered(lambda self, settings: (self._checksums, settings))
    def _digest_with(self, settings: str) -> str:
        digest = hashlib.sha256(settings.encode())
        for name, weight in sorted(self._model.state_dict().items()):
            digest.update(self._bytes_of(name, weight).data)
        return f"weights-{digest.hexdigest()[:32]}"

    @cached_property
    def _checksums(self) -> Hashable:
        """A checksum of every weight, which detects changes much faster than the digest does."""
        # torch's own count of a tensor's changes misses those made through `.data` or NumPy.
        weights = self._model.state_dict(keep_vars=True)
        names = {weight: name for name, weight in weights.items()}  # Tied ones count once.
        crc = {w: google_crc32c.value(self._bytes_of(name, w)) for w, name in names.items()}
        return tuple((name, w.dtype, w.shape, crc[w]) for name, w in weights.items())

    def _bytes_of(self, name: str, weight: torch.Tensor) -> NDArray[np.uint8]:
        values = host_weight(self._model, name) if weight.is_meta else weight.detach().cpu()
        return values.contiguous().flatten().view(torch.uint8).numpy()

    @remembered(lambda self: (self._checksums, file_versions(self._checkpoint())))
    def describe_weights(self) -> list[str]:
        return describe_weights(self._model, self._checkpoint())

    def _checkpoint(self) -> Path | None:
        """Return the model's own folder or its folder in the hub cache, or else None."""
        if Path(self.name).is_absolute():
            return Path(self.name)
        with suppress(HFValidationError):
            config = try_to_load_from_cache(self.name, "config.json")
            if isinstance(config, str):
                return Path(config).parent
        return None

    def placement(self, dtype: str, device: str | None) -> Placement:
        place, weights = execution_device(self._model), self._model.dtype
        if asks_to_stream(device):
            raise UsageError("`--device-map disk` needs the model's name or folder. Give that.")
        if device is not None and choose_device(device).type != place.type:
            raise UsageError(f"The model is on {place}. Move it to {device}, or leave out device.")
        if weights not in (getattr(torch, dtype), *(HALVES if dtype == "float32" else ())):
            raise UsageError(f"The model is in {weights}. Load it in {dtype}, or leave out dtype.")
        require_exact_quantisation(self._model.config, self.name, dtype)
        counts, n_bytes = self._sizes
        return counts.placed(place, weights, dtype)._replace(n_bytes=n_bytes)

    @cached_property
    def _sizes(self) -> tuple[WeightCounts, int]:
        n_bytes = sum(weight.nbytes for weight in self._model.parameters() if not weight.is_meta)
        return WeightCounts.of(self._model, {}), n_bytes

    @contextmanager
    def opened(
        self, dtype: str, device: str | None, *, rounded_constants: bool = False
    ) -> Iterator[Any]:
        self.placement(dtype, device)
        with (
            nullcontext() if rounded_constants else exact_constants(self._model, dtype),
            computing_in(self._model, dtype),
        ):
            yield self._model
