"""A Llama's weights, read from a source, fused as llama.py uses them, and packed in a format."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from llamita.kernels.formats import vocabulary_format
from llamita.kernels.memory.weights import Weight, WeightStore, interleave_gate_up
from llamita.kernels.ops import Norm
from llamita.model.sources.checkpoint import Source


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Weight
    output: Weight
    mlp_norm: Norm
    gate_up: Weight
    down: Weight


@dataclass(frozen=True)
class Parameters:
    embedding: Weight
    layers: list[Layer]
    final_norm: Norm
    head: Weight
    nbytes: int


def load_parameters(source: Source, format: str, store: WeightStore) -> Parameters:
    config = source.config
    hidden, intermediate = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def norm(module: str) -> Norm:
        return Norm(store.vector(source.vector(f"{module}.weight", hidden)), config.norm_epsilon)

    def table(module: str) -> Weight:
        return store.matrix(source.matrix(module, config.vocab, hidden).values, vocabulary_format(format))

    def fused(
        parent: str, inputs: int, has_bias: bool, join: Callable[[list[Tensor]], Tensor] = torch.cat, **outputs: int
    ) -> Weight:
        modules = {f"{parent}.{name}_proj": size for name, size in outputs.items()}
        parts = [source.matrix(module, size, inputs) for module, size in modules.items()]
        bias = join([source.vector(f"{module}.bias", size) for module, size in modules.items()]) if has_bias else None
        scales = [part.fp8_scale for part in parts if part.fp8_scale is not None]
        fp8_scale = join(scales) if len(scales) == len(parts) else None
        return store.matrix(join([part.values for part in parts]), format, bias, fp8_scale)

    def layer(name: str) -> Layer:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        return Layer(
            attention_norm=norm(f"{name}.input_layernorm"),
            qkv=fused(attention, hidden, config.attention_bias, q=queries, k=keys, v=keys),
            output=fused(attention, queries, config.attention_bias, o=hidden),
            mlp_norm=norm(f"{name}.post_attention_layernorm"),
            gate_up=fused(mlp, hidden, config.mlp_bias, interleave_gate_up, gate=intermediate, up=intermediate),
            down=fused(mlp, intermediate, config.mlp_bias, down=hidden),
        )

    embedding = table("model.embed_tokens")
    layers = [layer(f"model.layers.{index}") for index in range(config.layers)]
    final_norm = norm("model.norm")
    head = embedding if config.tied else table("lm_head")
    return Parameters(embedding, layers, final_norm, head, store.nbytes)
