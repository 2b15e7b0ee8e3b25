"""What the manifest of an imported experiment records about where its activations came from."""

from dataclasses import dataclass
from typing import Any

# The `kind` of every imported experiment, and its `model` if none was named.
IMPORTED, UNKNOWN_MODEL = "imported", "unknown"


@dataclass(frozen=True)
class Origin:
    """The source of imported activations, and what analyses may assume of them."""

    source: str
    """One of "arrays", "npy", "safetensors", "vllm" and "export"."""
    n_blocks: int | None
    """The model's number of blocks, if it is known."""
    export: dict[str, Any] | None
    """For an export: the experiment's name, the readout, and when and with what it was made."""
    digest: str = ""
    """A digest of the imported rows and values, by which the same import is recognised."""
    has_tokens: bool = False
    """Whether each run has all of its tokens, with their ids or texts."""
    skip_first: bool = False
    """Whether position 0 is a language model's first token, which analyses leave out."""
