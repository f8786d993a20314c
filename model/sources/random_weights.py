"""Seeded weights, for shapes that need no download."""

from zlib import crc32

import torch
from torch import Tensor

from llamita.model.config import Config
from llamita.model.sources.source import Matrix

SHAPES = {
    "smollm2-135m": Config(49152, 576, 1536, 30, 9, 3, 64, 8192, tied=True),
    "smollm2-360m": Config(49152, 960, 2560, 32, 15, 5, 64, 8192, tied=True),
    "tinyllama-1.1b": Config(32000, 2048, 5632, 22, 32, 4, 64, 2048),
    "llama-3.2-1b": Config(128256, 2048, 8192, 16, 32, 8, 64, 131072, tied=True),
    "qwen2.5-0.5b": Config(151936, 896, 4864, 24, 14, 2, 64, 32768, tied=True, qkv_bias=True),
    "qwen3-0.6b": Config(151936, 1024, 3072, 28, 16, 8, 128, 40960, tied=True, head_norms=True),
}


class RandomWeights:
    def __init__(self, config: Config) -> None:
        self.config = config

    def vector(self, name: str, length: int) -> Tensor:
        noise = torch.randn(length, generator=_seeded(name)) * 0.1
        return noise if name.endswith("bias") else noise + 1

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        bound = (3 / inputs) ** 0.5  # keeps activations near unit size
        return Matrix(
            torch.empty(outputs, inputs).uniform_(-bound, bound, generator=_seeded(module))
        )


def _seeded(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(crc32(name.encode()))
