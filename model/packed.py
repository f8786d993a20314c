"""A packed model: the weights as the kernels read them. Conversion makes one, and the runner loads nothing else."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from llamita.kernels import formats
from llamita.kernels.memory.weights import Layout, Weight
from llamita.kernels.ops import Norm
from llamita.model.config import Config


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Weight
    output: Weight
    mlp_norm: Norm
    gate_up: Weight
    down: Weight
    head_norm: Norm | None


NORMS = ("attention_norm", "mlp_norm")
MATRICES = ("qkv", "output", "gate_up", "down")


@dataclass(frozen=True)
class PackedModel:
    config: Config
    format: str
    layouts: frozenset[Layout]
    weights: dict[str, Weight]  # "head", "embedding" unless it is tied, and those of the layers, such as "0.qkv"
    vectors: dict[str, Tensor]  # "final_norm", and those of the layers

    @cached_property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.weights.values()) + sum(each.nbytes for each in self.vectors.values())

    @property
    def embedding(self) -> Weight:
        return self.weights["head" if self.config.tied else "embedding"]

    def norm(self, name: str) -> Norm:
        return Norm(self.vectors[name], self.config.norm_epsilon)

    def layer(self, index: int) -> Layer:
        qkv, output, gate_up, down = (self.weights[f"{index}.{role}"] for role in MATRICES)
        attention_norm, mlp_norm = (self.norm(f"{index}.{role}") for role in NORMS)
        head_norm = self.norm(f"{index}.head_norm") if self.config.head_norms else None
        return Layer(attention_norm, qkv, output, mlp_norm, gate_up, down, head_norm)


def matrix_names(config: Config) -> list[str]:
    """In the order that a step reads them."""
    layers = [f"{index}.{role}" for index in range(config.layers) for role in MATRICES]
    return [*([] if config.tied else ["embedding"]), *layers, "head"]


def vector_names(config: Config) -> list[str]:
    roles = (*NORMS, "head_norm") if config.head_norms else NORMS
    return [*(f"{index}.{role}" for index in range(config.layers) for role in roles), "final_norm"]


def matrix_sizes(config: Config) -> dict[str, int]:
    """The number of weights in each role, over all layers."""
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    widths = (queries + 2 * keys, queries, 2 * config.intermediate, config.intermediate)
    sizes = {role: config.layers * config.hidden * width for role, width in zip(MATRICES, widths, strict=True)}
    return sizes | dict.fromkeys(["head"] if config.tied else ["embedding", "head"], config.vocab * config.hidden)


def least_bytes(config: Config, format: str) -> int:
    """Of one copy of the matrices, without their scales and padding."""

    def bits(role: str) -> int:
        levels = formats.get(formats.get(format).of(role)).levels
        return levels.bits if levels else 32 if format == "f32" else 16

    return sum(size * bits(role) for role, size in matrix_sizes(config).items()) // 8
