"""Published layouts whose weights alone do not say how they encode, against plain NumPy."""

import fnmatch
import json
import shutil

import numpy as np
import pytest
import saes
import scanned
from saes import K, assert_encodes, relu, top_k, weights
from safetensors.numpy import save_file

import fcdb
from fcdb.errors import FcdbError

W = weights()
TEXTS = [{"text": text} for text in ("The dose is safe with the car", "A loan", "North of it is")]
OPTIONS = dict(sites=["resid", "mlp_out"], attention="none")
PLACE = dict(site="resid", layer=1)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """Three texts with no BOS token, under a model with LayerNorm."""
    return scanned.ingest(fcdb.open(tmp_path_factory.mktemp("db")), "t", "gpt2", TEXTS, **OPTIONS)


@pytest.fixture
def exp(texts, tmp_path):
    return fcdb.open(shutil.copytree(texts.path.parent, tmp_path / "db"))["t"]


@pytest.fixture
def x(texts):
    return saes.states(texts)[1].astype(float)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Return a function that makes a repository, from which only the requested files arrive."""

    def download(repository, revision, allow_patterns):
        remote, name = tmp_path / "hub" / repository, repository.replace("/", "--")
        snapshot = tmp_path / f"models--{name}" / "snapshots" / "0"
        for file in (path.relative_to(remote) for path in remote.rglob("*") if path.is_file()):
            if any(fnmatch.fnmatch(file.as_posix(), pattern) for pattern in allow_patterns):
                (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(remote / file, snapshot / file)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return lambda repository: tmp_path / "hub" / repository


def decoded(features):
    return features @ W["W_dec"] + W["b_dec"]


def assert_refused(exp, source, message, **options):
    with pytest.raises(FcdbError, match=message):
        exp.encode(source, **options)
    assert exp.info()["results"] == {}


def test_llama_scope_is_a_jumprelu_sae_of_scaled_states(exp, x, hub):
    folder, scale = saes.llama_scope(hub("lab/scope") / "L0R-8x"), 32**0.5 / 12.5
    pre = scale * x @ W["W_enc"] + W["b_enc"]
    features = pre * (pre * np.linalg.norm(W["W_dec"], axis=1) > 0.75 * scale)
    assert 0 < np.count_nonzero(features) < 0.9 * np.count_nonzero(relu(pre))
    for source, name in [
        ("lab/scope/L0R-8x/checkpoints/final.safetensors", "final"),
        ("lab/scope/L0R-8x", "L0R-8x"),
        (folder, "L0R-8x"),
        (folder / "hyperparams.json", "L0R-8x"),
    ]:
        row = assert_encodes(exp, source, features, decoded(features) / scale)
        assert (row["sae"], row["format"], row["site"]) == (name, "llama_scope", "resid")
    directions = exp.sql("FROM sae_features WHERE sae = 'final' ORDER BY feature").df().direction
    saes.assert_close(np.stack(directions), W["W_dec"] / scale)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(act_fn="topk"), "act_fn is 'topk'"),
        (dict(norm_activation="token-wise"), "token-wise"),
        (dict(apply_decoder_bias_to_pre_encoder=True), "apply_decoder_bias_to_pre_encoder"),
        (dict(dataset_average_activation_norm=None), "must be a positive number"),
        (dict(hook_point_in="blocks.0.ln2.hook_normalized"), "transcoder"),
        (dict(clip_input=2), "clip_input"),
    ],
)
def test_another_variant_of_llama_scope_is_refused(texts, tmp_path, options, message):
    assert_refused(texts, saes.llama_scope(tmp_path, **options), message)


def test_plain_arrays_are_refused_where_their_settings_may_be_elsewhere(exp, x, tmp_path, hub):
    def saved(file, **entries):
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file(saes.as_linear(W) | entries, file)
        return file

    assert_refused(exp, saved(tmp_path / "final.safetensors"), "hyperparams.json", **PLACE)
    saved(hub("lab/other") / "weights.safetensors")
    assert_refused(exp, "lab/other/weights.safetensors", "layout that fcdb does not know", **PLACE)
    (beside := tmp_path / "run").mkdir()
    (beside / "config.json").write_text('{"top_k": 6}')
    assert_refused(exp, saved(beside / "ae.safetensors"), "config.json beside it", **PLACE)

    features = relu(x @ W["W_enc"] + W["b_enc"])
    assert_encodes(exp, saved(tmp_path / "mine.safetensors"), features, decoded(features), **PLACE)
    assert_encodes(exp, beside / "ae.safetensors", features, decoded(features), force=True, **PLACE)
    with_k = saved(beside / "ae.safetensors", k=np.array(K, np.int32))
    assert_encodes(exp, with_k, top_k(features), decoded(top_k(features)), name="with k", **PLACE)


def test_another_programs_cfg_json_is_not_read_as_saelenss(texts, tmp_path):
    saes.write(tmp_path, "weights.safetensors", W, dict(act_size=32, dict_size=96, top_k=K))
    assert_refused(texts, tmp_path / "weights.safetensors", "not one that SAELens", **PLACE)


@pytest.mark.parametrize(
    ("name", "extra"), [("mine.npz", ["threshold"]), ("params.npz", [])], ids=["renamed", "relu"]
)
def test_only_gemma_scopes_own_files_are_taken_not_to_subtract_b_dec(texts, tmp_path, name, extra):
    np.savez(tmp_path / name, **weights(extra=extra))
    assert_refused(texts, tmp_path / name, "apply_b_dec_to_input", **PLACE)


def test_gemma_scope_2_is_placed_by_its_config(exp, x, tmp_path):
    w = W | {"threshold": np.full(96, 0.5, np.float32)}
    (folder := tmp_path / "layer_0_width_16k_l0_small").mkdir()
    save_file({name.lower(): values for name, values in w.items()}, folder / "params.safetensors")
    config = dict(architecture="jump_relu", type="transcoder", width=96)
    config["hf_hook_point_in"] = "model.layers.0.pre_feedforward_layernorm.output"
    (folder / "config.json").write_text(json.dumps(config))
    assert_refused(exp, folder, "which is mlp_in at layer 0", site="mlp_out")

    config |= dict(type="sae", hf_hook_point_in="model.layers.0.output")
    (folder / "config.json").write_text(json.dumps(config))
    pre = x @ W["W_enc"] + W["b_enc"]
    assert_encodes(exp, folder, pre * (pre > 0.5), decoded(pre * (pre > 0.5)))


def test_an_early_sparsify_transcoder_is_marked_only_in_its_runs_config(exp, x, hub):
    run, skip = hub("lab/run"), weights(1, n_features=32)["W_enc"]
    saes.sparsify(run / "layers.1.mlp")
    saes.sparsify(run / "layers.1" / "seed0", W | {"W_skip": skip}, skip_connection=True)
    assert_refused(exp, run / "layers.1" / "seed0", "run's config.json")
    assert_refused(exp, saes.sparsify(hub("lab/transcoder-64k") / "layers.1"), "run's config.json")

    (run / "config.json").write_text('{"sae": {"k": 6}, "transcode": true}')
    for source in (run / "layers.1.mlp", "lab/run/layers.1.mlp"):
        assert_refused(exp, source, "mlp_in is not stored")
    # Unlike today's transcoders, these subtracted b_dec from their input.
    features = top_k(saes.standard(W, x))
    output, target = decoded(features) + x @ skip.T, saes.states(exp, 2)[1]
    for source in (run / "layers.1" / "seed0", "lab/run/layers.1/seed0"):
        assert assert_encodes(exp, source, features, output, target=target)["output_layer"] == 2

    (run / "config.json").write_text('{"sae": {"k": 6}, "transcode": false}')
    features = top_k(saes.standard(W, saes.states(exp, 1, "mlp_out")[1]))
    assert_encodes(exp, run / "layers.1.mlp", features, decoded(features))


def test_the_mistral_release_is_normalised_though_its_config_does_not_say(exp, x, hub, tmp_path):
    release = "JoshEngels/Mistral-7B-Residual-Stream-SAEs"
    folder = saes.before_6_0(hub(release) / "mistral_7b_layer_8", normalize_activations=False)
    copied = shutil.copytree(folder, tmp_path / folder.name)
    assert_refused(exp, copied, "named like those of Mistral-7B-Residual-Stream-SAEs")

    spread = np.linalg.norm(x, axis=1, keepdims=True) / 32**0.5
    features = saes.standard(W, x / spread)
    for source in (f"{release}/{folder.name}", folder):
        assert_encodes(exp, source, features, decoded(features) * spread)
    features = saes.standard(W, x)
    assert_encodes(exp, copied.rename(tmp_path / "mine"), features, decoded(features))


def test_a_release_whose_scale_only_saelens_lists_asks_for_it(exp, x, tmp_path):
    release, scaled = tmp_path / "Gemma-2b-Residual-Stream-SAEs", dict(normalize_activations=True)
    folder = saes.before_6_0(release / "gemma_2b_blocks.12.hook_resid_post_16384", **scaled)
    assert_refused(exp, folder, "input_scale")
    features = saes.standard(W, x / 4)
    assert_encodes(exp, folder, features, decoded(features) * 4, input_scale=0.25)
    folder = saes.before_6_0(release / "gemma_2b_blocks.10.hook_resid_post_16384", **scaled)
    assert_encodes(exp, folder, saes.standard(W, x), decoded(saes.standard(W, x)))


def test_k_and_a_threshold_are_never_both_applied(exp, x):
    arrays = W | dict(apply_b_dec_to_input=True, threshold=np.float32(0.5))
    for threshold in (np.float32(-1), np.full(96, 0.5)):
        assert_refused(exp, arrays | dict(k=K, threshold=threshold), "BatchTopK", **PLACE)
    features = saes.standard(W, x)
    features *= features > 0.5
    assert (np.count_nonzero(features, axis=1) > K).any()
    assert_encodes(exp, arrays, features, decoded(features), **PLACE)
    assert_encodes(exp, arrays | dict(k=K), features, decoded(features), **PLACE)
    assert "read as BatchTopK" in exp.encode(arrays | dict(k=K), **PLACE)["mismatch"]


@pytest.mark.parametrize(
    ("family", "options", "has_bos"),
    [
        ("gpt2", {}, False),
        ("gpt2", dict(bos="yes"), True),
        ("llama", {}, True),
        ("llama", dict(bos="no"), False),
        ("llama", dict(template="chat"), True),
    ],
)
def test_a_bos_token_that_contradicts_the_training_is_stated(
    db, tmp_path, family, options, has_bos
):
    exp = scanned.ingest(db, "t", family, TEXTS, **OPTIONS | options)
    for prepend_bos in (True, False, None):
        row = exp.encode(saes.saelens(tmp_path / "sae", metadata=dict(prepend_bos=prepend_bos)))
        if prepend_bos in (has_bos, None):
            assert row["mismatch"] is None
        else:
            assert ("without a BOS" if has_bos else "--bos yes") in row["mismatch"]


def test_tokens_beyond_the_training_context_are_counted(exp, tmp_path, cli):
    positions = saes.states(exp)[0].position
    folder = saes.saelens(tmp_path / "sae", metadata=dict(context_size=int(positions.max()) + 1))
    assert exp.encode(folder)["mismatch"] is None

    saes.saelens(folder, metadata=dict(context_size=3))
    stated = f"first 3 positions, and {(positions >= 3).sum()} of these {len(positions)} tokens"
    _, _, err = cli("encode", folder, "--db", exp.path.parent)
    assert "FVU" in err and stated in err
    _, out, _ = cli("encode", folder, "--quiet", "--db", exp.path.parent)
    assert "fvu" in out and stated in out
    assert stated in exp.sql("SELECT mismatch FROM saes").fetchall()[0][0]
    assert "of these 3 tokens" in exp.encode(folder, readout="last", name="last")["mismatch"]
