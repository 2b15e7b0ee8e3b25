"""SAEs that sae-lens and sparsify saved, against those libraries. Each skips without its own."""

from itertools import product

import numpy as np
import pytest
import saes
import torch

from fcdb.analysis.features.files import read_sae

# The libraries' own deprecations are not fcdb's to fix.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
X = torch.randn(200, 32, generator=torch.Generator().manual_seed(0)) * 3 + 1
NORMALIZATIONS = [
    *("none", "constant_norm_rescale", "layer_norm"),
    *("expected_average_only_in", "covariance_whitening"),
]


def shaken(sae, dtype=torch.float32):
    """Biases start at 0 and decoders at one length, which would hide mistakes."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in sae.parameters():
            weight += 0.3 * torch.randn_like(weight)
    return sae.to(dtype)


def compare(sources, features, output, record_property):
    for source in sources:
        got, decoded = read_sae(source)[0].sae.run(X.numpy())
        for name, ours, theirs in (
            ("features", got.toarray(), features),
            ("output", decoded, output),
        ):
            difference = np.abs(ours - theirs.numpy()).max() / theirs.abs().max().item()
            record_property(name, difference)
            assert difference < 1e-5


@pytest.mark.parametrize("kind", ["Standard", "Gated", "JumpReLU", "TopK", "AbsTopK", "Rescaled"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_saelens(tmp_path, kind, dtype, record_property):
    sae_lens = pytest.importorskip("sae_lens")
    options = dict(k=5, rescale_acts_by_decoder_norm=kind == "Rescaled")
    kind = kind.replace("Rescaled", "TopK")
    for subtracts, normalization in product((True, False), NORMALIZATIONS):
        config = getattr(sae_lens, f"{kind}SAEConfig")(
            d_in=32,
            d_sae=128,
            apply_b_dec_to_input=subtracts,
            normalize_activations=normalization,
            **(options if kind.endswith("TopK") else {}),
        )
        shaken(getattr(sae_lens, f"{kind}SAE")(config), dtype).save_model(tmp_path)
        sae = sae_lens.SAE.load_from_disk(tmp_path, dtype="float32")
        compare([tmp_path, sae], sae.encode(X), sae(X), record_property)


@pytest.mark.parametrize("kind", ["Standard", "Gated", "JumpReLU", "TopK", "BatchTopK"])
@torch.no_grad()
def test_what_saelens_saves_from_training(tmp_path, kind, record_property):
    sae_lens = pytest.importorskip("sae_lens")
    config = getattr(sae_lens, f"{kind}TrainingSAEConfig")(d_in=32, d_sae=128)
    training = shaken(getattr(sae_lens, f"{kind}TrainingSAE")(config))
    saves = [training.save_inference_model] + [training.save_model] * (kind != "BatchTopK")
    for save in saves:
        save(tmp_path)
        sae = sae_lens.SAE.load_from_disk(tmp_path)
        assert read_sae(tmp_path)[0].doubts == []
        compare([tmp_path], sae.encode(X), sae(X), record_property)


@pytest.mark.parametrize("activation", ["relu", "topk"])
@torch.no_grad()
def test_how_saelens_reads_a_config_from_before_6_0(tmp_path, activation, record_property):
    sae_lens = pytest.importorskip("sae_lens")
    config = dict(d_in=32, d_sae=96, dtype="torch.float32", hook_point="blocks.0.hook_resid_pre")
    config |= dict(activation_fn_str=activation, activation_fn_kwargs={"k": 5})
    saes.write(tmp_path, "sae_weights.safetensors", saes.weights(), config)
    sae = sae_lens.SAE.load_from_disk(tmp_path)
    compare([tmp_path], sae.encode(X), sae(X), record_property)


@pytest.mark.parametrize("activation", ["topk", "groupmax"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_sparsify(tmp_path, activation, dtype, record_property, monkeypatch):
    monkeypatch.setenv("SPARSIFY_DISABLE_TRITON", "1")
    sparsify = pytest.importorskip("sparsify")
    for transcode, skip in product((False, True), repeat=2):
        config = sparsify.SparseCoderConfig(
            activation, expansion_factor=4, k=8, transcode=transcode, skip_connection=skip
        )
        shaken(sparsify.SparseCoder(32, config), dtype).save_to_disk(tmp_path)
        sae = sparsify.SparseCoder.load_from_disk(tmp_path).float()
        result = sae(X)
        features = torch.zeros(len(X), 128).scatter(1, result.latent_indices, result.latent_acts)
        assert read_sae(tmp_path)[0].doubts == []
        compare([tmp_path, sae], features, result.sae_out, record_property)
