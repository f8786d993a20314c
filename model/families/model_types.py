"""How each `model_type` reads its config.json, and those that differ from Llama only in data."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llamita.model.config import Config
from llamita.model.utils.json_files import Json

AsLlama = Callable[[Json], Config]  # reads what a config.json has in common with Llama's

BIASES = ("attention_bias", "mlp_bias")
WINDOW = ("sliding_window", "use_sliding_window", "layer_types")
MULTIPLIERS = (
    "embedding_multiplier",
    "residual_multiplier",
    "attention_multiplier",
    "logits_scaling",
)
GRANITE_4 = "GraniteMoeHybridForCausalLM"
QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


class ModelType(NamedTuple):
    architecture: str
    options: tuple[str, ...]  # it has these, of the fields that only some families have
    defaults: Mapping[str, Any] = {}  # as in transformers, where they are not Llama's
    qkv_bias: bool = False
    head_norms: bool = False
    read: Callable[[Json, AsLlama], Config] = lambda stated, as_llama: as_llama(stated)
    other_classes: tuple[str, ...] = ()  # that generate its text
    headless: str = ""  # its class with no head, unless that is named as Llama's is


LLAMA_LIKE = {
    "llama": ModelType("LlamaForCausalLM", BIASES),
    "mistral": ModelType(
        "MistralForCausalLM",
        ("sliding_window", "layer_types"),
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    ),
    "qwen2": ModelType("Qwen2ForCausalLM", (*WINDOW, "max_window_layers"), QWEN, qkv_bias=True),
    "qwen3": ModelType(
        "Qwen3ForCausalLM",
        (*WINDOW, "max_window_layers", "attention_bias"),
        QWEN | {"head_dim": 128},
        head_norms=True,
    ),
    "smollm3": ModelType(
        "SmolLM3ForCausalLM",
        (*BIASES, *WINDOW, "no_rope_layers", "no_rope_layer_interval"),
        {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6}
        | {"tie_word_embeddings": True, "no_rope_layer_interval": 4},
    ),
    "granite": ModelType(
        "GraniteForCausalLM", (*BIASES, *MULTIPLIERS), dict.fromkeys(MULTIPLIERS, 1.0)
    ),
    "granitemoehybrid": ModelType(
        GRANITE_4,
        ("attention_bias", "no_rope_layers", *MULTIPLIERS),
        dict.fromkeys(MULTIPLIERS, 1.0)
        | {"num_local_experts": 8, "shared_intermediate_size": 1024},
    ),
}
OPTIONS = {option for each in LLAMA_LIKE.values() for option in each.options}
