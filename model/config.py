"""A model's shape, and how it differs from a plain Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

Task = Literal["generate", "embed", "rerank", "classify"]


class Dense(NamedTuple):
    outputs: int
    bias: bool
    activation: str
    normed: bool = False  # by a layer norm, after its activation


@dataclass(frozen=True)
class Pooling:
    """How an encoder makes one vector of a text. A classifier's is its logits."""

    task: Task
    modes: tuple[str, ...]  # their results are joined
    dense: tuple[Dense, ...]
    dimensions: int
    normalized: bool = False
    prompt: str = ""  # before every text, unless a request asks for another
    lowercase: bool = False
    prompts: dict[str, str] = field(default_factory=dict)  # by name
    include_prompt: bool = True  # among the tokens that are pooled
    message_format: str = ""  # "flat" or "structured", if texts go through the chat template
    labels: tuple[str, ...] = ()  # a classifier's, or a reranker's one
    # What makes probabilities of the logits. A regression has none.
    link: Literal["softmax", "sigmoid", "none"] = "none"


class DeltaNetConfig(NamedTuple):
    """The heads of a gated DeltaNet."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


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
    fp8_block: tuple[int, int] = (128, 128)
    architecture: str = "LlamaForCausalLM"
    qkv_bias: bool = False  # `attention_bias` is on the attention's output too
    head_norms: bool = False  # on each head of the queries and keys
    unrotated_layers: tuple[int, ...] = ()
    rope_divisors: tuple[float, ...] = ()  # one for each frequency
    rotary_dim: int = 0  # if RoPE turns only the start of a head
    sliding_layers: tuple[int, ...] = ()
    window: int = 0  # theirs: a token sees those that are fewer positions away
    sliding_rope_theta: float = 0.0  # if they have a RoPE of their own, which is not scaled
    recurrent_layers: tuple[int, ...] = ()  # they have a state in place of attention
    conv_taps: int = 0
    conv_bias: bool = False
    delta: DeltaNetConfig | None = None
    embedding_scale: float = 1.0
    score_scale: float = 1.0  # beside the usual 1 / sqrt(head_dim)
    logit_scale: float = 1.0
    pooling: Pooling | None = None  # in place of a head
    causal: bool = True
    positions: int = 0  # rows in a table of learned positions
    first_position: int = 0
    token_types: int = 0
    norm_bias: bool = False  # in ModernBERT's layer norms

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    def window_of(self, layer: int) -> int:
        return self.window if layer in self.sliding_layers else 0

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        fields = _with_tuples(stored)
        fields.pop("windowed", None)  # in packed folders 1 and 2, whose context ends at the window
        if delta := fields.get("delta"):
            fields["delta"] = DeltaNetConfig(*delta)
        if pooling := fields.get("pooling"):
            dense = [Dense(*each) for each in pooling["dense"]]
            fields["pooling"] = Pooling(**_with_tuples(pooling | {"dense": dense}))
        return cls(**fields)


def _with_tuples(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(each) if type(each) is list else each for name, each in stored.items()}
