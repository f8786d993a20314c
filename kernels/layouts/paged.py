"""The paged KV layout that every attention backend shares."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.layouts.rotation import rotate

BLOCK = 32  # tokens in a KV block
DTYPES = {"bf16": torch.bfloat16, "int8": torch.int8, "f32": torch.float32}
# Of the int8 KV. The length is that of the codes of a key that AVX2 adds in 16 bits: see ops/quantize_head.h.
LARGEST_CODE, LONGEST_CODES = 120, 188


def padded_head_dim(head_dim: int) -> int:
    return head_dim + -head_dim % 32


def head_bytes(format: str, head_dim: int) -> int:
    """Of one token's key and value in one head."""
    return 2 * (padded_head_dim(head_dim) * DTYPES[format].itemsize + 4 * (format == "int8"))


@dataclass(frozen=True, eq=False)
class LayerCache:
    """One layer's view of the pool. One head of one block is contiguous.

    `pack` neighbours along the summed dimension lie together: on a CPU, the 2 in bf16 or the 4 in int8 that its dot
    products take, and on a GPU 1. There both views are transposed: in memory, keys lie as [token, dim] and values as
    [dim, token], which is how the tensor cores take them.

    D is the padded head dimension; its padding stays zero. Places past a context may
    hold anything.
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

    def write(self, kv_indices: Tensor, keys: Tensor, values: Tensor) -> None:
        """Stores [tokens, kv_heads, head_dim] at `kv_indices`, each a block times BLOCK plus an offset."""
        block, offset, pack = kv_indices // BLOCK, kv_indices % BLOCK, self.pack
        keys, values = keys.to(self.keys.dtype), values.to(self.values.dtype)
        self.keys[block, :, : self.head_dim // pack, offset] = keys.unflatten(2, (-1, pack))
        self.values[block, :, offset // pack, : self.head_dim, offset % pack] = values

    def read(self, blocks: Tensor, length: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """One sequence's keys and values, each [kv_heads, length, head_dim]."""

        def gather(paged: Tensor, *order: int) -> Tensor:
            source = paged[blocks].permute(order)
            dense = source.new_empty(source.shape, dtype=dtype).copy_(source)
            return dense.view(self.kv_heads, len(blocks) * BLOCK, -1)[:, :length, : self.head_dim]

        return gather(self.keys, 1, 0, 3, 2, 4), gather(self.values, 1, 0, 2, 4, 3)


@dataclass(frozen=True, eq=False)
class Int8Cache(LayerCache):
    """Each key and each value has a scale. A key's codes are those of rotate((key - centre) / balance).

    So queries are multiplied by the balance and rotated too. The centre adds the same to all of a query's scores.
    """

    scales: Tensor  # float32 [blocks, kv_heads, 2, BLOCK]: of the keys, then of the values
    centre: Tensor  # float32 [kv_heads, D]
    balance: Tensor

    def write(self, kv_indices: Tensor, keys: Tensor, values: Tensor) -> None:
        keys, values = (F.pad(each.float(), (0, -self.head_dim % 32)) for each in (keys, values))
        keys = rotate((keys - self.centre) / self.balance)
        both = torch.stack([keys, values], dim=2)
        scales = both.abs().amax(dim=3).clamp(min=1e-15) / LARGEST_CODE
        if self.pack == 4:  # a CPU's layout, whose kernels need short keys
            squares = keys.square().unflatten(2, (-1, 4, 2, 2)).sum(dim=(3, 5))
            scales[:, :, 0].clamp_(min=squares.amax(dim=(2, 3)).sqrt() / LONGEST_CODES)
        self.scales[kv_indices // BLOCK, :, :, kv_indices % BLOCK] = scales
        self._codes.write(kv_indices, *(both / scales[..., None]).round().nan_to_num(0).unbind(2))

    def read(self, blocks: Tensor, length: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The keys are left centred, which keeps their precision in any dtype."""
        keys, values = self._codes.read(blocks, length, torch.float32)
        key_scales, value_scales = (
            self.scales[blocks].permute(2, 1, 0, 3).flatten(2)[..., :length, None]
        )
        keys = rotate(keys.mul_(key_scales)).mul_(self.balance[:, None])
        values = values.mul_(value_scales)
        return keys[..., : self.head_dim].to(dtype), values[..., : self.head_dim].to(dtype)

    @property
    def _codes(self) -> LayerCache:
        return LayerCache(self.keys, self.values, padded_head_dim(self.head_dim))


def layer_caches(
    memory: Tensor,
    layers: int,
    kv_heads: int,
    head_dim: int,
    device: str,
    key_transform: Tensor | None = None,
) -> list[LayerCache]:
    """Views of flat `memory`, by its dtype. A block's layers lie together, so a pool in light use touches few pages.

    `key_transform` is [layers, 2, kv_heads, D]: the centres and balances of the int8 KV.
    """
    width, scaled = padded_head_dim(head_dim), memory.dtype == torch.int8
    size, pack = BLOCK * width, 1 if device != "cpu" else 4 if scaled else 2
    if key_transform is None:
        key_transform = torch.zeros(layers, 2, kv_heads, width, device=memory.device)
        key_transform[:, 1] = 1
    caches: list[LayerCache] = []
    by_layer = memory.view(-1, layers, kv_heads, 2 * size + scaled * 2 * BLOCK * 4).unbind(1)
    for heads, transform in zip(by_layer, key_transform, strict=True):
        keys = heads[..., :size].unflatten(-1, (width // pack, BLOCK, pack))
        values = heads[..., size : 2 * size].unflatten(-1, (BLOCK // pack, width, pack))
        if pack == 1:
            keys = heads[..., :size].unflatten(-1, (BLOCK, width, 1)).transpose(2, 3)
            values = heads[..., size : 2 * size].unflatten(-1, (width, BLOCK, 1)).transpose(2, 3)
        if scaled:
            scales = heads[..., 2 * size :].view(torch.float32).unflatten(-1, (2, BLOCK))
            caches.append(Int8Cache(keys, values, head_dim, scales, *transform))
        else:
            caches.append(LayerCache(keys, values, head_dim))
    return caches


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)
