"""Model aliases, and options for placing and prompting a model. This imports no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from fcdb.errors import UsageError
from fcdb.operation import Flag

Dtype = Literal["float32", "bfloat16", "float16"]
Bos = Literal["auto", "yes", "no"]
SpecialTokens = Literal["tokens", "text"]
# A device name that means: spread the model over every GPU.
ALL_GPUS = "all GPUs"
# Before a device's name, this means: stream the weights to it from the checkpoint.
STREAMED = "streamed to "
PLACEHOLDER = "{prompt}"
# A template name that means: use the template that suits the queries.
AUTO_TEMPLATE = "auto"


class Alias(NamedTuple):
    """A short name for a model on the Hugging Face hub, with its hub id and dimensions.

    `parameters` is a rounded count such as "7B", and `units` is the width of the residual stream.
    """

    alias: str
    hub_id: str
    parameters: str
    layers: int
    units: int
    in_paper: bool


ALIASES = {
    entry.alias: entry
    for entry in (
        Alias("llama-2-13b", "meta-llama/Llama-2-13b-hf", "13B", 40, 5120, True),
        Alias("mistral-7b", "mistralai/Mistral-7B-v0.3", "7B", 32, 4096, True),
        Alias("llama-3.2-3b", "meta-llama/Llama-3.2-3B", "3B", 28, 3072, True),
        Alias("gemma-2-2b", "google/gemma-2-2b", "2B", 26, 2304, True),
        Alias("stablelm-2-1.6b", "stabilityai/stablelm-2-1_6b", "1.6B", 24, 2048, True),
        Alias("llama-3.2-1b", "meta-llama/Llama-3.2-1B", "1B", 16, 2048, True),
        Alias("qwen2-1.5b", "Qwen/Qwen2-1.5B", "1.5B", 28, 1536, True),
        Alias(
            "smollm2-1.7b-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "1.7B", 24, 2048, False
        ),
        Alias(
            "smollm2-360m-instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", "360M", 32, 960, False
        ),
        Alias(
            "smollm2-135m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", "135M", 30, 576, False
        ),
        Alias("pythia-160m", "EleutherAI/pythia-160m", "160M", 12, 768, False),
        Alias("gpt2", "openai-community/gpt2", "124M", 12, 768, False),
    )
}


def hub_id(name: str) -> str:
    """Return the hub id that an alias stands for. Any other name is returned unchanged."""
    return ALIASES[name.lower()].hub_id if name.lower() in ALIASES else name


def short_name(model: str) -> str:
    """Return a model's alias, or else the last part of its id or path in lower case.

    >>> short_name("meta-llama/Llama-2-13b-hf"), short_name("/models/My-Model")
    ('llama-2-13b', 'my-model')
    """
    aliases = {entry.hub_id.lower(): entry.alias for entry in ALIASES.values()}
    return aliases.get(model.lower(), model.rpartition("/")[2].lower())


def unescape(text: str) -> str:
    """Expand escaped newlines and tabs, which are hard to type in a shell."""
    return text.replace("\\n", "\n").replace("\\t", "\t")


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UsageError(
            f"`--template-args` is not valid JSON ({error}). Write it as in "
            """'{"enable_thinking": false}'."""
        ) from None


def _as_template(option: str, value: Any) -> Any:
    return AUTO_TEMPLATE if value is None else value


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    """The options that turn a text into a prompt. `IngestOptions` describes the fields."""

    bos: Bos = "auto"
    template: Annotated[str, _as_template, Flag(parse=unescape)] = "raw"
    join: Annotated[str | None, Flag(parse=unescape)] = None
    special_tokens: SpecialTokens | None = None
    system: Annotated[str | None, Flag(metavar="TEXT", parse=unescape)] = None
    prefix: Annotated[Any, Flag(kind=Path, metavar="FILE")] = None
    """A file or a text. `options_for` replaces a file with its contents."""
    template_args: Annotated[dict[str, Any] | None, Flag(metavar="JSON", parse=_parse_json)] = None

    def __post_init__(self) -> None:
        if self.template not in ("raw", "chat") and self.template.count(PLACEHOLDER) != 1:
            raise UsageError(
                f"`--template` must be raw, chat or a text that holds {PLACEHOLDER} exactly "
                f"once, such as 'Q: {PLACEHOLDER} A:', not {self.template!r}."
            )
        for option, text in (("system", self.system), ("prefix", self.prefix)):
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise UsageError(f"`--{option}` must be some text, not {text!r}. Or leave it out.")
        if self.template_args is not None and not _is_json_object(self.template_args):
            raise UsageError(
                "`--template-args` must be a dict of JSON values, such as "
                f'{{"enable_thinking": False}}, not {self.template_args!r:.80}.'
            )
        if self.template_args and self.template != "chat":
            raise UsageError("`--template-args` needs the chat template. Leave out `--template`.")
        if self.system is not None and self.template != "chat":
            raise UsageError(
                "`--system` needs the chat template. Leave out `--template`, or give the text as "
                "`--prefix`."
            )


def _is_json_object(value: object) -> bool:
    """Return whether a value is a dict that survives a round trip through JSON."""
    try:
        return isinstance(value, dict) and json.loads(json.dumps(value)) == value
    except (TypeError, ValueError):
        return False


def device_for(device: str | None, device_map: str | None) -> str | None:
    """Combine the options `device` and `device_map` into one device name.

    Returns `ALL_GPUS` if `device_map` is "auto", the device's name after `STREAMED` if it is
    "disk", and otherwise `device`.
    """
    if device_map == "disk":
        return f"{STREAMED}{device or 'auto'}"
    if device_map not in (None, "auto") or (device_map and device):
        raise UsageError("`--device-map` takes auto or disk, and auto cannot go with `--device`.")
    return ALL_GPUS if device_map else device


def asks_to_stream(device: str | None) -> bool:
    """Return whether a name from `device_for` asks for the weights to be streamed."""
    return str(device).startswith(STREAMED)


@dataclass(frozen=True)
class Decoding:
    """How responses are generated. `temperature`, `top_k` and `top_p` apply in that order."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    seed: int = 0
