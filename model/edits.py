"""An edit, as a user describes it. `fcdb --help` imports this module, so it needs no torch."""

import hashlib
import math
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from fcdb.errors import UsageError
from fcdb.operation import Flag
from fcdb.store.sites import Layers, site_name, site_of
from fcdb.validation import Between, short_list, suggestion, validated

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from fcdb.store.manifest import Shape

Action = Literal["zero", "mean", "noise", "add", "project_out", "replace"]
MAX_EDITS, MAX_LISTED = 10_000, 2**20
# A mean is taken over this many of the first queries.
MAX_AVERAGED = 256
_NEED_VALUE = ("add", "project_out", "replace")
_NUMBER = re.compile(r"-?\d{1,9}", re.ASCII)
_RANGE = re.compile(r"(-?\d{1,9})?:(-?\d{1,9})?", re.ASCII)
_NUMBERS = re.compile(r"(\d{1,9})(?::(\d{1,9}))?", re.ASCII)
_EXAMPLE = "'head_out 9 zero heads=6,9'"


def seeded(*words: object) -> int:
    """Return a random seed that is derived from the arguments, and is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(words).encode()).digest()[:8])


def listed_words(option: str, value: Any) -> tuple[str, ...]:
    """Return the entries of a number, a slice, a list or a comma-separated text, as texts."""
    entries = value.split(",") if isinstance(value, str) else value
    is_list = isinstance(entries, Iterable) and getattr(entries, "ndim", 1) > 0
    entries = short_list(option, entries, MAX_LISTED) if is_list else [entries]
    words = []
    for entry in entries:
        if isinstance(entry, slice) and entry.step is None:
            entry = ":".join("" if n is None else str(n) for n in (entry.start, entry.stop))
        words.append(str(entry.tolist() if hasattr(entry, "tolist") else entry).strip())
    if not words or not all(words):
        raise UsageError(f"{option} cannot be empty. Give at least one, or leave it out.")
    return tuple(dict.fromkeys(words))


def _numbers(option: str, value: Any) -> tuple[int, ...]:
    numbers = set[int]()
    for word in listed_words(option, value):
        ends = _NUMBERS.fullmatch(word)
        own = range(int(ends[1]), int(ends[2] or int(ends[1]) + 1)) if ends else range(0)
        if not 0 < len(own) <= MAX_LISTED - len(numbers):
            raise UsageError(
                f"An edit's {option} must be numbers from 0 on, or ranges such as 0:8, and at most "
                f"{MAX_LISTED:,} in all, not {value!r:.80}."
            )
        numbers.update(own)
    return tuple(sorted(numbers))


def _optional(check: Any) -> Any:
    return lambda option, value: None if value is None else check(option, value)


@validated
@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """A change to a model's activations, for `intervene` and for `ingest(edits=...)`.

    As a text, which the command line takes, it is "SITE LAYER ACTION" followed by any of the other
    fields as NAME=VALUE: "head_out 9 zero heads=6,9".

    Parameters
    ----------
    site
        The site to change, such as resid, head_out, router or module:mlp.gate_proj. It need not be
        stored.
    layer
        The layer, or several, as in 6,9 or 8:16. A negative one counts back.
    action
        zero, mean or replace sets the values to 0, to their mean or to `value`. add adds `value`,
        project_out removes the component along it, and noise adds Gaussian noise.
    value
        For add, project_out and replace: a number, an array, or a .npy or .safetensors file. It has
        a value for each unit of the site, or for each edited unit, or for each of one head's.
        `intervene` also takes probe:NAME, mean_difference:COLUMN and feature:SAE:N.
    heads
        The heads to change, at a site that has heads, as in 6,9 or 0:4. The default is all.
    units
        The units to change, such as neurons or experts. At a site with heads, they are numbered
        within each head. The default is all.
    positions
        The tokens to change: positions such as 3 or -1, ranges such as 5:, or the names of spans or
        segments. The default is all, except that mean leaves a causal model's position 0 alone.
    where
        A SQL condition on tokens, which must hold too.
    scale
        The factor for the change. So 0.5 goes half-way to zero, and for noise it is the standard
        deviation.
    seed
        The seed of the noise.

    Notes
    -----
    Edits of one site and layer apply in the order in which they are listed. A mean is that of the
    unedited model, over the tokens of the first 256 queries. It leaves out a causal model's
    position 0, whose values are often tens of times the others.

    Examples
    --------
    >>> import fcdb
    >>> fcdb.Edit("head", 9, "zero", heads=[6, 9])
    Edit('head_out 9 zero heads=6,9')
    >>> fcdb.Edit("mlp_act", 2, "mean", units="0:3,7")
    Edit('mlp_act 2 mean units=0,1,2,7')
    """

    site: Annotated[str, site_name]
    layer: Annotated[Layers, lambda option, value: ",".join(listed_words(option, value))]
    action: Action
    value: Any = None
    _: KW_ONLY
    heads: Annotated[Any, _optional(_numbers)] = None
    units: Annotated[Any, _optional(_numbers)] = None
    positions: Annotated[Any, _optional(listed_words)] = None
    where: str | None = None
    scale: float = 1.0
    seed: Annotated[int, Between(0)] = 0

    def __post_init__(self) -> None:
        if (self.value is None) == (self.action in _NEED_VALUE):
            fault = "needs a value" if self.value is None else "takes no value"
            raise UsageError(f"The action {self.action} {fault}. Its strength is set with scale.")
        if self.heads and not site_of(self.site).has_heads:
            raise UsageError(f"{self.site} has no heads. Edit head_out, q, k or v, or give units.")
        if not abs(self.scale) < math.inf:
            raise UsageError(f"An edit's scale must be a finite number, not {self.scale}.")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the edit that a text such as "resid 6 add value=v.npy scale=2" describes."""
        try:
            site, layer, action, *rest = shlex.split(text)
            options: dict[str, Any] = dict(word.split("=", 1) for word in rest)
            for name, kind in (("scale", float), ("seed", int)):
                options |= {name: kind(options[name])} if name in options else {}
        except ValueError:
            raise UsageError(
                f"{text!r:.200} is not an edit. Write SITE LAYER ACTION, and then any options as "
                f"NAME=VALUE, as in {_EXAMPLE}."
            ) from None
        if len(options) < len(rest):
            raise UsageError(f"{text!r:.200} repeats an option. List its values, as in heads=6,9.")
        known = [field.name for field in fields(cls)][3:]
        for name in (name for name in options if name not in known):
            advice = suggestion(name, known) or f"Choose from {', '.join(known)}."
            raise UsageError(f"An edit has no option {name!r:.80}. {advice}")
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", options.get("value", "")):
            options["value"] = float(options["value"])
        return cls(site, layer, action, **options)  # type: ignore[arg-type]

    def __str__(self) -> str:
        """Return the edit as a text. An array appears as a digest of its values."""
        words = [self.site, str(self.layer), self.action]
        for field in fields(self)[3:]:
            setting = getattr(self, field.name)
            if field.name == "value" and (
                isinstance(setting, list) or getattr(setting, "ndim", None)
            ):
                setting = _digest(setting)
            elif isinstance(setting, tuple):
                setting = ",".join(map(str, setting))
            if setting is not None and str(setting) != str(field.default):
                words.append(f"{field.name}={shlex.quote(str(setting))}")
        return " ".join(words)

    def __repr__(self) -> str:
        return f"Edit({str(self)!r})"

    def _at_each_layer(self, shape: "Shape") -> list[Self]:
        """Return an edit for each of its layers in a model, which are then numbers from 0 on."""
        from fcdb.store.layer_choice import layer_parts, picked_layers

        layers = picked_layers(layer_parts(self.layer, [self.site], shape), self.site, shape)
        if not layers:
            raise UsageError(f"The edit {str(self)!r} names no layer. Give one such as 3.")
        return [replace(self, layer=layer) for layer in sorted(layers)]


def _digest(values: Any) -> str:
    listed = values if isinstance(values, list) else values.tolist()
    return f"array-{hashlib.sha256(repr(listed).encode()).hexdigest()[:12]}"


def layer_of(edit: Edit) -> int:
    """Return the number of the layer of an edit from `single_layer_edits`."""
    return int(str(edit.layer))


def single_layer_edits(edits: Iterable[Edit], shape: "Shape") -> list[Edit]:
    """Return an edit for each layer of each of `edits`, in a model of this shape."""
    return [single for edit in edits for single in edit._at_each_layer(shape)]


def edit_list(option: str, given: Any) -> tuple[Edit, ...]:
    """Return the edits in an option's value: an `Edit`, its text, or a list of either."""
    is_single = isinstance(given, str | Edit) or not isinstance(given, Iterable)
    entries = [given] if is_single else short_list(option, given, MAX_EDITS)
    if not entries or not all(isinstance(entry, str | Edit) for entry in entries):
        raise UsageError(
            f"{option} must be one or more of fcdb.Edit, or of texts such as {_EXAMPLE}, "
            f"not {given!r:.80}."
        )
    return tuple(Edit.parse(entry) if isinstance(entry, str) else entry for entry in entries)


def as_record(edit: Edit) -> dict[str, Any]:
    """Return the JSON form of an edit whose value is an array. `Edit(**record)` restores it."""
    record = {field.name: getattr(edit, field.name) for field in fields(edit)}
    return record | {"value": None if edit.value is None else edit.value.tolist()}


EDIT_FLAG = Flag("--edit", list[str], "'SITE LAYER ACTION ...'")


def position_mask(
    words: Sequence[str] | None, n_tokens: int, *labels: "NDArray[Any]"
) -> "NDArray[np.bool_]":
    """Return a mask of the tokens of a run that an edit's `positions` select.

    `labels` are arrays of the tokens' spans and segments. What the run lacks selects nothing.
    """
    import numpy as np

    mask = np.full(n_tokens, words is None)
    for word in ("-1" if word == "last" else word for word in words or ()):
        if _NUMBER.fullmatch(word):
            mask[int(word) : int(word) + 1 or None] |= -n_tokens <= int(word)
        elif bounds := _RANGE.fullmatch(word):
            mask[slice(*(bound and int(bound) for bound in bounds.groups()))] = True
        else:
            mask |= word == "all" or np.any([names == word for names in labels], axis=0)
    return mask


def causal_positions(edit: Edit) -> Sequence[str] | None:
    """Return an edit's `positions` in a causal model, where a mean spares position 0 by default."""
    return edit.positions or (("1:",) if edit.action == "mean" else None)


def require_position_names(words: Sequence[str] | None, known: Iterable[object]) -> None:
    """Raise UsageError if `positions` has a name that is not a `known` span or segment."""
    names = sorted({name for name in known if isinstance(name, str)})
    for name in (name for name in position_names(words) if name not in names):
        advice = suggestion(name, names) or f"Give numbers, or any of {', '.join(names[:30])}."
        raise UsageError(f"The position {name!r:.80} selects no token of any run. {advice}")


def position_names(words: Sequence[str] | None) -> list[str]:
    """Return those of an edit's `positions` that name spans or segments."""
    plain = (word for word in words or () if word not in ("all", "last"))
    return [word for word in plain if not (_NUMBER.fullmatch(word) or _RANGE.fullmatch(word))]


def depends_on_text(edit: Edit) -> bool:
    """Return whether more than a token's position decides if the edit applies to it."""
    counts_back = any("-" in word or word == "last" for word in edit.positions or ())
    return bool(edit.where or counts_back or position_names(edit.positions))
