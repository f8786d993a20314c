"""The tensors of the KV pool. Which block belongs to whom is the engine's business."""

import math

import torch

from llamita.kernels.device import Device
from llamita.kernels.errors import LlamitaError
from llamita.kernels.memory.paged import BLOCK, layer_caches, padded_head_dim
from llamita.model.config import Config


class KVPool:
    def __init__(self, config: Config, device: Device, dtype: torch.dtype, megabytes: float) -> None:
        token_bytes = 2 * config.layers * config.kv_heads * padded_head_dim(config.head_dim) * dtype.itemsize
        self.block_bytes = BLOCK * token_bytes
        if not self.block_bytes <= megabytes * 2**20 <= device.memory_bytes:
            least = math.ceil(self.block_bytes / 2**20 * 100) / 100
            raise LlamitaError(
                f"LLAMITA_KV_CACHE_MB is {megabytes:g}: use from {least:g}, which is one block "
                f"of this model, to {device.memory_bytes >> 20}, which is the device's memory"
            )
        self.blocks = int(megabytes * 2**20) // self.block_bytes
        memory = device.reserve(self.blocks * self.block_bytes).view(dtype)
        pack = 2 if device.kind == "cpu" else 1
        self.layers = layer_caches(memory, config.layers, config.kv_heads, config.head_dim, pack)
