"""The options that say how a model is placed and prompted. Importing them loads no torch."""

import json
from dataclasses import dataclass
from typing import Any, Literal, get_args

from fcdb.errors import UsageError

Dtype = Literal["float32", "bfloat16", "float16"]
Bos = Literal["auto", "yes", "no"]
SpecialTokens = Literal["tokens", "text"]
# In place of a device: spread the model over every GPU.
ALL_GPUS = "all GPUs"
PLACEHOLDER = "{prompt}"


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    bos: Bos = "auto"
    template: str = "raw"
    join: str | None = None
    special_tokens: SpecialTokens | None = None
    system: str | None = None
    prefix: str | None = None
    """The text that goes before every prompt."""
    template_args: dict[str, Any] | None = None
    """The chat template's own variables, such as `enable_thinking`."""

    def __post_init__(self) -> None:
        require_choice("bos", self.bos, Bos)
        if self.special_tokens not in (None, *get_args(SpecialTokens)):
            raise UsageError(f"special_tokens must be tokens or text, not {self.special_tokens!r}.")
        if self.template not in ("raw", "chat") and self.template.count(PLACEHOLDER) != 1:
            raise UsageError(
                f"template must be raw, chat or a text that holds {PLACEHOLDER} exactly once, "
                f"such as 'Q: {PLACEHOLDER} A:', not {self.template!r}."
            )
        for option, text in (("system", self.system), ("prefix", self.prefix)):
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise UsageError(f"{option} must be some text, not {text!r}. Or else leave it out.")
        if self.template_args is not None and not _is_json_object(self.template_args):
            raise UsageError(
                'template_args must be a dict of JSON values, such as {"enable_thinking": False}, '
                f"not {self.template_args!r:.80}."
            )
        if self.template_args and self.template != "chat":
            raise UsageError("--template-args needs the chat template. Leave out --template.")
        if self.system is not None and self.template != "chat":
            raise UsageError(
                "--system needs the chat template. Leave out --template, or give the text as "
                "--prefix."
            )


def _is_json_object(value: object) -> bool:
    """Return whether a manifest would hold this dict unchanged."""
    try:
        return isinstance(value, dict) and json.loads(json.dumps(value)) == value
    except (TypeError, ValueError):
        return False


def require_choice(option: str, value: object, literal: Any) -> None:
    if value not in (choices := get_args(literal)):
        raise UsageError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


def device_for(device: str | None, device_map: str | None) -> str | None:
    if device_map not in (None, "auto") or (device_map and device):
        raise UsageError("--device-map takes only auto, and stands in place of --device.")
    return ALL_GPUS if device_map else device
