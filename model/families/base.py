"""The tensors that a family needs from a checkpoint, and how they are joined."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from llamita.model.config import Config

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"  # as transformers names them


class MatrixSpec(NamedTuple):
    """A packed matrix: the weights of some of a checkpoint's modules, stacked."""

    modules: dict[str, int]  # the outputs of each
    inputs: int
    bias: bool = False
    gated: bool = False  # its first half is a gate for its second
    scale: float = 1.0
    # For a module whose outputs go to two matrices in alternating runs: a run's length, and 0 or 1.
    halved: Mapping[str, tuple[int, int]] = {}

    @property
    def outputs(self) -> int:
        return sum(size // (2 if name in self.halved else 1) for name, size in self.modules.items())

    def share_of(self, module: str, by_output: Tensor) -> Tensor:
        if module not in self.halved:
            return by_output
        run, which = self.halved[module]
        return torch.unflatten(by_output, 0, (-1, 2, run))[:, which].flatten(0, 1)


class VectorSpec(NamedTuple):
    """A packed vector: some of a checkpoint's tensors, joined."""

    tensors: dict[str, int]  # the length of each
    scale: float = 1.0
    shift: float = 0.0  # added first


class TableSpec(NamedTuple):
    """A module's weight, small enough to keep among the vectors, in float32."""

    module: str
    rows: int
    width: int


class FilterSpec(NamedTuple):
    """The weight of a depthwise convolution, kept among the vectors as [taps, channels]."""

    module: str
    channels: int
    taps: int


Vectors = dict[str, VectorSpec | TableSpec | FilterSpec]


def dense_vectors(config: Config) -> Vectors:
    """Of the layers that follow pooling."""
    specs: Vectors = {}
    if pooling := config.pooling:
        width = len(pooling.modes) * config.hidden
        for index, (outputs, bias, _, normed) in enumerate(pooling.dense):
            specs[f"dense{index}"], width = TableSpec(f"dense.{index}", outputs, width), outputs
            if bias:
                specs[f"dense{index}_bias"] = VectorSpec({f"dense.{index}.bias": outputs})
            if normed:
                specs |= norm_vectors(
                    f"dense{index}_norm", f"dense.{index}.norm", outputs, config.norm_bias
                )
    return specs


def norm_vectors(name: str, module: str, width: int, bias: bool) -> Vectors:
    """Of a layer norm. Without a bias of its own, it gets one of zeros."""
    gain = VectorSpec({f"{module}.weight": width})
    added = VectorSpec({f"{module}.bias": width}) if bias else gain._replace(scale=0)
    return {name: gain, f"{name}_bias": added}
