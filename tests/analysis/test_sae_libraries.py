"""SAEs that SAELens, sparsify and dictionary_learning make, against those libraries.

`make test-saes` installs the libraries and runs this file. There, a missing one is an error.
"""

import json
import os
import shutil
import sys
from importlib import import_module
from itertools import product
from types import SimpleNamespace

import pytest
import saes
import scanned
import torch

import fcdb
from fcdb.errors import FcdbError

pytestmark = [
    pytest.mark.skipif(not os.environ.get("FCDB_TEST_SAES"), reason="Run `make test-saes`."),
    pytest.mark.filterwarnings("ignore"),  # The libraries' own deprecations are not fcdb's to fix.
]
TEXTS = ["The dose is safe with the car in the north", "A loan of $5", "North of it is the answer"]
PLACE = dict(site="resid", layer=1)
NORMALIZATIONS = [
    *("none", "constant_norm_rescale", "layer_norm"),
    *("expected_average_only_in", "covariance_whitening"),
]


@pytest.fixture
def sae_lens():
    return import_module("sae_lens")


@pytest.fixture
def sparsify(monkeypatch):
    monkeypatch.setenv("SPARSIFY_DISABLE_TRITON", "1")
    return import_module("sparsify")


@pytest.fixture
def dictionary(monkeypatch):
    """Return a function that finds one of dictionary_learning's classes."""
    # Only its activation buffer uses nnsight, in a version that needs an old transformers.
    monkeypatch.setitem(sys.modules, "nnsight", SimpleNamespace(LanguageModel=None))
    names = ("dictionary", "trainers.top_k", "trainers.batch_top_k")
    names += ("trainers.matryoshka_batch_top_k",)
    modules = [import_module(f"dictionary_learning.{name}") for name in names]
    return lambda name: next(getattr(module, name) for module in modules if hasattr(module, name))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    database, rows = fcdb.open(tmp_path_factory.mktemp("db")), [{"text": t} for t in TEXTS]
    return scanned.ingest(
        database, "t", "gpt2", rows, sites=["resid", "head_out"], attention="none"
    )


@pytest.fixture
def exp(texts, tmp_path):
    return fcdb.open(shutil.copytree(texts.path.parent, tmp_path / "db"))["t"]


@pytest.fixture
def x(texts):
    return torch.tensor(saes.states(texts)[1])


def shaken(sae, dtype=torch.float32):
    """Biases start at 0 and decoders at one length, which would hide mistakes."""
    torch.manual_seed(0)
    for weight in sae.parameters():
        weight += 0.3 * torch.randn_like(weight)
    return sae.to(dtype)


def make(sae_lens, kind, **options):
    config = getattr(sae_lens, f"{kind}Config")(d_in=32, d_sae=128, **options)
    return shaken(getattr(sae_lens, kind)(config))


def compare(exp, sources, features, output, **options):
    for source in sources:
        saes.assert_encodes(exp, source, features.numpy(), output.numpy(), replace=True, **options)


@pytest.mark.parametrize("kind", ["Standard", "Gated", "JumpReLU", "TopK", "AbsTopK", "Rescaled"])
def test_saelens(sae_lens, exp, x, tmp_path, kind):
    options = dict(k=5, rescale_acts_by_decoder_norm=kind == "Rescaled")
    kind = kind.replace("Rescaled", "TopK")
    for number, normalization in enumerate(NORMALIZATIONS):
        sae = make(
            sae_lens,
            f"{kind}SAE",
            apply_b_dec_to_input=number % 2 == 0,
            normalize_activations=normalization,
            **(options if kind.endswith("TopK") else {}),
        ).to(torch.bfloat16 if number in (1, 2) else torch.float32)
        sae.save_model(tmp_path)
        wide = sae_lens.SAE.load_from_disk(tmp_path, dtype="float32")
        dtype = sae.W_enc.dtype
        compare(exp, [tmp_path, sae], wide.encode(x), wide(x), **PLACE)
        assert sae.W_enc.dtype == sae.dtype == dtype and sae.W_enc.requires_grad


@pytest.mark.parametrize("kind", ["Standard", "Gated", "JumpReLU", "TopK", "BatchTopK"])
def test_what_saelens_saves_from_training(sae_lens, exp, x, tmp_path, kind):
    training = make(sae_lens, f"{kind}TrainingSAE")
    saves = [training.save_inference_model] + [training.save_model] * (kind != "BatchTopK")
    for save in saves:
        save(tmp_path)
        sae = sae_lens.SAE.load_from_disk(tmp_path)
        compare(exp, [tmp_path], sae.encode(x), sae(x), **PLACE)


@pytest.mark.parametrize("kind", ["", "TopK", "JumpReLU"])
@pytest.mark.parametrize("skip", ["", "Skip"])
def test_saelens_transcoders(sae_lens, exp, x, tmp_path, kind, skip):
    options = dict(k=5, rescale_acts_by_decoder_norm=True) if kind == "TopK" else {}
    sae = make(sae_lens, f"{kind}{skip}Transcoder", d_out=32, apply_b_dec_to_input=False, **options)
    sae.cfg.metadata.hook_name = "blocks.1.hook_resid_pre"
    sae.cfg.metadata.hook_name_out = "blocks.1.hook_resid_post"
    sae.save_model(tmp_path)
    compare(exp, [tmp_path, sae], sae.encode(x), sae(x), target=saes.states(exp, 2)[1])


def test_a_loaded_sae_of_the_heads_keeps_its_own_settings(sae_lens, exp):
    metadata = sae_lens.saes.sae.SAEMetadata(hook_name="blocks.1.attn.hook_z")
    sae = make(sae_lens, "StandardSAE", reshape_activations="hook_z", metadata=metadata)
    heads = torch.tensor(exp.token_states(1, site="head_out").values)
    features, output = sae.encode(heads), sae(heads).flatten(1)
    sae.use_error_term = True
    compare(exp, [sae], features, output)
    assert sae.use_error_term and sae.hook_z_reshaping_mode


@pytest.mark.parametrize("activation", ["relu", "topk"])
def test_how_saelens_reads_a_config_from_before_6_0(sae_lens, exp, x, tmp_path, activation):
    saes.before_6_0(tmp_path, activation_fn_str=activation, activation_fn_kwargs={"k": 5})
    sae = sae_lens.SAE.load_from_disk(tmp_path)
    compare(exp, [tmp_path, sae], sae.encode(x), sae(x))


def test_every_release_that_saelens_corrects(sae_lens, exp, x, tmp_path, monkeypatch):
    """The files say nothing of a correction, and fcdb must match SAELens or ask for the scale."""
    snapshot, seen = saes.offline_hub(tmp_path, monkeypatch), set()
    listed = sae_lens.loading.pretrained_saes_directory.get_pretrained_saes_directory()
    for release in listed.values():
        is_corrected = set(release.config_overrides or ()) - {"dataset_path"}
        if release.conversion_func or not (is_corrected or release.norm_scaling_factor):
            continue
        sae_id = next(iter(release.norm_scaling_factor or release.saes_map))
        scale, path = release.norm_scaling_factor.get(sae_id), release.saes_map[sae_id]
        saes.before_6_0(snapshot(release.repo_id) / path, normalize_activations=bool(scale))
        sae, source = sae_lens.SAE.from_pretrained(release.release, sae_id), release.repo_id
        is_centred = bool(sae.cfg.metadata.model_from_pretrained_kwargs)
        states = x - x.mean(-1, keepdim=True) if is_centred else x
        expected = dict(features=sae.encode(states), output=sae(states), target=states.numpy())
        compare(exp, [sae], **expected)
        compare(exp, [f"{source}/{path}"], input_scale=scale, **expected)
        if scale:
            with pytest.raises(FcdbError, match="input_scale"):
                exp.encode(f"{source}/{path}")
        seen.add(release.release)
    assert seen >= {"mistral-7b-res-wg", "gpt2-small-res-jb", "gpt2-small-mlp-tm"}


def test_llama_scope_as_saelens_loads_it(sae_lens, exp, x, tmp_path, monkeypatch):
    release, sae_id = "llama_scope_lxr_8x", "l0r_8x"
    listed = sae_lens.loading.pretrained_saes_directory.get_pretrained_saes_directory()[release]
    # SAELens takes the scale from its list, so the file must agree with that.
    norms = dict.fromkeys(("in", "out"), 32**0.5 / listed.norm_scaling_factor[sae_id])
    folder = saes.offline_hub(tmp_path, monkeypatch)(listed.repo_id) / listed.saes_map[sae_id]
    saes.llama_scope(folder, dataset_average_activation_norm=norms)
    sae = sae_lens.SAE.from_pretrained(release, sae_id)
    compare(exp, [f"{listed.repo_id}/{folder.name}", sae], sae.encode(x), sae(x))


def test_a_loaded_sae_that_computes_something_else_is_refused(sae_lens, exp, x):
    class Clipped(sae_lens.StandardSAE):
        def encode(self, x):
            return super().encode(x).clamp(max=1)

    class Squashed(sae_lens.StandardSAE):
        def decode(self, features):
            return super().decode(features).tanh()

    class Broken(sae_lens.StandardSAE):
        def encode(self, x, tokens):
            return super().encode(x)

    class Renamed(sae_lens.StandardSAE):
        pass

    def made(kind):
        return shaken(kind(sae_lens.StandardSAEConfig(d_in=32, d_sae=128)))

    hooked, first = made(sae_lens.StandardSAE), torch.tensor([0])
    hooked.add_hook("hook_sae_acts_post", lambda acts, hook: acts.index_fill(-1, first, 0))
    for sae, message in [
        (made(Clipped), "Clipped computes other features"),
        (made(Squashed), "Squashed computes other reconstructions"),
        (made(Broken), "Broken could not be run"),
        (hooked, "Remove any hooks"),
        (make(sae_lens, "MatchingPursuitSAE"), "matching_pursuit"),
        (make(sae_lens, "TopKBSF", k=2), "topk_bsf"),
        (make(sae_lens, "BatchTopKTrainingSAE"), "save_inference_model"),
        (make(sae_lens, "StandardSAE").to("meta"), "meta device"),
    ]:
        with pytest.raises(FcdbError, match=message):
            exp.encode(sae, force=True, **PLACE)
    assert exp.info()["results"] == {}
    sae = made(Renamed)
    compare(exp, [sae], sae.encode(x), sae(x), **PLACE)


def test_a_feature_that_rounding_decides_does_not_refuse_a_loaded_sae(sae_lens, exp, x):
    sae = make(sae_lens, "JumpReLUSAE")
    sae.threshold.copy_(((x.double() - sae.b_dec) @ sae.W_enc.double() + sae.b_enc)[3])
    assert exp.encode(sae, **PLACE)["l0"] > 0


@pytest.mark.parametrize("activation", ["topk", "groupmax"])
def test_sparsify(sparsify, exp, x, tmp_path, activation):
    for transcode, skip in product((False, True), repeat=2):
        config = sparsify.SparseCoderConfig(
            activation, expansion_factor=4, k=8, transcode=transcode, skip_connection=skip
        )
        saved = shaken(sparsify.SparseCoder(32, config), torch.bfloat16 if skip else torch.float32)
        saved.save_to_disk(folder := tmp_path / ("layers.1" if transcode else "layers.0"))
        result = sparsify.SparseCoder.load_from_disk(folder).float()(x)
        features = torch.zeros(len(x), 128).scatter(1, result.latent_indices, result.latent_acts)
        compare(exp, [folder], features, result.sae_out, target=saes.states(exp, 1 + transcode)[1])
        exp.encode(saved, name="loaded", replace=True, **PLACE)
        saes.assert_close(saes.stored(exp, "loaded", saes.states(exp)[0], 128), features.numpy())


def test_a_subclass_of_sparsifys_that_computes_something_else_is_refused(sparsify, texts):
    class Normalised(sparsify.SparseCoder):
        def encode(self, x):
            return super().encode(x / x.norm(dim=-1, keepdim=True))

    class Doubled(sparsify.SparseCoder):
        def decode(self, values, indices):
            return super().decode(2 * values, indices)

    for kind, message in {Normalised: "other features", Doubled: "other reconstructions"}.items():
        with pytest.raises(FcdbError, match=message):
            texts.encode(kind(32, sparsify.SparseCoderConfig(k=4)), **PLACE)


def test_an_early_signed_sparsify_sae_as_saelens_loads_it(sae_lens, exp, x, tmp_path):
    folder = saes.sparsify(tmp_path / "layers.0", signed=True, num_latents=saes.N_FEATURES)
    (tmp_path / "config.json").write_text(json.dumps({"sae": {}, "model": "gpt2"}))
    loader = sae_lens.loading.pretrained_sae_loaders.sparsify_disk_loader
    sae = sae_lens.SAE.load_from_disk(folder, dtype="float32", converter=loader)
    assert (sae.encode(x) < 0).any()
    compare(exp, [folder, sae], sae.encode(x), sae(x))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        *product(
            ("AutoEncoder", "AutoEncoderNew", "GatedAutoEncoder", "JumpReluAutoEncoder"), [()]
        ),
        ("AutoEncoderTopK", (6,)),
        ("BatchTopKSAE", (6,)),
        ("MatryoshkaBatchTopKSAE", (6, [32, 96])),
    ],
)
def test_dictionary_learning(dictionary, exp, x, kind, arguments):
    sae = shaken(dictionary(kind)(32, 128, *arguments))
    if arguments:
        sae.threshold.fill_(1.5)  # The trainers of all three set it.
    features = sae.encode(x)
    assert (features.count_nonzero(-1).max() > 6) == (kind != "AutoEncoderTopK")
    sources = [sae, sae.state_dict()] if kind == "BatchTopKSAE" else [sae]
    compare(exp, sources, features, sae(x), **PLACE)
