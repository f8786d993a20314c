"""A packed model: the weights as the kernels read them. Conversion makes one, and the runner loads nothing else."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from llamita.kernels.layouts.rough_head import RoughHead
from llamita.kernels.layouts.weights import Layout, Weight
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
    # The rest comes from calibration. A model that had none goes without.
    rough_head: RoughHead | None = None
    key_transform: Tensor | None = None  # of the int8 KV: see `layer_caches`
    kv_format: str = "bf16"  # the smallest that suits its keys

    @cached_property
    def nbytes(self) -> int:
        parts = *self.weights.values(), *self.vectors.values(), self.rough_head, self.key_transform
        return sum(each.nbytes for each in parts if each is not None)

    @property
    def embedding(self) -> Weight:
        return self.weights["head" if self.config.tied else "embedding"]

    def norm(self, name: str) -> Norm:
        return Norm(self.vectors[name], self.config.norm_epsilon)
