"""The ops that Llama is written in.

Activations are [rows, width] and contiguous, unless an op says otherwise. They have as many rows as the plan's bucket;
only the first `live` rows hold a step's tokens, and the rest may hold or be given anything.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor

from llamita.kernels.batch import Batch, Field
from llamita.kernels.layouts.paged import LayerCache
from llamita.kernels.layouts.rough_head import RoughHead
from llamita.kernels.layouts.weights import Weight
from llamita.kernels.token_tables import TokenTables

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
    # Of the head. If only Sample reads `out`, a backend may leave in it whatever its own Sample needs.
    rough: RoughHead | None = None
    only_sampled: bool = False


@dataclass(eq=False)
class RopeStore:
    """Rotates the queries in place, and stores the rotated keys and the values at batch.kv_indices."""

    qkv: Tensor  # [rows, heads + 2 * kv_heads, head_dim]
    # float32 [positions, 2, R / 2]: cosines, then sines. It turns each head's first R dimensions.
    rotation: Tensor
    cache: LayerCache
    batch: Batch
    # Applied to each head first. Its gain is [2 * head_dim]: queries', then keys'.
    norm: Norm | None = None


@dataclass(frozen=True)
class Mix:
    """How many of a step's rows decode and how many prompts follow. In a bucket, the most of each."""

    FEW_ROWS: ClassVar = 64  # a bucket of so few rows has no Mix, and takes any

    short_rows: int  # as in Batch
    prompts: int  # the segments after those


class StepShape(NamedTuple):
    rows: int  # one for each token
    logit_rows: int
    context: int  # of the longest sequence
    needs_gather: bool = True  # false only if every row needs logits
    mix: Mix | None = None
    only_sampled: bool = False  # whether nothing but Sample reads its logits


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
    turn, and ties are kept. It samples by Gumbel-max: the kept token with the most weight for its `reference.noise`.
    The noise depends on the seed and the token's id alone, so a draft model mostly samples the same token.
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


LlamaOp = Embed | Linear | RopeStore | Attention | Gather | ProcessLogits | Sample | TopLogprobs
