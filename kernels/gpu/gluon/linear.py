# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The product for few rows. A program holds its weights in registers before it waits, and has one barrier after that.

Plain Triton would move those loads behind the wait, or through shared memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from llamita.kernels.gpu.cache import BLOCK
from llamita.kernels.gpu.chain import start_next, wait_for_previous
from llamita.kernels.gpu.gluon.language import axis, gl, jit, mma_v2
from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.gpu.widen import widen
from llamita.kernels.layouts.weights import GATE_RUN
from llamita.kernels.ops import Linear, RopeStore

OUTPUTS = 16  # of a program, unless the matrix is very tall
LONGEST_ROW = 16384  # bytes. The registers of 16 warps hold no more


class StoredNorm(NamedTuple):
    """A norm that has no kernel: whoever writes the residual stores this too, and the next product finishes it."""

    gain: Tensor
    x: Tensor  # the residual times the gain
    squares: Tensor  # [rows, parts]: each writer's share of a row's sum of squares, and then zeros


def linear(
    op: Linear,
    x: Tensor,
    squares: Tensor | None,
    addend: Tensor | None,
    rope: RopeStore | None,
    stored: StoredNorm | None,
) -> Kernel:
    """`x` is the op's input after its norm, or with `squares`, that of a stored norm.

    `addend` joins the product before the epilogue, and is left as zeros.
    """
    weight, rows = op.weight, len(op.x)
    codes = weight.copies["rows"].data
    row_bytes = codes[0].nbytes
    warps = 4 if row_bytes <= 1024 else 8 if row_bytes <= 4096 else 16
    is_tall = weight.outputs > 8192 and not stored and 2 * row_bytes <= LONGEST_ROW
    outputs = 2 * OUTPUTS if is_tall else OUTPUTS
    run = GATE_RUN if op.epilogue == "swiglu" else outputs // 2
    tables: tuple[object, ...] = (None,) * 4
    heads = kv_heads = block_stride = 0
    if rope:
        cache = rope.cache
        tables = rope.batch.positions, rope.batch.kv_indices, rope.rotation, cache.keys
        run, kv_heads, block_stride = cache.head_dim // 2, cache.kv_heads, cache.keys.stride(0)
        heads = rope.qkv.shape[1] - 2 * kv_heads
    sums = stored.squares if stored else squares
    return Kernel(
        few_rows_kernel,
        (weight.outputs // outputs, triton.cdiv(rows, 16)),
        *(x, op.live, squares),
        *(codes.view(torch.uint8) if weight.format == "fp8" else codes, weight.scale, weight.bias),
        *(addend, op.out, *(stored or (None,) * 3), *tables),
        INPUTS=weight.inputs,
        OUT_WIDTH=op.out.shape[1],
        PARTS=0 if sums is None else sums.shape[1],
        EPSILON=op.norm.epsilon if op.norm else 0.0,
        EPILOGUE="rope" if rope else op.epilogue,
        RUN=run,
        HEADS=heads,
        KV_HEADS=kv_heads,
        BLOCK_STRIDE=block_stride,
        OUTPUTS=outputs,
        ROWS=8 if rows <= 8 else 16,
        WARPS=warps,
        num_warps=warps,
    )


@jit
def _first_of_pair(pair, RUN: tl.constexpr):
    """Outputs come in pairs RUN apart: a gate and its up, or the two dimensions that RoPE turns."""
    return pair // RUN * (2 * RUN) + pair % RUN


@jit
def few_rows_kernel(
    x, live_rows, squares, weights, scale, bias, addend, out, next_gain, next_x, next_squares,
    positions, kv_indices, rotation, cache,
    INPUTS: tl.constexpr, OUT_WIDTH: tl.constexpr, PARTS: tl.constexpr, EPSILON: tl.constexpr, EPILOGUE: tl.constexpr,
    RUN: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    """A program takes OUTPUTS whole rows of the matrix and ROWS of the step's. Its warps share out the inputs."""
    start_next()
    PAIRS: tl.constexpr = OUTPUTS // 2
    MMA: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    A: tl.constexpr = gl.DotOperandLayout(0, MMA, 16)
    B: tl.constexpr = gl.DotOperandLayout(1, MMA, 16)
    OUT: tl.constexpr = gl.BlockedLayout([1, 1], [PAIRS, 32 // PAIRS], [1, WARPS], [0, 1])
    STEP: tl.constexpr = WARPS * 64
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP

    first, first_row = gl.program_id(0) * PAIRS, gl.program_id(1) * ROWS
    each, depth = axis(OUTPUTS, 1, A), axis(WARPS, 0, A) * 64 + axis(64, 2, A)
    weight_row = _first_of_pair(first + each % PAIRS, RUN) + each // PAIRS * RUN
    source = weights + weight_row * INPUTS + depth
    tiles = ()
    for step in gl.static_range(STEPS):
        if (step + 1) * STEP <= INPUTS:
            tile = gl.load(source + step * STEP, eviction_policy="evict_first")
        else:
            inside = depth < INPUTS - step * STEP
            tile = gl.load(source + step * STEP, inside, 0, eviction_policy="evict_first")
        tiles += (tile,)  # type: ignore[assignment]
    pair = first + gl.arange(0, PAIRS, gl.SliceLayout(1, OUT))[:, None]
    row = first_row + gl.arange(0, ROWS, gl.SliceLayout(0, OUT))[None, :]
    column, live = _first_of_pair(pair, RUN), gl.load(live_rows)
    alive = row < live
    low_scale, high_scale = gl.load(scale + column), gl.load(scale + column + RUN)
    if bias is not None:
        low_bias, high_bias = gl.load(bias + column), gl.load(bias + column + RUN)
    if next_gain is not None:
        low_gain, high_gain = gl.load(next_gain + column), gl.load(next_gain + column + RUN)
    if EPILOGUE == "rope":
        head, dim = first // RUN, pair % RUN
        angles = rotation + gl.load(positions + row, alive, 0) * (2 * RUN) + dim
        turns = pair < (HEADS + KV_HEADS) * RUN
        cos, sin = gl.load(angles, turns, 1.0), gl.load(angles + RUN, turns, 0.0)
        kv_index = gl.load(kv_indices + row, alive, 0)
    x_depth, x_row = axis(WARPS, 0, B) * 64 + axis(64, 1, B), first_row + axis(ROWS, 2, B)
    x_source = x + x_row * INPUTS + x_depth

    wait_for_previous()
    at = row * OUT_WIDTH + column
    if EPILOGUE == "add":
        low_before, high_before = gl.load(out + at, alive, 0.0), gl.load(out + at + RUN, alive, 0.0)
    if addend is not None:
        addends = addend + row * (gl.num_programs(0) * OUTPUTS) + column
        low_addend, high_addend = gl.load(addends, alive, 0.0), gl.load(addends + RUN, alive, 0.0)
    if squares is not None:
        SQUARES: tl.constexpr = gl.BlockedLayout([4, 1], [PAIRS, 32 // PAIRS], [1, WARPS], [0, 1])
        of_row = first_row + gl.arange(0, ROWS, gl.SliceLayout(0, SQUARES))[None, :]
        part = gl.arange(0, PARTS, gl.SliceLayout(1, SQUARES))[:, None]
        parts = gl.load(squares + of_row * PARTS + part, of_row < live, 0.0)
    sums = gl.zeros([WARPS, OUTPUTS, ROWS], gl.float32, MMA)
    for step in gl.static_range(STEPS):
        wanted = x_row < live
        if (step + 1) * STEP > INPUTS:
            wanted = wanted & (x_depth < INPUTS - step * STEP)
        values = gl.load(x_source + step * STEP, wanted, 0.0)
        sums = mma_v2(widen(tiles[step]).to(gl.bfloat16), values, sums)

    ACROSS: tl.constexpr = gl.BlockedLayout(
        [WARPS, 1, 1, 2], [1, PAIRS, 32 // PAIRS, 1], [1, 1, WARPS, 1], [3, 0, 1, 2]
    )
    paired = gl.permute(gl.reshape(sums, [WARPS, 2, PAIRS, ROWS]), [0, 2, 3, 1])
    low, high = gl.split(gl.sum(gl.convert_layout(paired, ACROSS), 0))
    low, high = gl.convert_layout(low, OUT) * low_scale, gl.convert_layout(high, OUT) * high_scale
    if squares is not None:
        norm = gl.rsqrt(gl.sum(parts, 0) / INPUTS + EPSILON)
        norm = gl.convert_layout(norm, gl.SliceLayout(0, OUT))[None, :]
        low, high = low * norm, high * norm
    if bias is not None:
        low, high = low + low_bias, high + high_bias
    if addend is not None:
        low, high = low + low_addend, high + high_addend
        gl.store(addends, 0.0, alive)
        gl.store(addends + RUN, 0.0, alive)

    if EPILOGUE == "swiglu":
        gl.store(out + row * OUT_WIDTH + pair, low / (1 + gl.exp(-low)) * high, alive)
    elif EPILOGUE == "rope":
        low, high = low * cos - high * sin, high * cos + low * sin
        kv_head = (head + KV_HEADS * HEADS - HEADS) % KV_HEADS
        block = cache + (kv_index // BLOCK).to(gl.int64) * BLOCK_STRIDE
        block += kv_head * (4 * BLOCK * RUN)
        if head < HEADS:
            target, apart = out + at.to(gl.int64), RUN
        elif head < HEADS + KV_HEADS:
            target, apart = block + kv_index % BLOCK * (2 * RUN) + dim, RUN
        else:
            target, apart = block + 2 * BLOCK * RUN + dim * BLOCK + kv_index % BLOCK, RUN * BLOCK
        gl.store(target, low, alive)
        gl.store(target + apart, high, alive)
    else:
        if EPILOGUE == "add":
            low, high = low + low_before, high + high_before
        if next_gain is not None:
            gl.store(next_x + at, low * low_gain, alive)
            gl.store(next_x + at + RUN, high * high_gain, alive)
            own_squares = gl.sum(low * low + high * high, 0)[None, :]
            gl.store(next_squares + row * PARTS + gl.program_id(0), own_squares, alive)
        gl.store(out + at, low, alive)
        gl.store(out + at + RUN, high, alive)
