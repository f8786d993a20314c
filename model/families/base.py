"""What a family's module gives to the runner, the converter and the KV pool."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from llamita.kernels.memory.batch import Batch
from llamita.kernels.memory.paged import LayerCache
from llamita.kernels.ops import Linear, Op
from llamita.model.capacity import StepShape
from llamita.model.config import Config
from llamita.model.packed import PackedModel

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"  # as transformers names them


class MatrixSpec(NamedTuple):
    """A packed matrix: the weights of some of a checkpoint's modules, stacked."""

    modules: dict[str, int]  # the outputs of each
    inputs: int
    bias: bool = False
    gated: bool = False  # its first half is a gate for its second
    scale: float = 1.0


class VectorSpec(NamedTuple):
    """A packed vector: some of a checkpoint's tensors, joined."""

    tensors: dict[str, int]  # the length of each
    scale: float = 1.0


class TableSpec(NamedTuple):
    """A module's weight, small enough to keep among the vectors, in float32."""

    module: str
    rows: int
    width: int


def dense_vectors(config: Config) -> dict[str, VectorSpec | TableSpec]:
    """Of the layers that follow pooling."""
    specs: dict[str, VectorSpec | TableSpec] = {}
    if pooling := config.pooling:
        width = len(pooling.modes) * config.hidden
        for index, (outputs, bias, _) in enumerate(pooling.dense):
            specs[f"dense{index}"], width = TableSpec(f"dense.{index}", outputs, width), outputs
            if bias:
                specs[f"dense{index}_bias"] = VectorSpec({f"dense.{index}.bias": outputs})
    return specs


class CacheShape(NamedTuple):
    layers: int  # those that have attention
    kv_heads: int
    head_dim: int


class Buffers(Protocol):
    """The activations of a step."""

    residual: Tensor
    row_bytes: int


class DecoderBuffers(Buffers, Protocol):
    logits: Tensor
    logit_row_bytes: int


class Family(Protocol):
    """llama.py says what each of these does."""

    @property
    def Activations(self) -> Callable[..., Buffers]: ...

    def embed(
        self, model: PackedModel, buffers: Any, batch: Batch, shape: StepShape
    ) -> list[Op]: ...

    def layer(
        self,
        model: PackedModel,
        index: int,
        buffers: Any,
        cache: LayerCache,
        batch: Batch,
        shape: StepShape,
    ) -> list[Op]: ...

    def cache_shape(self, config: Config) -> CacheShape: ...

    def matrices(self, config: Config) -> dict[str, MatrixSpec]: ...

    def vectors(self, config: Config) -> dict[str, VectorSpec | TableSpec]: ...


class Decoder(Family, Protocol):
    """A family that can generate text."""

    @property
    def Activations(self) -> Callable[..., DecoderBuffers]: ...

    def forward(
        self,
        model: PackedModel,
        buffers: Any,
        caches: list[LayerCache],
        batch: Batch,
        shape: StepShape,
    ) -> list[Op]: ...

    def head(self, model: PackedModel, buffers: Any, batch: Batch, rows: int) -> Linear: ...
