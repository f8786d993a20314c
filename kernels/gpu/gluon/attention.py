# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Attention for decodes' rows. A program holds the KV of earlier steps in registers before it waits."""

import torch
import triton
import triton.language as tl

from llamita.kernels.batch import Field
from llamita.kernels.gpu.cache import BLOCK
from llamita.kernels.gpu.chain import start_next, wait_for_previous
from llamita.kernels.gpu.gluon.language import axis, barrier, gl, jit, mma_v2
from llamita.kernels.gpu.launch import Kernel, Scratch
from llamita.kernels.ops import Attention

LARGEST_GROUP = 8  # of query heads that share a KV head
MOST_SPLITS = 16


def attend_decodes(op: Attention, rows: int, live: Field, scratch: Scratch) -> Kernel:
    """For the first `live` rows, which are at most `rows`."""
    (_, heads, head_dim), batch, kv_heads = op.query.shape, op.batch, op.cache.kv_heads
    processors = max(scratch.device.processors, 1)
    warps = 8 if rows * kv_heads <= 2 * processors else 4
    runs = triton.next_power_of_2(triton.cdiv(op.max_context, warps * BLOCK.value))
    wanted = triton.next_power_of_2(triton.cdiv(processors, rows * kv_heads))
    splits = min(runs, MOST_SPLITS, wanted)
    parts = part_weights = counters = None
    if splits > 1:
        parts = scratch.take(torch.float32, rows * heads * splits, head_dim)
        part_weights = scratch.take(torch.float32, rows * heads * splits)
        counters = scratch.counters(rows * kv_heads)
    return Kernel(
        decodes_kernel,
        (rows, kv_heads, splits),
        *(op.query, op.out, op.cache.keys, batch.block_table, live),
        *(batch.row_sequences, batch.positions, batch.cached),
        *(parts, part_weights, counters),
        QUERY_WIDTH=op.query.stride(0),
        TABLE_WIDTH=batch.block_table.device.stride(0),
        BLOCK_STRIDE=op.cache.keys.stride(0),
        DIM=head_dim,
        GROUP=heads // kv_heads,
        KV_HEADS=kv_heads,
        WARPS=warps,
        SPLITS=splits,
        LOOP=runs > splits,
        num_warps=warps,
    )


@jit
def decodes_kernel(
    query, out, cache, block_table, live_rows, sequences, positions, cached, parts, part_weights, counters,
    QUERY_WIDTH: tl.constexpr, TABLE_WIDTH: tl.constexpr, BLOCK_STRIDE: tl.constexpr, DIM: tl.constexpr,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, WARPS: tl.constexpr, SPLITS: tl.constexpr, LOOP: tl.constexpr,
):  # fmt: skip
    """A program takes one row and one KV head, with a warp for each block. Keys and values load straight into the
    tensor cores' operands."""
    start_next()
    MMA: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    A: tl.constexpr = gl.DotOperandLayout(0, MMA, 8)
    B: tl.constexpr = gl.DotOperandLayout(1, MMA, 8)
    row, kv_head, split = gl.program_id(0), gl.program_id(1), gl.program_id(2)
    sequence, length = gl.load(sequences + row), gl.load(positions + row) + 1
    runs = (length + WARPS * BLOCK - 1) // (WARPS * BLOCK)
    if (split >= runs) | (row >= gl.load(live_rows)):
        wait_for_previous()
        return
    block_table += sequence * TABLE_WIDTH
    cache += kv_head * (2 * BLOCK * DIM)
    # This step writes no block before `first_new`.
    first_new, last = gl.load(cached + sequence) // BLOCK, (length - 1) // BLOCK
    block = split * WARPS + axis(WARPS, 0, B)
    base = cache + gl.load(block_table + block, block <= last, 0).to(gl.int64) * BLOCK_STRIDE
    key_at = _key_of_column(axis(BLOCK, 2, B)) * DIM + axis(DIM, 1, B)
    value_at = BLOCK * DIM + axis(DIM, 2, B) * BLOCK + axis(BLOCK, 1, B)
    keys = gl.load(base + key_at, block < first_new, 0.0)
    values = gl.load(base + value_at, block < first_new, 0.0)
    member = axis(16, 1, A)
    query += row * QUERY_WIDTH
    queries = query + (kv_head * GROUP + member) * DIM + axis(DIM, 2, A) + 0 * axis(WARPS, 0, A)

    wait_for_previous()
    queries = gl.load(queries, member < GROUP, 0.0)
    fresh = (block >= first_new) & (block <= last)
    keys, values = gl.load(base + key_at, fresh, keys), gl.load(base + value_at, fresh, values)
    peak = gl.full([WARPS, 16], -1e30, gl.float32, gl.SliceLayout(2, MMA))
    total, mixed = peak * 0, gl.zeros([WARPS, 16, DIM], gl.float32, MMA)
    peak, total, mixed = _attend(
        queries, keys, values, split, length, peak, total, mixed, WARPS, DIM, MMA, A, B
    )
    if LOOP:
        for run in range(split + SPLITS, runs, SPLITS):
            block = run * WARPS + axis(WARPS, 0, B)
            number = gl.load(block_table + block, block <= last, 0)
            base = cache + number.to(gl.int64) * BLOCK_STRIDE
            keys = gl.load(base + key_at, block <= last, 0.0)
            values = gl.load(base + value_at, block <= last, 0.0)
            peak, total, mixed = _attend(
                queries, keys, values, run, length, peak, total, mixed, WARPS, DIM, MMA, A, B
            )

    # The warps' results are merged, and then the splits'.
    ACROSS: tl.constexpr = gl.BlockedLayout([WARPS, 1, 2], [1, 1, 32], [1, WARPS, 1], [2, 1, 0])
    OUT: tl.constexpr = gl.SliceLayout(0, ACROSS)
    mixed, _ = gl.split(gl.permute(gl.reshape(mixed, [WARPS, 2, 8, DIM]), [0, 2, 3, 1]))
    both, _ = gl.split(gl.permute(gl.reshape(gl.join(peak, total), [WARPS, 2, 8, 2]), [0, 2, 3, 1]))
    shared_mixed = gl.allocate_shared_memory(
        gl.float32, [WARPS, 8, DIM], gl.SwizzledSharedLayout(8, 1, 4, [2, 1, 0]), mixed
    )
    shared_both = gl.allocate_shared_memory(
        gl.float32, [WARPS, 8, 2], gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]), both
    )
    peaks, totals = gl.split(shared_both.load(ACROSS))
    peaks = gl.convert_layout(peaks, gl.SliceLayout(2, ACROSS))
    totals = gl.convert_layout(totals, gl.SliceLayout(2, ACROSS))
    highest = gl.max(peaks, 0)
    weights = gl.exp2(peaks - highest[None, :])
    mass = gl.convert_layout(gl.sum(weights * totals, 0), gl.SliceLayout(1, OUT))
    result = gl.sum(shared_mixed.load(ACROSS) * weights[:, :, None], 0) / mass[:, None]

    head = gl.arange(0, 8, gl.SliceLayout(1, OUT))
    dim = gl.arange(0, DIM, gl.SliceLayout(0, OUT))[None, :]
    first, used = (row * KV_HEADS + kv_head) * GROUP, gl.minimum(runs, SPLITS)
    if SPLITS > 1:  # noqa: SIM102, since only this test is made at compile time
        if used > 1:
            own = (first + head) * SPLITS + split
            gl.store(parts + own[:, None] * DIM + dim, result, head[:, None] < GROUP)
            log_weight = gl.convert_layout(highest, gl.SliceLayout(1, OUT)) + gl.log2(mass)
            gl.store(part_weights + own, log_weight, head < GROUP)
            barrier()
            counter = counters + row * KV_HEADS + kv_head
            if gl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") != used - 1:
                return
            gl.store(counter, 0)
            other, of_head = axis(SPLITS, 0, ACROSS), axis(8, 1, ACROSS)
            at, there = (first + of_head) * SPLITS + other, (of_head < GROUP) & (other < used)
            logs = gl.load(part_weights + at, there, -1e30, cache_modifier=".cg")
            pieces = gl.load(
                parts + at * DIM + axis(DIM, 2, ACROSS), there, 0.0, cache_modifier=".cg"
            )
            shares = gl.exp2(logs - gl.max(logs, 0)[None, :, :])
            result = gl.sum(pieces * shares, 0) / gl.sum(shares, 0)
    gl.store(out + (first + head)[:, None] * DIM + dim, result, head[:, None] < GROUP)


@jit
def _key_of_column(column):
    """In this order, the scores come out in the registers from which the next product takes them."""
    return column % 8 // 2 * 8 + column // 8 * 2 + column % 2


@jit
def _attend(
    queries, keys, values, run, length, peak, total, mixed,
    WARPS: tl.constexpr, DIM: tl.constexpr, MMA: tl.constexpr, A: tl.constexpr, B: tl.constexpr,
):  # fmt: skip
    """One step of the online softmax, which each warp keeps by itself."""
    scores = mma_v2(queries, keys, gl.zeros([WARPS, 16, BLOCK], gl.float32, MMA))
    scores *= 1.44269504 / DIM**0.5
    key = (run * WARPS + axis(WARPS, 0, MMA)) * BLOCK + _key_of_column(axis(BLOCK, 2, MMA))
    scores = gl.where(key < length, scores, -float("inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 2))
    weights, decay = gl.exp2(scores - new_peak[:, :, None]), gl.exp2(peak - new_peak)
    total = total * decay + gl.sum(weights, 2)
    weights = gl.permute(gl.reshape(weights.to(gl.bfloat16), [WARPS, 16, 4, 4, 2]), [0, 1, 3, 2, 4])
    weights = gl.convert_layout(gl.reshape(weights, [WARPS, 16, BLOCK]), A, assert_trivial=True)
    seen = (run * WARPS + axis(WARPS, 0, B)) * BLOCK + axis(BLOCK, 1, B) < length
    values = gl.where(seen, values, gl.zeros_like(values))
    return new_peak, total, mma_v2(weights, values, mixed * decay[:, :, None])
