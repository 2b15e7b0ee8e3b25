"""The options of an ingest, shared by the API and the command line."""

from dataclasses import dataclass
from typing import Literal, get_args

from fcdb.errors import UsageError

Dtype = Literal["float32", "bfloat16", "float16"]
Bos = Literal["auto", "yes", "no"]
Attention = Literal["all", "readout", "none"]
PLACEHOLDER = "{prompt}"


@dataclass(frozen=True, kw_only=True)
class IngestOptions:
    name: str | None = None
    limit: int | None = None
    dtype: Dtype = "float32"
    device: str | None = None
    bos: Bos = "auto"
    template: str = "raw"
    join: str | None = None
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
        for option in ("limit", "partition_tokens"):
            if (value := getattr(self, option)) is not None and value < 1:
                raise UsageError(f"{option} must be at least 1, not {value}.")
        if not 0 <= self.seed < 2**63:
            raise UsageError(f"seed must be a whole number from 0 to 2**63 - 1, not {self.seed}.")
        if self.template not in ("raw", "chat") and self.template.count(PLACEHOLDER) != 1:
            raise UsageError(
                f"template must be raw, chat or a text that holds {PLACEHOLDER} exactly once, "
                f"such as 'Q: {PLACEHOLDER} A:', not {self.template!r}."
            )
