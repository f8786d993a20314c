"""A Llama's shape, from the config.json of transformers 4 or 5."""

from dataclasses import dataclass, field
from typing import Any

from llamita.kernels.errors import LlamitaError

ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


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

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "Config":
        raw = {key: value for key, value in raw.items() if value is not None}
        architectures = raw.get("architectures") or [raw.get("model_type", "of no stated architecture")]
        if architectures not in (["LlamaForCausalLM"], ["llama"]):
            raise LlamitaError(f"config.json: the model is {architectures}, and only LlamaForCausalLM is supported")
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
            tied=bool(raw.get("tie_word_embeddings")),
            attention_bias=bool(raw.get("attention_bias")),
            mlp_bias=bool(raw.get("mlp_bias")),
            norm_epsilon=_positive(raw, "rms_norm_eps", 1e-6),
            rope_theta=_positive(raw | rope, "rope_theta", 10000.0),
            rope_type=rope_type,
            rope_scaling={name: _positive(rope, name) for name in ROPE_FIELDS[rope_type]},
        )
        if config.heads % config.kv_heads or config.head_dim % 2:
            raise LlamitaError("config.json: num_key_value_heads must divide num_attention_heads, and head_dim be even")
        return config


def _positive(raw: dict[str, Any], name: str, default: float | None = None) -> float:
    value = raw.get(name, default)
    if not isinstance(value, int | float) or not value > 0:
        raise LlamitaError(f"config.json: {name} must be a positive number, not {value!r}")
    return value


def _count(raw: dict[str, Any], name: str, default: int | None = None) -> int:
    value = _positive(raw, name, default)
    if not isinstance(value, int):
        raise LlamitaError(f"config.json: {name} must be a whole number, not {value!r}")
    return value
