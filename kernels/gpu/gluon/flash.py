# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Flash attention for the prompts of a step, in plain Triton. Only a tile's last steps mask anything."""

import triton
import triton.language as tl

from llamita.kernels.gpu.cache import BLOCK
from llamita.kernels.gpu.chain import start_next, wait_for_previous
from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.ops import Attention
from llamita.kernels.sizes import quarter_octave


def attend_prompts(op: Attention, prompts: int) -> Kernel:
    """For the rows after the decodes', which are of at most so many sequences."""
    (rows, heads, head_dim), batch, kv_heads = op.query.shape, op.batch, op.cache.kv_heads
    pairs, group = 128 if rows >= 2048 else 64, heads // kv_heads
    return Kernel(
        prompts_kernel,
        (kv_heads, quarter_octave(triton.cdiv(rows, pairs // group) + prompts - 1)),
        *(op.query, op.out, op.cache.keys, batch.block_table),
        *(batch.rows, batch.short_rows, batch.row_sequences),
        *(batch.query_start, batch.cached),
        QUERY_WIDTH=op.query.stride(0),
        TABLE_WIDTH=batch.block_table.device.stride(0),
        BLOCK_STRIDE=op.cache.keys.stride(0),
        DIM=head_dim,
        GROUP=group,
        KV_HEADS=kv_heads,
        PAIRS=pairs,
        KEYS=64,
        num_warps=pairs // 16,
        num_stages=3,
    )


@triton.jit
def _find_tile(live_rows, short_rows, sequences, query_start, cached, HEIGHT: tl.constexpr):
    """This program's sequence, first row, count of rows and first position. A count below 1 is no work.

    A prompt's first tile has the number that it would have if each prompt before it left one idle. That needs no
    running sum, so a bisection finds the prompt. The last tiles take longest, and start first.
    """
    skipped, live = tl.load(short_rows), tl.load(live_rows)
    earliest = tl.load(sequences + tl.minimum(skipped, live - 1))
    high = tl.load(sequences + live - 1)
    tile, low = (live - 1 - skipped) // HEIGHT + high - earliest - tl.program_id(1), earliest
    while low < high:
        middle = (low + high + 1) // 2
        begun = (tl.load(query_start + middle) - skipped) // HEIGHT + middle - earliest <= tile
        low, high = tl.where(begun, middle, low), tl.where(begun, high, middle - 1)
    begin, end = tl.load(query_start + low), tl.load(query_start + low + 1)
    offset = (tile - (begin - skipped) // HEIGHT - low + earliest) * HEIGHT
    rows = tl.where((tile >= 0) & (skipped < live), tl.minimum(end - begin - offset, HEIGHT), 0)
    return low, begin + offset, rows, tl.load(cached + low) + offset


@triton.jit
def prompts_kernel(
    query, out, cache, block_table, live_rows, short_rows, sequences, query_start, cached,
    QUERY_WIDTH: tl.constexpr, TABLE_WIDTH: tl.constexpr, BLOCK_STRIDE: tl.constexpr, DIM: tl.constexpr,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, PAIRS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes up to PAIRS // GROUP rows of one prompt, with the query heads of one KV head."""
    start_next()
    SCALE: tl.constexpr = 1.44269504 / DIM**0.5
    kv_head = tl.program_id(0)
    sequence, first, rows, start = _find_tile(
        live_rows, short_rows, sequences, query_start, cached, PAIRS // GROUP
    )
    wait_for_previous()
    if rows <= 0:
        return
    block_table += sequence * TABLE_WIDTH
    pair, dim, key = tl.arange(0, PAIRS), tl.arange(0, DIM), tl.arange(0, KEYS)
    row, head, alive = first + pair // GROUP, kv_head * GROUP + pair % GROUP, pair < rows * GROUP
    heads = query + (row * QUERY_WIDTH + head * DIM)[:, None]
    queries = tl.load(heads + dim[None, :], alive[:, None], 0.0)
    key_at = dim[:, None] + key[None, :] % BLOCK * DIM
    value_at = BLOCK * DIM + key[:, None] % BLOCK + dim[None, :] * BLOCK
    cache += kv_head * 2 * BLOCK * DIM
    peak, total = tl.full((PAIRS,), -1e30, tl.float32), tl.zeros((PAIRS,), tl.float32)
    mixed = tl.zeros((PAIRS, DIM), tl.float32)
    end, whole = start + rows, start // KEYS
    for EDGE in tl.static_range(2):
        first_step, end_step = whole if EDGE else 0, tl.cdiv(end, KEYS) if EDGE else whole
        for step in tl.range(first_step, end_step, num_stages=1 if EDGE else None):
            base = tl.zeros((KEYS,), tl.int64)
            for index in tl.static_range(KEYS // BLOCK):
                at = step * (KEYS // BLOCK) + index
                block = tl.load(block_table + (tl.minimum(at, (end - 1) // BLOCK) if EDGE else at))
                base = tl.where(key // BLOCK == index, block.to(tl.int64) * BLOCK_STRIDE, base)
            base = tl.max_constancy(tl.multiple_of(base, 16), BLOCK)
            scores = tl.dot(queries, tl.load(cache + base[None, :] + key_at))
            values = tl.load(cache + base[:, None] + value_at)
            if EDGE:
                seen = step * KEYS + key[None, :] <= start + pair[:, None] // GROUP
                scores = tl.where(seen, scores, -float("inf"))
                written = step * KEYS + key[:, None] < end
                values = tl.where(written, values.to(tl.float32), 0.0).to(tl.bfloat16)
            new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
            weights, decay = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(tl.bfloat16), values, mixed * decay[:, None])
    target = out + ((row * KV_HEADS * GROUP + head) * DIM)[:, None] + dim[None, :]
    tl.store(target, mixed / total[:, None], alive[:, None])
