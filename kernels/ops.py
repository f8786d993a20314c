"""The ops that a model is written in, and what a backend must do with them.

Activations are [rows, width] and contiguous, unless an op says otherwise. They have as many rows as the plan's bucket;
only the first `live` rows hold a step's tokens, and the rest may hold or be given anything.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.memory.batch import Batch, Field
from llamita.kernels.memory.factors import Factors
from llamita.kernels.memory.paged import LayerCache
from llamita.kernels.memory.rough_head import RoughHead
from llamita.kernels.memory.sampling import TokenTables
from llamita.kernels.memory.weights import Layout, Weight
from llamita.kernels.program import Launch as Launch
from llamita.kernels.program import Program

Gated = Literal["swiglu", "geglu"]
GATED = ("swiglu", "geglu")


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
    """y = rms_norm(x) @ weight.T + bias, then out = y, out += y, out = gelu(y), or out = f(y's gate) * y's up.

    For "swiglu", f is SiLU. For "geglu", it is GELU's approximation by tanh.
    """

    name: str
    x: Tensor
    weight: Weight
    out: Tensor
    live: Field
    norm: Norm | None = None
    epilogue: Literal["store", "add", "gelu"] | Gated = "store"
    # Of the head. If only a draw reads `out`, a backend may leave in it whatever its own Sample needs.
    rough: RoughHead | None = None
    only_drawn: bool = False


@dataclass(eq=False)
class RopeStore:
    """Rotates the queries in place, and stores the rotated keys and the values at batch.slots."""

    qkv: Tensor  # [rows, heads + 2 * kv_heads, head_dim]
    # float32 [positions, 2, R / 2]: cosines, then sines. It turns each head's first R dimensions.
    rotation: Tensor
    cache: LayerCache
    batch: Batch
    # Applied to each head first. Its gain is [2 * head_dim]: queries', then keys'.
    norm: Norm | None = None


@dataclass(frozen=True)
class Mix:
    """How a step's rows divide, or in a bucket, the most of each part."""

    FEW_ROWS: ClassVar = 64  # a bucket of no more does not say

    stream_rows: int  # the first rows, as `Batch.stream_rows` counts them
    prompts: int  # the chunks after those


@dataclass(eq=False)
class Attention:
    """Attention of each sequence's rows, which are its last, over its blocks."""

    query: Tensor  # [rows, heads, head_dim], strided by row
    cache: LayerCache
    out: Tensor
    batch: Batch
    max_context: int  # the plan's bucket
    causal: bool = True  # otherwise each row sees its whole sequence
    window: int = 0  # if not 0, a row sees only tokens that are fewer positions away than this
    mix: Mix | None = None  # None allows any


@dataclass(eq=False)
class Gather:
    """out = x[batch.logit_index]"""

    x: Tensor
    out: Tensor
    batch: Batch


@dataclass(eq=False)
class ProcessLogits:
    """out = the logits after each row's repetition penalty, bias, other penalties and mask, by batch.processing."""

    logits: Tensor
    out: Tensor
    tables: TokenTables
    batch: Batch


@dataclass(eq=False)
class Sample:
    """batch.sampled = a token from each row of logits, by batch.sampling. Given a head, it may overwrite them.

    Temperature 0 or top-k 1 takes the first largest logit. Otherwise top-k, top-p and min-p each raise a threshold in
    turn, and ties are kept. The draw is by Gumbel-max: the kept token with the most weight for its `reference.noise`.
    The noise depends on the seed and the token's id alone, so a draft model mostly draws the same token.
    """

    logits: Tensor
    batch: Batch
    head: Linear | None = None  # these two made the logits
    process: ProcessLogits | None = None


@dataclass(eq=False)
class TopLogprobs:
    """For each row that is scored, batch.logprobs = its token's logprob, then pairs of a likely token and its own."""

    logits: Tensor
    batch: Batch


@dataclass(eq=False)
class AddRows:
    """out += table[index], in float32."""

    table: Tensor
    index: Field
    out: Tensor
    live: Field


@dataclass(eq=False)
class LayerNorm:
    """out = rms_norm(x - mean(x)) + bias, in float32."""

    x: Tensor
    norm: Norm
    bias: Tensor
    live: Field
    out: Tensor | None = None  # or else x itself


@dataclass(eq=False)
class LowRank:
    """Adds to each row of out what the parts of its adapter make of rms_norm(x)."""

    x: Tensor
    factors: Factors
    adapters: Field
    out: Tensor
    live: Field
    norm: Norm | None = None


@dataclass(eq=False)
class Gate:
    """A gated epilogue, for a product that was stored whole."""

    x: Tensor
    out: Tensor
    live: Field
    epilogue: Gated = "swiglu"


@dataclass(eq=False)
class AddNorm:
    """out += rms_norm(x), in float32."""

    x: Tensor
    norm: Norm
    out: Tensor
    live: Field


@dataclass(eq=False)
class SigmoidGate:
    """out *= sigmoid(gates)"""

    gates: Tensor
    out: Tensor
    live: Field


@dataclass(eq=False)
class Conv:
    """A causal filter on each channel: out = silu(conv(x)), or if gated, C * conv(B * u), where x is B, C and u.

    Like DeltaRule, it starts from each sequence's slot in batch.state_sources, and saves to batch.state_saves.
    """

    MOST_TAPS: ClassVar = 8

    x: Tensor  # strided by row
    filter: Tensor  # float32 [taps, channels]. The last tap is on the row itself
    bias: Tensor | None
    state: (
        Tensor  # float32 [slots, taps - 1, channels], strided by slot: the filter's latest inputs
    )
    out: Tensor
    batch: Batch
    gated: bool = False


@dataclass(eq=False)
class DeltaRule:
    """Gated DeltaNet's recurrence. Neighbouring value heads share a query and a key, which are scaled to unit length.

    Each token and head does, in float32:

        S *= exp(-exp(A) * softplus(a + bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        out = rms_norm(q @ S / sqrt(key_dim)) * silu(z)
    """

    STRIP: ClassVar = 32  # columns of S that lie together. The last strip is padded

    qkv: Tensor  # all queries, all keys, then all values
    gates: Tensor  # strided by row: all heads' z, then their b, then their a
    rates: Tensor  # float32: all heads' A, then their bias
    norm: Norm
    state: Tensor  # float32 [slots, heads, strips, key_dim, STRIP], strided by slot
    out: Tensor
    batch: Batch

    @property
    def heads(self) -> int:
        return self.state.shape[1]

    @property
    def key_dim(self) -> int:
        return self.state.shape[3]

    @property
    def value_dim(self) -> int:
        return len(self.norm.gain)

    @property
    def key_heads(self) -> int:
        return (self.qkv.shape[1] - self.out.shape[1]) // (2 * self.key_dim)


LlamaOp = Embed | Linear | RopeStore | Attention | Gather | ProcessLogits | Sample | TopLogprobs
# The rest are for encoders, adapters and other families.
Op = LlamaOp | AddRows | LayerNorm | LowRank | Gate | AddNorm | SigmoidGate | Conv | DeltaRule


class Backend(ABC):
    """An attention backend binds Attention. A linear backend binds every other op."""

    kv_formats: tuple[str, ...] = ("bf16",)
    # Whether its launches read nothing on the host, so a CUDA graph can replay them.
    capturable = False
    computes_dead_rows = False  # if so, its buckets of rows are finer
    processes_logits = False  # if not, ProcessLogits and TopLogprobs go to `reference`

    def __init__(self, device: Device) -> None:
        self.device = device

    @abstractmethod
    def bind(self, op: Op, config: str | None = None) -> Launch:
        """Does all the choosing and checking, so that the launch only computes."""

    def compile(self, ops: Sequence[Op], configs: Sequence[str | None] = ()) -> Program:
        """One program for neighbouring ops, which it may fuse. It leaves all that later ops read."""
        launches = [self.bind(op, config) for op, config in zip_longest(ops, configs)]
        return Program(launches, self.capturable)

    def declines(self, op: Op) -> str | None:
        """What it is about this op that makes it leave it to `triton`, if anything."""
        return None

    def copy_weights(self, ops: Sequence[Op]) -> int:
        """Makes any copies of their weights that it needs for itself, and returns their bytes."""
        return 0

    def layout(self, format: str) -> Layout | None:
        """The layout in which it reads such weights, or None if `Weight.dense` is enough."""
        return None

    def unavailable(self, format: str) -> str | None:
        """Why it cannot run on this device with these weights, or None if it can."""
        return None

    def configs(self, op: Op) -> Sequence[str]:
        """The tile configs that `llamita tune` may try. On a CPU they all give the same bits."""
        return ()
