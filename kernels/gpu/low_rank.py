# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Adapters' low-rank products. A program takes one part of one row's adapter, or in a short step a span of it."""

import torch
import triton
import triton.language as tl

from llamita.kernels.gpu.chain import start_next, wait_for_previous
from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.layouts import factors
from llamita.kernels.ops import LowRank

STRIP, MOST_PARTS = tl.constexpr(factors.STRIP), tl.constexpr(factors.MOST_PARTS)
DOWN_WORDS, UP_WORDS = 8192, 2048  # in a tile. A word is a pair of inputs
BUSY_PROGRAMS = 256  # each span computes the first product again, so there are no more than help


def low_rank(op: LowRank) -> Kernel:
    (rows, inputs), outputs = op.x.shape, op.out.shape[1]
    ranks = max(2, triton.next_power_of_2(op.factors.rank))
    span = max(factors.STRIP, min(2 * UP_WORDS // ranks, 512))
    spans = min(triton.cdiv(outputs, span), triton.cdiv(BUSY_PROGRAMS, rows * factors.MOST_PARTS))
    words = op.factors.lines.view(torch.int32)
    return Kernel(
        low_rank_kernel,
        (rows, factors.MOST_PARTS, spans),
        *(op.x, op.live, *(op.norm or (None, 0.0))),
        *(op.adapters, op.factors.table, words, op.out, outputs),
        INPUTS=inputs,
        RANKS=ranks,
        PAIRS=min(triton.next_power_of_2(triton.cdiv(inputs, 2)), max(DOWN_WORDS // ranks, 16)),
        SPAN=span,
        num_warps=8,
    )


@triton.jit
def low_rank_kernel(
    x, live_rows, gain, epsilon, adapters, table, words, out, out_width,
    INPUTS: tl.constexpr, RANKS: tl.constexpr, PAIRS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    start_next()
    LINES: tl.constexpr = (INPUTS + 1) // 2  # of a strip
    row, first = tl.program_id(0), tl.program_id(2) * SPAN
    alive = row < tl.load(live_rows)
    part = table + (tl.load(adapters + row, alive, 0) * MOST_PARTS + tl.program_id(1)) * 5
    line, rank, outputs = tl.load(part), tl.load(part + 1), tl.load(part + 3)
    first_output, pitch = tl.load(part + 2), tl.load(part + 4)
    if ~alive | (first >= outputs):  # an unused part has no outputs
        wait_for_previous()
        return
    down = words + line.to(tl.int64) * STRIP
    up = down + (rank + STRIP - 1) // STRIP * LINES * STRIP
    each, rank_pair, pair = tl.arange(0, RANKS), tl.arange(0, RANKS // 2), tl.arange(0, PAIRS)
    downs = _load(down, each, rank, pair, LINES)
    ups = _load(up, first + tl.arange(0, SPAN), outputs, rank_pair, (rank + 1) // 2)

    wait_for_previous()
    x += row * INPUTS
    reduced, squares = _reduce(x, gain, downs, pair, INPUTS)
    for start in range(PAIRS, LINES, PAIRS):
        more = _load(down, each, rank, start + pair, LINES)
        more_reduced, more_squares = _reduce(x, gain, more, start + pair, INPUTS)
        reduced, squares = reduced + more_reduced, squares + more_squares
    if gain is not None:
        reduced *= tl.rsqrt(squares / INPUTS + epsilon)

    even, odd = tl.split(tl.reshape(reduced, (RANKS // 2, 2)))
    out += row * out_width + first_output
    _add(out, _multiply(ups, even, odd), first, outputs, pitch)
    for start in range(first + tl.num_programs(2) * SPAN, outputs, tl.num_programs(2) * SPAN):
        ups = _load(up, start + tl.arange(0, SPAN), outputs, rank_pair, (rank + 1) // 2)
        _add(out, _multiply(ups, even, odd), start, outputs, pitch)


@triton.jit
def _load(matrix, output, outputs, pair, pairs):
    """[pairs of inputs, outputs], in whole strips, whose padding is zero."""
    output, pair = output[None, :], pair[:, None]
    inside = (output < (outputs + STRIP - 1) // STRIP * STRIP) & (pair < pairs)
    return tl.load(matrix + (output // STRIP * pairs + pair) * STRIP + output % STRIP, inside, 0)


@triton.jit
def _multiply(words, even, odd):
    low, high = words << 16, words & -65536
    low, high = low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)
    return tl.sum(low * even[:, None] + high * odd[:, None], 0)


@triton.jit
def _reduce(x, gain, words, pair, INPUTS: tl.constexpr):
    """The first product over these pairs of inputs, and their sum of squares."""
    at = 2 * pair
    even = tl.load(x + at, at < INPUTS, 0.0).to(tl.float32)
    odd = tl.load(x + at + 1, at + 1 < INPUTS, 0.0).to(tl.float32)
    squares = tl.sum(even * even + odd * odd, 0)
    if gain is not None:
        even *= tl.load(gain + at, at < INPUTS, 0.0)
        odd *= tl.load(gain + at + 1, at + 1 < INPUTS, 0.0)
    return _multiply(words, even, odd), squares


@triton.jit
def _add(out, added, first, outputs, pitch):
    output = first + tl.arange(0, added.shape[0])
    target, inside = out + output // STRIP * pitch + output % STRIP, output < outputs
    tl.store(target, tl.load(target, inside).to(tl.float32) + added, inside)
