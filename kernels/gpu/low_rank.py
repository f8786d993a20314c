# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Adapters' low-rank products. A program takes one part of one row's adapter."""

import triton
import triton.language as tl

from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.memory import factors
from llamita.kernels.ops import LowRank

STRIP, MOST_PARTS = tl.constexpr(factors.STRIP), tl.constexpr(factors.MOST_PARTS)
TILE_VALUES = 4096


def low_rank(op: LowRank) -> Kernel:
    ranks = triton.next_power_of_2(op.factors.rank)
    return Kernel(
        low_rank_kernel,
        (len(op.x), factors.MOST_PARTS),
        *(op.x, op.x.shape[1], op.live.device, *(op.norm or (None, 0.0))),
        *(op.adapters.device, op.factors.table, op.factors.lines, op.out, op.out.shape[1]),
        RANKS=ranks,
        STEP=max(factors.STRIP, TILE_VALUES // ranks),
    )


@triton.jit
def low_rank_kernel(
    x, inputs, live_rows, gain, epsilon,
    adapters, table, lines, out, out_width,
    RANKS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    follow()
    row = tl.program_id(0)
    if row >= tl.load(live_rows):
        return
    part = table + (tl.load(adapters + row) * MOST_PARTS + tl.program_id(1)) * 5
    rank = tl.load(part + 1)
    if rank == 0:
        return
    down = lines + tl.load(part).to(tl.int64) * (2 * STRIP)
    first_output, outputs, pitch = tl.load(part + 2), tl.load(part + 3), tl.load(part + 4)
    each = tl.arange(0, RANKS)

    reduced, squares = tl.full((RANKS,), 0.0, tl.float32), tl.full((STEP,), 0.0, tl.float32)
    for first in range(0, inputs, STEP):
        column = first + tl.arange(0, STEP)
        values = tl.load(x + row * inputs + column, column < inputs, 0.0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + column, column < inputs, 0.0)
        reduced += tl.sum(_load(down, each, rank, column, inputs) * values[None, :], 1)
    if gain is not None:
        reduced *= tl.rsqrt(tl.sum(squares, 0) / inputs + epsilon)

    up = down + (rank + STRIP - 1) // STRIP * ((inputs + 1) // 2) * (2 * STRIP)
    for first in range(0, outputs, STEP):
        output = first + tl.arange(0, STEP)
        added = tl.sum(_load(up, output, outputs, each, rank) * reduced[None, :], 1)
        target = out + row * out_width + first_output + output // STRIP * pitch + output % STRIP
        inside = output < outputs
        tl.store(target, tl.load(target, inside).to(tl.float32) + added, inside)


@triton.jit
def _load(matrix, output, outputs, column, inputs):
    output, column = output[:, None], column[None, :]
    line = output // STRIP * ((inputs + 1) // 2) + column // 2
    place = (line * STRIP + output % STRIP) * 2 + column % 2
    return tl.load(matrix + place, (output < outputs) & (column < inputs), 0.0).to(tl.float32)
