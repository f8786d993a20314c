# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Flash attention over the paged KV, for any mix of prompts and decoding sequences.

A program takes some tokens of one sequence, with all the query heads that share one KV head, so each key is read
once for the group. With few tokens in a step, several programs split the context between them.
"""

import math

import torch
import triton
import triton.language as tl

from llamita.kernels.gpu import tiles
from llamita.kernels.gpu.cache import (
    BLOCK,
    cache_arguments,
    head_tile,
    int8_arguments,
    key_offset,
    load_rotated,
    value_offset,
)
from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Kernel, Scratch
from llamita.kernels.gpu.split import arrives_last, load_part
from llamita.kernels.gpu.widen import widen
from llamita.kernels.ops import Attention

MIN_SPLIT_KEYS = 128
# A peak of -inf would give NaN to a token that sees no key in its split.
LOWEST = tl.constexpr(-1e30)


def candidates(op: Attention) -> list[tiles.Tile]:
    seen = min(op.max_context, op.window or op.max_context)
    return tiles.candidates(tiles.ATTENTION, len(op.query), seen // MIN_SPLIT_KEYS)


def attention(op: Attention, config: str | None, scratch: Scratch) -> Kernel:
    rows, heads, head_dim = op.query.shape
    batch, kv_heads, device = op.batch, op.cache.kv_heads, scratch.device
    group, dims = heads // kv_heads, head_tile(head_dim)
    # The default is for the usual step of this size: one long prompt, or a token from each of several sequences.
    tile = tiles.choose(
        candidates(op), config, lambda tile: triton.cdiv(rows * heads, tile.shape[0]), device
    )
    pairs, keys = max(tile.shape[0], triton.next_power_of_2(group)), tile.shape[1]
    if dims > 128:  # to fit shared memory
        pairs, keys = max(min(pairs, 64), triton.next_power_of_2(group)), keys // 2
    sequences = min(rows, len(batch.context.device))
    # Every sequence may end in a tile of one token.
    most_tiles = sequences + (rows - sequences) // (pairs // group)

    parts = part_weights = counters = None
    if tile.splits > 1:
        parts = scratch.take(torch.float32, rows * heads, tile.splits, head_dim)
        part_weights = scratch.take(torch.float32, rows * heads, tile.splits)
        counters = scratch.counters(most_tiles * kv_heads)
    return Kernel(
        attention_kernel,
        (most_tiles, kv_heads, tile.splits),
        *(op.query, op.query.stride(0), op.out, math.log2(math.e) / math.sqrt(head_dim)),
        *(batch.sequences, batch.query_start, batch.context),
        *(batch.block_table, batch.block_table.device.stride(0), parts, part_weights, counters),
        *(*int8_arguments(op.cache, scratch), *cache_arguments(op.cache)),
        CAUSAL=op.causal,
        WINDOW=op.window,
        GROUP=group,
        SEQUENCES=triton.next_power_of_2(len(batch.context.device)),
        PAIRS=pairs,
        KEYS=keys,
        DIMS=dims,
        **tile.options(device),
    )


@triton.jit
def attention_kernel(
    query, query_stride, out, scale,
    live_sequences, query_start, contexts,
    block_table, table_stride, parts, part_weights, counters,
    scales, key_rotation, centre, balance,
    keys, values, block_stride, head_stride, HEAD_DIM: tl.constexpr, PACK: tl.constexpr, CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr, GROUP: tl.constexpr, SEQUENCES: tl.constexpr, PAIRS: tl.constexpr, KEYS: tl.constexpr,
    DIMS: tl.constexpr,
):  # fmt: skip
    follow()
    TOKENS: tl.constexpr = PAIRS // GROUP
    KEY_DIM: tl.constexpr = HEAD_DIM if scales is None else (HEAD_DIM + 31) // 32 * 32
    # A prompt's last tiles take longest, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)

    # Tiles are numbered through the sequences in order.
    each, live = tl.arange(0, SEQUENCES), tl.load(live_sequences)
    ends = tl.load(query_start + each + 1, each < live, 0)
    lengths = ends - tl.load(query_start + each, each < live, 0)
    tile_counts = (lengths + TOKENS - 1) // TOKENS
    earlier = tl.cumsum(tile_counts, 0) <= tile
    sequence = tl.sum(earlier.to(tl.int32), 0)
    if sequence >= live:
        return
    first_row = tl.load(query_start + sequence)
    first_row += (tile - tl.sum(tl.where(earlier, tile_counts, 0), 0)) * TOKENS
    end_row = tl.load(query_start + sequence + 1)
    row_to_position = tl.load(contexts + sequence) - end_row
    end_row = tl.minimum(end_row, first_row + TOKENS)
    visible = end_row + row_to_position if CAUSAL else tl.load(contexts + sequence)
    skipped = 0  # steps before the window
    if WINDOW:
        skipped = tl.maximum(first_row + row_to_position + 1 - WINDOW, 0) // KEYS
        visible = tl.minimum(visible, end_row + row_to_position + WINDOW - 1)

    pair, dim = tl.arange(0, PAIRS), tl.arange(0, DIMS)
    row, head = first_row + pair // GROUP, kv_head * GROUP + pair % GROUP
    alive = row < end_row
    inside = alive[:, None] & (dim < HEAD_DIM)[None, :]
    heads = query + row * query_stride + head * HEAD_DIM
    if scales is None:
        q = tl.load(heads[:, None] + dim[None, :], inside, 0.0)
    else:
        q = load_rotated(heads, alive, kv_head, key_rotation, None, balance, HEAD_DIM, DIMS, None)
        q = q.to(query.dtype.element_ty)

    peak, total = tl.full((PAIRS,), LOWEST, tl.float32), tl.full((PAIRS,), 0.0, tl.float32)
    mixed = tl.full((PAIRS, DIMS), 0.0, tl.float32)
    steps = (visible + KEYS - 1) // KEYS - skipped
    for step in range(skipped + steps * split // splits, skipped + steps * (split + 1) // splits):
        position = step * KEYS + tl.arange(0, KEYS)
        block = step * (KEYS // BLOCK) + tl.arange(0, KEYS) // BLOCK
        token = tl.arange(0, KEYS) % BLOCK
        block = tl.load(block_table + sequence * table_stride + block, block * BLOCK < visible, 0)
        base = block.to(tl.int64) * block_stride + kv_head * head_stride
        # Places past the context may hold NaN. A key spoils only its own score, which is replaced, but a value would
        # spoil the sum even at weight zero. Both are read in whole vectors, with no mask along the tokens.
        k_offset = base[None, :] + key_offset(token[None, :], dim[:, None], HEAD_DIM, PACK)
        k = tl.load(keys + k_offset, (dim < KEY_DIM)[:, None], 0.0)
        v_offset = base[:, None] + value_offset(token[:, None], dim[None, :], HEAD_DIM, PACK)
        v = tl.load(values + v_offset, (dim < HEAD_DIM)[None, :], 0.0)
        if scales is None:
            v = tl.where((position < visible)[:, None], v.to(tl.float32), 0.0).to(v.dtype)
        seen = position[None, :] <= ((row + row_to_position)[:, None] if CAUSAL else visible - 1)
        if WINDOW:
            seen &= tl.abs(position[None, :] - (row + row_to_position)[:, None]) < WINDOW
        scores = tl.dot(q, _operand(k, q.dtype))
        if scales is not None:
            scores *= tl.load(scales + base // 4 + token)[None, :]
        scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        if scales is not None:
            weights *= tl.load(scales + base // 4 + BLOCK + token, position < visible, 0.0)[None, :]
        mixed = tl.dot(weights.to(q.dtype), _operand(v, q.dtype), mixed * decay[:, None])

    index = row * (tl.num_programs(1) * GROUP) + head
    if parts is not None:
        total = tl.maximum(total, 1.0)  # it is less only if the token saw no key
        part = parts + (index * splits * HEAD_DIM)[:, None] + dim[None, :]
        part_weight = part_weights + index * splits
        tl.store(part + split * HEAD_DIM, mixed / total[:, None], inside)
        tl.store(part_weight + split, peak + tl.log2(total), alive)
        if not arrives_last(counters + tile * tl.num_programs(1) + kv_head, splits):
            return
        peak, total = tl.full((PAIRS,), LOWEST, tl.float32), tl.full((PAIRS,), 0.0, tl.float32)
        mixed = tl.full((PAIRS, DIMS), 0.0, tl.float32)
        for other in tl.range(splits, loop_unroll_factor=4):
            log_weight = load_part(part_weight + other, alive)
            new_peak = tl.maximum(peak, log_weight)
            weight, decay = tl.exp2(log_weight - new_peak), tl.exp2(peak - new_peak)
            mixed *= decay[:, None]
            mixed += load_part(part + other * HEAD_DIM, inside) * weight[:, None]
            peak, total = new_peak, total * decay + weight
    tl.store(out + index[:, None] * HEAD_DIM + dim[None, :], mixed / total[:, None], inside)


@triton.jit
def _operand(stored, dtype: tl.constexpr):
    values = widen(stored).to(dtype)
    if stored.dtype == tl.int8 and tl.target_info.is_cuda():
        # Keeps the widening where the bytes are loaded. Triton would move it to the product, and then fails to compile.
        values = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [values], tl.bfloat16, is_pure=False, pack=2
        )
    return values
