"""A model's shape, and how it differs from a plain Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

Task = Literal["generate", "embed", "rerank"]


class Dense(NamedTuple):
    outputs: int
    bias: bool
    activation: str


@dataclass(frozen=True)
class Pooling:
    """How an embedder or a reranker makes one vector of a text."""

    task: Task
    modes: tuple[str, ...]  # their results are joined
    dense: tuple[Dense, ...]
    dimensions: int
    normalized: bool = False
    prompt: str = ""  # before every text
    lowercase: bool = False


@dataclass(frozen=True)
class Config:
    """Packed models store it, so a new field needs a default."""

    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context: int
    tied: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    norm_epsilon: float = 1e-5
    rope_theta: float = 10000.0
    rope_type: str = "default"
    rope_scaling: dict[str, float] = field(default_factory=dict)
    # The outputs and inputs under one scale, in an FP8 checkpoint with blocks.
    fp8_block: tuple[int, int] = (
        128,
        128,
    )
    architecture: str = "LlamaForCausalLM"
    qkv_bias: bool = False  # `attention_bias` is on the attention's output too
    head_norms: bool = False  # on each head of the queries and keys
    unrotated_layers: tuple[int, ...] = ()
    rope_divisors: tuple[float, ...] = ()  # one for each frequency
    # `max_context` is cut to a sliding window, within which attention is plain.
    windowed: bool = False
    embedding_scale: float = 1.0
    score_scale: float = 1.0  # beside the usual 1 / sqrt(head_dim)
    logit_scale: float = 1.0
    pooling: Pooling | None = None  # in place of a head
    causal: bool = True
    positions: int = 0  # rows in a table of learned positions
    first_position: int = 0
    token_types: int = 0

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        fields = _with_tuples(stored)
        if pooling := fields.get("pooling"):
            dense = [Dense(*each) for each in pooling["dense"]]
            fields["pooling"] = Pooling(**_with_tuples(pooling | {"dense": dense}))
        return cls(**fields)


def _with_tuples(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(each) if type(each) is list else each for name, each in stored.items()}
