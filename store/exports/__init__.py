"""Writing a selection of activations to files that other libraries read."""

from typing import Literal

Format = Literal["parquet", "safetensors", "hf", "zarr"]
