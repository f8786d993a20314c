"""What a source of weights is: a config, and float tensors under the names that transformers gives them."""

from typing import NamedTuple, Protocol

from torch import Tensor

from llamita.model.config import Config


class Matrix(NamedTuple):
    values: Tensor
    fp8_scale: Tensor | None = None  # for each row, if `values` is E4M3 codes times it


class Source(Protocol):
    config: Config

    def vector(self, name: str, length: int) -> Tensor: ...

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix: ...
