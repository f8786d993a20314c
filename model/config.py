"""A Llama's shape, from the config.json of transformers 4 or 5."""

import math
from dataclasses import dataclass, field
from typing import Any

from llamita.kernels.errors import LlamitaError

ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
FP8_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors")


@dataclass(frozen=True)
class Config:
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context: int
    tied: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    norm_epsilon: float = 1e-5
    rope_theta: float = 10000.0
    rope_type: str = "default"
    rope_scaling: dict[str, float] = field(default_factory=dict)
    fp8_block: tuple[int, int] = (128, 128)  # the outputs and inputs under one scale, in an FP8 checkpoint with blocks
    architecture: str = "LlamaForCausalLM"

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "Config":
        raw = {key: value for key, value in raw.items() if value is not None}
        match raw.get("architectures") or [raw.get("model_type", "of no stated architecture")]:
            case ["LlamaForCausalLM" | "llama"]:
                pass
            case [other] | other:
                raise LlamitaError(f"config.json: the model is {other}, and only LlamaForCausalLM is supported")
        if raw.get("hidden_act", "silu") not in ("silu", "swish"):
            raise LlamitaError(f"config.json: hidden_act is {raw['hidden_act']!r}, and only silu is supported")
        rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        if not isinstance(rope, dict):
            raise LlamitaError(f"config.json: the RoPE parameters must be an object, not {rope!r}")
        rope_type = str(rope.get("rope_type", rope.get("type", "default")))
        if rope_type not in ROPE_FIELDS:
            raise LlamitaError(f"config.json: RoPE scaling is {rope_type!r}; supported are {', '.join(ROPE_FIELDS)}")

        hidden, heads = _count(raw, "hidden_size"), _count(raw, "num_attention_heads")
        config = cls(
            vocab=_count(raw, "vocab_size"),
            hidden=hidden,
            intermediate=_count(raw, "intermediate_size"),
            layers=_count(raw, "num_hidden_layers"),
            heads=heads,
            kv_heads=_count(raw, "num_key_value_heads", heads),
            head_dim=_count(raw, "head_dim", hidden // heads),
            max_context=_count(raw, "max_position_embeddings", 2048),
            tied=_flag(raw, "tie_word_embeddings"),
            attention_bias=_flag(raw, "attention_bias"),
            mlp_bias=_flag(raw, "mlp_bias"),
            norm_epsilon=_positive(raw, "rms_norm_eps", 1e-6),
            rope_theta=_positive(raw | rope, "rope_theta", 10000.0),
            rope_type=rope_type,
            rope_scaling={name: _positive(rope, name) for name in ROPE_FIELDS[rope_type]},
            fp8_block=_fp8_block(raw.get("quantization_config") or {"quant_method": "fp8"}),
        )
        if config.heads % config.kv_heads or config.head_dim % 2:
            raise LlamitaError("config.json: num_key_value_heads must divide num_attention_heads, and head_dim be even")
        return config


def _fp8_block(quantization: Any) -> tuple[int, int]:
    """Refuses every quantization but FP8, and returns the block shape that its scales would cover."""
    if not isinstance(quantization, dict):
        raise LlamitaError(f"config.json: quantization_config must be an object, not {quantization!r}")
    method = quantization.get("quant_method", "a method that is not named")
    if method == "compressed-tensors" and quantization.get("format") not in ("float-quantized", "naive-quantized"):
        method = f"compressed-tensors in format {quantization.get('format')}"
    elif quantization.get("transform_config"):  # the weights are rotated, and right only for rotated inputs
        method = f"{method} and a transform_config"
    if method not in FP8_METHODS:
        raise LlamitaError(f"the checkpoint is quantized with {method}; supported is FP8 from {', '.join(FP8_METHODS)}")
    match quantization:
        case {"config_groups": {"group_0": {"weights": {"block_structure": block}}}} | {"weight_block_size": block}:
            pass
        case _:
            block = None
    match block or [128, 128]:
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise LlamitaError(f"config.json: the FP8 block size must be two positive whole numbers, not {block!r}")


def _flag(raw: dict[str, Any], name: str) -> bool:
    value = raw.get(name, False)
    if value not in (True, False):
        raise LlamitaError(f"config.json: {name} must be true or false, not {value!r}")
    return bool(value)


def _positive(raw: dict[str, Any], name: str, default: float | None = None) -> float:
    value = raw.get(name, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise LlamitaError(f"config.json: {name} must be a positive number, not {value!r}")
    return value


def _count(raw: dict[str, Any], name: str, default: int | None = None) -> int:
    value = _positive(raw, name, default)
    if value % 1:
        raise LlamitaError(f"config.json: {name} must be a whole number, not {value!r}")
    return int(value)
