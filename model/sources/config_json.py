"""From the config.json of transformers 4 or 5 to a Config."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.kernels.ops import Conv
from llamita.model.config import Config
from llamita.model.families import MODEL_TYPES
from llamita.model.families.model_types import GRANITE_4, MULTIPLIERS, OPTIONS, ModelType
from llamita.model.sources.bert_config import MODEL_TYPES as BERT_TYPES
from llamita.model.sources.bert_config import parse_bert_config
from llamita.model.sources.classifier import is_classifier
from llamita.model.sources.fp8_config import fp8_block
from llamita.model.sources.pooling_files import UNKNOWN_POOLING, has_pooling, with_pooling
from llamita.model.utils.json_files import (
    count,
    flag,
    layers_of_type,
    naming,
    per_layer,
    positive,
    read_json,
    require,
    without_nulls,
)

TRAINED = "original_max_position_embeddings"
ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", TRAINED),
    "yarn": ("factor", "beta_fast", "beta_slow", TRAINED),
}
SUPPORTED = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
}


def read_config(folder: Path) -> Config:
    stated = read_json(folder / "config.json")
    is_bert, is_pooled = stated.get("model_type") in BERT_TYPES, has_pooling(folder)
    with naming("config.json"):
        config = parse_bert_config(stated) if is_bert else parse_config(stated, is_pooled)
    return with_pooling(config, stated, folder) if is_bert or is_pooled else config


def parse_config(stated: dict[str, Any], is_pooled: bool = False) -> Config:
    model_type = _model_type(stated, is_pooled)
    config = model_type.read({**model_type.defaults, **stated}, partial(_as_llama, model_type))
    if not (config.causal or is_pooled):
        raise LlamitaError(f"the model attends both ways, and {UNKNOWN_POOLING}")
    if config.recurrent_layers:
        _check_recurrent(config, is_pooled)
    return config


def _check_recurrent(config: Config, is_pooled: bool) -> None:
    if is_pooled:
        raise LlamitaError("it has recurrent layers, which are supported only for generating text")
    if len(config.recurrent_layers) == config.layers:
        raise LlamitaError("none of its layers has attention, and at least one must")
    if not 2 <= config.conv_taps <= Conv.MOST_TAPS:
        supported = f"supported are 2 to {Conv.MOST_TAPS}"
        raise LlamitaError(f"its convolutions have {config.conv_taps} taps; {supported}")


def _as_llama(model_type: ModelType, stated: dict[str, Any]) -> Config:
    if model_type.architecture == GRANITE_4:
        stated = _as_dense_granite(stated)
    raw = {
        name: value
        for name, value in stated.items()
        if value is not None and (name in model_type.options or name not in OPTIONS)
    }
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(each, dict) for each in rope.values()):
        raise LlamitaError(
            f"the RoPE parameters must be an object, the same for all layers, not {rope!r}"
        )
    rope = without_nulls(rope)
    for name, values in SUPPORTED.items():
        require(raw | rope, name, *values)
    if raw.get("per_layer_config"):
        raise LlamitaError(
            "it has a per_layer_config, and only layers that are all alike are supported"
        )

    hidden, heads, layers = (
        count(raw, name) for name in ("hidden_size", "num_attention_heads", "num_hidden_layers")
    )
    config = Config(
        vocab=count(raw, "vocab_size"),
        hidden=hidden,
        intermediate=count(raw, "intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=count(raw, "num_key_value_heads", heads),
        head_dim=count(raw, "head_dim", hidden // heads),
        max_context=count(raw, "max_position_embeddings", 2048),
        tied=flag(raw, "tie_word_embeddings"),
        attention_bias=flag(raw, "attention_bias"),
        mlp_bias=flag(raw, "mlp_bias"),
        norm_epsilon=positive(raw, "rms_norm_eps", 1e-6),
        rope_theta=positive(raw | rope, "rope_theta", 10000.0),
        fp8_block=fp8_block(
            raw.get("quantization_config")
            or raw.get("compression_config")
            or {"quant_method": "fp8"}
        ),
        architecture=model_type.architecture,
        qkv_bias=model_type.qkv_bias,
        head_norms=model_type.head_norms,
        unrotated_layers=_unrotated_layers(raw, layers),
    )
    if config.heads % config.kv_heads or config.head_dim % 2:
        raise LlamitaError(
            "num_key_value_heads must divide num_attention_heads, and head_dim be even"
        )
    config = _with_rope_scaling(config, rope | ({TRAINED: raw[TRAINED]} if TRAINED in raw else {}))
    if "residual_multiplier" in model_type.options:
        config = _with_multipliers(config, *(positive(raw, name) for name in MULTIPLIERS))
    if sliding := _sliding_layers(raw, model_type, config):
        config = replace(config, sliding_layers=sliding, window=count(raw, "sliding_window"))
    return config


def _model_type(stated: dict[str, Any], is_pooled: bool) -> ModelType:
    """`model_type` decides, as in transformers. `architectures` only tells whether the model generates text."""
    known = MODEL_TYPES.values()
    by_class = {name: each for each in known for name in (each.architecture, *each.other_classes)}
    headless = {
        each.headless or each.architecture.replace("ForCausalLM", "Model"): each for each in known
    }
    kind, classes = stated.get("model_type"), stated.get("architectures") or []
    names = [str(name) for name in (classes if isinstance(classes, list) else [classes])]
    if headless.keys() & set(names) and not is_pooled:
        raise LlamitaError(f"the model is {names[0]}, which has no head, and {UNKNOWN_POOLING}")
    if str(kind) in MODEL_TYPES and is_classifier(stated):
        encoders = f"only these encoders may classify or rerank: {', '.join(BERT_TYPES)}"
        raise LlamitaError(f"the model is {names[0]}, a decoder, and {encoders}")
    unknown = [name for name in names if name not in by_class | headless]
    if unknown or (str(kind) not in MODEL_TYPES if kind else not names):
        if "granitemoe" in f"{kind} {names}".lower() and kind != "granitemoehybrid":
            raise LlamitaError("it is a Granite with experts, and only dense models are supported")
        found = unknown[0] if unknown else kind or "of no stated architecture"
        supported = f"{', '.join(MODEL_TYPES)}, and the encoders {', '.join(BERT_TYPES)}"
        raise LlamitaError(f"the model is {found}; supported as model_type are {supported}")
    return MODEL_TYPES[kind] if kind else (by_class | headless)[names[0]]


def _as_dense_granite(stated: dict[str, Any]) -> dict[str, Any]:
    """Granite 4 is Granite 3 if it has only attention layers and no experts."""
    layers = count(stated, "num_hidden_layers")
    kinds = stated.get("layer_types") or stated.get("layers_block_type")
    if not isinstance(kinds, list) or any(
        kind not in ("attention", "full_attention") for kind in kinds
    ):
        raise LlamitaError(
            "it is a Granite with Mamba layers, and only attention layers are supported"
        )
    if stated["num_local_experts"]:
        raise LlamitaError("it is a Granite with experts, and only dense models are supported")
    has_rope = stated.get("position_embedding_type") == "rope"
    width = count(stated, "shared_intermediate_size")
    return stated | {"intermediate_size": width, "no_rope_layers": [int(has_rope)] * layers}


def _with_rope_scaling(config: Config, rope: dict[str, Any]) -> Config:
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if kind not in ROPE_FIELDS:
        raise LlamitaError(f"RoPE scaling is {kind!r}; supported are {', '.join(ROPE_FIELDS)}")
    defaults = {TRAINED: config.max_context, "beta_fast": 32.0, "beta_slow": 1.0}
    if kind == "yarn" and TRAINED in rope:
        defaults["factor"] = config.max_context / positive(rope, TRAINED)
    scaling = {name: positive(rope, name, defaults.get(name)) for name in ROPE_FIELDS[kind]}
    context = config.max_context
    if kind == "yarn":
        growth = 0.1 * math.log(max(scaling["factor"], 1))
        attention = 1 + growth
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            attention = (1 + growth * positive(rope, "mscale")) / (
                1 + growth * positive(rope, "mscale_all_dim")
            )
        scaling["attention_factor"] = positive(rope, "attention_factor", attention)
        scaling["truncate"] = flag({"truncate": True} | rope, "truncate")
        # Qwen's users turn YaRN on for its context, and leave max_position_embeddings as it is.
        context = max(context, int(scaling["factor"] * scaling[TRAINED]))
    return replace(config, rope_type=kind, rope_scaling=scaling, max_context=context)


def _with_multipliers(
    config: Config, embedding: float, residual: float, attention: float, logits: float
) -> Config:
    """The residual stream is held divided by its multiplier, so that no layer's matrix has to change."""
    return replace(
        config,
        embedding_scale=embedding / residual,
        norm_epsilon=config.norm_epsilon / residual**2,
        score_scale=attention * math.sqrt(config.head_dim),
        logit_scale=1 / logits,
    )


def _unrotated_layers(raw: dict[str, Any], layers: int) -> tuple[int, ...]:
    if "no_rope_layers" in raw:  # despite the name, 1 marks a layer that has RoPE
        return tuple(
            index
            for index, mark in enumerate(per_layer(raw, "no_rope_layers", layers, 0, 1))
            if not mark
        )
    if "no_rope_layer_interval" in raw:
        interval = count(raw, "no_rope_layer_interval")
        return tuple(range(interval - 1, layers, interval))
    return ()


def _sliding_layers(raw: dict[str, Any], model_type: ModelType, config: Config) -> tuple[int, ...]:
    if "layer_types" in raw:
        sliding = layers_of_type(raw, "sliding_attention", config.layers)
    elif "no_rope_layer_interval" in model_type.options:  # SmolLM3
        sliding = config.unrotated_layers
    else:
        first = count(raw, "max_window_layers") if raw.get("max_window_layers") else 0
        sliding = tuple(range(first, config.layers))
    enabled = "use_sliding_window" not in model_type.options or flag(raw, "use_sliding_window")
    return sliding if enabled and "sliding_window" in raw else ()
