"""What an experiment's `manifest.json` records. An ingest that adds queries leaves it as it is."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from fcdb.errors import DamagedError, NotApplicableError, NotStoredError, StoreError
from fcdb.store.checked_json import dump_checked, verified
from fcdb.store.format1 import upgrade_manifest
from fcdb.store.locations import Location
from fcdb.store.origin import Origin
from fcdb.store.pattern_rule import PatternRule
from fcdb.store.sites import (
    ATTENTION,
    EXPERT_WEIGHTS,
    FORMAT_2_SITES,
    Axis,
    Capture,
    in_site_order,
    is_site,
    site_name,
)

FORMAT_VERSION = 2
# An experiment has this version only if it uses what releases of format 2 would misread.
NEWEST_FORMAT_VERSION = 3
# These are written only if they are set.
_OPTIONAL_KEYS = (
    *("dropped", "before_drop", "calibration", "n_extensions", "extending", "annotations"),
    *("origin", "n_run_additions", "pattern_rules", "is_encoder"),
)
ANNOTATION_ID = re.compile(r"\d{4,}-[0-9a-f]{8}", re.ASCII)


@dataclass(frozen=True)
class Settings:
    """The model's revision, the tokenizer and the ingest options that made an experiment.

    A later ingest can add to the experiment only if it has the same settings.
    """

    revision: str
    tokenizer: str
    dtype: str
    bos: bool
    template: str
    join: str | None
    control: bool
    seed: int
    kind: str
    """The name of the study that made the experiment's queries."""
    attention: str
    tokenizer_rules: str | None = None
    """A digest of the tokenizer's normaliser, splits and merges. Early experiments have none."""
    chat_template: str | None = None
    """A digest of the chat template, if it was used. Early experiments have none."""
    special_tokens: str | None = None
    """How the names of special tokens in the queries were read, if the first ingest said."""
    sites: list[str] = field(default_factory=lambda: ["resid"])
    layers: dict[str, list[int]] | None = None
    """The layers to store for each site, or None for every layer."""
    tokens: list[str] = field(default_factory=lambda: ["all"])
    store_dtype: str = "float32"
    max_tokens: int | None = None
    system: str | None = None
    prefix: str | None = None
    template_args: dict[str, Any] | None = None
    edits: list[str] | None = None
    """The edits under which the model ran, as texts. `model.json` has their vectors."""

    @property
    def revision_kind(self) -> str:
        """What `revision` is a digest of: "files" or "weights". It is "" for a hub commit."""
        return self.revision.rpartition("-")[0]

    @property
    def hub_commit(self) -> str | None:
        return None if self.revision_kind else self.revision or None


@dataclass(frozen=True)
class Shape:
    """A model's numbers of blocks, residual units, heads and vocabulary tokens.

    `attention_blocks` lists the blocks that have attention, which in a hybrid model is not all.
    """

    n_layers: int
    n_units: int
    n_heads: int
    n_vocab: int
    attention_blocks: tuple[int, ...]


@dataclass(frozen=True)
class Tiling:
    """The lengths of a chunk and of a shard along the token, pair or row axis of an array.

    A chunk is the unit of reading, and a shard is a file of whole chunks.
    """

    chunk: int
    shard: int


@dataclass(frozen=True)
class Annotation:
    """The record of one call of `annotate`, whose files are in the folder `annotations/ID`."""

    id: str
    tables: list[str]
    """The tables of the plan that it wrote new versions of, such as "0000-queries"."""
    columns: list[str]
    """The columns that it changed, in lower case."""


@dataclass(frozen=True)
class Manifest:
    """An experiment's model, settings and array layout, as recorded in `manifest.json`."""

    id: str
    """A unique id, which distinguishes this experiment from an earlier one of the same name."""
    model: str
    settings: Settings
    shape: Shape
    captures: tuple[Capture, ...]
    """The Zarr arrays. After an extension, a site's layers are in several, which `find` joins."""
    readouts: list[str]
    """The study's named positions. `runs` has a `NAME_position` for each."""
    row_readouts: list[str]
    """The readouts that the `row` axis holds. `runs` has a `NAME_row` for each."""
    coordinates: list[str]
    """The columns of `queries` that always label arrays. Others do if they have a value."""
    sql_only: list[str]
    """The columns of `queries` that never label arrays."""
    tilings: dict[str, Tiling]
    frame: tuple[str, str]
    """The template's text before and after a prompt that has no answer."""
    lens: str | None
    """The name of its folder under `lenses/`. An encoder or an imported experiment has none."""
    created: str
    versions: dict[str, str]
    query_set: str | None = None
    """The built-in query set of the first ingest, such as `builtin:facts`."""
    format_version: int = FORMAT_VERSION
    dropped: dict[str, list[int]] = field(default_factory=dict)
    """By site, the layers that were stored and have been deleted."""
    before_drop: tuple[Capture, ...] = ()
    """While a drop is unfinished, the earlier `captures`, which some shards still have."""
    calibration: str | None = None
    """In an int8 experiment, the digest of `calibration_file`."""
    n_extensions: int = 0
    """How many extensions have been begun. Each puts its number in the names of its arrays."""
    extending: tuple[Capture, ...] = ()
    """While an extension is unfinished, its arrays, which only some partitions have yet."""
    annotations: tuple[Annotation, ...] = ()
    n_run_additions: int = 0
    """How many parts of the plan have added runs to queries of earlier parts."""
    origin: Origin | None = None
    """In an imported experiment, where the activations came from."""
    pattern_rules: tuple[PatternRule, ...] = ()
    """How each block turns its queries and keys into weights, if either is stored."""
    is_encoder: bool = False
    """Whether the model is a text encoder, in which every token attends to all the others."""

    def skips_first(self, asked: bool | None = None) -> bool:
        """Return whether to leave out position 0: as `asked`, or else if it is an outlier.

        A causal model's first state is one, but an encoder's or an image's first patch is not.
        """
        if asked is not None:
            return asked
        return self.origin.skip_first if self.origin else not self.is_encoder

    def depths(self, layers: Sequence[int]) -> list[float]:
        """Return each layer's share of the model's depth, or NaN if that is not known."""
        n_blocks = self.origin.n_blocks if self.origin else self.shape.n_layers
        return [layer / (n_blocks or math.nan) for layer in layers]

    @property
    def calibration_file(self) -> str:
        """The name of an int8 experiment's calibration, of which each extension writes another."""
        suffix = f"-{self.calibration}" if self.n_extensions else ""
        return f"calibration{suffix}.parquet"

    def label_version(self, column: str) -> str:
        """Return the id of the last annotation that changed a column, which is in lower case."""
        changed = (each.id for each in reversed(self.annotations) if column in each.columns)
        return next(changed, "ingested")

    @property
    def precision(self) -> str:
        """The type in which the model computed, and that of the store if it rounds the values."""
        dtype, stored = self.settings.dtype, self.settings.store_dtype
        return dtype if stored in ("float32", dtype) else f"{dtype}, stored as {stored}"

    def dtype_of(self, capture: Capture) -> str:
        """Return the type in which an array is stored. Weights are never int8: 0 must stay 0."""
        dtype = self.settings.store_dtype
        is_weights = capture.site in (ATTENTION, EXPERT_WEIGHTS)
        return "float16" if dtype == "int8" and is_weights else dtype

    def find(self, site: str, axis: Axis) -> Capture | None:
        """Return the description of all the stored layers of a site, or None if there are none.

        `axis` is "token" for every token, "row" for readouts only, or "pair" for attention weights.
        """
        return next((c for c in self.stored if (c.site, c.axis) == (site, axis)), None)

    @cached_property
    def stored(self) -> tuple[Capture, ...]:
        """The arrays as readers see them: one for each site and axis, with all of its layers."""
        joined: dict[tuple[str, Axis], Capture] = {}
        for capture in self.captures:
            earlier = joined.get((capture.site, capture.axis))
            layers = sorted([*capture.layers, *(earlier.layers if earlier else ())])
            joined[capture.site, capture.axis] = replace(capture, layers=(*layers,), extension=0)
        if self.settings.attention == "none":
            joined.pop((ATTENTION, "pair"), None)  # Format 1 has an empty array then.
        order = in_site_order(site for site, _ in joined)
        return tuple(sorted(joined.values(), key=lambda capture: order.index(capture.site)))

    def array_with(self, capture: Capture, layer: int) -> Capture:
        """Return the one of `captures` that holds a layer of the site and axis of `capture`."""
        alike = (c for c in self.captures if (c.site, c.axis) == (capture.site, capture.axis))
        return next(array for array in alike if layer in array.layers)

    @property
    def layers_by_site(self) -> dict[str, list[int]]:
        """The stored layers of each site, and of `attention` if that is stored."""
        return {capture.site: list(capture.layers) for capture in self.stored}

    def require_site(self, site: str) -> None:
        site = site_name("site", site)
        if site not in self.settings.sites:
            stored = ", ".join(self.settings.sites)
            how = "has been dropped and is" if site in self.dropped else "is"
            raise self._lacking(f"{site} {how} not stored, only {stored}", sites=site)

    def layer_not_stored(self, layer: int, sites: Sequence[str]) -> NotStoredError:
        """Return, without raising it, the error for a layer that none of these sites has stored."""
        stored = describe_layers(sorted({n for site in sites for n in self.layers_by_site[site]}))
        is_dropped = any(layer in self.dropped.get(site, ()) for site in sites)
        how = "has been dropped and is" if is_dropped else "is"
        site = sites[0] if len(sites) == 1 < len(self.layers_by_site) else None
        return self._lacking(f"Layer {layer} {how} not stored, only {stored}", site, [layer])

    def _lacking(
        self, what: str, sites: str | None, layers: Sequence[int] | None = None
    ) -> NotStoredError:
        if self.origin:  # It cannot be extended.
            return NotStoredError(f"{what}. To use it, import it under a new `--name`.")
        return not_extended(what, sites, layers)

    def require_no_drop(self) -> None:
        """Raise StoreError if a drop of layers or sites is unfinished."""
        if self.before_drop:
            raise StoreError(
                "A drop of layers or sites from this experiment has not finished. It can be read "
                "meanwhile. Unless the drop is still running, finish it with `fcdb drop NAME`."
            )

    def require_states(self, layers: Sequence[int], needed_for: str) -> Capture:
        """Return the array of resid at every token, or raise unless it has these layers.

        `needed_for` begins the message, which says how to store them.
        """
        resid = self.find("resid", "token")
        if "all" not in self.settings.tokens:
            raise not_stored(f"{needed_for}, but only readouts are stored", "`--tokens all`")
        lacking = [layer for layer in layers if resid is None or layer not in resid.layers]
        if resid is None or lacking:
            lack = f"{needed_for}, but resid is not stored at {describe_layers(lacking)}"
            raise not_extended(lack, "resid", lacking)
        return resid

    @property
    def has_every_state(self) -> bool:
        """Whether the residual stream is stored at every layer and token."""
        resid = self.find("resid", "token")
        return resid is not None and len(resid.layers) == self.shape.n_layers + 1

    def to_json(self) -> bytes:
        """Return the contents of `manifest.json`, in the current format version."""
        version = NEWEST_FORMAT_VERSION if self._needs_newest_format else FORMAT_VERSION
        fields = asdict(replace(self, format_version=version))
        for capture in (*fields["captures"], *fields["before_drop"]):
            for name in ("extension", "n_heads"):
                if not capture[name]:
                    del capture[name]
        for name in _OPTIONAL_KEYS:
            if not fields[name]:
                del fields[name]
        for name in ("template_args", "edits"):
            if not fields["settings"][name]:  # Then fcdb 0.2.0 can read the experiment too.
                del fields["settings"][name]
        return dump_checked(fields, indent=2)

    @property
    def _needs_newest_format(self) -> bool:
        sites = {capture.site for capture in (*self.captures, *self.before_drop)}
        changes = (self.n_extensions, self.annotations, self.n_run_additions)
        of_model = (self.origin, self.is_encoder, self.settings.edits, self.pattern_rules)
        has_first = "first" in {*self.row_readouts} - {*self.readouts}
        arrays = (self.calibration, sites - {*FORMAT_2_SITES, ATTENTION}, has_first)
        return any((*changes, *of_model, *arrays))

    @classmethod
    def read(cls, path: Location) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields["format_version"]) > NEWEST_FORMAT_VERSION:
                raise StoreError(
                    f"{path.parent} is in format {version}, but this fcdb reads formats up to "
                    f"{NEWEST_FORMAT_VERSION}. Upgrade fcdb to open it."
                )
            fields = verified(fields, required=version > 1)
            return cls._from_fields(upgrade_manifest(fields) if version == 1 else fields)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedError(
                f"{path} cannot be read ({error}). Restore it from a copy, or delete "
                "the experiment's folder and ingest again."
            ) from error

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        arrays: dict[str, Any] = {
            key: tuple(Capture(**c | {"layers": tuple(c["layers"])}) for c in fields.get(key, ()))
            for key in ("captures", "before_drop", "extending")
        }
        annotations = tuple(Annotation(**each) for each in fields.get("annotations", ()))
        # All of these name files or folders.
        for capture in (capture for listed in arrays.values() for capture in listed):
            is_known = capture.site == ATTENTION or is_site(capture.site)
            if not is_known or not isinstance(capture.extension, int):
                raise ValueError("it has an unknown site or array")
        origin = Origin(**fields["origin"]) if "origin" in fields else None
        may_lack_lens = origin or fields.get("is_encoder")
        lens = "none" if may_lack_lens and fields["lens"] is None else fields["lens"]
        if not (lens + fields.get("calibration", "")).isalnum():
            raise ValueError("its lens or its calibration is not a fingerprint")
        if not all(ANNOTATION_ID.fullmatch(each.id) for each in annotations):
            raise ValueError("an annotation has no valid id")
        blocks = tuple(fields["shape"]["attention_blocks"])
        nested: dict[str, Any] = {
            "settings": Settings(**fields["settings"]),
            "shape": Shape(**fields["shape"] | {"attention_blocks": blocks}),
            "annotations": annotations,
            "tilings": {axis: Tiling(**sizes) for axis, sizes in fields["tilings"].items()},
            "frame": tuple(fields["frame"]),
            "origin": origin,
            "pattern_rules": tuple(PatternRule(**r) for r in fields.get("pattern_rules", ())),
        }
        return cls(**fields | nested | arrays)


def needs_causal_model(model: str, what: str = "This call") -> NotApplicableError:
    """Return the error for using an encoder where next tokens must be predicted."""
    return NotApplicableError(
        f"{what} needs a causal language model. {model} is a text encoder, which predicts no "
        "next token and has no lens. Use a model such as gpt2."
    )


def not_stored(what: str, option: str) -> NotStoredError:
    """Return an error that says `what` is missing, and that ingesting with `option` stores it."""
    return NotStoredError(f"{what}. To store it, ingest under a new `--name` with {option}.")


def not_extended(
    what: str, sites: str | None = None, layers: Sequence[int] | None = None
) -> NotStoredError:
    """Return an error that says `what` is missing, and how `extend` stores it."""
    options = [f"--sites {sites}"] if sites else []
    if layers:
        is_range = " to " in describe_layers(layers)
        listed = f"{layers[0]}:{layers[-1] + 1}" if is_range else ",".join(map(str, layers))
        options.append(f"--layers {listed}")
    return NotStoredError(f"{what}. To add it, run `extend` with `{' '.join(options)}`.")


def describe_layers(layers: Sequence[int]) -> str:
    """Return a short text for some layers, which are in order.

    >>> describe_layers([6, 9]), describe_layers(range(8, 16))
    ('6, 9', '8 to 15')
    """
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"{layers[0]} to {layers[-1]}"
    return ", ".join(map(str, layers))
