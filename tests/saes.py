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


def assert_close(got, expected):
    assert np.any(expected)
    np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())
