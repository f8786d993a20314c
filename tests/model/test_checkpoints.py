"""The model's logits against transformers in float32, for every form of checkpoint, and the forms that are refused."""

import json
import shutil

import pytest
import torch
from checkpoints import edit_json, random_llama
from logits import LLAMA3, assert_agree, our_logits, refusal, their_logits
from safetensors.torch import load_file, save_file
from texts import encode_chat, load_text
from transformers import FineGrainedFP8Config, LlamaForCausalLM

from llamita.kernels.errors import LlamitaError
from llamita.model.sources.checkpoint import Checkpoint
from llamita.server.engine import Engine, SamplingParams
from llamita.server.settings import Settings

FORMS = {
    "TinyLlama's: GQA and an untied head": {
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "hidden_size": 64,
    },
    "Llama 3.2's: a tied head and llama3 RoPE": {
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **LLAMA3},
    },
    "linear RoPE": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    "a KV head for each head": {"num_key_value_heads": 6},
    "head_dim of its own": {"head_dim": 40},
    "attention bias": {"attention_bias": True},
    "MLP bias": {"mlp_bias": True},
    "a large epsilon": {"rms_norm_eps": 0.1},
}


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "copy")


def test_the_real_model_agrees_with_transformers(model_folder):
    question = {
        "role": "user",
        "content": "What is the capital of France, and which river runs through it?",
    }
    tokens = encode_chat(load_text(model_folder), [question])
    assert_agree(our_logits(model_folder, tokens), their_logits(model_folder, tokens))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_agrees_with_transformers(tmp_path, form):
    random_llama(**FORMS[form]).save_pretrained(tmp_path)
    theirs = their_logits(tmp_path)
    for attention in ("naive", "sdpa"):
        assert_agree(our_logits(tmp_path, attention=attention), theirs)
    # The native kernels round weights and KV to bf16's 8 bits. A wrong angle or a lost bias moves logits far more.
    native = our_logits(tmp_path, format="bf16", attention="native", linear="native")
    assert (native - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_of_16_bit_floats(tmp_path, dtype):
    random_llama().to(dtype).save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_agree(our_logits(tmp_path), their_logits(tmp_path))


@pytest.mark.parametrize(
    "scaling", [None, {"type": "linear", "factor": 4}, {"rope_type": "llama3", **LLAMA3}]
)
def test_a_config_from_transformers_4(folder, scaling):
    old = {
        "rope_theta": 500000,
        "rope_scaling": scaling,
        "torch_dtype": "float32",
        "transformers_version": "4.45.0",
    }
    edit_json(folder / "config.json", "rope_parameters", "dtype", "head_dim", "mlp_bias", **old)
    assert_agree(our_logits(folder), their_logits(folder))


@pytest.mark.parametrize("stored", ["the head", "both, equal", "both, different"])
def test_a_tied_head_however_it_is_stored(folder, stored):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    head = load_file(folder / "model.safetensors")["lm_head.weight"]
    embedding = {"the head": None, "both, equal": head, "both, different": head.flip(0)}[stored]
    edit_tensors(folder, {"model.embed_tokens.weight": embedding})
    assert_agree(our_logits(folder), their_logits(folder))
    assert Checkpoint(folder).config.tied == (stored != "both, different")


def compressed(mixed=False, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", **weights}}
    groups = {"FP8_BLOCK": group | {"format": "float-quantized"}} if mixed else {"group_0": group}
    format = "mixed-precision" if mixed else "float-quantized"
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


ALL = 1000  # more than any side of a matrix here
FP8_FORMS = {  # the config, the scale's name, the block that a scale covers, and the dimensions that it is saved with
    "compressed-tensors": (compressed(strategy="channel"), "weight_scale", (1, ALL), 2),
    "compressed-tensors per tensor": (compressed(strategy="tensor"), "weight_scale", (ALL, ALL), 1),
    "compressed-tensors in blocks": (
        compressed(block_structure=[16, 64]),
        "weight_scale",
        (16, 64),
        2,
    ),
    "compressed-tensors, a named group": (
        compressed(True, block_structure="16x64"),
        "weight_scale",
        (16, 64),
        2,
    ),
    "compressed-tensors in runs": (
        compressed(strategy="group", group_size=8),
        "weight_scale",
        (1, 8),
        2,
    ),
    "fbgemm_fp8": ({"quant_method": "fbgemm_fp8"}, "weight_scale", (1, ALL), 2),
    "fp8 per tensor": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        "weight_scale",
        (ALL, ALL),
        0,
    ),
    "fp8 in blocks": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "weight_scale_inv",
        (128, 128),
        2,
    ),
    "fp8 in small blocks": (
        {"quant_method": "fp8", "weight_block_size": [8, 4]},
        "weight_scale_inv",
        (8, 4),
        2,
    ),
}


def save_in_fp8(folder, form):
    """Returns the float32 model whose weights the codes and scales stand for."""
    config, scale_name, (height, width), dimensions = FP8_FORMS[form]
    model, tensors = random_llama(), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            codes, scales = [], []
            for band in module.weight.split(height):
                blocks = band.split(width, dim=1)
                scales.append(
                    [block.abs().max() / (448 * (1 - torch.rand(()) / 2)) for block in blocks]
                )  # all differ
                coded = [
                    (block / s).to(torch.float8_e4m3fn)
                    for block, s in zip(blocks, scales[-1], strict=True)
                ]
                for block, code, scale in zip(blocks, coded, scales[-1], strict=True):
                    block.copy_(code.float() * scale)
                codes.append(torch.cat(coded, dim=1))
            scale = torch.tensor(scales)
            tensors[f"{name}.weight"] = torch.cat(codes)
            tensors[f"{name}.{scale_name}"] = scale.reshape(scale.shape[:dimensions])
            # For FP8 activations, so unused here.
            tensors[f"{name}.input_scale"] = torch.tensor(0.5)
    edit_tensors(folder, tensors)
    edit_json(folder / "config.json", quantization_config=config)
    return model


@pytest.mark.parametrize("form", FP8_FORMS)
def test_fp8_checkpoints_agree_with_their_float32_weights(folder, form):
    model = save_in_fp8(folder, form)
    assert_agree(our_logits(folder), their_logits(model))


@pytest.mark.parametrize("form", ["compressed-tensors", "fp8 per tensor"])
def test_fp8_codes_with_row_scales_are_not_rounded_again(folder, form):
    attention = save_in_fp8(folder, form).model.layers[0].self_attn
    expected = torch.cat(
        [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
    )
    qkv = Engine.load(Settings(str(folder), "cpu", kv_cache_mb=1)).runner.model.weights["0.qkv"]
    assert list(qkv.copies) == ["tiles"] and not qkv.rotated
    assert torch.equal(
        torch.cat([qkv.dense(rows) for rows in qkv.slices()])[: len(expected)], expected
    )


def test_fp8_blocks_agree_with_the_loader_of_transformers(folder):
    # transformers takes only blocks that divide the matrix.
    save_in_fp8(folder, "fp8 in small blocks")
    theirs = LlamaForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    assert_agree(our_logits(folder), their_logits(theirs))


def test_a_sentencepiece_checkpoint_generates_with_its_leading_space(folder):
    engine = Engine.load(Settings(model=str(folder), kv_cache_mb=1))
    word = engine.text.tokenizer.encode("the", add_special_tokens=False)
    reply = engine.generate(
        "The capital is", SamplingParams(max_tokens=2, logit_bias={word[0]: 100})
    )
    assert (len(word), reply.text) == (1, " the the")


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        (
            "config",
            {"architectures": ["Qwen3MoeForCausalLM"]},
            "is Qwen3MoeForCausalLM; supported as model_type are llama, mistral",
        ),
        ("config", {"model_type": "gemma"}, "the model is gemma"),
        ("config", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("config", {"is_causal": False}, "is_causal is False"),
        (
            "config",
            {"rope_parameters": {"full_attention": {"rope_theta": 9.0}}},
            "the same for all layers",
        ),
        (
            "config",
            {"model_type": "mistral", "layer_types": ["mamba"] * 2},
            "layer_types must list",
        ),
        (
            "config",
            {"architectures": ["LlamaForSequenceClassification"]},
            "LlamaForSequenceClassification",
        ),
        ("config", {"architectures": None, "model_type": "gpt2"}, "the model is gpt2"),
        ("config", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        (
            "config",
            {"rope_scaling": {"type": "dynamic", "factor": 2}},
            "'dynamic'; supported are default, linear",
        ),
        ("config", {"rope_scaling": {"type": "linear"}}, "factor must be a positive number"),
        ("config", {"rope_parameters": "llama3"}, "RoPE parameters must be an object"),
        ("config", {"hidden_size": None}, "hidden_size must be a positive number"),
        ("config", {"hidden_size": "72"}, "hidden_size must be a positive number, not '72'"),
        ("config", {"num_hidden_layers": 1.5}, "num_hidden_layers must be a whole number"),
        ("config", {"rms_norm_eps": float("inf")}, "rms_norm_eps must be a positive number"),
        ("config", {"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ("config", {"num_key_value_heads": 4}, "num_key_value_heads must divide"),
        (
            "config",
            {"intermediate_size": 128},
            "has shape [136, 72], but config.json implies [128, 72]",
        ),
        ("config", {"num_hidden_layers": 3}, "no tensor model.layers.2."),
        ("config", {"num_hidden_layers": 1}, "num_hidden_layers in config.json leaves out"),
        ("config", {"quantization_config": {"quant_method": "gptq"}}, "quantized with gptq"),
        (
            "config",
            {"quantization_config": {"quant_method": "bitsandbytes"}},
            "quantized with bitsandbytes",
        ),
        (
            "config",
            {"quantization_config": compressed() | {"format": "pack-quantized"}},
            "format pack-quantized",
        ),
        (
            "config",
            {"quantization_config": compressed() | {"transform_config": {"a": 1}}},
            "transform_config",
        ),
        ("config", {"quantization_config": compressed(block_structure=[0, 1])}, "block size"),
        (
            "config",
            {"quantization_config": compressed(symmetric=False)},
            "weights have symmetric False",
        ),
        ("config", {"quantization_config": compressed(type="int")}, "weights have type int"),
        (
            "config",
            {"quantization_config": compressed(actorder="group")},
            "weights have actorder group",
        ),
        ("config", {"quantization_config": "fp8"}, "quantization_config must be an object"),
        ("generation_config", {"eos_token_id": "</s>"}, "generation_config.json: eos_token_id"),
        ("generation_config", {"top_p": 7}, "generation_config.json: top_p"),
        ("generation_config", {"temperature": "n/a"}, "generation_config.json: temperature"),
        ("generation_config", {"temperature": float("nan")}, "generation_config.json: temperature"),
        ("generation_config", {"top_k": 2.5}, "generation_config.json: top_k"),
        ("generation_config", {"do_sample": "false"}, "generation_config.json: do_sample"),
        ("tokenizer_config", {"eos_token": 2}, "tokenizer_config.json: eos_token"),
        ("tokenizer_config", {"add_bos_token": "false"}, "tokenizer_config.json: add_bos_token"),
        ("tokenizer_config", {"chat_template": "{% if %}"}, "chat template"),
        ("tokenizer_config", {"chat_template": 5}, "chat template"),
    ],
)
def test_a_bad_json_value_is_refused_by_name(folder, file, changes, words):
    edit_json(folder / f"{file}.json", **changes)
    assert words in refusal(folder)


UP, CODES = "model.layers.0.mlp.up_proj", torch.ones(136, 72).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lm_head.weight": None}, "no tensor lm_head.weight"),
        (
            {"model.norm.weight": torch.full((72,), torch.inf)},
            "model.norm.weight holds NaN or infinity",
        ),
        ({f"{UP}.weight": torch.ones(136, 72).fill_diagonal_(torch.nan)}, f"{UP}.weight holds NaN"),
        ({f"{UP}.bias": torch.ones(136)}, "mlp_bias in config.json leaves out"),
        (
            {"model.layers.0.self_attn.o_proj.bias": torch.ones(72)},
            "attention_bias in config.json leaves out",
        ),
        (
            {"model.layers.0.self_attn.q_norm.weight": torch.ones(12)},
            "model_type in config.json leaves out",
        ),
        ({f"{UP}.weight": CODES.to(torch.int8)}, "is torch.int8"),
        ({f"{UP}.weight": CODES.to(torch.float8_e5m2)}, "is torch.float8_e5m2"),
        ({f"{UP}.weight": CODES}, f"no tensor {UP}.weight_scale"),
        ({f"{UP}.weight": CODES, f"{UP}.weight_scale": torch.ones(136, 3)}, "has shape [136, 3]"),
        (
            {f"{UP}.weight": CODES, f"{UP}.weight_scale": torch.ones(1, dtype=torch.uint8)},
            "is torch.uint8",
        ),
    ],
)
def test_a_bad_tensor_is_refused_by_name(folder, changes, words):
    edit_tensors(folder, changes)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors", "tokenizer.model"]
)
@pytest.mark.parametrize("damage", ["empty", "cut short", "a Git LFS pointer"])
def test_a_damaged_file_is_named(folder, name, damage):
    content = (folder / name).read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    (folder / name).write_bytes(
        {"empty": b"", "cut short": content[: len(content) // 2]}.get(damage, pointer)
    )
    assert str(folder / name) in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.model"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    assert name in refusal(folder)


@pytest.mark.parametrize("field", ["hidden_size", "rope_scaling", "architectures"])
def test_a_deeply_nested_config_gives_a_message(folder, field):
    edit_json(folder / "config.json", **{field: "nest"})
    text = (folder / "config.json").read_text()
    for depth in (*range(800, 1000), 100_000):  # some can be parsed, and then not printed
        (folder / "config.json").write_text(text.replace('"nest"', "[" * depth + "]" * depth))
        with pytest.raises(LlamitaError, match=r"config\.json"):
            Checkpoint(folder)


def test_a_missing_shard_is_named(folder):
    (folder / "model.safetensors").rename(folder / "1.safetensors")
    index = {
        "weight_map": {"model.norm.weight": "1.safetensors", "lm_head.weight": "2.safetensors"}
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert f"{folder / '2.safetensors'} is missing" in refusal(folder)


def test_pickled_weights_are_never_read(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "never pickled" in refusal(folder)
