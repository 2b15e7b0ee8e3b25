"""The options of an ingest, shared by the API and the command line."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, TypedDict

from fcdb.errors import UsageError
from fcdb.keywords import MAX_COUNT, checked_options, require_count
from fcdb.model.options import Bos, Dtype, PromptOptions, SpecialTokens, device_for, require_choice
from fcdb.queries.prefix import read_prefix
from fcdb.store.captures import Layers, Site

Attention = Literal["all", "readout", "none"]
StoreDtype = Literal["float32", "float16"]
# A partition's results are held in memory until they are written.
_LARGEST = {"limit": MAX_COUNT, "max_tokens": MAX_COUNT, "partition_tokens": 2**22}


class IngestKeywords(TypedDict, total=False):
    """The keywords of `Database.ingest`, for editors and type checkers."""

    name: str | None
    limit: int | None
    sites: Site | str | Sequence[Site | str]
    layers: Layers | None
    tokens: str | Sequence[str]
    attention: Attention | None
    store_dtype: StoreDtype
    max_tokens: int | None
    bos: Bos
    template: str
    system: str | None
    prefix: str | PathLike[str] | None
    template_args: dict[str, Any] | None
    join: str | None
    special_tokens: SpecialTokens | None
    control: bool
    seed: int
    dtype: Dtype
    device: str | None
    device_map: Literal["auto"] | None
    revision: str | None
    trust_remote_code: bool
    scheduler: str | None
    partition_tokens: int | None


@dataclass(frozen=True, kw_only=True)
class IngestOptions(PromptOptions):
    name: str | None = None
    limit: int | None = None
    sites: Site | str | Sequence[Site | str] = "resid"
    layers: Layers | None = None
    tokens: str | Sequence[str] = "all"
    attention: Attention | None = None
    """If it is not given, the study decides."""
    store_dtype: StoreDtype = "float32"
    max_tokens: int | None = None
    control: bool = True
    seed: int = 0
    dtype: Dtype = "float32"
    device: str | None = None
    device_map: Literal["auto"] | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    scheduler: str | None = None
    partition_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("dtype", self.dtype, Dtype)
        require_choice("store_dtype", self.store_dtype, StoreDtype)
        if self.attention is not None:
            require_choice("attention", self.attention, Attention)
        for site in listed("sites", self.sites):
            require_choice("Each of sites", site, Site)
        listed("tokens", self.tokens)
        for option, most in _LARGEST.items():
            if (value := getattr(self, option)) is not None:
                require_count(option, value, most=most)
                object.__setattr__(self, option, int(value))  # A manifest cannot hold NumPy's.
        require_count("seed", self.seed, least=0)
        object.__setattr__(self, "seed", int(self.seed))
        device_for(self.device, self.device_map)

    @property
    def capturing_device(self) -> str | None:
        return device_for(self.device, self.device_map)

    @property
    def own_device(self) -> str | None:
        """A cluster's coordinator needs the model only briefly, and may have no GPU."""
        return self.capturing_device if self.scheduler is None else "cpu"


def options_for(keywords: Mapping[str, Any], template: str | None) -> IngestOptions:
    """Return a call's options. `template` is the one that suits its queries, if any does."""
    given = {
        name: value for name, value in keywords.items() if name != "template" or value is not None
    }
    if given.get("prefix") is not None:
        given["prefix"] = read_prefix(given["prefix"])
    needs_chat = given.get("system") is not None or given.get("template_args")
    default = "chat" if needs_chat else template or IngestOptions.template
    return checked_options(IngestOptions, {"template": default} | given)


def listed(option: str, names: str | Sequence[str]) -> list[str]:
    """Return the distinct names in a list, or in a text with commas."""
    parts = names.split(",") if isinstance(names, str) else names
    if not isinstance(parts, Iterable) or not (found := [str(part).strip() for part in parts]):
        raise UsageError(f"{option} needs at least one name, not {names!r}.")
    return list(dict.fromkeys(found))
