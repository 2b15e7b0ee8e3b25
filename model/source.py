"""Resolve a model's name, describe the model without its weights, and load it."""

import copy
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig

from fcdb.errors import ModelError, UsageError
from fcdb.model.adapter import SavedAdapter
from fcdb.model.anatomy import context_length, find_blocks
from fcdb.model.checkpoint import (
    ADAPTER_CONFIG,
    Checkpoint,
    auto_class,
    explained,
    local_folder,
    require_all_weights,
    require_supported,
    without_notice,
)
from fcdb.model.encoders import (
    is_encoder,
    n_reserved_positions,
    part_to_run,
    text_config,
    with_offsets,
)
from fcdb.model.hardware import (
    WEIGHT_SHARE,
    choose_device,
    gpus_to_spread_over,
    memory_to_offer,
    no_room_for_weights,
    offloading_suspended,
    weight_budget,
)
from fcdb.model.modifications import find_hooks, quantisation_settings, require_exact_quantisation
from fcdb.model.options import ALL_GPUS, asks_to_stream
from fcdb.model.precision import HALVES, computing_in, has_replaceable_attention
from fcdb.model.prompting import TokenizerContents
from fcdb.model.site_search import modules_at
from fcdb.model.sites import experts_of
from fcdb.model.streaming import read_as_saved, streaming_map
from fcdb.model.weights import (
    UNPACKABLE,
    Placement,
    WeightCounts,
    exact_constants,
    is_unpacked,
    restore_wider_weights,
)
from fcdb.store.manifest import Shape
from fcdb.store.sites import ATTENTION, EXPERT_WEIGHTS, MODULE, ROUTER

# The revision of an adapter whose base model lies elsewhere: the adapter's, then the base's.
_ADAPTER_AND_BASE = re.compile(r"([0-9a-f]{32,40})\+([0-9a-f]{32,40})")
# A float32 copy of a half-precision checkpoint is quick to make if it is no larger than this.
MAX_COPIED_BYTES = 2**31


class ModelSource(ABC):
    """A model's name, configuration and tokenizer, with a method that loads its weights."""

    asked_revision: str | None = None
    """The branch, tag or commit that the caller named."""
    reserved_bytes = 0
    """The bytes of host memory that the current job needs besides the weights."""
    has_few_passes = False
    """Whether the current job runs only a few forward passes, as a short ingest does."""

    def __init__(self, name: str, config: Any, tokenizer: Any, model: Any) -> None:
        """Record the model's name, text configuration and hooks.

        `model` is only inspected, and may be on the meta device. A `tokenizer` of None means the
        model's own.
        """
        self.name, self._given_tokenizer, self.hooks = name, tokenizer, find_hooks(model)
        self.config, self.is_encoder = text_config(config), is_encoder(config)
        self.can_split_attention = has_replaceable_attention(model) and not self.is_encoder
        self._inspected = part_to_run(model)

    @cached_property
    def tokenizer(self) -> Any:
        given = self._given_tokenizer
        tokenizer = with_offsets(self._own_tokenizer() if given is None else given)
        if not getattr(tokenizer, "is_fast", False) or not tokenizer.tokenize("The answer"):
            raise ModelError(
                f"{self.name} has no usable tokenizer. Save its tokenizer.json beside the model. "
                "If you load a Mistral tokenizer yourself, pass mistral_format=False."
            )
        return tokenizer

    @abstractmethod
    def _own_tokenizer(self) -> Any: ...

    @property
    @abstractmethod
    def generation_config(self) -> Any:
        """The generation settings that the loaded model has, found without loading it."""

    @property
    @abstractmethod
    def revision_kind(self) -> str:
        """The prefix of `revision`: "files", "weights", or "" for a hub commit."""

    @property
    @abstractmethod
    def revision(self) -> str:
        """The identifier of the weights: a hub commit or a digest, or two for an adapter."""

    @abstractmethod
    def placement(self, dtype: str, device: str | None) -> Placement:
        """Return the device, type and size that the weights would have, even if they do not fit."""

    def require_room(self, dtype: str, device: str | None) -> None:  # noqa: B027
        """Raise if the weights do not fit on `device`, or if their quantisation rules out `dtype`.

        Nothing is loaded. The base class accepts everything.
        """

    @abstractmethod
    def opened(self, dtype: str, device: str | None) -> AbstractContextManager[Any]:
        """Return a context that yields the loaded model, set up to compute in `dtype`."""

    def recognise(self, revision: str) -> None:  # noqa: B027
        """Use an experiment's stored `revision` as this model's own, if it names the same weights.

        The base class does nothing.
        """

    def describe_weights(self) -> list[str]:
        """Return short phrases for how the weights differ from the checkpoint called `name`."""
        return []

    @cached_property
    def tokenizer_contents(self) -> TokenizerContents:
        return TokenizerContents(self.tokenizer)

    @property
    def expected_shape(self) -> Shape:
        """The model's sizes according to its configuration, before it is loaded."""
        config, n_layers = self.config, self.config.num_hidden_layers
        kinds = getattr(config, "layer_types", None) or ["attention"] * n_layers
        blocks = [i for i, kind in enumerate(kinds) if "attention" in kind and "linear" not in kind]
        n_heads = getattr(config, "num_attention_heads", 1)
        return Shape(n_layers, config.hidden_size, n_heads, config.vocab_size, tuple(blocks))

    def expected_width(self, site: str) -> int:
        """Return a site's number of values per token, according to the configuration."""
        shape = self.expected_shape
        if site == "mlp_act":
            names = ("intermediate_size", "n_inner", "ffn_dim", "d_ff", "hidden_dim")
            return self.block_size(*names) or 4 * shape.n_units
        if site in ("head_out", "q"):
            return shape.n_heads * self.block_size("v_head_dim", "head_dim") or shape.n_units
        if site in ("k", "v"):
            n_key_heads = self.block_size("num_key_value_heads") or shape.n_heads
            return self.expected_width("q") * n_key_heads // shape.n_heads
        if site in (ROUTER, EXPERT_WEIGHTS):
            return self.block_size("num_local_experts", "n_routed_experts", "num_experts") or 1
        if site.startswith(MODULE):
            module = next(iter(modules_at(find_blocks(self._inspected), site).values()))
            return int(getattr(module, "out_features", getattr(module, "nf", shape.n_units)))
        return shape.n_heads if site == ATTENTION else shape.n_units

    def blocks_with(self, site: str) -> list[int] | None:
        """Return the blocks that have the modules of a router or of module:PATH, or else None."""
        if site.startswith(MODULE):
            return list(modules_at(find_blocks(self._inspected), site))
        if site not in (ROUTER, EXPERT_WEIGHTS):
            return None
        blocks = enumerate(find_blocks(self._inspected))
        return [number for number, block in blocks if experts_of(block) is not None] or None

    def block_size(self, *names: str) -> int:
        """Return the value of the first of `names` that is an integer in the configuration, or 0.

        If the setting differs between layers, return its largest value.
        """
        varies = getattr(self.config, "is_heterogeneous", False)
        configs = list(self.config.per_layer_config) if varies else [self.config]
        for name in names:
            values = (getattr(config, name, None) for config in configs)
            if sizes := [value for value in values if isinstance(value, int)]:
                return max(sizes)
        return 0

    @property
    def context_length(self) -> int | None:
        length = context_length(self.config)
        return length and length - n_reserved_positions(self._inspected)


class SavedModel(ModelSource):
    """A model or a PEFT adapter, on the hub or in a folder."""

    def __init__(
        self, given: str, revision: str | None, trust_remote_code: bool, tokenizer: Any = None
    ) -> None:
        self.asked_revision, base_commit = revision, None
        if both := _ADAPTER_AND_BASE.fullmatch(revision or ""):
            revision, base_commit = None if local_folder(given) else both[1], both[2]
        self._given = self._base = Checkpoint(given, revision, trust_remote_code)
        self._adapter = None
        if adapter_config := self._given.file(ADAPTER_CONFIG):
            self._adapter = SavedAdapter(self._given, adapter_config)
            self._base = self._adapter.find_base(base_commit)
        with explained(self._base.name):
            self._full_config = AutoConfig.from_pretrained(self._base.name, **self._base.keywords)
            require_supported(self._base.name, self._full_config)
            with torch.device("meta"):
                empty = auto_class(self._full_config).from_config(
                    copy.deepcopy(self._full_config),
                    dtype=torch.float32,
                    attn_implementation="eager",
                    trust_remote_code=trust_remote_code,
                )
            self._quantisation = quantisation_settings(self._full_config)
            self._empty, self._counts = empty, WeightCounts.of(empty, self._quantisation)
        super().__init__(self._given.name, self._full_config, tokenizer, empty)

    def _own_tokenizer(self) -> Any:
        owner = self._given if self._adapter_has_tokenizer else self._base
        return owner.tokenizer(self._full_config)

    @property
    def generation_config(self) -> Any:
        with explained(self._base.name):
            if file := self._base.file("generation_config.json"):
                return GenerationConfig.from_pretrained(file.parent)
            return GenerationConfig.from_model_config(self._full_config)

    @property
    def _adapter_has_tokenizer(self) -> bool:
        return bool(self._adapter and self._given.file("tokenizer_config.json"))

    @cached_property
    def _n_vocab(self) -> int:
        """The vocabulary size, including any tokens that an adapter's tokenizer has added."""
        n_vocab = int(self.config.vocab_size)
        if not self._adapter_has_tokenizer or len(self.tokenizer) <= n_vocab:
            return n_vocab
        # Some base models have a token or two beyond their embedding.
        has_base_tokenizer = self._base.file("tokenizer_config.json") is not None
        n_base = len(self._base.tokenizer(self._full_config)) if has_base_tokenizer else 0
        if n_base >= len(self.tokenizer):
            return n_vocab
        return len(self.tokenizer)

    @property
    def expected_shape(self) -> Shape:
        return replace(super().expected_shape, n_vocab=self._n_vocab)

    @property
    def revision_kind(self) -> str:
        return "files" if self._given.folder and self._base is self._given else ""

    @cached_property
    def revision(self) -> str:
        if self._base is not self._given:
            return f"{self._given.digest}+{self._base.digest}"
        return f"files-{self._given.digest}" if self._given.folder else self._given.digest

    def describe_weights(self) -> list[str]:
        base, notes = self._base, []
        if base is not self._given:
            notes.append(f"on ./{base.folder.name}" if base.folder else f"on {base.name}")
        if (method := self._quantisation.get("quant_method")) in UNPACKABLE:
            notes.append(f"from {method} weights")
        return notes

    @cached_property
    def _exact_half(self) -> torch.dtype | None:
        """The half-precision type that holds the checkpoint's weights without loss, if any."""
        method = self._quantisation.get("quant_method")
        if method in UNPACKABLE:  # MXFP4's scales are powers of two, and FP8's are not.
            return torch.bfloat16 if method == "mxfp4" else None
        saved = self.config.dtype or self._full_config.dtype or self._base.weights_dtype()
        return saved if saved in HALVES else None

    def placement(self, dtype: str, device: str | None) -> Placement:
        counts, place = self._counts, choose_device(device)
        if is_unpacked(self._quantisation, dtype):
            counts = replace(counts, n_quantised=0)
        as_asked = held = counts.placed(place, getattr(torch, dtype), dtype)
        room = most = _room(device)
        if place.type == "cpu":
            room = min(most, most / WEIGHT_SHARE - self.reserved_bytes)
        # A half-precision checkpoint can be held as it is, and upcast one weight at a time.
        is_wanted = held.n_bytes > room or self._upcasts_faster_on_use(held)
        if is_wanted and dtype == "float32" and self._exact_half:
            held = counts.placed(place, self._exact_half, dtype)
        if asks_to_stream(device) and not self._is_plain:
            raise UsageError(
                "A quantised model or an adapter cannot be streamed. Leave out `--device-map`, or "
                "save the model with its adapter merged and its weights unquantised."
            )
        # `require_room` then suggests `--device-map auto`, which is much faster than streaming.
        fits_if_spread = place.type == "cuda" and held.n_bytes <= _room(ALL_GPUS)
        if asks_to_stream(device) or (
            held.n_bytes > room and self._is_plain and not fits_if_spread
        ):
            blocks = find_blocks(self._empty)
            n_in_blocks = sum(weight.numel() for block in blocks for weight in block.parameters())
            # Loading in another type than the saved one would read and map every weight at once.
            saved = self._exact_half if dtype == "float32" else None
            streamed = counts.streamed(place, saved or as_asked.dtype, dtype, n_in_blocks)
            if asks_to_stream(device) or held.n_bytes > most or streamed.n_bytes <= room:
                return streamed
        if (saved := self._exact_half) and saved != held.dtype and place.type == "cpu":
            return held._replace(n_mapped_bytes=counts.placed(place, saved, dtype).n_bytes)
        return held

    @property
    def _is_plain(self) -> bool:
        """Whether the checkpoint's tensors are the weights, with no quantisation or adapter."""
        return not (self._quantisation or self._adapter)

    def _upcasts_faster_on_use(self, whole: Placement) -> bool:
        """Return whether upcasting the weights in every pass beats making the copy `whole` once.

        On a CPU, the copy takes seconds and doubles the memory, while upcasting adds about 5% to a
        pass. But fused experts would all be upcast for each one that is used.
        """
        is_large = whole.device.type == "cpu" and whole.n_bytes > MAX_COPIED_BYTES
        has_experts = any(weight.ndim > 2 for weight in self._empty.get_decoder().parameters())
        return self.has_few_passes and is_large and self._is_plain and not has_experts

    def require_room(self, dtype: str, device: str | None) -> None:
        require_exact_quantisation(self._full_config, self.name, dtype)
        held, room = self.placement(dtype, device), _room(device)
        if held.n_bytes > room:
            can_halve = held.dtype == torch.float32 and held.n_bytes <= 2 * room
            raise no_room_for_weights(self.name, held.n_bytes, device, room, can_halve)

    @contextmanager
    def opened(self, dtype: str, device: str | None) -> Iterator[Any]:
        self.require_room(dtype, device)
        held = self.placement(dtype, device)
        is_narrowed = held.dtype != getattr(torch, dtype)
        with (
            (self._streamed if held.is_streamed else self._resident)(held, dtype, device) as model,
            exact_constants(model, dtype) if is_narrowed else nullcontext(),
            computing_in(part_to_run(model), dtype),
        ):
            if self._adapter and (added := range(self.config.vocab_size, self._n_vocab)):
                self._adapter.require_added_tokens(model, added)
            yield part_to_run(model)

    @contextmanager
    def _resident(self, held: Placement, dtype: str, device: str | None) -> Iterator[Any]:
        """Yield the model with all of its weights in memory, and any adapter applied."""
        where: dict[str, Any] = {"device_map": held.device}
        if gpus := gpus_to_spread_over(device):
            where = {"device_map": "auto", "max_memory": memory_to_offer(gpus)}
        model, unused = self._load(held, dtype, where)
        if gpus:
            _check_device_map(self.name, model)
        with offloading_suspended(model):
            self._restore_wider_weights(model, held, dtype, unused)
            if self._adapter:
                self._adapter.apply(model, dtype, self._n_vocab)
        yield model

    @contextmanager
    def _streamed(self, held: Placement, dtype: str, _: str | None) -> Iterator[Any]:
        """Yield the model with its blocks' weights left in the checkpoint."""
        # Weights that loading must convert, such as fused experts, are saved again in this folder.
        with TemporaryDirectory(prefix="fcdb-weights-") as converted:
            places = streaming_map(self._empty, held.device)
            where = {"device_map": places, "offload_folder": converted}
            # accelerate warns of weights on the meta device, which is where streamed ones belong.
            with without_notice("accelerate.big_modeling", "on the meta device"):
                model, unused = self._load(held, dtype, where)
            streamed = read_as_saved(model, self._base.local_files, Path(converted))
            self._restore_wider_weights(model, held, dtype, unused | streamed)
            yield model

    def _restore_wider_weights(
        self, model: Any, held: Placement, dtype: str, skipped: set[str]
    ) -> None:
        if held.dtype != getattr(torch, dtype):
            with explained(self._base.name):
                restore_wider_weights(model, self._base.local_files, skipped)

    def _load(self, held: Placement, dtype: str, where: dict[str, Any]) -> tuple[Any, set[str]]:
        """Load the base model, and return it with the names of the saved weights it did not use.

        `held` gives the dtype in which to hold the weights, and `dtype` is the type to compute in.
        `where` has the keywords of `from_pretrained` that place the weights.
        """
        config = copy.deepcopy(self._full_config)
        if is_unpacked(self._quantisation, dtype):
            config.quantization_config = self._quantisation | {"dequantize": True}
        with_vision = self._adapter is not None and self._adapter.is_for_multimodal_class
        with (
            explained(self._base.name),
            self._base.without_adapter() as (location, keywords),
            # That report would warn of an encoder's unused heads. Real faults are raised below.
            without_notice("transformers.modeling_utils", "LOAD REPORT"),
        ):
            model, report = auto_class(config, with_vision=with_vision).from_pretrained(
                location,
                config=config,
                dtype=held.dtype,
                attn_implementation="eager",
                # On a GPU, transformers would replace layers with kernels that it downloads.
                use_kernels=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # So that they are reported below.
                **where,
                **keywords,
            )
        require_all_weights(self._base.name, report, config)
        return model, report["unexpected_keys"]


def _check_device_map(name: str, model: Any) -> None:
    """Warn if layers were offloaded to the host, and raise if any were offloaded to disk."""
    places = set(getattr(model, "hf_device_map", {"": model.device.type}).values())
    if "disk" in places:
        raise ModelError(
            f"{name} does not fit in the free memory of the GPUs and the host together. Free "
            "some, or use a smaller model or a larger machine."
        )
    if "cpu" in places:
        warnings.warn(
            f"The GPUs have too little free memory for all of {name}, so some layers are kept in "
            "the host's memory. The results are the same, but passes are much slower.",
            stacklevel=1,
        )


def _room(device: str | None) -> float:
    return sum(map(weight_budget, gpus_to_spread_over(device) or [choose_device(device)]))
