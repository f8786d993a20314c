"""Which of a Llama checkpoint's tensors make each matrix and vector that llama.py reads."""

from llamita.model.config import Config
from llamita.model.families.base import (
    EMBEDDING,
    HEAD,
    MatrixSpec,
    TableSpec,
    VectorSpec,
    dense_vectors,
)
from llamita.model.families.relatives import GRANITE_4


def matrices(config: Config) -> dict[str, MatrixSpec]:
    """In the order that a step reads them."""
    embedding = MatrixSpec({EMBEDDING: config.vocab}, config.hidden, scale=config.embedding_scale)
    specs = {} if config.tied else {"embedding": embedding}
    for index in range(config.layers):
        for role, spec in _layer_matrices(config, f"model.layers.{index}").items():
            specs[f"{index}.{role}"] = spec
    if not config.pooling:
        specs["head"] = (
            embedding if config.tied else MatrixSpec({HEAD: config.vocab}, config.hidden)
        )
    return specs


def _layer_matrices(config: Config, layer: str) -> dict[str, MatrixSpec]:
    hidden, width = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    q, k, v, o = (f"{layer}.self_attn.{letter}_proj" for letter in "qkvo")
    if config.architecture == GRANITE_4:
        gate_up = {f"{layer}.shared_mlp.input_linear": 2 * width}
        down = f"{layer}.shared_mlp.output_linear"
    else:
        gate_up = {f"{layer}.mlp.gate_proj": width, f"{layer}.mlp.up_proj": width}
        down = f"{layer}.mlp.down_proj"
    qkv_bias = config.attention_bias or config.qkv_bias
    return {
        "qkv": MatrixSpec({q: queries, k: keys, v: keys}, hidden, qkv_bias),
        "output": MatrixSpec({o: hidden}, queries, config.attention_bias),
        "gate_up": MatrixSpec(gate_up, hidden, config.mlp_bias, gated=True),
        "down": MatrixSpec({down: hidden}, width, config.mlp_bias),
    }


def vectors(config: Config) -> dict[str, VectorSpec | TableSpec]:
    specs = dense_vectors(config)
    for index in range(config.layers):
        layer = f"model.layers.{index}"
        for role, module in (("attention_norm", "input"), ("mlp_norm", "post_attention")):
            gain = f"{layer}.{module}_layernorm.weight"
            specs[f"{index}.{role}"] = VectorSpec({gain: config.hidden})
        if config.head_norms:
            gains = [f"{layer}.self_attn.{letter}_norm.weight" for letter in "qk"]
            specs[f"{index}.head_norm"] = VectorSpec(dict.fromkeys(gains, config.head_dim))
    head_scale = config.embedding_scale if config.tied else 1  # a tied head is the scaled embedding
    final = VectorSpec({"model.norm.weight": config.hidden}, config.logit_scale / head_scale)
    return specs | {"final_norm": final}
