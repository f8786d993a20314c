"""From the config.json of transformers 4 or 5 to a Config."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config
from llamita.model.families.relatives import GRANITE_4, MULTIPLIERS, OPTIONS, RELATIVES, Relative
from llamita.model.files import count, flag, naming, positive, read_json
from llamita.model.sources.bert_config import MODEL_TYPES as BERT_TYPES
from llamita.model.sources.bert_config import parse_bert_config
from llamita.model.sources.fp8_config import fp8_block
from llamita.model.sources.pooling_files import UNKNOWN_POOLING, has_pooling, with_pooling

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
    family = _family(stated, is_pooled)
    if family.architecture == GRANITE_4:
        stated = _as_dense_granite({**family.defaults, **stated})
    raw = {
        name: value
        for name, value in {**family.defaults, **stated}.items()
        if value is not None and (name in family.options or name not in OPTIONS)
    }
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(each, dict) for each in rope.values()):
        raise LlamitaError(
            f"the RoPE parameters must be an object, the same for all layers, not {rope!r}"
        )
    rope = {name: value for name, value in rope.items() if value is not None}
    for name, values in SUPPORTED.items():
        if (value := (raw | rope).get(name, values[0])) not in values:
            raise LlamitaError(f"{name} is {value!r}, and only {values[0]} is supported")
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
        architecture=family.architecture,
        qkv_bias=family.qkv_bias,
        head_norms=family.head_norms,
        unrotated_layers=_unrotated_layers(raw, layers),
    )
    if config.heads % config.kv_heads or config.head_dim % 2:
        raise LlamitaError(
            "num_key_value_heads must divide num_attention_heads, and head_dim be even"
        )
    config = _with_rope_scaling(config, rope | ({TRAINED: raw[TRAINED]} if TRAINED in raw else {}))
    if "residual_multiplier" in family.options:
        config = _with_multipliers(config, *(positive(raw, name) for name in MULTIPLIERS))
    return (
        within_window(config, count(raw, "sliding_window"))
        if _slides(raw, family, layers)
        else config
    )


def within_window(config: Config, window: int) -> Config:
    return (
        replace(config, max_context=window, windowed=True)
        if window < config.max_context
        else config
    )


def _family(stated: dict[str, Any], is_pooled: bool) -> Relative:
    """`model_type` decides, as in transformers. `architectures` only tells whether the model generates text."""
    by_architecture = {family.architecture: family for family in RELATIVES.values()}
    kind, classes = stated.get("model_type"), stated.get("architectures") or []
    names = [str(name) for name in (classes if isinstance(classes, list) else [classes])]
    headless = {name.replace("ForCausalLM", "Model"): name for name in by_architecture}
    if headless.keys() & set(names) and not is_pooled:
        raise LlamitaError(f"the model is {names[0]}, which has no head, and {UNKNOWN_POOLING}")
    names = [headless.get(name, name) for name in names]
    unknown = [name for name in names if name not in by_architecture]
    if unknown or (str(kind) not in RELATIVES if kind else not names):
        if "granitemoe" in f"{kind} {names}".lower() and kind != "granitemoehybrid":
            raise LlamitaError("it is a Granite with experts, and only dense models are supported")
        found = unknown[0] if unknown else kind or "of no stated architecture"
        supported = f"{', '.join(by_architecture)}, and encoders of type {', '.join(BERT_TYPES)}"
        raise LlamitaError(f"the model is {found}; supported are {supported}")
    return RELATIVES[kind] if kind else by_architecture[names[0]]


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
            for index, mark in enumerate(_per_layer(raw, "no_rope_layers", layers, 0, 1))
            if not mark
        )
    if "no_rope_layer_interval" in raw:
        interval = count(raw, "no_rope_layer_interval")
        return tuple(range(interval - 1, layers, interval))
    return ()


def _slides(raw: dict[str, Any], family: Relative, layers: int) -> bool:
    """Whether any layer has a sliding window."""
    enabled = "use_sliding_window" not in family.options or flag(raw, "use_sliding_window")
    if "layer_types" in raw:
        kinds = _per_layer(raw, "layer_types", layers, "full_attention", "sliding_attention")
        enabled = enabled and "sliding_attention" in kinds
    elif raw.get("max_window_layers"):  # the layers below it have none
        enabled = enabled and count(raw, "max_window_layers") < layers
    return enabled and "sliding_window" in raw


def _per_layer(raw: dict[str, Any], name: str, layers: int, *known: object) -> list[Any]:
    values = raw[name]
    if (
        not isinstance(values, list)
        or len(values) < layers
        or any(each not in known for each in values)
    ):
        raise LlamitaError(
            f"{name} must list {known[0]} or {known[1]} for each of {layers} layers, not {values!r}"
        )
    return values[:layers]
