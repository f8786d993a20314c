"""A source's tensors, joined as llama.py multiplies them and named as a packed model names them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from llamita.kernels.memory.weights import interleave_gate_up
from llamita.model.config import Config
from llamita.model.packed import PackedModel
from llamita.model.sources.source import EMBEDDING, HEAD, Source

NORM_MODULES = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}


class FusedMatrix(NamedTuple):
    values: Tensor
    bias: Tensor | None = None
    fp8_scale: Tensor | None = None


class FloatModel(Protocol):
    config: Config

    def vector(self, name: str) -> Tensor: ...

    def matrix(self, name: str) -> FusedMatrix: ...


class Fused:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.config = source.config

    def vector(self, name: str) -> Tensor:
        config, read = self.config, self.source.vector
        index, _, role = name.rpartition(".")
        if role == "head_norm":
            attention = f"model.layers.{index}.self_attn"
            return torch.cat([read(f"{attention}.{part}_norm.weight", config.head_dim) for part in "qk"])
        if index:
            return read(f"model.layers.{index}.{NORM_MODULES[role]}.weight", config.hidden)
        in_head = config.embedding_scale if config.tied else 1  # a tied head is the scaled embedding
        return read("model.norm.weight", config.hidden) * (config.logit_scale / in_head)

    def matrix(self, name: str) -> FusedMatrix:
        config = self.config
        hidden, intermediate = config.hidden, config.intermediate
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        index, _, role = name.rpartition(".")
        attention, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
        match role:
            case "qkv":
                has_bias = config.attention_bias or config.qkv_bias
                return self._join(attention, hidden, has_bias, q=queries, k=keys, v=keys)
            case "output":
                return self._join(attention, queries, config.attention_bias, o=hidden)
            case "gate_up":
                return self._join(mlp, hidden, config.mlp_bias, interleave_gate_up, gate=intermediate, up=intermediate)
            case "down":
                return self._join(mlp, intermediate, config.mlp_bias, down=hidden)
        if role == "head" and not config.tied:
            return FusedMatrix(self.source.matrix(HEAD, config.vocab, hidden).values)
        table = self.source.matrix(EMBEDDING, config.vocab, hidden).values
        return FusedMatrix(table if config.embedding_scale == 1 else table.float() * config.embedding_scale)

    def _join(
        self,
        parent: str,
        inputs: int,
        has_bias: bool,
        join: Callable[[list[Tensor]], Tensor] = torch.cat,
        **outputs: int,
    ) -> FusedMatrix:
        modules = {f"{parent}.{name}_proj": size for name, size in outputs.items()}
        parts = [self.source.matrix(module, size, inputs) for module, size in modules.items()]
        biases = [self.source.vector(f"{module}.bias", size) for module, size in modules.items() if has_bias]
        scales = [part.fp8_scale for part in parts if part.fp8_scale is not None]
        fp8_scale = join(scales) if len(scales) == len(parts) else None
        return FusedMatrix(join([part.values for part in parts]), join(biases) if biases else None, fp8_scale)


class Unpacked:
    """A packed model's values, for a backend that needs them in another layout."""

    def __init__(self, model: PackedModel) -> None:
        self.model = model
        self.config = model.config

    def vector(self, name: str) -> Tensor:
        return self.model.vectors[name]

    def matrix(self, name: str) -> FusedMatrix:
        weight = self.model.weights[name]
        values = torch.empty(len(weight.scale), weight.inputs)
        for rows in weight.slices():
            values[rows] = weight.dense(rows)
        real = slice(weight.outputs)
        fp8_scale = weight.scale[real] if weight.format == "fp8" and weight.copies else None
        return FusedMatrix(values[real], None if weight.bias is None else weight.bias[real], fp8_scale)
