# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The small kernels between the products of `gluon` and `cublas`. Each starts the next one first."""

import triton
import triton.language as tl
from torch import Tensor

from llamita.kernels.gpu.cache import BLOCK
from llamita.kernels.gpu.chain import follow, start_next, wait_for_previous
from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.gpu.rows import GATE_RUN
from llamita.kernels.ops import Embed, Norm, RopeStore

SWIGLU_SPAN = 1024


def embed_with_norm(op: Embed, gain: Tensor, next_x: Tensor, squares: Tensor) -> Kernel:
    """Also stores the norm that follows."""
    rows, width = op.out.shape
    table = op.table.copies["rows"].data, op.table.scale
    shape = {"WIDTH": width, "SPAN": triton.next_power_of_2(width), "PARTS": squares.shape[1]}
    stored = gain, next_x, squares
    return Kernel(
        embed_with_norm_kernel, (rows,), op.batch.tokens, *table, op.out, *stored, **shape
    )


def add_and_norm(x: Tensor, added: Tensor | None, norm: Norm | None, out: Tensor | None) -> Kernel:
    """x += added, and out = rms_norm(x). Either may be left out."""
    rows, width = x.shape
    gain, epsilon = norm or (None, 0.0)
    shape = {"WIDTH": width, "SPAN": triton.next_power_of_2(width)}
    return Kernel(add_and_norm_kernel, (rows,), x, added, gain, out, EPSILON=epsilon, **shape)


def swiglu(x: Tensor, out: Tensor) -> Kernel:
    grid = (triton.cdiv(out.numel(), SWIGLU_SPAN),)
    return Kernel(swiglu_kernel, grid, x, out, out.numel(), SPAN=SWIGLU_SPAN)


def rope_heads(op: RopeStore) -> Kernel:
    (rows, all_heads, head_dim), batch, cache = op.qkv.shape, op.batch, op.cache
    gain, epsilon = op.norm or (None, 0.0)
    height = 32 if rows > 256 else 4
    return Kernel(
        rope_heads_kernel,
        (all_heads, triton.cdiv(rows, height)),
        *(op.qkv, gain, op.rotation, batch.positions, batch.kv_indices),
        *(cache.keys, batch.rows),
        EPSILON=epsilon,
        HEADS=all_heads - 2 * cache.kv_heads,
        KV_HEADS=cache.kv_heads,
        DIM=head_dim,
        BLOCK_STRIDE=cache.keys.stride(0),
        ROWS=height,
    )


@triton.jit
def embed_with_norm_kernel(
    tokens, table, scale, residual, gain, next_x, squares,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """A dead row holds an earlier step's token, so it needs no mask."""
    follow()
    row, part = tl.program_id(0), tl.arange(0, PARTS)
    column = tl.max_contiguous(tl.arange(0, SPAN), 4)  # one layout for bytes and floats
    token, inside = tl.load(tokens + row), column < WIDTH
    values = tl.load(table + token.to(tl.int64) * WIDTH + column, inside, 0.0).to(tl.float32)
    values *= tl.load(scale + token)
    tl.store(residual + row * WIDTH + column, values, inside)
    tl.store(next_x + row * WIDTH + column, values * tl.load(gain + column, inside), inside)
    tl.store(squares + row * PARTS + part, tl.where(part == 0, tl.sum(values * values, 0), 0.0))


@triton.jit
def add_and_norm_kernel(
    x, added, gain, out, EPSILON: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr
):
    start_next()
    column = tl.arange(0, SPAN)
    at, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    if gain is not None:
        gains = tl.load(gain + column, inside)
    wait_for_previous()
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if added is not None:
        values += tl.load(added + at, inside, 0.0).to(tl.float32)
        tl.store(x + at, values, inside)
    if gain is not None:
        factor = tl.rsqrt(tl.sum(values * values, 0) / WIDTH + EPSILON)
        tl.store(out + at, values * factor * gains, inside)


@triton.jit
def swiglu_kernel(x, out, count, SPAN: tl.constexpr):
    start_next()
    wait_for_previous()
    at = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    source, inside = x + at // GATE_RUN * (2 * GATE_RUN) + at % GATE_RUN, at < count
    gate, up = tl.load(source, inside).to(tl.float32), tl.load(source + GATE_RUN, inside)
    tl.store(out + at, gate * tl.sigmoid(gate) * up.to(tl.float32), inside)


@triton.jit
def rope_heads_kernel(
    qkv, gain, rotation, positions, kv_indices, cache, live_rows, EPSILON: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_STRIDE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    start_next()
    HALF: tl.constexpr = DIM // 2
    head, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    dim, alive = tl.arange(0, HALF)[None, :], row < tl.load(live_rows)
    kv_index = tl.load(kv_indices + row, alive, 0)
    angles = rotation + tl.load(positions + row, alive, 0) * DIM + dim
    cos, sin = tl.load(angles), tl.load(angles + HALF)
    if gain is not None:
        gain += tl.where(head < HEADS, 0, DIM) + dim
        low_gain, high_gain = tl.load(gain), tl.load(gain + HALF)

    wait_for_previous()
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + dim
    low, high = tl.load(source, alive).to(tl.float32), tl.load(source + HALF, alive).to(tl.float32)
    kv_head, token = (head + KV_HEADS * HEADS - HEADS) % KV_HEADS, kv_index % BLOCK
    block = cache + (kv_index // BLOCK).to(tl.int64) * BLOCK_STRIDE + kv_head * 2 * BLOCK * DIM
    if head < HEADS + KV_HEADS:
        if gain is not None:
            factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + EPSILON)[:, None]
            low, high = low * factor * low_gain, high * factor * high_gain
        low, high = low * cos - high * sin, high * cos + low * sin
        if head < HEADS:
            tl.store(source, low, alive)
            tl.store(source + HALF, high, alive)
        else:
            tl.store(block + token * DIM + dim, low, alive)
            tl.store(block + token * DIM + dim + HALF, high, alive)
    else:
        tl.store(block + BLOCK * DIM + dim * BLOCK + token, low, alive)
        tl.store(block + BLOCK * DIM + (dim + HALF) * BLOCK + token, high, alive)
