"""What all families are made of: the specs of their tensors, and their buffers."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from llamita.kernels.batch import Batch, Field
from llamita.kernels.device import Device
from llamita.kernels.dispatch.buckets import StepShape
from llamita.kernels.layouts.paged import LayerCache
from llamita.kernels.ops import Gated, Linear
from llamita.model.config import Config
from llamita.model.families.rope import rotation_tables
from llamita.model.packed import PackedModel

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


# What a layer keeps between steps: its KV, or its states as [slots, state_floats].
Cache = LayerCache | Tensor


def buffer(device: Device, dtype: torch.dtype, *shape: int) -> Tensor:
    return device.reserve(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


def first_rows(buffer: Tensor, rows: int, width: int) -> Tensor:
    """Contiguous, in a buffer whose own rows may be wider."""
    return buffer.view(-1)[: min(rows, len(buffer)) * width].view(-1, width)


class Network:
    """A model with the buffers that every layer of every step works in. A smaller step uses their first rows."""

    def __init__(
        self, model: PackedModel, batch: Batch, device: Device, dtype: torch.dtype, most: StepShape
    ) -> None:
        self.model, self.config, self.batch = model, model.config, batch
        self._device, self._dtype, self._most = device, dtype, most
        self.row_bytes = self.logit_row_bytes = 0
        self.residual = self.per_row(self.config.hidden, dtype=torch.float32)
        self.last_residual = self.per_logit_row(self.config.hidden, torch.float32)
        self.rotations = rotation_tables(self.config, most.context, self.residual.device.type)
        self.allocate(self.config)

    def allocate(self, config: Config) -> None:
        """A family's own buffers."""

    def per_row(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        made = buffer(self._device, dtype or self._dtype, self._most.rows, *shape)
        self.row_bytes += made[0].nbytes
        return made

    def per_logit_row(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        made = buffer(self._device, dtype or self._dtype, self._most.logit_rows, width)
        self.logit_row_bytes += made[0].nbytes
        return made

    def linear(
        self,
        index: int,
        role: str,
        x: Tensor,
        out: Tensor,
        live: Field,
        norm: str | None = None,
        epilogue: Literal["store", "add", "gelu"] | Gated = "store",
    ) -> Linear:
        """With a layer's matrix, after any of its norms."""
        before = self.model.norm(f"{index}.{norm}") if norm else None
        return Linear(role, x, self.model.weights[f"{index}.{role}"], out, live, before, epilogue)
