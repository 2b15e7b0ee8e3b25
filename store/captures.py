"""The arrays that an experiment can hold. Each is a site, some layers and a choice of tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Literal

Axis = Literal["token", "pair", "row"]
# A number, some numbers, a slice, or a text such as "6,9" or "8:16".
Layers = int | str | slice | Iterable[int]
MAX_LAYERS = 10_000
Site = Literal["resid", "attn_out", "mlp_out", "mlp_act", "head_out"]

ATTENTION = "attention"
SITES = {
    "resid": (
        "The residual stream entering each block, then leaving the last, before the final norm."
    ),
    "attn_out": "What each block's attention adds to the residual stream.",
    "mlp_out": "What each block's MLP adds to the residual stream.",
    "mlp_act": "The MLP's neurons: the input of its last projection.",
    "head_out": "The heads' outputs side by side: the input of attention's last projection.",
}
_ATTENTION_DOC = (
    "Each token's attention weights on itself and on every earlier token, row after row."
)
_UNIT_DIMS = {"mlp_act": "neuron", "head_out": "head_unit"}


@dataclass(frozen=True)
class Capture:
    """One stored array. `axis` is the ragged one, on which all runs lie end to end."""

    site: str
    """One of `SITES`, or `attention`."""
    axis: Axis
    """`token` for every token, `row` for the readouts, and `pair` for attention weights."""
    layers: tuple[int, ...]
    width: int
    """The number of units, or for attention the number of heads."""

    @property
    def name(self) -> str:
        """The array's name in `activations.zarr`."""
        if self.site == "resid":
            return "hidden" if self.axis == "token" else "readout"
        return f"{self.site}_readout" if self.axis == "row" else self.site

    @property
    def dims(self) -> tuple[str, str, str]:
        if self.site == ATTENTION:
            return "block", "head", "pair"
        # In one Zarr group, dimensions of one name must have one length.
        layer = "layer" if self.site == "resid" else f"{self.site}_layer"
        return layer, self.axis, _UNIT_DIMS.get(self.site, "unit")

    @property
    def description(self) -> str:
        if self.site == ATTENTION:
            return _ATTENTION_DOC
        return SITES[self.site] + (" At the readouts only." if self.axis == "row" else "")

    @property
    def ragged_dim(self) -> int:
        return self.dims.index(self.axis)

    def shape(self, length: int) -> tuple[int, int, int]:
        """Return the array's shape when its ragged axis is `length` long."""
        if self.axis == "pair":
            return len(self.layers), self.width, length
        return len(self.layers), length, self.width

    def n_values(self, length: int) -> int:
        return prod(self.shape(length))
