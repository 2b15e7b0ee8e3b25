"""The options of an ingest, shared by the API and the command line."""

from dataclasses import dataclass
from typing import Literal, get_args

from fcdb.errors import UsageError

Dtype = Literal["float32", "bfloat16", "float16"]
Bos = Literal["auto", "yes", "no"]
Attention = Literal["all", "readout", "none"]
SpecialTokens = Literal["tokens", "text"]
# In place of a device: spread the model over every GPU.
ALL_GPUS = "all GPUs"
PLACEHOLDER = "{prompt}"


@dataclass(frozen=True, kw_only=True)
class IngestOptions:
    name: str | None = None
    limit: int | None = None
    dtype: Dtype = "float32"
    device: str | None = None
    device_map: Literal["auto"] | None = None
    scheduler: str | None = None
    bos: Bos = "auto"
    template: str = "raw"
    join: str | None = None
    special_tokens: SpecialTokens | None = None
    control: bool = True
    attention: Attention = "all"
    seed: int = 0
    revision: str | None = None
    trust_remote_code: bool = False
    partition_tokens: int | None = None

    def __post_init__(self) -> None:
        for option, kind in (("dtype", Dtype), ("bos", Bos), ("attention", Attention)):
            if (value := getattr(self, option)) not in (choices := get_args(kind)):
                raise UsageError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")
        if self.special_tokens not in (None, *get_args(SpecialTokens)):
            raise UsageError(f"special_tokens must be tokens or text, not {self.special_tokens!r}.")
        for option in ("limit", "partition_tokens"):
            if (value := getattr(self, option)) is not None and value < 1:
                raise UsageError(f"{option} must be at least 1, not {value}.")
        device_for(self.device, self.device_map)
        if not 0 <= self.seed < 2**63:
            raise UsageError(f"seed must be a whole number from 0 to 2**63 - 1, not {self.seed}.")
        if self.template not in ("raw", "chat") and self.template.count(PLACEHOLDER) != 1:
            raise UsageError(
                f"template must be raw, chat or a text that holds {PLACEHOLDER} exactly once, "
                f"such as 'Q: {PLACEHOLDER} A:', not {self.template!r}."
            )

    @property
    def capturing_device(self) -> str | None:
        return device_for(self.device, self.device_map)

    @property
    def own_device(self) -> str | None:
        """A cluster's coordinator needs the model only briefly, and may have no GPU."""
        return self.capturing_device if self.scheduler is None else "cpu"


def device_for(device: str | None, device_map: str | None) -> str | None:
    if device_map not in (None, "auto") or (device_map and device):
        raise UsageError("--device-map takes only auto, and stands in place of --device.")
    return ALL_GPUS if device_map else device
