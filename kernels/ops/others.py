"""The ops that only encoders, adapters and other families use."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from llamita.kernels.batch import Batch, Field
from llamita.kernels.layouts.factors import Factors
from llamita.kernels.ops.llama import Gated, Norm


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


OtherOp = AddRows | LayerNorm | LowRank | Gate | AddNorm | SigmoidGate | Conv | DeltaRule
