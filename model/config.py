"""A model's shape, and how it differs from a plain Llama."""

from dataclasses import dataclass, field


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
