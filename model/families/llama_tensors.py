"""Which of a Llama checkpoint's tensors make each matrix and vector that llama.py reads."""

from collections.abc import Callable

from llamita.model.config import Config
from llamita.model.families.base import (
    EMBEDDING,
    HEAD,
    MatrixSpec,
    Vectors,
    VectorSpec,
    dense_vectors,
)
from llamita.model.families.model_types import GRANITE_4


def layer_matrices(config: Config, index: int) -> dict[str, MatrixSpec]:
    layer, hidden, width = f"model.layers.{index}", config.hidden, config.intermediate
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


def layer_vectors(config: Config, index: int, shift: float = 0) -> Vectors:
    layer = f"model.layers.{index}"
    specs: Vectors = {
        role: VectorSpec({f"{layer}.{module}_layernorm.weight": config.hidden}, shift=shift)
        for role, module in (("attention_norm", "input"), ("mlp_norm", "post_attention"))
    }
    if config.head_norms:
        gains = [f"{layer}.self_attn.{letter}_norm.weight" for letter in "qk"]
        specs["head_norm"] = VectorSpec(dict.fromkeys(gains, config.head_dim), shift=shift)
    return specs


def matrices(
    config: Config, of_layer: Callable[[Config, int], dict[str, MatrixSpec]] = layer_matrices
) -> dict[str, MatrixSpec]:
    """In the order that a step reads them."""
    embedding = MatrixSpec({EMBEDDING: config.vocab}, config.hidden, scale=config.embedding_scale)
    specs = {} if config.tied else {"embedding": embedding}
    for index in range(config.layers):
        specs |= {f"{index}.{role}": spec for role, spec in of_layer(config, index).items()}
    if not config.pooling:
        specs["head"] = (
            embedding if config.tied else MatrixSpec({HEAD: config.vocab}, config.hidden)
        )
    return specs


def vectors(
    config: Config,
    of_layer: Callable[[Config, int], Vectors] = layer_vectors,
    final_norm: str = "model.norm",
    shift: float = 0,
) -> Vectors:
    specs = dense_vectors(config)
    for index in range(config.layers):
        specs |= {f"{index}.{role}": spec for role, spec in of_layer(config, index).items()}
    head_scale = config.embedding_scale if config.tied else 1  # a tied head is the scaled embedding
    gain = {f"{final_norm}.weight": config.hidden}
    return specs | {"final_norm": VectorSpec(gain, config.logit_scale / head_scale, shift)}
