"""Writing SAE files as each library lays them out, and their formulas in plain NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file

WIDTH, N_FEATURES, K = 32, 96, 6


def weights(seed=0, width=WIDTH, n_features=N_FEATURES, extra=()):
    rng = np.random.default_rng(seed)
    shapes = dict(W_enc=(width, n_features), W_dec=(n_features, width), b_dec=width)
    shapes |= dict.fromkeys(extra if "b_gate" in extra else ("b_enc", *extra), n_features)
    return {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}


def write(folder, file, arrays, config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: np.ascontiguousarray(v) for name, v in arrays.items()}, folder / file)
    (folder / "cfg.json").write_text(json.dumps(config))
    return folder


def saelens(folder, arrays=None, hook="blocks.1.hook_resid_pre", metadata=(), **options):
    """Write the layout of SAELens 6."""
    arrays = weights() if arrays is None else arrays
    config = dict(
        zip(("d_in", "d_sae"), arrays["W_enc"].shape, strict=True),
        architecture="standard",
        apply_b_dec_to_input=True,
        normalize_activations="none",
        metadata=dict(metadata, hook_name=hook, sae_lens_version="6.0.0"),
    )
    return write(folder, "sae_weights.safetensors", arrays, config | options)


def sparsify(folder, arrays=None, **options):
    arrays = dict(weights() if arrays is None else arrays)
    arrays |= {"encoder.weight": arrays.pop("W_enc").T, "encoder.bias": arrays.pop("b_enc")}
    return write(folder, "sae.safetensors", arrays, dict(d_in=WIDTH, k=K) | options)


def llama_scope(folder, arrays=None, **options):
    arrays = weights() if arrays is None else arrays
    (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    save_file(as_linear(arrays), folder / "checkpoints" / "final.safetensors")
    config = dict.fromkeys(("hook_point_in", "hook_point_out"), "blocks.0.hook_resid_post") | dict(
        d_model=WIDTH,
        d_sae=N_FEATURES,
        act_fn="jumprelu",
        jump_relu_threshold=0.75,
        norm_activation="dataset-wise",
        dataset_average_activation_norm={"in": 12.5, "out": 12.5},
        sparsity_include_decoder_norm=True,
        apply_decoder_bias_to_pre_encoder=False,
        top_k=K,
    )
    (folder / "hyperparams.json").write_text(json.dumps(config | options))
    return folder


def as_linear(w):
    """The same weights as two torch Linear layers keep them."""
    return {
        "encoder.weight": w["W_enc"].T.copy(),
        "encoder.bias": w["b_enc"],
        "decoder.weight": w["W_dec"].T.copy(),
        "decoder.bias": w["b_dec"],
    }


def before_6_0(folder, arrays=None, **options):
    """Write the layout of SAELens before 6.0."""
    config = dict(d_in=WIDTH, d_sae=N_FEATURES, dtype="torch.float32")
    config |= dict(hook_point="blocks.1.hook_resid_pre") | options
    return write(folder, "sae_weights.safetensors", weights() if arrays is None else arrays, config)


def offline_hub(cache, monkeypatch):
    """Return a function that makes a repository's folder in the cache, which is all there is."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))

    def snapshot(repository):
        refs = cache / f"models--{repository.replace('/', '--')}" / "refs"
        refs.mkdir(parents=True, exist_ok=True)
        (refs / "main").write_text("a" * 40)
        return refs.parent / "snapshots" / ("a" * 40)

    return snapshot


def top_k(values, k=K, size=lambda values: values):
    return values * (size(values) >= np.sort(size(values), -1)[:, [-k]])


def relu(values):
    return np.maximum(values, 0)


def standard(w, x):
    return relu((x.astype(float) - w["b_dec"]) @ w["W_enc"] + w["b_enc"])


def fvu(output, target):
    return ((output - target) ** 2).sum() / ((target - target.mean(0)) ** 2).sum()


def stored(exp, name, tokens, n_features=N_FEATURES):
    """An SAE's rows of `features` as (token, feature), for the rows of a table of tokens."""
    rows = exp.sql("FROM features WHERE sae = ?", [name]).df()
    keys = ["query_id", "run", "position"]
    found = rows.merge(tokens[keys].reset_index(drop=True).reset_index(), on=keys)
    assert len(found) == len(rows) and (rows.value != 0).all()
    dense = np.zeros((len(tokens), n_features))
    np.add.at(dense, (found["index"], found.feature), found.value)
    return dense


def states(exp, layer=1, site="resid"):
    """The stored tokens, which must share no prefix, and their states."""
    values = exp.token_states(layer, site=site)
    return values.token.to_dataframe(), values.values.reshape(len(values), -1)


def assert_encodes(exp, source, features, output, target=None, **options):
    """Encode an SAE of layer 1, and compare the features and the FVU that are stored."""
    row = exp.encode(source, quiet=True, **options)
    assert row["layer"] == 1
    tokens, x = states(exp, 1, row["site"])
    got = stored(exp, row["sae"], tokens, row["n_features"])
    assert_close(got, features)
    target, later = x if target is None else target, (tokens.position > 0).to_numpy()
    np.testing.assert_allclose(row["fvu"], fvu(output[later], target[later]), 1e-4)
    return row


def assert_close(got, expected):
    assert np.any(expected)
    np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())
