"""What the runner, the converter and the KV pool ask of a family."""

from collections.abc import Callable
from typing import NamedTuple

from llamita.model.config import Config
from llamita.model.families import llama_tensors
from llamita.model.families.base import MatrixSpec, Vectors
from llamita.model.families.llama import Llama


class Family(NamedTuple):
    network: type[Llama] = Llama
    matrices: Callable[[Config], dict[str, MatrixSpec]] = llama_tensors.matrices
    vectors: Callable[[Config], Vectors] = llama_tensors.vectors
    # Of one sequence, in each layer that has no attention.
    state_floats: Callable[[Config], int] = lambda config: 0
