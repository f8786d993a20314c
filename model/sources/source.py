"""What a source of weights is: a config, and float tensors under the names that transformers gives them."""

from typing import NamedTuple, Protocol

from torch import Tensor

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config
from llamita.model.families import family_of
from llamita.model.families.base import HEAD, FilterSpec, TableSpec


class Matrix(NamedTuple):
    values: Tensor
    bias: Tensor | None = None  # only a fused one has it
    fp8_scale: Tensor | None = None  # for each row, if `values` is E4M3 codes times it


class Quantization(NamedTuple):
    """How a file holds its weights."""

    bits: float  # for each weight of the layers, scales included
    nbytes: int


class Source(Protocol):
    config: Config

    def vector(self, name: str, *shape: int) -> Tensor: ...

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix: ...


def in_text_model(name: str) -> str:
    """A checkpoint that also holds a model for images nests the one for text."""
    return name.replace("model.language_model.", "model.", 1)


def tensor_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Of every tensor that a model has, with its head even if that is tied."""
    family = family_of(config)
    shapes: dict[str, tuple[int, ...]] = {}
    for matrix in family.matrices(config).values():
        for module, outputs in matrix.modules.items():
            shapes[f"{module}.weight"] = (outputs, matrix.inputs)
            if matrix.bias:
                shapes[f"{module}.bias"] = (outputs,)
    for vector in family.vectors(config).values():
        if isinstance(vector, TableSpec):
            shapes[f"{vector.module}.weight"] = (vector.rows, vector.width)
        elif isinstance(vector, FilterSpec):
            shapes[f"{vector.module}.weight"] = (vector.channels, 1, vector.taps)
        else:
            shapes |= {name: (length,) for name, length in vector.tensors.items()}
    return shapes | {f"{HEAD}.weight": (config.vocab, config.hidden)}


def finite(name: str, values: Tensor) -> Tensor:
    # A sum is several times as quick, but may overflow.
    if not (values.sum().isfinite() or values.isfinite().all()):
        raise LlamitaError(f"the model is corrupt: {name} holds NaN or infinity")
    return values
