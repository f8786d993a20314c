# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The paged KV layout as kernels address it, and the kernel that rotates and stores into it."""

import triton
import triton.language as tl
from torch import Tensor

from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.memory import paged
from llamita.kernels.ops import Norm, RopeStore

BLOCK = tl.constexpr(paged.BLOCK)
ROWS = tl.constexpr(16)


def cache_arguments(cache: paged.LayerCache) -> tuple[Tensor, Tensor, int, int, int, int]:
    """Keys, values, the strides of a block and of a head, HEAD_DIM and PACK."""
    return cache.keys, cache.values, cache.keys.stride(0), cache.keys.stride(1), cache.head_dim, cache.pack


@triton.jit
def key_offset(token, dim, PACK: tl.constexpr):
    """Within one head of one block."""
    return (dim // PACK * BLOCK + token) * PACK + dim % PACK


@triton.jit
def value_offset(token, dim, HEAD_DIM: tl.constexpr, PACK: tl.constexpr):
    return (token // PACK * ((HEAD_DIM + 31) // 32 * 32) + dim) * PACK + token % PACK


def rope_store(op: RopeStore, norm: Norm | None = None) -> Kernel:
    rows, all_heads, head_dim = op.qkv.shape
    return Kernel(
        rope_store_kernel,
        (triton.cdiv(rows, ROWS.value), all_heads),
        *(op.qkv, op.rotation, op.batch.positions.device, op.batch.slots.device, op.batch.rows.device),
        *(norm or (None, 0.0)),
        *cache_arguments(op.cache),
        HEADS=all_heads - 2 * op.cache.kv_heads,
        KV_HEADS=op.cache.kv_heads,
        HALF=triton.next_power_of_2(head_dim // 2),
    )


@triton.jit
def rope_store_kernel(
    qkv, rotation, positions, slots, live_rows, gain, epsilon,
    keys, values, block_stride, head_stride, HEAD_DIM: tl.constexpr, PACK: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    low_dim = tl.arange(0, HALF)[None, :]
    high_dim = low_dim + HEAD_DIM // 2
    alive = row < tl.load(live_rows)
    inside = alive & (low_dim < HEAD_DIM // 2)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    low, high = tl.load(source + low_dim, inside).to(tl.float32), tl.load(source + high_dim, inside).to(tl.float32)
    if head < HEADS + KV_HEADS:
        if gain is not None:
            squares = tl.sum(tl.where(inside, low * low + high * high, 0.0), 1)[:, None]
            norm, gains = tl.rsqrt(squares / HEAD_DIM + epsilon), gain + (head >= HEADS) * HEAD_DIM
            low *= norm * tl.load(gains + low_dim, low_dim < HEAD_DIM // 2)
            high *= norm * tl.load(gains + high_dim, low_dim < HEAD_DIM // 2)
        angles = rotation + tl.load(positions + row, alive, 0) * HEAD_DIM
        cos, sin = tl.load(angles + low_dim, inside), tl.load(angles + high_dim, inside)
        low, high = low * cos - high * sin, high * cos + low * sin
    if head < HEADS:
        tl.store(source + low_dim, low, inside)
        tl.store(source + high_dim, high, inside)
        return

    if qkv.dtype.element_ty == tl.float32:  # only in the interpreter, whose casts to bf16 truncate
        low, high = _round_to_bf16(low), _round_to_bf16(high)
    slot = tl.load(slots + row, alive, 0)
    base = (slot // BLOCK).to(tl.int64) * block_stride + (head - HEADS) % KV_HEADS * head_stride
    if head < HEADS + KV_HEADS:
        tl.store(keys + base + key_offset(slot % BLOCK, low_dim, PACK), low, inside)
        tl.store(keys + base + key_offset(slot % BLOCK, high_dim, PACK), high, inside)
    else:
        tl.store(values + base + value_offset(slot % BLOCK, low_dim, HEAD_DIM, PACK), low, inside)
        tl.store(values + base + value_offset(slot % BLOCK, high_dim, HEAD_DIM, PACK), high, inside)


@triton.jit
def _round_to_bf16(values):
    bits = values.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
