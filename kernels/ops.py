"""The ops that a model is written in, and what a backend must do with them.

Activations are [rows, width] and contiguous, unless an op says otherwise. They have as many rows as the plan's bucket;
only the first `live` rows hold a step's tokens, and the rest may hold or be given anything.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.memory.batch import Batch, Field
from llamita.kernels.memory.paged import LayerCache
from llamita.kernels.memory.weights import Layout, Weight


class Norm(NamedTuple):
    gain: Tensor  # float32
    epsilon: float


@dataclass(eq=False)
class Embed:
    """out = table[batch.tokens]"""

    table: Weight
    out: Tensor
    batch: Batch


@dataclass(eq=False)
class Linear:
    """y = rms_norm(x) @ weight.T + bias, then out = y, or out += y, or out = silu(y's gate) * y's up."""

    name: str
    x: Tensor
    weight: Weight
    out: Tensor
    live: Field
    norm: Norm | None = None
    epilogue: Literal["store", "add", "swiglu"] = "store"


@dataclass(eq=False)
class RopeStore:
    """Rotates the queries in place, and stores the rotated keys and the values at batch.slots."""

    qkv: Tensor  # [rows, heads + 2 * kv_heads, head_dim]
    rotation: Tensor  # float32 [positions, 2, head_dim / 2]: cosines, then sines
    cache: LayerCache
    batch: Batch


@dataclass(eq=False)
class NormedRopeStore:
    """RopeStore, after an RMS norm of each query head and each key head.

    It is a type of its own, so that a backend that does not know it refuses it, and cannot leave the norms out.
    """

    rope: RopeStore
    norm: Norm  # its gain is [2 * head_dim]: for queries, then for keys


@dataclass(eq=False)
class Attention:
    """Causal attention of each sequence's rows, which are its last, over its blocks."""

    query: Tensor  # [rows, heads, head_dim], strided by row
    cache: LayerCache
    out: Tensor
    batch: Batch
    max_context: int  # the plan's bucket


@dataclass(eq=False)
class Gather:
    """out = x[batch.logit_index]"""

    x: Tensor
    out: Tensor
    batch: Batch


@dataclass(eq=False)
class Sample:
    """batch.sampled = a token from each row of logits, by batch.sampling. Leaves the logits as they are.

    Temperature 0 or top-k 1 takes the first largest logit. Otherwise top-k, top-p and min-p each raise a threshold in
    turn, ties are kept, and the uniform draw picks among the kept tokens in vocabulary order.

    If `keyed`, a backend should instead take the kept token with the most weight for its `reference.noise`. The odds
    are the same, but two models then mostly agree, so a draft stands. One that ignores this is still right.
    """

    logits: Tensor
    batch: Batch
    keyed: bool = False


Op = Embed | Linear | RopeStore | NormedRopeStore | Attention | Gather | Sample

Launch = Callable[[], int]  # returns the most bytes of temporaries that it held at once


class Backend(Protocol):
    """An attention backend binds Attention. A linear backend binds every other op.

    One that handles more than the bf16 KV lists what it does in an attribute `kv_formats`. One that sets
    `reads_rotated` gets that layout for the formats that have no other. One with a method
    `bind_both(op, following, config)` is offered each two neighbours, and returns a launch that does both, or None.
    """

    layout: Layout | None  # the weight layout that it reads, or None if `Weight.dense` is enough
    capturable: bool  # its launches read nothing on the host, so a CUDA graph can replay them

    def __init__(self, device: Device) -> None: ...

    def unavailable(self, format: str) -> str | None:
        """Why it cannot run on this device with these weights, or None if it can."""

    def configs(self, op: Op) -> Sequence[str]:
        """The names of the tile configs that `llamita tune` may try. On a CPU they all give the same bits."""

    def bind(self, op: Op, config: str | None = None) -> Launch:
        """Does all the choosing and checking, so that the launch only computes. None is the default config."""
