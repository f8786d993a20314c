"""An adapter with seeded factors on every matrix of every layer."""

from zlib import crc32

import torch
from torch import Tensor

from llamita.model.config import Config
from llamita.model.families import family_of


class RandomLora:
    def __init__(self, config: Config, rank: int) -> None:
        self.rank = rank
        self.modules = {
            module: (outputs, spec.inputs)
            for name, spec in family_of(config).matrices(config).items()
            if "." in name
            for module, outputs in spec.modules.items()
        }

    def factors(self, module: str) -> tuple[Tensor, Tensor, float]:
        (outputs, inputs), rank = self.modules[module], self.rank
        seeded = torch.Generator().manual_seed(crc32(module.encode()) + rank)
        down = torch.randn(rank, inputs, generator=seeded) / inputs**0.5
        return down, torch.randn(outputs, rank, generator=seeded) / rank**0.5, 0.5
