"""GGUF files of small models, laid out as llama.cpp's converter lays them out."""

import gguf
import sentencepiece
import torch
from gguf import GGMLQuantizationType, TokenType

KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def sentencepiece_vocabulary(file):
    model = sentencepiece.SentencePieceProcessor(model_file=str(file))
    tests = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.BYTE: model.is_byte,
    }
    ids = range(len(model))
    kinds = [next((int(kind) for kind, test in tests.items() if test(token)), 1) for token in ids]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [*map(model.id_to_piece, ids), "<tool>", "[PAD399]"],
        "tokenizer.ggml.scores": [*map(model.get_score, ids), 0.0, 0.0],
        "tokenizer.ggml.token_type": [*kinds, int(TokenType.USER_DEFINED), int(TokenType.UNUSED)],
    }


def write_gguf(file, model, metadata=None, tensors=None, stored="F32", **splitting):
    """`metadata` and `tensors` add to or replace the model's own, and None removes one."""
    config, rope = model.config, model.config.rope_parameters
    architecture = config.model_type.replace("mistral", "llama")
    own = {key: getattr(config, name, None) for key, name in KEYS.items()} | {
        "rope.freq_base": rope["rope_theta"]
    }
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers
    )
    weights = {}
    for name, values in model.named_parameters():  # which lists a tied pair once
        if not architecture.startswith("qwen") and name.split(".")[-2] in ("q_proj", "k_proj"):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            values = torch.stack(values.unflatten(0, (heads, -1)).chunk(2, dim=1), dim=2).flatten(
                0, 2
            )
        weights[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        weights["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq
    elif rope["rope_type"] != "default":
        own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")

    metadata = {f"{architecture}.{key}": value for key, value in own.items()} | (metadata or {})
    writer = gguf.GGUFWriter(file, metadata.pop("general.architecture", architecture), **splitting)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (weights | (tensors or {})).items():
        if values is not None:
            kind = GGMLQuantizationType[stored if values.dim() == 2 else "F32"]
            writer.add_tensor(name, gguf.quantize(values.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
