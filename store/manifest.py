"""What an experiment's `manifest.json` records. It is written once and never changes."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from fcdb.errors import DamagedError, StoreError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Settings:
    """Everything that must agree for two ingests to share an experiment."""

    revision: str
    tokenizer: str
    dtype: str
    bos: bool
    template: str
    join: str | None
    control: bool
    seed: int
    kind: str = "pairs"
    """`pairs`, `statements` or `generated`."""
    attention: str = "all"
    tokenizer_rules: str | None = None
    """A digest of the tokenizer's normaliser, splits and merges. Early experiments have none."""
    chat_template: str | None = None
    """A digest of the chat template, if it was used. Early experiments have none."""
    special_tokens: str | None = None
    """How the names of special tokens in the queries were read, if the first ingest said."""

    @property
    def revision_kind(self) -> str:
        """`files` or `weights` for a digest of those, and nothing for a hub commit."""
        return self.revision.rpartition("-")[0]

    @property
    def hub_commit(self) -> str | None:
        return None if self.revision_kind else self.revision


@dataclass(frozen=True)
class Shape:
    """The model's sizes. A hybrid model has attention in only some of its blocks."""

    n_layers: int
    n_units: int
    n_heads: int
    n_vocab: int
    attention_blocks: tuple[int, ...]


@dataclass(frozen=True)
class Tiling:
    """How one ragged axis is cut into chunks, and into shards (files) of whole chunks."""

    chunk: int
    shard: int


@dataclass(frozen=True)
class Manifest:
    model: str
    settings: Settings
    shape: Shape
    tilings: dict[str, Tiling]
    frame: tuple[str, str]
    """The template's text before and after a prompt that has no answer."""
    lens: str
    created: str
    versions: dict[str, str]
    format_version: int = FORMAT_VERSION

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise StoreError(
                    f"{path.parent} is in format {fields['format_version']}, but this fcdb reads "
                    f"formats up to {FORMAT_VERSION}. Upgrade fcdb to open it."
                )
            if not fields["lens"].isalnum():
                raise ValueError("its lens is not a fingerprint")
            blocks = tuple(fields["shape"]["attention_blocks"])
            nested = {
                "settings": Settings(**fields["settings"]),
                "shape": Shape(**fields["shape"] | {"attention_blocks": blocks}),
                "tilings": {axis: Tiling(**sizes) for axis, sizes in fields["tilings"].items()},
                "frame": tuple(fields["frame"]),
            }
            return cls(**fields | nested)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedError(
                f"{path} cannot be read ({error}). Restore it from a copy, or delete "
                "the experiment's folder and ingest again."
            ) from error
