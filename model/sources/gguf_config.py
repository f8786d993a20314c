"""From a GGUF file's metadata to a Config, by way of the config.json that the file was made from."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import gguf

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config, Dense, Pooling
from llamita.model.families.model_types import GRANITE_4
from llamita.model.sources.config_json import TRAINED, parse_config
from llamita.model.sources.gguf_file import StoredTensor
from llamita.model.utils.json_files import Json, count, per_layer

FIELDS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
ROPE_FIELDS = {
    "rope.freq_base": "rope_theta",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.original_context_length": TRAINED,
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# Dense Granite 4 states the sizes of the Mamba layers that it does not have.
OF_NO_EFFECT = (
    "vocab_size",
    "tensor_data_layout",
    "use_parallel_residual",
    "rope.scaling.finetuned",
    "rope.dimension_sections",  # which tell an image's axes apart
    "ssm.",
    *("dense_2_feat", "dense_3_feat"),  # which their tensors say too
)
SHARED_WIDTH = "expert_shared_feed_forward_length"
DIVISORS = "rope_freqs.weight"
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
DENSE_LAYERS = ("dense_2", "dense_3")
POOLINGS = {
    gguf.PoolingType.MEAN: "mean",
    gguf.PoolingType.CLS: "cls",
    gguf.PoolingType.LAST: "lasttoken",
}


def _gemma(stated: Json, raw: Json) -> Json:
    layers = count(raw, "num_hidden_layers")
    # The file leaves this out, and only the largest model's is not its head's size.
    scalar = raw["head_dim"]
    if layers == 62:
        scalar = count(raw, "hidden_size") / count(raw, "num_attention_heads")
    pattern = stated.pop(PATTERN, 6) if stated.get(WINDOW) else 1
    if isinstance(pattern, list):
        slides = per_layer({PATTERN: pattern}, PATTERN, layers, True, False)
        raw["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
    return {
        "sliding_window_pattern": None if isinstance(pattern, list) else pattern,
        "sliding_window": stated.pop(WINDOW, None),
        "query_pre_attn_scalar": scalar,
        "rope_local_base_freq": stated.pop("rope.freq_base_swa", None),
        "rope_parameters": {"full_attention": {"rope_theta": 1e6} | raw["rope_parameters"]},
    }


def _embedding_gemma(stated: Json, raw: Json) -> Json:
    return _gemma(stated, raw) | {"use_bidirectional_attention": True, "is_causal": None}


def _lfm2(stated: Json, raw: Json) -> Json:
    layers, heads = count(raw, "num_hidden_layers"), raw["num_key_value_heads"]
    heads = heads if isinstance(heads, list) else [heads] * layers  # a convolution has none
    return {
        "layer_types": ["full_attention" if each else "conv" for each in heads],
        "num_key_value_heads": _uniform([each for each in heads if each]),
        "norm_eps": raw["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": stated.pop("shortconv.l_cache", None),
    }


def _qwen3_5(stated: Json, raw: Json) -> Json:
    layers = count(raw, "num_hidden_layers")
    if stated.get("nextn_predict_layers"):  # for drafting, after the model's own
        layers -= _take(stated, "nextn_predict_layers")
    if (name := "attention.recurrent_layers") in stated:
        marks = per_layer(stated, name, layers, True, False)
        raw["layer_types"] = ["linear_attention" if each else "full_attention" for each in marks]
        del stated[name]
    value_heads, turned = count(stated, "ssm.time_step_rank"), _take(stated, "rope.dimension_count")
    return {
        "num_hidden_layers": layers,
        "full_attention_interval": stated.pop("full_attention_interval", None),
        "partial_rotary_factor": (turned + 0.5) / count(raw, "head_dim"),  # it is rounded down
        "linear_conv_kernel_dim": count(stated, "ssm.conv_kernel"),
        "linear_num_key_heads": count(stated, "ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": count(stated, "ssm.state_size"),
        "linear_value_head_dim": count(stated, "ssm.inner_size") / value_heads,
    }


class Architecture(NamedTuple):
    model_type: str
    rotates_neighbours: bool = False  # whether RoPE pairs neighbouring rows, and not halves
    # Takes its own keys out of the metadata, and gives their fields of config.json.
    own_fields: Callable[[Json, Json], Json] = lambda stated, raw: {}


ARCHITECTURES = {
    "llama": Architecture("llama", True),  # and Mistral
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "smollm3": Architecture("smollm3", True),
    "granite": Architecture("granite", True),
    "gemma3": Architecture("gemma3_text", own_fields=_gemma),
    "gemma-embedding": Architecture("gemma3_text", own_fields=_embedding_gemma),
    "lfm2": Architecture("lfm2", own_fields=_lfm2),
    "qwen35": Architecture("qwen3_5_text", own_fields=_qwen3_5),
}


def read_config(architecture: str, metadata: Json, tensors: Mapping[str, StoredTensor]) -> Config:
    if (kind := metadata.get("general.type", "model")) != "model":
        raise LlamitaError(
            f"its type is {kind}, and only a model is read from GGUF. An adapter must be PEFT's"
        )
    if architecture in ("granitehybrid", "granitemoe"):
        parts = "experts" if architecture == "granitemoe" else "Mamba layers"
        raise LlamitaError(f"it is a Granite with {parts}, and only dense attention is supported")
    if architecture not in ARCHITECTURES:
        supported = f"{', '.join(ARCHITECTURES)}, and Mistral as llama"
        raise LlamitaError(f"the model is {architecture}; supported in GGUF are {supported}")
    if "token_embd.weight" not in tensors:
        raise LlamitaError("it has no tensor token_embd.weight")
    prefix = f"{architecture}."
    stated = {
        key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)
    }
    config = _parse(architecture, stated, tensors)
    if not config.causal:
        config = replace(config, pooling=_pooling(config, stated, tensors), tied=False)
    _check_nothing_is_left(architecture, stated, config)
    if divisors := tensors.get(DIVISORS):  # Llama 3's scaling
        pairs = (config.rotary_dim or config.head_dim) // 2
        if divisors.shape != (pairs,) or not (divisors.values() > 0).all():
            raise LlamitaError(f"{DIVISORS} must hold {pairs} positive numbers")
        config = replace(config, rope_divisors=tuple(divisors.values().tolist()))
    return config


def _parse(architecture: str, stated: Json, tensors: Mapping[str, StoredTensor]) -> Config:
    """It takes the keys that it reads out of `stated`."""
    raw = {name: _uniform(stated.pop(key, None)) for key, name in FIELDS.items()}
    rope = {name: stated.pop(key) for key, name in ROPE_FIELDS.items() if key in stated}
    if rope.setdefault("rope_type", "linear" if rope.get("factor") else "none") == "none":
        rope["rope_type"] = "default"
    if count(raw, "num_hidden_layers") > len(tensors):
        raise LlamitaError(f"it has too few tensors for its {raw['num_hidden_layers']} layers")
    if architecture == "granite" and stated.get("rope.scaling.finetuned") is False:
        raise LlamitaError("it is a Granite without RoPE, which is not supported")
    if architecture == "smollm3" and "attention.rope_pattern" in stated:
        raw["no_rope_layers"] = stated.pop("attention.rope_pattern")

    def has(ending: str) -> bool:
        return any(name.endswith(ending) for name in tensors)

    raw |= {
        "model_type": ARCHITECTURES[architecture].model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "rope_theta": 10000.0,
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": has(".attn_output.bias"),
        "mlp_bias": has(".ffn_up.bias"),
        "conv_bias": has(".shortconv.conv.bias"),
    }
    raw.update(ARCHITECTURES[architecture].own_fields(stated, raw))
    config = parse_config(raw, is_pooled=architecture == "gemma-embedding")
    config = replace(config, qkv_bias=has(".attn_q.bias"))
    if architecture == "granite" and stated.get(SHARED_WIDTH):
        config = replace(config, architecture=GRANITE_4, intermediate=_take(stated, SHARED_WIDTH))
    if stated.get(WINDOW):
        layers = tuple(range(config.layers))
        config = replace(config, sliding_layers=layers, window=_take(stated, WINDOW))
    return config


def _pooling(config: Config, stated: Json, tensors: Mapping[str, StoredTensor]) -> Pooling:
    """As llama.cpp's server does, it scales vectors to unit length."""
    kind = stated.pop("pooling_type", None)
    if not isinstance(kind, int) or kind not in POOLINGS:
        raise LlamitaError(f"its pooling_type is {kind!r}; supported are mean, cls and last")
    stored = (tensors.get(f"{name}.weight") for name in DENSE_LAYERS)
    dense = tuple(Dense(each.shape[0], False, "Identity") for each in stored if each)
    dimensions = dense[-1].outputs if dense else config.hidden
    return Pooling("embed", (POOLINGS[gguf.PoolingType(kind)],), dense, dimensions, normalized=True)


def _check_nothing_is_left(architecture: str, stated: Json, config: Config) -> None:
    usual = dict.fromkeys(("attention.value_length", "rope.dimension_count"), config.head_dim)
    usual |= dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"), 1)
    for key, value in stated.items():
        if value and _uniform(value) != usual.get(key) and not key.startswith(OF_NO_EFFECT):
            raise LlamitaError(f"{architecture}.{key} is {value!r}, which is not supported")


def _take(stated: Json, key: str) -> int:
    return count({key: stated.pop(key, None)}, key)


def _uniform(value: Any) -> Any:
    """A size may be listed once for each layer."""
    return value[0] if isinstance(value, list) and len(set(map(str, value))) == 1 else value
