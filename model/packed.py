"""A packed model: the weights as the kernels read them. Conversion makes one, and the runner loads nothing else."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from llamita.kernels.memory.weights import Layout, Weight
from llamita.kernels.ops import Norm
from llamita.model.config import Config


@dataclass(frozen=True)
class PackedModel:
    config: Config
    format: str
    layouts: frozenset[Layout]
    # "head", "embedding" unless it is tied, and those of the layers, such as "0.qkv".
    weights: dict[str, Weight]
    vectors: dict[str, Tensor]  # "final_norm", and those of the layers

    @cached_property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.weights.values()) + sum(
            each.nbytes for each in self.vectors.values()
        )

    @property
    def embedding(self) -> Weight:
        return self.weights["head" if self.config.tied else "embedding"]

    def norm(self, name: str) -> Norm:
        return Norm(self.vectors[name], self.config.norm_epsilon)
