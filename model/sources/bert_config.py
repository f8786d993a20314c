"""From the config.json of a BERT or a RoBERTa to a Config."""

from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config
from llamita.model.families.bert import ARCHITECTURE
from llamita.model.files import count, positive

MODEL_TYPES = ("bert", "roberta", "xlm-roberta")
SUPPORTED = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}


def parse_bert_config(stated: dict[str, Any]) -> Config:
    raw = {name: value for name, value in stated.items() if value is not None}
    for name, supported in SUPPORTED.items():
        if raw.get(name, supported) != supported:
            raise LlamitaError(f"{name} is {raw[name]!r}, and only {supported} is supported")
    if "quantization_config" in raw:
        raise LlamitaError("it has a quantization_config, and an encoder must be in floats")
    hidden, heads = count(raw, "hidden_size"), count(raw, "num_attention_heads")
    if hidden % (2 * heads):
        raise LlamitaError("num_attention_heads must divide hidden_size into heads of an even size")
    positions = count(raw, "max_position_embeddings", 512)
    # RoBERTa counts positions from after its padding token's id.
    first_position = 0 if raw["model_type"] == "bert" else count(raw, "pad_token_id", 1) + 1
    return Config(
        vocab=count(raw, "vocab_size"),
        hidden=hidden,
        intermediate=count(raw, "intermediate_size"),
        layers=count(raw, "num_hidden_layers"),
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        max_context=positions - first_position,
        norm_epsilon=positive(raw, "layer_norm_eps", 1e-12),
        architecture=ARCHITECTURE,
        causal=False,
        positions=positions,
        first_position=first_position,
        token_types=count(raw, "type_vocab_size", 2),
    )
