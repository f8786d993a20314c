"""From the config.json of an encoder to a Config."""

from dataclasses import replace
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config
from llamita.model.families import bert, modernbert
from llamita.model.utils.json_files import (
    count,
    flag,
    layers_of_type,
    positive,
    require,
    without_nulls,
)

MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "distilbert", "modernbert")
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
DISTILBERT_SIZES = ("dim", "hidden_dim", "n_layers", "n_heads")


def parse_bert_config(stated: dict[str, Any]) -> Config:
    raw = without_nulls(stated)
    if "quantization_config" in raw:
        raise LlamitaError("it has a quantization_config, and an encoder must be in floats")
    require(raw, "is_decoder", False)
    require(raw, "is_causal", False)
    return {"distilbert": _distilbert, "modernbert": _modernbert}.get(raw["model_type"], _bert)(raw)


def _shape(raw: dict[str, Any], architecture: str, names: tuple[str, ...], context: int) -> Config:
    hidden, intermediate, layers, heads = (count(raw, name) for name in names)
    if hidden % (2 * heads):
        raise LlamitaError(f"{names[3]} must divide {names[0]} into heads of an even size")
    return Config(
        vocab=count(raw, "vocab_size"),
        hidden=hidden,
        intermediate=intermediate,
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        max_context=count(raw, "max_position_embeddings", context),
        architecture=architecture,
        causal=False,
    )


def _bert(raw: dict[str, Any]) -> Config:
    require(raw, "hidden_act", "gelu")
    require(raw, "position_embedding_type", "absolute")
    config = _shape(raw, bert.BERT, SIZES, 512)
    # RoBERTa counts positions from after its padding token's id.
    first_position = 0 if raw["model_type"] == "bert" else count(raw, "pad_token_id", 1) + 1
    return replace(
        config,
        max_context=config.max_context - first_position,
        norm_epsilon=positive(raw, "layer_norm_eps", 1e-12),
        positions=config.max_context,
        first_position=first_position,
        token_types=count(raw, "type_vocab_size", 2),
    )


def _distilbert(raw: dict[str, Any]) -> Config:
    require(raw, "activation", "gelu")
    config = _shape(raw, bert.DISTILBERT, DISTILBERT_SIZES, 512)
    return replace(config, norm_epsilon=1e-12, positions=config.max_context)


def _modernbert(raw: dict[str, Any]) -> Config:
    """Published configs also have BERT's keys, such as `position_embedding_type`, which transformers ignores."""
    require(raw, "hidden_activation", "gelu", "gelu_pytorch_tanh")
    config = _shape(raw, modernbert.ARCHITECTURE, SIZES, 8192)
    if "layer_types" in raw:
        sliding = layers_of_type(raw, "sliding_attention", config.layers)
    else:
        every = count(raw, "global_attn_every_n_layers", 3)
        sliding = tuple(index for index in range(config.layers) if index % every)
    return replace(
        config,
        attention_bias=flag(raw, "attention_bias"),
        mlp_bias=flag(raw, "mlp_bias"),
        norm_bias=flag(raw, "norm_bias"),
        norm_epsilon=positive(raw, "norm_eps", 1e-5),
        rope_theta=_theta(raw, "full_attention", "global_rope_theta", 160000.0),
        sliding_rope_theta=_theta(raw, "sliding_attention", "local_rope_theta", 10000.0),
        sliding_layers=sliding,
        window=count(raw, "local_attention", 128) // 2 + 1,  # that is its whole width
    )


def _theta(raw: dict[str, Any], kind: str, older_name: str, default: float) -> float:
    """Of one kind of layer. transformers 4 has a key for each, and 5 has `rope_parameters`."""
    if raw.get("rope_scaling"):
        raise LlamitaError("rope_scaling is set, and is not supported for ModernBERT")
    ropes = raw.get("rope_parameters", {})
    rope = (ropes.get(kind) or {}) if isinstance(ropes, dict) else None
    if not isinstance(rope, dict):
        raise LlamitaError("rope_parameters must hold an object for each kind of layer")
    require(rope, "rope_type", "default")
    return positive(rope, "rope_theta", positive(raw, older_name, default))
