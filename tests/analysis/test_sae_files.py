"""Each file format and option against its formula, with no experiment."""

import json
import pickle

import numpy as np
import pytest
import saes
import torch
from saes import K, assert_close, relu, top_k, weights
from safetensors.torch import save_file

from fcdb.analysis.features.files import read_sae
from fcdb.analysis.features.formats import site_layer_of
from fcdb.errors import FcdbError

X = np.random.default_rng(1).normal(0.5, 2, (50, saes.WIDTH)).astype(np.float32)
EXTRA = {"gated": ("b_gate", "b_mag", "r_mag"), "jumprelu": ("threshold",)}


def check(source, features, output=None):
    got, decoded = read_sae(source)[0].sae.run(X)
    assert_close(got.toarray(), features)
    if output is not None:
        assert_close(decoded, output)


def activate(architecture, w, x):
    if architecture == "gated":
        is_open = x @ w["W_enc"] + w["b_gate"] > 0
        return is_open * relu(x @ (w["W_enc"] * np.exp(w["r_mag"])) + w["b_mag"])
    pre = x @ w["W_enc"] + w["b_enc"]
    if architecture == "abstopk":
        return top_k(pre, size=np.abs)
    if architecture == "jumprelu":
        return relu(pre) * (pre > w["threshold"])
    return relu(top_k(pre) if architecture == "topk" else pre)


@pytest.mark.parametrize("architecture", ["standard", "gated", "topk", "abstopk", "jumprelu"])
@pytest.mark.parametrize("subtracts", [True, False])
@pytest.mark.parametrize("normalization", ["none", "constant_norm_rescale", "layer_norm"])
def test_saelens(tmp_path, architecture, subtracts, normalization):
    w, x = weights(extra=EXTRA.get(architecture, ())), X.astype(float)
    mean, spread = {
        "none": (0, 1),
        "constant_norm_rescale": (0, np.linalg.norm(x, axis=1, keepdims=True) / saes.WIDTH**0.5),
        "layer_norm": (x.mean(1, keepdims=True), x.std(1, ddof=1, keepdims=True)),
    }[normalization]
    features = activate(architecture, w, (x - mean) / spread - subtracts * w["b_dec"])
    options = dict(apply_b_dec_to_input=subtracts, normalize_activations=normalization)
    saes.saelens(tmp_path, w, architecture=architecture, k=K, **options)
    check(tmp_path, features, (features @ w["W_dec"] + w["b_dec"]) * spread + mean)


def test_top_k_rescaled_by_the_decoders_norms(tmp_path):
    norms = np.linalg.norm((w := weights())["W_dec"], axis=1)
    features = relu(top_k(((X - w["b_dec"]) @ w["W_enc"] + w["b_enc"]) * norms, 3))
    saes.saelens(tmp_path, w, architecture="topk", k=3, rescale_acts_by_decoder_norm=True)
    check(tmp_path / "cfg.json", features, features / norms @ w["W_dec"] + w["b_dec"])


@pytest.mark.parametrize("key", ["activation_fn", "activation_fn_str"])
def test_a_config_from_before_6_0(tmp_path, key):
    w = weights(extra=["scaling_factor"])
    config = dict(hook_point="blocks.2.hook_mlp_out", normalize_activations=False, lr=0.1)
    config |= dict(d_in=saes.WIDTH, d_sae=saes.N_FEATURES)
    config |= {key: "topk", "activation_fn_kwargs": {"k": K}}
    saes.write(tmp_path, "sae_weights.safetensors", w, config)
    features = top_k(saes.standard(w, X))
    check(tmp_path, features, features * w["scaling_factor"] @ w["W_dec"] + w["b_dec"])
    saved, _ = read_sae(tmp_path)
    assert (saved.hook, saved.doubts) == ("blocks.2.hook_mlp_out", [])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_weights_in_another_precision(tmp_path, dtype):
    tensors = {name: torch.tensor(values).to(dtype) for name, values in weights().items()}
    save_file(tensors, saes.saelens(tmp_path) / "sae_weights.safetensors")
    expected = saes.standard({name: t.float().numpy() for name, t in tensors.items()}, X)
    check(tmp_path / "sae_weights.safetensors", expected)
    check(tensors | {"apply_b_dec_to_input": True}, expected)


def test_a_checkpoints_scale_is_applied_and_its_whitening_refused(tmp_path):
    scaler = tmp_path / "activation_scaler.json"
    saes.saelens(tmp_path, w := weights(), normalize_activations="expected_average_only_in")
    check(tmp_path, saes.standard(w, X))
    scaler.write_text('{"scaling_factor": 0.25}')
    features = saes.standard(w, X / 4)
    check(tmp_path, features, (features @ w["W_dec"] + w["b_dec"]) * 4)
    scaler.write_text('{"scaling_factor": null, "has_whitening": true}')
    with pytest.raises(FcdbError, match="whitening"):
        read_sae(tmp_path)


@pytest.mark.parametrize("transcode", [False, True])
@pytest.mark.parametrize("activation", ["topk", "groupmax"])
def test_sparsify(tmp_path, transcode, activation):
    w = weights() | {"W_skip": weights(1, n_features=saes.WIDTH)["W_enc"]}
    pre = relu((X - (not transcode) * w["b_dec"]) @ w["W_enc"] + w["b_enc"])
    in_groups = top_k(pre.reshape(len(X) * K, -1), 1).reshape(pre.shape)
    features = top_k(pre) if activation == "topk" else in_groups
    saes.sparsify(tmp_path, w, transcode=transcode, activation=activation, skip_connection=True)
    check(tmp_path, features, features @ w["W_dec"] + w["b_dec"] + X @ w["W_skip"].T)


@pytest.mark.parametrize(
    ("folder", "place"),
    [
        ("gemma-scope-2b-pt-res/layer_20/width_16k/average_l0_71", ("resid", 21)),
        ("models--google--gemma-scope-9b-pt-att/snapshots/0/layer_2/w/l0", ("head_out", 2)),
        ("gemma-scope-2b-pt-mlp/layer_3/width_16k/average_l0_9", ("mlp_out", 3)),
        ("gemma-scope-2-1b-pt/attn_out_all/layer_7_width_16k_l0_small", ("head_out", 7)),
        ("copied/layer_4/width_16k", ("attn_out", 4)),
        ("gemma-scope-2b-pt-transcoders/layer_3/width_16k/average_l0_9", ("resid_mid", 3)),
        ("gemma-scope-2b-pt-res/embedding/width_4k/average_l0_6", None),
    ],
)
def test_gemma_scope(tmp_path, folder, place):
    (folder := tmp_path / folder).mkdir(parents=True)
    np.savez(folder / "params.npz", **(w := weights(extra=["threshold"])))
    check(folder, activate("jumprelu", w, X))
    assert site_layer_of(read_sae(folder)[0].hook, site="attn_out") == place


@pytest.mark.parametrize(
    ("hook", "place"),
    [
        ("blocks.3.hook_resid_pre", ("resid", 3)),
        ("blocks.3.hook_resid_post", ("resid", 4)),
        ("blocks.3.hook_attn_out", ("attn_out", 3)),
        ("blocks.3.mlp.hook_post", ("mlp_act", 3)),
        ("transformer.h.10", ("resid", 11)),
        ("model.layers.3.mlp", ("mlp_out", 3)),
        ("layers.3.input", ("resid", 3)),
        ("layers.3.mlp.input", ("mlp_in", 3)),
        ("blocks.3.hook_resid_mid", ("resid_mid", 3)),
        ("hook_embed", None),
    ],
)
def test_hook_names(hook, place):
    assert site_layer_of(hook) == place


def test_a_state_dict_encodes_as_its_module_does():
    torch.manual_seed(0)
    sae = torch.nn.ModuleDict(
        dict(encoder=torch.nn.Linear(32, 32), decoder=torch.nn.Linear(32, 32))
    )
    with torch.no_grad():
        features = sae.encoder(torch.tensor(X)).relu()
        check(sae.state_dict(), features.numpy(), sae.decoder(features).numpy())
    check(sae.state_dict() | {"k": K}, top_k(features.numpy()))
    with pytest.raises(FcdbError, match="state_dict"):
        read_sae(sae)
    with pytest.raises(FcdbError, match="apply_b_dec_to_input"):
        read_sae(weights())


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({}, dict(architecture="matching_pursuit"), "matching_pursuit"),
        ({}, dict(architecture="batchtopk"), "save_inference_model"),
        ({}, dict(architecture="jumprelu"), "no array threshold"),
        ({}, dict(architecture="topk", k=97), "from 1 to 96"),
        ({}, dict(architecture=None, k=5), "no architecture"),
        ({}, dict(activation_fn="tanh-relu"), "tanh-relu"),
        ({}, dict(normalize_activations="whiten"), "whiten"),
        ({}, dict(apply_b_dec_to_input="false"), "should be a bool"),
        ({}, dict(d_sae=95), "d_sae = 95"),
        (dict(threshold=np.ones(96)), {}, "'threshold'"),
        (dict(b_enc=np.ones(95)), {}, r"\(95,\).*96 features"),
        (dict(b_dec=np.full(32, np.nan)), {}, "NaN"),
        (dict(b_dec=np.ones(32, np.int8)), {}, "I8"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, arrays, options, message):
    with pytest.raises(FcdbError, match=message):
        read_sae(saes.saelens(tmp_path, weights() | arrays, **options))


@pytest.mark.parametrize("file", ["cfg.json", "sae_weights.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.5, None])
def test_a_file_that_is_cut_short_or_missing(tmp_path, file, kept):
    data = (saes.saelens(tmp_path) / file).read_bytes()
    (tmp_path / file).unlink()
    if kept is not None:
        (tmp_path / file).write_bytes(data[: int(kept * len(data))])
    with pytest.raises(FcdbError, match=tmp_path.name):
        read_sae(tmp_path)


def test_no_pickle_is_opened(tmp_path):
    class Marks:
        def __reduce__(self):
            return (tmp_path / "opened").touch, ()

    np.savez(tmp_path / "params.npz", W_enc=np.array([Marks()]))
    for name in ("sae.pt", "pickled.npz"):
        (tmp_path / name).write_bytes(pickle.dumps(Marks()))
    for name in ("params.npz", "sae.pt", "pickled.npz"):
        with pytest.raises(FcdbError):
            read_sae(tmp_path / name)
    assert not (tmp_path / "opened").exists()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    snapshot = saes.offline_hub(tmp_path, monkeypatch)
    return lambda name: snapshot(f"someone/{name}")


def test_the_hub(hub, tmp_path, monkeypatch):
    saes.sparsify(saes.sparsify(hub("saes")) / "layers.2" / "seed1")
    saes.saelens(hub("GPT2-Small-SAEs-Reformatted") / "one")
    for source in ("someone/saes/layers.2/seed1", "hf://someone/saes@main/layers.2/seed1/cfg.json"):
        check(source, top_k(saes.standard(weights(), X)))
        assert read_sae(source)[0].hook == "layers.2"
    assert read_sae("someone/saes")[1].name == "saes"
    assert read_sae("someone/GPT2-Small-SAEs-Reformatted/one")[0].centred
    for source, message in {
        "someone/saes/layers.2": "such as seed1",
        "someone/saes/layers.9": "layers.9",
        "someone/absent/layers.2": "the hub did not serve",
        "someone/saes/../..": "There is no SAE",
    }.items():
        with pytest.raises(FcdbError, match=message):
            read_sae(source)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "someone").mkdir()
    with pytest.raises(FcdbError, match="There is no SAE"):
        read_sae("someone/saes")


def test_a_config_that_was_annotated_in_an_editor(tmp_path):
    config = json.loads((saes.saelens(tmp_path, note="The best run") / "cfg.json").read_text())
    (tmp_path / "cfg.json").write_text(json.dumps(config, indent=2), "utf-8-sig", newline="\r\n")
    check(tmp_path, saes.standard(weights(), X))
    assert read_sae(tmp_path)[0].doubts == []
