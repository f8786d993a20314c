"""Seeded weights, for shapes that need no download."""

from zlib import crc32

import torch
from torch import Tensor

from llamita.model.config import Config, DeltaNetConfig
from llamita.model.families import gemma3, lfm2, qwen3_5
from llamita.model.sources.source import Matrix

SHAPES = {
    "smollm2-135m": Config(49152, 576, 1536, 30, 9, 3, 64, 8192, tied=True),
    "smollm2-360m": Config(49152, 960, 2560, 32, 15, 5, 64, 8192, tied=True),
    "tinyllama-1.1b": Config(32000, 2048, 5632, 22, 32, 4, 64, 2048),
    "llama-3.2-1b": Config(128256, 2048, 8192, 16, 32, 8, 64, 131072, tied=True),
    "qwen2.5-0.5b": Config(151936, 896, 4864, 24, 14, 2, 64, 32768, tied=True, qkv_bias=True),
    "qwen3-0.6b": Config(151936, 1024, 3072, 28, 16, 8, 128, 40960, tied=True, head_norms=True),
    "gemma-3-270m": Config(
        *(262144, 640, 2048, 18, 4, 1, 256, 32768),
        tied=True,
        architecture=gemma3.MODEL_TYPE.architecture,
        head_norms=True,
        sliding_layers=tuple(index for index in range(18) if index % 6 < 5),
        window=512,
    ),
    "lfm2-1.2b": Config(
        *(65536, 2048, 8192, 16, 32, 8, 64, 128000),
        tied=True,
        architecture=lfm2.MODEL_TYPE.architecture,
        head_norms=True,
        recurrent_layers=(0, 1, 3, 4, 6, 7, 9, 11, 13, 15),
        conv_taps=3,
    ),
    "qwen3.5-0.8b": Config(
        *(248320, 1024, 3584, 24, 8, 2, 256, 262144),
        tied=True,
        architecture=qwen3_5.MODEL_TYPE.architecture,
        head_norms=True,
        rotary_dim=64,
        recurrent_layers=tuple(index for index in range(24) if index % 4 < 3),
        conv_taps=4,
        delta=DeltaNetConfig(16, 16, 128, 128),
    ),
}


class RandomWeights:
    def __init__(self, config: Config) -> None:
        self.config = config

    def vector(self, name: str, *shape: int) -> Tensor:
        noise = torch.randn(shape, generator=_seeded(name)) * 0.1
        if len(shape) > 1 or name.endswith("A_log"):  # a filter, or a rate that forgets slowly
            return 5 * noise - 3 * (len(shape) == 1)
        return noise if name.endswith("bias") else noise + 1

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        bound = (3 / inputs) ** 0.5  # keeps activations near unit size
        return Matrix(
            torch.empty(outputs, inputs).uniform_(-bound, bound, generator=_seeded(module))
        )


def _seeded(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(crc32(name.encode()))
