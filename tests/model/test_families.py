"""Llama's relatives, against transformers."""

import json

import pytest
from checkpoints import edit_json, random_llama, save_sentencepiece
from logits import (
    LLAMA3,
    TOKENS,
    assert_agree,
    load,
    our_logits,
    refusal,
    served_logits,
    their_logits,
)
from transformers import AutoConfig, AutoTokenizer

from llamita.kernels import device
from llamita.model.families import model_types
from llamita.model.sources.config_json import parse_config, read_config

TRAINED = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, TRAINED: 64}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 8,
}
DENSE_GRANITE_4 = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
}
DENSE_GRANITE_4 |= {
    "position_embedding_type": "rope",
    "shared_intermediate_size": 104,
    "mamba_n_heads": 4,
}
RELATIVES = {
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen3": {"head_dim": 32, "attention_bias": True, "rms_norm_eps": 0.01},
    "smollm3": {"num_hidden_layers": 4, "rope_parameters": YARN, "mlp_bias": True},
    "mistral": {"head_dim": 16, "sliding_window": len(TOKENS)},
    "granite": {
        "tie_word_embeddings": True,
        "attention_bias": True,
        "rms_norm_eps": 0.5,
        **GRANITE,
    },
    "granitemoehybrid": DENSE_GRANITE_4 | GRANITE,
}


@pytest.fixture(scope="module", params=RELATIVES)
def relative(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    random_llama(request.param, **RELATIVES[request.param]).save_pretrained(folder)
    return folder


def is_near(ours, theirs, share=0.03):
    """bf16 has 8 bits. A wrong angle, or a lost bias, norm or multiplier, moves logits far more."""
    return (ours - theirs).norm() < share * theirs.norm()


def test_each_family_agrees_with_transformers(relative):
    theirs = their_logits(relative)
    assert_agree(our_logits(relative), theirs)
    assert is_near(our_logits(relative, format="bf16", attention="native", linear="native"), theirs)


def test_each_family_agrees_in_the_gpu_kernels(relative):
    ours = our_logits(relative, TOKENS[:8], "bf16", linear="triton")
    assert is_near(ours, their_logits(relative, TOKENS[:8]))


def test_each_family_is_calibrated_and_cached(relative):
    save_sentencepiece(relative)
    converted, cached = (load(relative, weights="int8") for _ in range(2))
    assert converted.runner.config == cached.runner.config == read_config(relative)
    assert [cached.runner.config.architecture] == json.loads(
        (relative / "config.json").read_text()
    )["architectures"]
    assert is_near(served_logits(cached), their_logits(relative, TOKENS[:32]), 0.1)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granite", GRANITE | {"architectures": ["LlamaForCausalLM"]}),
        ("llama", GRANITE | {"no_rope_layers": [0, 0]}),  # which a Llama does not read
        ("smollm3", {"no_rope_layers": [0, 1]}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 0}),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2.0}}),
        ("llama", {"rope_scaling": YARN, TRAINED: 32}),
        (
            "llama",
            {"rope_scaling": YARN | {"attention_factor": 0.8, "beta_fast": 4, "truncate": False}},
        ),
        ("llama", {"rope_scaling": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, TRAINED: 32}),
    ],
)
def test_a_config_is_read_as_transformers_reads_it(tmp_path, family, changes):
    random_llama(family).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", "layer_types", **changes)
    assert_agree(our_logits(tmp_path), their_logits(tmp_path))


@pytest.mark.parametrize("family", model_types.LLAMA_LIKE)
def test_fields_that_are_left_out_have_the_defaults_of_transformers(family):
    sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 30}
    sizes |= {"num_attention_heads": 32, "use_sliding_window": family.startswith("qwen")}
    sizes |= (
        {"layer_types": ["attention"] * 30, "num_local_experts": 0}
        if family == "granitemoehybrid"
        else {}
    )
    filled = AutoConfig.for_model(family, **sizes).to_dict()
    assert parse_config({"model_type": family, **sizes}) == parse_config(filled)


def test_granite_4_without_rope(tmp_path):
    random_llama(
        "granitemoehybrid", **DENSE_GRANITE_4 | {"position_embedding_type": "nope"}
    ).save_pretrained(tmp_path)
    assert_agree(our_logits(tmp_path), their_logits(tmp_path))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"layer_types": ["mamba", "attention"]}, "a Granite with Mamba layers"),
        ({"layer_types": None}, "a Granite with Mamba layers"),
        ({"num_local_experts": 4}, "a Granite with experts"),
        (
            {"model_type": "granitemoe", "architectures": ["GraniteMoeForCausalLM"]},
            "a Granite with experts",
        ),
    ],
)
def test_a_granite_that_is_not_dense_attention_is_refused(tmp_path, changes, words):
    random_llama("granitemoehybrid", **DENSE_GRANITE_4).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    assert words in refusal(tmp_path)


def test_yarn_lengthens_the_context(tmp_path):
    random_llama(rope_parameters=YARN | {TRAINED: 256}).save_pretrained(tmp_path)
    assert read_config(tmp_path).max_context == 1024


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "smollm3"])
@pytest.mark.parametrize("lists_layers", [True, False])
def test_a_sliding_window_is_honoured_past_its_end(tmp_path, family, lists_layers):
    window = {
        "sliding_window": 40,
        "use_sliding_window": True,
        "max_window_layers": 1,
        "no_rope_layer_interval": 2,
    }
    random_llama(family, **window).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", *([] if lists_layers else ["layer_types"]))
    config = read_config(tmp_path)
    assert (config.window_of(1), config.max_context) == (40, 256)
    assert_agree(our_logits(tmp_path), their_logits(tmp_path))


def test_weights_that_cannot_fit_are_refused_and_the_kv_pool_does_not_count(tmp_path, monkeypatch):
    random_llama().save_pretrained(tmp_path)
    save_sentencepiece(tmp_path)
    held = device.probe("cpu").memory_budget()[1]
    monkeypatch.setattr(device, "usable_memory", lambda installed: held + 500 * 10**6)
    assert load(tmp_path, kv_cache_mb=(held >> 20) + 1000).runner.kv.blocks
    # No tensor is read, or this would be the complaint.
    edit_json(tmp_path / "config.json", vocab_size=10**7)
    message = refusal(tmp_path, weights="bf16")
    assert (
        "the weights take 2,880 MB in bf16, but this process may use" in message
        and "In int4" in message
    )


def test_the_published_granite_4_agrees_with_transformers(granite_folder):
    tokens = AutoTokenizer.from_pretrained(granite_folder).encode(
        "The largest city in Switzerland is Zürich."
    )
    assert_agree(our_logits(granite_folder, tokens), their_logits(granite_folder, tokens))
