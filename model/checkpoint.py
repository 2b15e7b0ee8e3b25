"""Locate the files of a model or adapter, choose its class and explain loading errors."""

import hashlib
import json
import logging
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import model_info
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import safe_open
from tokenizers import Tokenizer
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    TokenizersBackend,
)
from transformers.models.auto import modeling_auto
from transformers.utils.hub import cached_file, resolve_revision
from transformers.utils.logging import set_tqdm_hook

from fcdb.errors import FcdbError, ModelError, UsageError
from fcdb.model.encoders import encoder_class, is_encoder
from fcdb.model.hardware import is_out_of_memory
from fcdb.model.options import hub_id
from fcdb.store.remote.outages import RequestPool
from fcdb.store.shards import N_THREADS
from fcdb.terminal import in_quiet_call, quiet_downloads

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
# The files in a folder's digest. Changing them would invalidate stored revisions.
_DIGESTED = (CONFIG, "*.safetensors", "pytorch_model*.bin", "*.py", ADAPTER_CONFIG, "adapter*.bin")
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Checkpoint:
    """The files of a model or an adapter: a local folder, or one commit on the hub."""

    def __init__(self, given: str, revision: str | None, trust_remote_code: bool) -> None:
        """Resolve `given`, which is a folder, an alias or a hub id."""
        self.folder = local_folder(given)
        self.name = str(self.folder or hub_id(given))
        if not self.folder and (Path(self.name).exists() or given.startswith((".", "/", "~"))):
            raise ModelError(
                f"{given} is not a folder with a config.json. Give the folder that "
                "save_pretrained wrote, a Hugging Face id, or an alias from `fcdb models`."
            )
        if self.folder and revision:
            raise UsageError("`--revision` picks a commit on the hub. Leave it out for a folder.")
        commit, is_cached_only = resolve_revision(self.name, revision), False
        if not self.folder and not hasattr(commit, "resolved"):
            # The hub did not resolve the revision, as happens under rate limiting.
            commit = resolve_revision(self.name, revision, local_files_only=True)
            is_cached_only = hasattr(commit, "resolved")
        self._pinned: dict[str, Any] = {"revision": commit, "local_files_only": is_cached_only}
        self.keywords = self._pinned | {"trust_remote_code": trust_remote_code}
        """The keyword arguments that pin `from_pretrained` to these files."""

    @cached_property
    def digest(self) -> str:
        """The hub commit, or a digest of the folder's weights and configuration."""
        if self.folder is None:
            if commit := getattr(self._pinned["revision"], "resolved", None):
                return str(commit)
            raise ModelError(
                f"The hub did not say which commit of {self.name} this is, so it cannot be "
                "recorded. Try again, or download the model and give its folder."
            )
        paths = sorted(path for files in _DIGESTED for path in self.folder.glob(files))
        with RequestPool(N_THREADS) as pool:
            return hashlib.sha256(b"".join(pool.map(_file_digest, paths))).hexdigest()[:32]

    def file(self, name: str) -> Path | None:
        """Return a file's local path, downloading it if needed, or None if it does not exist."""
        with explained(self.name):
            path = cached_file(
                self.name,
                name,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
                **self._pinned,
            )
        return Path(path) if path else None

    @property
    def local_files(self) -> Path:
        """The local folder of the checkpoint's files. For a hub model, it is in the cache."""
        return Path(str(self.file(CONFIG))).parent

    @contextmanager
    def without_adapter(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield a location and keywords with which `from_pretrained` loads the model alone.

        Otherwise it would also load an adapter saved beside the weights, and would then not report
        missing or mismatched weights.
        """
        if not self.file(ADAPTER_CONFIG):
            yield self.name, self.keywords
        elif self.folder is None:
            yield self.name, self.keywords | {"adapter_kwargs": {"subfolder": "no-adapter"}}
        else:
            with TemporaryDirectory() as links:
                for path in self.folder.iterdir():
                    if path.name != ADAPTER_CONFIG:
                        Path(links, path.name).symlink_to(path)
                yield links, self.keywords

    def weights_dtype(self) -> torch.dtype | None:
        """Return the most common floating type of the saved weights, without downloading them.

        Returns None if neither local safetensors files nor the hub's metadata give the type.
        """
        counts = Counter[str]()
        for path in self.local_files.glob("model*.safetensors"):
            with explained(self.name), safe_open(path, "pt") as weights:
                for header in map(weights.get_slice, weights.keys()):
                    counts[header.get_dtype()] += torch.Size(header.get_shape()).numel()
        if not counts and not self.folder:
            with suppress(Exception):  # Without an answer, the weights are taken to be float32.
                summary: Any = model_info(self.name, revision=self.digest).safetensors
                counts.update(summary.parameters)
        return next((_DTYPES[name] for name, _ in counts.most_common() if name in _DTYPES), None)

    def tokenizer(self, config: Any) -> Any:
        """Load the tokenizer, making sure that it follows the rules in its tokenizer.json."""
        with explained(self.name):
            # mistral-common's tokenizer, which transformers prefers, gives no offsets.
            tokenizer = AutoTokenizer.from_pretrained(
                self.name, config=config, mistral_format=False, **self.keywords
            )
            # Classes such as GPT2Tokenizer keep the file's vocabulary, but bring their own rules.
            has_own_rules = type(tokenizer).__module__.startswith("transformers.models.")
            is_fast = isinstance(tokenizer, TokenizersBackend)
            if has_own_rules and is_fast and (path := self.file("tokenizer.json")):
                saved = Tokenizer.from_file(str(path))
                for part in ("normalizer", "pre_tokenizer", "model", "decoder"):
                    setattr(tokenizer.backend_tokenizer, part, getattr(saved, part))
            # A multimodal checkpoint may keep its template only in its processor's file.
            may_have_processor = "text_config" in config.sub_configs and not tokenizer.chat_template
            if may_have_processor and (path := self.file("chat_template.json")):
                tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
        return tokenizer


def local_folder(given: str) -> Path | None:
    """Return the folder that `given` names if it holds a model or an adapter, or else None."""
    folder = Path(given).expanduser()
    is_saved = any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG))
    return folder.resolve() if is_saved else None


def auto_class(config: Any, *, with_vision: bool = False) -> Any:
    """Return the transformers auto class to load with, preferring the text-only one.

    With `with_vision`, a multimodal model gets its vision-and-text class instead.
    """
    if is_encoder(config):
        return encoder_class(config)
    if _is_multimodal(config) and (with_vision or not _is_causal(config)):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def require_supported(name: str, config: Any) -> None:
    """Raise unless the model is a text encoder, or has a causal decoder with one stream."""
    kind = config.model_type
    if is_encoder(config):
        return
    if config.is_encoder_decoder:
        what = "an encoder-decoder model"
    elif not _is_causal(config) and not _is_multimodal(config):
        what = "not a causal language model"
    elif (n_streams := getattr(config.get_text_config(decoder=True), "altup_num_inputs", 1)) > 1:
        raise ModelError(
            f"{name} ({kind}) has no single residual stream: its blocks pass on {n_streams} states "
            "for each token. Use a model with one, such as Gemma 3."
        )
    else:
        return
    raise ModelError(
        f"{name} is {what} ({kind}). fcdb needs a decoder-only language model, or a text encoder "
        "such as BERT or T5's; `fcdb models` lists some."
    )


def _is_causal(config: Any) -> bool:
    return config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or (
        "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    )


def _is_multimodal(config: Any) -> bool:
    return config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn any error in loading the model `name` into a ModelError with a remedy.

    In a quiet call, this also hides the progress bars of downloading and loading.
    """
    try:
        with quiet_downloads(), _quiet_loading():
            yield
    except FcdbError:
        raise
    except Exception as error:
        raise ModelError(_explain(name, error)) from error


@contextmanager
def _quiet_loading() -> Iterator[None]:
    """Hide transformers' progress bars if the call is quiet, without hiding other threads'."""

    def make_bar(tqdm: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return tqdm(*arguments, **(options | {"disable": True} if in_quiet_call.get() else options))

    with ExitStack() as undo:
        if in_quiet_call.get():
            undo.callback(set_tqdm_hook, set_tqdm_hook(make_bar))
        yield


@contextmanager
def without_notice(logger_name: str, phrase: str) -> Iterator[None]:
    """Hide the messages of a library's logger that contain `phrase`."""

    def is_other(record: logging.LogRecord) -> bool:
        return phrase not in record.getMessage()

    logger = logging.getLogger(logger_name)
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def _explain(name: str, error: BaseException) -> str:
    causes = [error]
    while (cause := causes[-1].__cause__) is not None:
        causes.append(cause)

    def because(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if because(GatedRepoError):
        return (
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        )
    if because(RevisionNotFoundError):
        return f"{name} has no such revision. Check `--revision`."
    if because(RepositoryNotFoundError, HFValidationError):
        return (
            f"There is no model {name!r}: it is not an alias, a folder or a model on the hub. "
            "Check the name against `fcdb models`, or run `hf auth login` if it is private."
        )
    if any(isinstance(c, HfHubHTTPError) and c.response.status_code == 429 for c in causes):
        return (
            f"The hub is limiting this machine's requests (429), and {name} is not in the local "
            "cache. Wait a few minutes, or log in with `hf auth login` for a higher limit."
        )
    if because(LocalEntryNotFoundError):
        return (
            f"{name!r} is not in the local cache, and the hub did not serve it. Check the name "
            "against `fcdb models` and your connection; a gated model also needs `hf auth login`."
        )
    if "trust_remote_code" in str(error):
        return f"{name} needs to run code of its own. If you trust it, pass `--trust-remote-code`."
    if any(map(is_out_of_memory, causes)):
        return (
            f"{name} does not fit in the device's free memory. Free some, change `--device`, or "
            "use `--device-map auto`."
        )
    reason = str(error).strip().partition("\n")[0][:300]
    if because(ImportError):  # Each quantised format needs a package of its own.
        return f"{name} needs a package that is missing or too old. Install it: {reason}"
    return f"{name} cannot be loaded: {reason} Check that its files are complete."


def require_all_weights(name: str, report: dict[str, Any], config: Any) -> None:
    """Raise if `from_pretrained` reports missing or misshapen weights; warn of unused ones.

    `report` is the loading information that it returned, and `name` names the model in messages.
    """
    # An encoder's pooler is not used, and its checkpoint usually has heads that are not loaded.
    spare = ("pooler.", "contact_head.") if is_encoder(config) else ()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(spare)):
        raise ModelError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would "
            "be random. Use a checkpoint that was saved whole, as a language model."
        )
    if mismatched := sorted(report["mismatched_keys"]):
        raise ModelError(
            f"The weight {mismatched[0][0]} of {name} has another shape than its config.json "
            "gives. Use the configuration that the weights were saved with."
        )
    if not spare and (unused := sorted(report["unexpected_keys"])):
        message = f"{name} has {len(unused)} weights that are not used, such as {unused[0]}."
        warnings.warn(message, stacklevel=2)


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def file_versions(checkpoint: Path | None) -> Hashable:
    """Return a key that changes whenever a checkpoint's weight files are rewritten."""
    files = (file for names in WEIGHT_FILES if checkpoint for file in checkpoint.glob(names))
    stats = {file: file.stat() for file in files}
    return frozenset(
        (file, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for file, stat in stats.items()
    )
