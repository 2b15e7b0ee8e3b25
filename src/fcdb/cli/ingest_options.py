"""The options of an ingest, declared once for the commands that take them."""

import inspect
import json
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fcdb.cli.options import Device, DeviceMap, Scheduler, Trust, given, parse_map, unescape
from fcdb.errors import UsageError
from fcdb.ingest.options import Attention, IngestOptions, StoreDtype
from fcdb.model.options import Bos, Dtype, SpecialTokens

Command = Callable[..., None]
_ESCAPED = ("template", "system", "join")


def _declared(
    *,
    map: Annotated[
        list[str] | None,
        Option("--map", metavar="ROLE=COLUMN", help="Name a column, as in prompt=Question."),
    ] = None,
    name: Annotated[
        str | None, Option(help="The experiment. Default: from the model and the file.")
    ] = None,
    limit: Annotated[int | None, Option(help="Take only the first N queries.")] = None,
    sites: Annotated[
        str, Option(metavar="SITE,...", help="resid, attn_out, mlp_out, mlp_act or head_out.")
    ] = "resid",
    layers: Annotated[
        str | None, Option(help="As in 6,9 or 8:16 (which stops before 16) or -1. Default: all.")
    ] = None,
    tokens: Annotated[
        str, Option(metavar="NAME,...", help="all, or readouts such as last, mean and answer.")
    ] = "all",
    store_dtype: Annotated[
        StoreDtype, Option(help="float16 halves the disk, and keeps three digits.")
    ] = IngestOptions.store_dtype,
    max_tokens: Annotated[
        int | None, Option(help="Keep only the first N tokens of a text.")
    ] = None,
    dtype: Annotated[Dtype, Option(help="The precision to compute in.")] = IngestOptions.dtype,
    device: Device = None,
    device_map: DeviceMap = None,
    bos: Annotated[
        Bos, Option(help="Start with the BOS token? auto follows the tokenizer.")
    ] = IngestOptions.bos,
    template: Annotated[
        str | None, Option(help="raw, chat, or a text that holds {prompt}. \\n is a newline.")
    ] = None,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="A system turn, in the model's chat template.")
    ] = None,
    prefix: Annotated[
        Path | None, Option(metavar="FILE", help="A header, such as examples, before every query.")
    ] = None,
    template_args: Annotated[
        str | None,
        Option(
            metavar="JSON",
            help="The chat template's own variables, as in '{\"enable_thinking\": false}'.",
        ),
    ] = None,
    join: Annotated[
        str | None, Option(help="What goes before an answer. Default: a space, if none is there.")
    ] = None,
    special_tokens: Annotated[
        SpecialTokens | None,
        Option(help="How to read a special token's name in a query. Default: stop and ask."),
    ] = None,
    attention: Annotated[
        Attention | None,
        Option(
            help="Keep all attention, the read positions' rows, or none. "
            "Default: all, but none for plain texts and chats."
        ),
    ] = None,
    control: Annotated[
        bool, Option(help="Add the run with an unrelated token.")
    ] = IngestOptions.control,
    seed: Annotated[
        int, Option(help="Seeds the control tokens, and the paired wrong choices.")
    ] = IngestOptions.seed,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    trust_remote_code: Trust = False,
    partition_tokens: Annotated[
        int | None, Option(help="Tokens per commit, in a new experiment. Fewer need less memory.")
    ] = None,
    scheduler: Scheduler = None,
) -> None:
    """Only its signature is used."""


def _json_object(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise UsageError(
            f"--template-args is not valid JSON ({error}). Write it as in "
            """'{"enable_thinking": false}'."""
        ) from None


def with_ingest_options(
    *, only: Collection[str] | None = None, without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Replace a command's parameter `options` by these options. It gets those that were set."""
    shared = {
        name: parameter
        for name, parameter in inspect.signature(_declared).parameters.items()
        if name not in without and (only is None or name in only)
    }

    def decorate(command: Command) -> Command:
        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            options = {name: arguments.pop(name) for name in shared}
            options |= {name: unescape(options[name]) for name in options.keys() & _ESCAPED}
            options["template_args"] = _json_object(options["template_args"])
            command(**arguments, options=given(**options | {"map": parse_map(options["map"])}))

        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for name, own in inspect.signature(command).parameters.items()
            for parameter in (shared.values() if name == "options" else [own])
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        del wrapper.__wrapped__
        return wrapper

    return decorate
