"""The paged KV layout that every attention backend shares."""

from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 32  # tokens in a KV block


def padded_head_dim(head_dim: int) -> int:
    return head_dim + -head_dim % 32


@dataclass(frozen=True, eq=False)
class LayerCache:
    """One layer's view of the pool. Only the block and head dimensions are strided.

    `pack` neighbours along the summed dimension lie together: 2 on a CPU, whose bf16 dot product takes pairs, and 1
    on a GPU. D is the padded head dimension; its padding stays zero. Slots past a context may hold anything.
    """

    keys: Tensor  # [blocks, kv_heads, D / pack, BLOCK, pack]
    values: Tensor  # [blocks, kv_heads, BLOCK / pack, D, pack]
    head_dim: int

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def pack(self) -> int:
        return self.keys.shape[-1]

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Stores [tokens, kv_heads, head_dim] at `slots`, each a block times BLOCK plus an offset."""
        block, offset, pack = slots // BLOCK, slots % BLOCK, self.pack
        self.keys[block, :, : self.head_dim // pack, offset] = keys.unflatten(2, (-1, pack)).to(self.keys.dtype)
        self.values[block, :, offset // pack, : self.head_dim, offset % pack] = values.to(self.values.dtype)

    def read(self, blocks: Tensor, length: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """One sequence's keys and values, each [kv_heads, length, head_dim]."""
        shape = (self.kv_heads, len(blocks) * BLOCK, self.values.shape[3])
        keys, values = (torch.empty(shape, dtype=dtype, device=blocks.device) for _ in range(2))
        for dense, paged, order in ((keys, self.keys, (1, 0, 3, 2, 4)), (values, self.values, (1, 0, 2, 4, 3))):
            source = paged[blocks].permute(order)
            dense.view(source.shape).copy_(source)
            del source
        return keys[:, :length, : self.head_dim], values[:, :length, : self.head_dim]


def layer_caches(memory: Tensor, layers: int, kv_heads: int, head_dim: int, pack: int) -> list[LayerCache]:
    """Views of flat `memory`. A block's layers lie together, so a pool in light use touches few pages."""
    width = padded_head_dim(head_dim)
    pool = memory.view(-1, layers, kv_heads, 2, BLOCK * width)
    keys = pool[:, :, :, 0].unflatten(-1, (width // pack, BLOCK, pack))
    values = pool[:, :, :, 1].unflatten(-1, (BLOCK // pack, width, pack))
    return [LayerCache(keys[:, layer], values[:, layer], head_dim) for layer in range(layers)]
