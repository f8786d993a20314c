"""The tensors of the KV pool, and the slots for states beside them. Who holds which is the engine's business."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.paged import BLOCK, DTYPES, head_bytes, layer_caches
from llamita.model.config import Config
from llamita.model.families import family_of
from llamita.model.families.network import Cache

LEAST_SLOTS = 2  # a sequence's own, and the snapshot that it starts from
SMALL_STATE = 2  # in blocks. The pool has a slot for each block, if a state is no larger


class PoolSize(NamedTuple):
    blocks: int
    slots: int


def block_bytes(config: Config, format: str) -> int:
    # With attention both ways, no step reads another's KV, so all layers use the same memory.
    layers = config.layers - len(config.recurrent_layers) if config.causal else 1
    return BLOCK * layers * config.kv_heads * head_bytes(format, config.head_dim)


def slot_bytes(config: Config) -> int:
    return 4 * len(config.recurrent_layers) * family_of(config).state_floats(config)


def pool_size(
    config: Config, device: Device, format: str, megabytes: float, slots: int | None = None
) -> PoolSize:
    """Large states get half of the memory. A stated number of slots comes on top of it."""
    budget, block = megabytes * 2**20, block_bytes(config, format)
    slot = slot_bytes(config) if slots is None else 0
    if not (least := block + LEAST_SLOTS * slot) <= budget <= device.memory_bytes:
        smallest = f"one block{' and two states' * bool(slot)} of this model"
        raise LlamitaError(
            f"`kv_cache_mb` is {megabytes:g}: use from {math.ceil(least / 2**20 * 100) / 100:g}, which is "
            f"{smallest}, to {device.memory_bytes >> 20}, which is the device's memory"
        )
    if slot:
        share = slot + block if slot <= SMALL_STATE * block else 2 * slot
        slots = max(int(budget) // share, LEAST_SLOTS)
    slots = (slots or 0) if config.recurrent_layers else 0
    return PoolSize((int(budget) - slots * slot) // block, slots)


class KVPool:
    def __init__(
        self,
        config: Config,
        device: Device,
        format: str,
        megabytes: float,
        key_transform: Tensor | None = None,
        slots: int | None = None,
    ) -> None:
        self.format = format
        self.block_bytes, self.slot_bytes = block_bytes(config, format), slot_bytes(config)
        self.blocks, self.slots = pool_size(config, device, format, megabytes, slots)
        memory = device.reserve(self.blocks * self.block_bytes).view(DTYPES[format])
        recurrent, kv_heads, head_dim = config.recurrent_layers, config.kv_heads, config.head_dim
        layers, transforms = config.layers - len(recurrent), [key_transform]
        if not config.causal:  # each layer has a view of the same blocks
            transforms = [None] * layers if key_transform is None else [*key_transform.split(1)]
            layers = 1
        self.layers = [  # those that have attention
            cache
            for each in transforms
            for cache in layer_caches(memory, layers, kv_heads, head_dim, device.kind, each)
        ]
        self.caches: list[Cache] = list(self.layers)  # of all layers
        if recurrent:
            state_floats = family_of(config).state_floats(config)
            states = device.zeros(torch.float32, self.slots, len(recurrent), state_floats)
            for index, state in zip(recurrent, states.unbind(1), strict=True):
                self.caches.insert(index, state)

    @property
    def has_small_states(self) -> bool:
        return self.slot_bytes <= SMALL_STATE * self.block_bytes
