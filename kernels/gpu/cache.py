# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The paged KV layout as kernels address it, and the kernels that rotate and store into it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Kernel, Scratch
from llamita.kernels.layouts import paged
from llamita.kernels.layouts.rotation import rotate
from llamita.kernels.ops import RopeStore

BLOCK = tl.constexpr(paged.BLOCK)
ROWS = tl.constexpr(16)
LARGEST_CODE, LONGEST_CODES = tl.constexpr(paged.LARGEST_CODE), tl.constexpr(paged.LONGEST_CODES)


def cache_arguments(cache: paged.LayerCache) -> tuple[object, ...]:
    """Keys, values, the strides of a block and of a head, HEAD_DIM and PACK."""
    constants = tl.constexpr(cache.head_dim), tl.constexpr(cache.pack)
    return cache.keys, cache.values, *cache.keys.stride()[:2], *constants


def int8_arguments(cache: paged.LayerCache, scratch: Scratch) -> tuple[Tensor | None, ...]:
    """The scales, the matrix that keys are rotated by, and their centre and balance."""
    if not isinstance(cache, paged.Int8Cache):
        return None, None, None, None
    width = paged.padded_head_dim(cache.head_dim)
    rotation = scratch.constant(("head", width), lambda: rotate(torch.eye(width)))
    return cache.scales, rotation, cache.centre, cache.balance


def head_tile(head_dim: int) -> int:
    return max(32, int(triton.next_power_of_2(head_dim)))


@triton.jit
def key_offset(token, dim, HEAD_DIM: tl.constexpr, PACK: tl.constexpr):
    """Within one head of one block."""
    if PACK == 1:
        offset = token * ((HEAD_DIM + 31) // 32 * 32) + dim
    else:
        offset = (dim // PACK * BLOCK + token) * PACK + dim % PACK
    return offset


@triton.jit
def value_offset(token, dim, HEAD_DIM: tl.constexpr, PACK: tl.constexpr):
    if PACK == 1:
        offset = dim * BLOCK + token
    else:
        offset = (token // PACK * ((HEAD_DIM + 31) // 32 * 32) + dim) * PACK + token % PACK
    return offset


@triton.jit
def load_rotated(
    heads, alive, kv_head, key_rotation, centre, balance,
    HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The keys at these pointers as the int8 KV rounds them, or with no centre, queries to match."""
    WIDTH: tl.constexpr = (HEAD_DIM + 31) // 32 * 32
    dim, rotated = tl.arange(0, DIMS)[None, :], tl.full((heads.shape[0], DIMS), 0.0, tl.float32)
    for first in tl.range(0, WIDTH, 32, num_stages=1):  # the whole matrix may not fit shared memory
        each = first + tl.arange(0, 32)
        source = heads[:, None] + each[None, :]
        values = tl.load(source, alive[:, None] & (each < HEAD_DIM)[None, :], 0.0)
        factors = tl.load(balance + kv_head * WIDTH + each)[None, :]
        values = values.to(tl.float32)
        if centre is None:
            values *= factors
        else:
            values = (values - tl.load(centre + kv_head * WIDTH + each)[None, :]) / factors
        matrix = tl.load(key_rotation + each[:, None] * WIDTH + dim, dim < WIDTH, 0.0)
        rotated = tl.dot(values, matrix, rotated, input_precision=PRECISION)
    return rotated


def rope_arguments(op: RopeStore) -> tuple[object, ...]:
    """What `rope_and_store` takes as `rope`."""
    heads = tl.constexpr(op.qkv.shape[1] - 2 * op.cache.kv_heads), tl.constexpr(op.cache.kv_heads)
    tables = op.rotation, op.batch.positions.device, op.batch.kv_indices.device
    turned = tl.constexpr(op.rotation.shape[2])
    return *tables, turned, *(op.norm or (None, 0.0)), *heads, *cache_arguments(op.cache)


def rope_store(op: RopeStore, scratch: Scratch) -> list[Kernel]:
    rows, all_heads, head_dim = op.qkv.shape
    rope = Kernel(
        rope_store_kernel,
        (triton.cdiv(rows, ROWS.value), all_heads),
        *(op.qkv, op.batch.rows, rope_arguments(op)),
        HEAD_DIM=head_dim,
        TURNED=op.rotation.shape[2],
        HALF=triton.next_power_of_2(head_dim // 2),
    )
    return [rope, *store_int8(op, scratch)]


def store_int8(op: RopeStore, scratch: Scratch) -> list[Kernel]:
    """What an int8 KV needs after `rope_and_store`, which leaves its keys and values in `qkv`."""
    if not isinstance(op.cache, paged.Int8Cache):
        return []
    (rows, all_heads, head_dim), batch = op.qkv.shape, op.batch
    store = Kernel(
        store_int8_kernel,
        (triton.cdiv(rows, ROWS.value), op.cache.kv_heads, 2),
        *(op.qkv, all_heads, batch.kv_indices, batch.rows),
        *(*int8_arguments(op.cache, scratch), *cache_arguments(op.cache)),
        DIMS=head_tile(head_dim),
    )
    return [store]


@triton.jit
def _paired(pair, HEAD_DIM: tl.constexpr, TURNED: tl.constexpr):
    """The two dimensions of each pair. RoPE turns the first TURNED pairs, and the others share out the rest."""
    if TURNED == HEAD_DIM // 2:
        low, high = pair, pair + TURNED
    else:
        low = tl.where(pair < TURNED, pair, pair + TURNED)
        high = pair + tl.where(pair < TURNED, TURNED, HEAD_DIM // 2)
    return low, high


@triton.jit
def rope_store_kernel(
    qkv, live_rows, rope, HEAD_DIM: tl.constexpr, TURNED: tl.constexpr, HALF: tl.constexpr
):
    follow()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.full((ROWS, 1), tl.program_id(1), tl.int32)
    dim, alive = tl.arange(0, HALF)[None, :], row < tl.load(live_rows)
    source = qkv + (row * tl.num_programs(1) + head) * HEAD_DIM
    inside = alive & (dim < HEAD_DIM // 2)
    low_dim, high_dim = _paired(dim, HEAD_DIM, TURNED)
    low, high = tl.load(source + low_dim, inside, 0.0), tl.load(source + high_dim, inside, 0.0)
    rope_and_store(low.to(tl.float32), high.to(tl.float32), row, head, alive, qkv, *rope)


@triton.jit
def rope_and_store(
    low, high, row, head, alive, qkv,
    rotation, positions, kv_indices, TURNED: tl.constexpr, gain, epsilon, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    keys, values, block_stride, head_stride, HEAD_DIM: tl.constexpr, PACK: tl.constexpr,
):  # fmt: skip
    """Each line of `low` and `high` is the pairs of one head of one row."""
    pair = tl.arange(0, low.shape[1])[None, :]
    low_dim, high_dim = _paired(pair, HEAD_DIM, TURNED)
    inside = alive & (head < HEADS + 2 * KV_HEADS) & (pair < HEAD_DIM // 2)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    if gain is not None:
        norm = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / HEAD_DIM + epsilon)
        gains = gain + tl.where(is_query, 0, HEAD_DIM)
        real = pair < HEAD_DIM // 2
        low = tl.where(is_value, low, low * norm * tl.load(gains + low_dim, real))
        high = tl.where(is_value, high, high * norm * tl.load(gains + high_dim, real))
    angles = rotation + tl.load(positions + row, alive, 0) * (2 * TURNED) + pair
    turns = inside & ~is_value & (pair < TURNED)
    cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + TURNED, turns, 0.0)
    low, high = low * cos - high * sin, high * cos + low * sin

    target = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    stays = inside
    if keys.dtype.element_ty != tl.int8:
        stays &= is_query
    tl.store(target + low_dim, low, stays)
    tl.store(target + high_dim, high, stays)
    if keys.dtype.element_ty != tl.int8:
        # Only in the interpreter, whose casts to bf16 truncate.
        if qkv.dtype.element_ty == tl.float32:
            low, high = _round_to_bf16(low), _round_to_bf16(high)
        kv_index = tl.load(kv_indices + row, alive, 0)
        base = (kv_index // BLOCK).to(tl.int64) * block_stride
        base += (head - HEADS) % KV_HEADS * head_stride
        token, to_keys = kv_index % BLOCK, inside & ~is_query & ~is_value
        tl.store(keys + base + key_offset(token, low_dim, HEAD_DIM, PACK), low, to_keys)
        tl.store(keys + base + key_offset(token, high_dim, HEAD_DIM, PACK), high, to_keys)
        to_values = inside & is_value
        tl.store(values + base + value_offset(token, low_dim, HEAD_DIM, PACK), low, to_values)
        tl.store(values + base + value_offset(token, high_dim, HEAD_DIM, PACK), high, to_values)


@triton.jit
def store_int8_kernel(
    qkv, all_heads, kv_indices, live_rows, scales, key_rotation, centre, balance,
    keys, values, block_stride, head_stride, HEAD_DIM: tl.constexpr, PACK: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    follow()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    kv_head = tl.program_id(1)
    is_value = tl.program_id(2)
    alive, dim = row < tl.load(live_rows), tl.arange(0, DIMS)[None, :]
    head = row * all_heads + all_heads - (2 - is_value) * tl.num_programs(1) + kv_head
    heads = qkv + head * HEAD_DIM
    kv_index = tl.load(kv_indices + row, alive, 0)
    base = (kv_index // BLOCK).to(tl.int64) * block_stride + kv_head * head_stride
    token = kv_index % BLOCK
    if is_value == 1:
        exact = tl.load(heads[:, None] + dim, alive[:, None] & (dim < HEAD_DIM), 0.0).to(tl.float32)
        target = values + base[:, None] + value_offset(token[:, None], dim, HEAD_DIM, PACK)
    else:
        exact = load_rotated(
            heads, alive, kv_head, key_rotation, centre, balance, HEAD_DIM, DIMS, "ieee"
        )
        target = keys + base[:, None] + key_offset(token[:, None], dim, HEAD_DIM, PACK)
    # So that NaN is not lost.
    peak = tl.max(tl.where(exact == exact, tl.abs(exact), float("inf")), 1)
    scale = tl.maximum(peak, 1e-15) / LARGEST_CODE
    if PACK == 4:  # a CPU's layout, whose kernels need short keys
        squares = tl.sum(tl.sum(tl.reshape(exact * exact, (ROWS, DIMS // 16, 4, 2, 2)), 4), 2)
        length = tl.sqrt(tl.max(tl.max(squares, 2), 1)) / LONGEST_CODES
        scale = tl.where((is_value == 0) & (length > scale), length, scale)
    # Rounded, in the mantissa of 1.5 * 2^23.
    codes = (exact / scale[:, None] + 12582912.0).to(tl.int32, bitcast=True)
    tl.store(target, codes.to(tl.int8), alive[:, None] & (dim < (HEAD_DIM + 31) // 32 * 32))
    tl.store(scales + base // 4 + is_value * BLOCK + token, scale, alive)


@triton.jit
def _round_to_bf16(values):
    bits = values.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
