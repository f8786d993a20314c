"""Gemma 3, LFM2 and Qwen3.5, against transformers, peft and sentence-transformers."""

import numpy as np
import pytest
import torch
from checkpoints import edit_json
from logits import TOKENS, assert_agree, load, our_logits, refusal, served_logits, their_logits
from other_families import CONFIGS, GEMMA, QWEN_TEXT, changed, save_family, save_random
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from sentence_transformers.sentence_transformer import modules
from test_encoders import REFERENCE, TEXTS, cosines, save_embedder
from test_families import is_near
from transformers import AutoConfig, AutoModel

from llamita import LLM
from llamita.kernels import formats
from llamita.kernels.batch import Segment
from llamita.kernels.gpu.cublas import CublasFloat16
from llamita.kernels.registry import BACKENDS
from llamita.model.sources.config_json import parse_config, read_config
from llamita.server.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
LINEAR = {"rope_type": "linear", "factor": 8.0}


@pytest.fixture(scope="module", params=CONFIGS)
def saved(request, tmp_path_factory):
    """A folder, and transformers' logits."""
    folder = tmp_path_factory.mktemp(request.param)
    return folder, their_logits(save_family(folder, request.param))


def test_each_agrees_with_transformers(saved):
    folder, theirs = saved
    assert_agree(our_logits(folder), theirs)
    assert is_near(our_logits(folder, format="bf16", attention="native", linear="native"), theirs)


def test_each_agrees_in_the_gpu_kernels(saved):
    folder, theirs = saved
    engine = load(folder, weights="bf16", linear="triton", attention="triton")
    assert is_near(served_logits(engine, TOKENS[:24]), theirs[:24])


def test_each_runs_in_every_format(saved):
    """The self-check holds the kernels to the reference on the same weights, and more bits come nearer."""
    (folder, theirs), errors = saved, {}
    for format in sorted(set(formats.NAMES) - {"f32"}):
        engine = load(folder, weights=format, self_check="true", warm_up="true", max_context=64)
        errors[format] = (served_logits(engine) - theirs[:32]).norm() / theirs[:32].norm()
    for middling in (errors["fp8"], errors["fp6"]):
        assert errors["bf16"] < errors["int8"] < middling < errors["int5"] < errors["int4"]
    assert errors["int8"] < 0.1 and errors["int4"] < 8 * errors["int8"]


def test_each_is_packed(saved, tmp_path):
    folder, _ = saved
    assert main(["pack", str(folder), "--out", str(tmp_path / "packed"), "--weights", "int8"]) == 0
    packed, converted = load(tmp_path / "packed"), load(folder, weights="int8")
    assert packed.runner.config == read_config(folder)
    assert torch.equal(served_logits(packed), served_logits(converted))


@pytest.mark.parametrize("family", CONFIGS)
def test_each_takes_adapters(tmp_path, family):
    """One on every matrix, with a pattern that spells a module's whole name."""
    base, folder = tmp_path / "base", tmp_path / "lora"
    model = save_family(base, family)
    plain = their_logits(model, TOKENS[:32])
    query = next(name for name, _ in model.named_modules() if name.endswith("q_proj"))
    options = LoraConfig(target_modules="all-linear", alpha_pattern={f"^{query}": 30})
    model = get_peft_model(model, options).eval()
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.05)
    model.save_pretrained(folder)
    theirs = their_logits(model, TOKENS[:32])
    assert not is_near(plain, theirs, 0.1)
    assert_agree(our_logits(base, TOKENS[:32], adapter=folder), theirs)

    engine = load(base, adapter=f"tuned={folder}", weights="bf16")
    segments = [Segment(TOKENS[:32], 0, [number], 32, number) for number in range(2)]
    assert all(map(is_near, engine.runner.logits(segments).split(32), (plain, theirs)))


@pytest.mark.parametrize(
    "config",
    [
        changed("gemma", query_pre_attn_scalar=9, rope_scaling=LINEAR, tie_word_embeddings=False),
        changed("gemma", layer_types=None, sliding_window_pattern=2, rope_local_base_freq=50.0),
        changed("lfm2", layer_types=None, full_attn_idxs=[0, 3], conv_bias=True, conv_L_cache=4),
        changed("lfm2", block_auto_adjust_ff_dim=False, tie_embedding=False),
        changed("lfm2", block_ffn_dim_multiplier=1.3),
        QWEN_TEXT | {"layer_types": None, "full_attention_interval": 3, "attention_bias": True},
        QWEN_TEXT | {"tie_word_embeddings": False, "linear_num_value_heads": 2},
    ],
)
def test_a_config_is_read_as_transformers_reads_and_rewrites_it(tmp_path, config):
    model = save_random(tmp_path, config)
    assert_agree(our_logits(tmp_path), their_logits(model))
    stated = read_config(tmp_path)
    model.config.save_pretrained(tmp_path)
    assert read_config(tmp_path) == stated


@pytest.mark.parametrize("model_type", ["gemma3_text", "lfm2", "qwen3_5_text"])
def test_fields_that_are_left_out_have_the_defaults_of_transformers(model_type):
    sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 30}
    sizes |= {"num_attention_heads": 32}
    filled = AutoConfig.for_model(model_type, **sizes).to_dict()
    assert parse_config({"model_type": model_type, **sizes}) == parse_config(filled)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("gemma", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is set"),
        ("gemma", {"sliding_window": None}, "sliding_window must be a positive number"),
        ("gemma", {"hidden_activation": "relu"}, "hidden_activation is 'relu'"),
        ("gemma", {"use_bidirectional_attention": True}, "attends both ways, and the pooling"),
        ("lfm2", {"layer_types": ["conv"] * 4}, "none of its layers has attention"),
        ("lfm2", {"layer_types": ["full_attention"] * 4}, "which layer_types in config.json"),
        ("lfm2", {"num_hidden_layers": 3}, "has layer 3"),
        ("lfm2", {"conv_L_cache": 9}, "9 taps"),
        ("lfm2", {"model_type": "lfm2_moe"}, "the model is lfm2_moe"),
        ("qwen", {"linear_num_value_heads": 5}, "linear_num_key_heads must divide"),
        ("qwen", {"linear_conv_kernel_dim": 3}, "conv1d.weight has shape"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, family, changes, words):
    save_family(tmp_path, family)
    edit_json(tmp_path / "config.json", **changed(family, **changes))
    assert words in refusal(tmp_path)


def test_qwen_skips_its_tensors_for_images_and_for_drafting(tmp_path):
    theirs = their_logits(save_family(tmp_path, "qwen"))
    tensors = load_file(file := tmp_path / "model.safetensors")
    assert any(name.startswith("model.visual.") for name in tensors)
    save_file(tensors | {"mtp.layers.0.input_layernorm.weight": torch.ones(72)}, file)
    assert_agree(our_logits(tmp_path), theirs)


def test_gemmas_residual_may_pass_the_end_of_float16(tmp_path, monkeypatch):
    model = save_family(tmp_path, "gemma")
    for layer in model.model.layers:
        layer.post_feedforward_layernorm.weight.add_(1).mul_(1e5)
    model.save_pretrained(tmp_path)
    with torch.inference_mode():
        result = model(torch.tensor([TOKENS]), output_hidden_states=True)
    assert result.hidden_states[1].abs().max() > 65504
    theirs = result.logits[0]
    assert_agree(our_logits(tmp_path), theirs)
    assert is_near(served_logits(load(tmp_path, weights="int8")), theirs[:32], 0.1)
    monkeypatch.setitem(BACKENDS["linear"], "cublas", "gpu.cublas:CublasFloat16")
    monkeypatch.setattr(CublasFloat16, "unavailable", lambda self, format: None)
    assert is_near(our_logits(tmp_path, format="bf16", linear="cublas"), theirs)


def save_embedding_gemma(folder):
    base = folder / "base"
    save_family(base, "gemma")
    config = GEMMA | {"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True}
    save_random(base, config, AutoModel)
    dense = (modules.Dense(*sizes, False, torch.nn.Identity()) for sizes in ((72, 90), (90, 72)))
    return save_embedder(base, folder / "embedder", "mean", *dense, modules.Normalize())


def test_embedding_gemma(tmp_path):
    theirs = save_embedding_gemma(tmp_path).encode(TEXTS)
    for settings, least in ((REFERENCE, 0.9999), ({}, 0.999)):
        llm = LLM(tmp_path / "embedder", progress=False, device="cpu", **settings)
        together = llm.embed(TEXTS)
        assert cosines(together, theirs).min() > least
    assert np.array_equal(together[2], llm.embed(TEXTS[2:])[0])
