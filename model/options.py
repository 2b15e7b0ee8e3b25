"""The options that say how a model is placed and prompted. Importing them loads no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from fcdb.errors import UsageError
from fcdb.operation import Flag

Dtype = Literal["float32", "bfloat16", "float16"]
Bos = Literal["auto", "yes", "no"]
SpecialTokens = Literal["tokens", "text"]
# In place of a device: spread the model over every GPU.
ALL_GPUS = "all GPUs"
PLACEHOLDER = "{prompt}"
# In place of a template: the one that suits the queries.
AUTO_TEMPLATE = "auto"


def _unescape(text: str) -> str:
    """A shell makes newlines and tabs hard to type."""
    return text.replace("\\n", "\n").replace("\\t", "\t")


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UsageError(
            f"--template-args is not valid JSON ({error}). Write it as in "
            """'{"enable_thinking": false}'."""
        ) from None


def _as_template(option: str, value: Any) -> Any:
    return AUTO_TEMPLATE if value is None else value


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    """How a text becomes a prompt. `IngestOptions` describes the fields."""

    bos: Bos = "auto"
    template: Annotated[str, _as_template, Flag(parse=_unescape)] = "raw"
    join: Annotated[str | None, Flag(parse=_unescape)] = None
    special_tokens: SpecialTokens | None = None
    system: Annotated[str | None, Flag(metavar="TEXT", parse=_unescape)] = None
    prefix: Annotated[Any, Flag(kind=Path, metavar="FILE")] = None
    """A caller gives a file or a text, and `options_for` reads the file."""
    template_args: Annotated[dict[str, Any] | None, Flag(metavar="JSON", parse=_parse_json)] = None

    def __post_init__(self) -> None:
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


def device_for(device: str | None, device_map: str | None) -> str | None:
    if device_map not in (None, "auto") or (device_map and device):
        raise UsageError("--device-map takes only auto, and stands in place of --device.")
    return ALL_GPUS if device_map else device
