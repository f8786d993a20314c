"""The tensors of the KV pool. Which block belongs to whom is the engine's business."""

import math

from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.errors import LlamitaError
from llamita.kernels.memory.paged import BLOCK, DTYPES, head_bytes, layer_caches
from llamita.model.config import Config
from llamita.model.families import family_of


def block_bytes(config: Config, format: str) -> int:
    layers, kv_heads, head_dim = family_of(config).cache_shape(config)
    return BLOCK * layers * kv_heads * head_bytes(format, head_dim)


def count_blocks(config: Config, device: Device, format: str, megabytes: float) -> int:
    size = block_bytes(config, format)
    if not size <= megabytes * 2**20 <= device.memory_bytes:
        raise LlamitaError(
            f"`kv_cache_mb` is {megabytes:g}: use from {math.ceil(size / 2**20 * 100) / 100:g}, which is one block "
            f"of this model, to {device.memory_bytes >> 20}, which is the device's memory"
        )
    return int(megabytes * 2**20) // size


class KVPool:
    def __init__(
        self,
        config: Config,
        device: Device,
        format: str,
        megabytes: float,
        key_transform: Tensor | None = None,
    ) -> None:
        self.format = format
        self.block_bytes = block_bytes(config, format)
        self.blocks = count_blocks(config, device, format, megabytes)
        memory = device.reserve(self.blocks * self.block_bytes).view(DTYPES[format])
        shape = family_of(config).cache_shape(config)
        transforms = [key_transform]
        if not config.causal:  # each layer has a view of the same blocks
            transforms = (
                [None] * config.layers if key_transform is None else [*key_transform.split(1)]
            )
        self.layers = [
            cache
            for each in transforms
            for cache in layer_caches(memory, *shape, device.kind, each)
        ]
