"""A packed model: the weights as the kernels read them. Conversion makes one, and the runner loads nothing else."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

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
        return Layer(attention_norm, qkv, output, mlp_norm, gate_up, down)


def matrix_names(config: Config) -> list[str]:
    """In the order that a step reads them."""
    layers = [f"{index}.{role}" for index in range(config.layers) for role in MATRICES]
    return [*([] if config.tied else ["embedding"]), *layers, "head"]


def vector_names(config: Config) -> list[str]:
    return [*(f"{index}.{role}" for index in range(config.layers) for role in NORMS), "final_norm"]
