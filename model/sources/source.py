"""What a source of weights is: a config, and float tensors under the names that transformers gives them."""

from typing import NamedTuple, Protocol

from torch import Tensor

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class Matrix(NamedTuple):
    values: Tensor
    fp8_scale: Tensor | None = None  # for each row, if `values` is E4M3 codes times it


class Quantization(NamedTuple):
    """How a file holds its weights."""

    bits: float  # for each weight of the layers, scales included
    nbytes: int


class Source(Protocol):
    config: Config

    def vector(self, name: str, length: int) -> Tensor: ...

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix: ...


def tensor_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Of every tensor that a model has, with its head even if that is tied."""
    hidden, intermediate = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    qkv_bias = config.attention_bias or config.qkv_bias
    layer: dict[str, tuple[int, ...]] = {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    layer |= {f"self_attn.{name}_norm.weight": (config.head_dim,) for name in "qk" if config.head_norms}
    for module, outputs, inputs, has_bias in (
        *((f"self_attn.{name}", queries if name == "q" else keys, hidden, qkv_bias) for name in "qkv"),
        ("self_attn.o", hidden, queries, config.attention_bias),
        *((f"mlp.{name}", intermediate, hidden, config.mlp_bias) for name in ("gate", "up")),
        ("mlp.down", hidden, intermediate, config.mlp_bias),
    ):
        layer[f"{module}_proj.weight"] = (outputs, inputs)
        layer |= {f"{module}_proj.bias": (outputs,)} if has_bias else {}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(config.layers) for name, shape in layer.items()}
    shapes |= {f"{module}.weight": (config.vocab, hidden) for module in (EMBEDDING, HEAD)}
    return shapes | {"model.norm.weight": (hidden,)}


def finite(name: str, values: Tensor) -> Tensor:
    if not (values.amax().isfinite() and values.amin().isfinite()):
        raise LlamitaError(f"the model is corrupt: {name} holds NaN or infinity")
    return values
