"""States that are computed in bfloat16 are stored as exactly those values, in plain float32."""

import numpy as np
import pytest
import tiny
import torch
import xarray as xr
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numcodecs import Blosc

from fcdb.ingest.capturer import Capturer
from fcdb.store.bfloat16 import encode_as_float32

CODECS = [Blosc("lz4", 1, Blosc.BITSHUFFLE), Blosc("zstd", 1, Blosc.SHUFFLE), Blosc("lz4", 1, 0)]


@settings(max_examples=60)
@given(st.integers(1, 300), st.integers(1, 1200), st.sampled_from(CODECS), st.booleans())
@example(128, 1536, CODECS[0], False)
@example(256, 1536, CODECS[0], False)
def test_blosc_decodes_the_widened_values(n_rows, width, codec, is_noise):
    values = torch.randn(n_rows, width, generator=torch.Generator().manual_seed(0)).bfloat16()
    if is_noise:  # Any bits at all, which do not compress.
        values.view(torch.int16).random_(
            -(2**15), 2**15, generator=torch.Generator().manual_seed(0)
        )
    bits = values.view(torch.uint16).numpy()
    decoded = np.frombuffer(Blosc().decode(encode_as_float32(bits, codec)), "<u2")
    np.testing.assert_array_equal(decoded[1::2], bits.ravel())
    assert not decoded[::2].any()


def test_a_usual_chunk_is_never_widened(monkeypatch):
    bits, sizes = torch.randn(128, 1536).bfloat16().view(torch.uint16).numpy(), []

    class Watched(Blosc):
        def encode(self, values):
            sizes.append(values.nbytes)
            return super().encode(values)

    monkeypatch.setattr("fcdb.store.bfloat16.Blosc", Watched)
    frame = encode_as_float32(bits, Watched("lz4", 1, Blosc.BITSHUFFLE))
    assert sizes == [bits.nbytes] and len(frame) < 0.9 * bits.nbytes


@pytest.mark.parametrize("has_float32_residual", [False, True])
def test_xarray_reads_what_a_float32_capture_stores(db, monkeypatch, has_float32_residual):
    model, tokenizer = tiny.make_model("llama", tie_word_embeddings=False)
    model.bfloat16()
    if has_float32_residual:  # The last block's output is then wider than the model's type.
        block = model.model.layers[-1]
        block.post_attention_layernorm.float(), block.mlp.float(), model.lm_head.float()
    options = dict(tokenizer=tokenizer, dtype="bfloat16", sites="resid,mlp_act")
    narrow = db.ingest(model, tiny.QUERIES, name="narrow", **options)
    monkeypatch.setattr(Capturer, "_narrowed", lambda _, read, __: read)
    wide = db.ingest(model, tiny.QUERIES, name="wide", **options)
    got, expected = (
        xr.open_zarr(exp.path / "activations.zarr", consolidated=False) for exp in (narrow, wide)
    )
    xr.testing.assert_identical(got, expected)
    last = got.hidden.values[-1, :50]
    assert got.hidden.dtype == np.float32 and np.isfinite(last).all()
    assert (last.view(np.uint32) % 2**16).any() == has_float32_residual
