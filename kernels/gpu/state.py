# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The ops with recurrent state. A sequence may save over its source, so one program reads and writes each part."""

import torch
import triton
import triton.language as tl

from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Kernel, Scratch
from llamita.kernels.ops import Conv, DeltaRule

CHANNELS, STRIP = tl.constexpr(128), tl.constexpr(DeltaRule.STRIP)
SCAN = tl.constexpr(1024)  # rows that are searched at once for a save
SOME_HEADS = tl.constexpr(8)  # of one row, for a program
COLUMNS = 8  # of a DeltaNet state, for one warp


def conv(op: Conv) -> Kernel:
    (taps, channels), rows, sequences = op.filter.shape, len(op.out), _most_sequences(op)
    height = 16 if rows > 256 else Conv.MOST_TAPS
    return Kernel(
        conv_kernel,
        (triton.cdiv(channels, CHANNELS.value), sequences + triton.cdiv(rows, height) - 1),
        *(op.x, op.x.stride(0), op.filter, op.bias, op.out, channels),
        *(sequences, *_state_arguments(op)),
        GATED=op.gated,
        TAPS=taps,
        ROWS=height,
        LINES=triton.next_power_of_2(taps),
        SEQUENCES=triton.next_power_of_2(len(op.batch.context.device)),
    )


def delta_rule(op: DeltaRule, scratch: Scratch) -> list[Kernel]:
    """Only the recurrence takes rows in turn. A state's columns are independent, so each warp takes a few."""
    values = scratch.take(torch.float32, *op.out.shape)  # and then the results
    factors = scratch.take(torch.float32, len(op.out), op.heads, 4)
    by_rows = len(op.out), triton.cdiv(op.heads, SOME_HEADS.value)
    gates, live = (op.gates, op.gates.stride(0)), op.batch.rows
    heads = {"HEADS": op.heads, "VALUE_DIM": op.value_dim}
    keys = {"KEY_HEADS": op.key_heads, "KEY_DIM": op.key_dim}
    keys["LINES"] = triton.next_power_of_2(op.key_dim)
    whole = heads | {"SPAN": triton.next_power_of_2(op.value_dim)}
    return [
        Kernel(
            delta_inputs_kernel,
            by_rows,
            op.qkv,
            *gates,
            op.rates,
            values,
            factors,
            live,
            **whole,
            **keys,
        ),
        Kernel(
            delta_rule_kernel,
            (triton.cdiv(op.value_dim, COLUMNS), op.heads, _most_sequences(op)),
            *(op.qkv, values, factors, *_state_arguments(op)),
            **heads | keys,
            COLUMNS=COLUMNS,
            STAGES=4,
            num_warps=1,
        ),
        Kernel(gated_norm_kernel, by_rows, values, *gates, *op.norm, op.out, live, **whole),
    ]


def _most_sequences(op: Conv | DeltaRule) -> int:
    return min(len(op.out), len(op.batch.context.device))


def _state_arguments(op: Conv | DeltaRule) -> tuple[object, ...]:
    batch = op.batch
    fields = batch.sequences, batch.query_start, batch.state_sources, batch.state_saves
    return op.state, op.state.stride(0), *fields


@triton.jit
def conv_kernel(
    x, x_stride, filter, bias, out, channels,
    most_sequences, state, state_stride, live_sequences, query_start, sources, saves,
    GATED: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, LINES: tl.constexpr, SEQUENCES: tl.constexpr,
):  # fmt: skip
    """A program for each sequence takes its first ROWS rows, and its saves. The rest share out all later rows."""
    follow()
    sequence, live = tl.program_id(1), tl.load(live_sequences)
    is_first, top = sequence < most_sequences, (sequence - most_sequences + 1) * ROWS
    if not is_first:
        each = tl.arange(0, SEQUENCES)
        ends = tl.load(query_start + each + 1, each < live, top + 1)
        sequence = tl.sum((ends <= top).to(tl.int32), 0)
    if sequence >= live:
        return
    first, end = tl.load(query_start + sequence), tl.load(query_start + sequence + 1)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    row = tl.where(is_first, first, top) + tl.arange(0, ROWS)[:, None]
    inside, source = channel < channels, tl.load(sources + sequence)
    own = inside & (row < end) & (row >= first + tl.where(is_first, 0, ROWS))
    earlier = state + source.to(tl.int64) * state_stride + (TAPS - 1 - first) * channels + channel
    places = x + channel, x_stride, channels, first, earlier, tl.where(source >= 0, first, -TAPS)

    y = tl.full((ROWS, CHANNELS), 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        weights = tl.load(filter + tap * channels + channel, inside, 0.0)
        y += weights * _filter_inputs(row - (TAPS - 1 - tap), own, *places, GATED)
    if bias is not None:
        y += tl.load(bias + channel, inside, 0.0)
    if GATED:
        y *= tl.load(x + row * x_stride + channels + channel, own, 0.0).to(tl.float32)
    else:
        y *= tl.sigmoid(y)
    tl.store(out + row * channels + channel, y, own)
    if not is_first:
        return

    # A save over the source comes last, since those of the first rows read it.
    line = tl.arange(0, LINES)[:, None]
    kept = inside & (line < TAPS - 1)
    postponed, postponed_lines = tl.full((LINES, CHANNELS), 0.0, tl.float32), 0
    while first < end:
        scanned = end - SCAN + tl.arange(0, SCAN)
        saved = tl.load(saves + scanned, scanned >= first, -1) >= 0
        end = tl.max(tl.where(saved, scanned, end - SCAN), 0)
        slot = tl.load(saves + end, end >= first, -1)
        if slot >= 0:
            latest = _filter_inputs(end - (TAPS - 2) + line, kept, *places, GATED)
            if slot == source:
                postponed, postponed_lines = latest, TAPS - 1
            else:
                snapshot = state + slot.to(tl.int64) * state_stride
                tl.store(snapshot + line * channels + channel, latest, kept)
    tl.debug_barrier()  # every thread has read the source
    cells = earlier + (first - (TAPS - 1) + line) * channels
    tl.store(cells, postponed, inside & (line < postponed_lines))


@triton.jit
def _filter_inputs(
    row, wanted, x, stride, channels, first, earlier, state_end, GATED: tl.constexpr
):
    """Those of rows before a sequence's first are in its state."""
    in_step = wanted & (row >= first)
    values = tl.load(x + row * stride, in_step, 0.0).to(tl.float32)
    if GATED:
        values *= tl.load(x + row * stride + 2 * channels, in_step, 0.0).to(tl.float32)
    return values + tl.load(earlier + row * channels, wanted & (row < state_end), 0.0)


@triton.jit
def delta_inputs_kernel(
    qkv, gates, gates_stride, rates, values, factors, live_rows,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, SPAN: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """All that does not depend on the state: the gates, and the scales that give q and k unit length."""
    follow()
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    row, head = tl.program_id(0), tl.program_id(1) * SOME_HEADS + tl.arange(0, SOME_HEADS)[:, None]
    alive = head < tl.where(row < tl.load(live_rows), HEADS, 0)
    line, column = tl.arange(0, LINES)[None, :], tl.arange(0, SPAN)[None, :]
    qkv += row * (2 * KEYS + HEADS * VALUE_DIM)
    queries, in_key = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + line, alive & (line < KEY_DIM)
    query = tl.load(queries, in_key, 0.0).to(tl.float32)
    key = tl.load(queries + KEYS, in_key, 0.0).to(tl.float32)
    query_scale = tl.rsqrt(tl.sum(query * query, 1) + 1e-6)[:, None] * KEY_DIM**-0.5
    key_scale = tl.rsqrt(tl.sum(key * key, 1) + 1e-6)[:, None]

    gates += row * gates_stride + HEADS * VALUE_DIM + head
    strength = tl.sigmoid(tl.load(gates, alive, 0.0).to(tl.float32)) * key_scale
    raw = tl.load(gates + HEADS, alive, 0.0).to(tl.float32) + tl.load(
        rates + HEADS + head, alive, 0.0
    )
    softplus = tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw)))
    decay = tl.exp(-tl.exp(tl.load(rates + head, alive, 0.0)) * softplus)
    own, inside = head * VALUE_DIM + column, alive & (column < VALUE_DIM)
    value = tl.load(qkv + 2 * KEYS + own, inside, 0.0).to(tl.float32)
    tl.store(values + row * HEADS * VALUE_DIM + own, value * strength, inside)
    factors += (row * HEADS + head) * 4
    tl.store(factors, decay, alive)
    tl.store(factors + 1, decay * key_scale * strength, alive)
    tl.store(factors + 2, decay * query_scale, alive)
    tl.store(factors + 3, tl.sum(query * key, 1)[:, None] * query_scale, alive)


@triton.jit
def delta_rule_kernel(
    qkv, values, factors, state, state_stride, live_sequences, query_start, sources, saves,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    LINES: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    follow()
    head, sequence = tl.program_id(1), tl.program_id(2)
    if sequence >= tl.load(live_sequences):
        return
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    line, column = tl.arange(0, LINES), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = line < KEY_DIM, column < VALUE_DIM
    strip = head * ((VALUE_DIM + STRIP - 1) // STRIP) + column[None, :] // STRIP
    cells = state + (strip * KEY_DIM + line[:, None]) * STRIP + column[None, :] % STRIP
    inside = in_key[:, None] & in_value[None, :]
    source = tl.load(sources + sequence).to(tl.int64)
    earlier = (line < tl.where(source >= 0, KEY_DIM, 0))[:, None] & in_value[None, :]
    held = tl.load(cells + source * state_stride, earlier, 0.0)

    first, end = tl.load(query_start + sequence), tl.load(query_start + sequence + 1)
    for row in tl.range(first, end, num_stages=STAGES):
        queries = qkv + row * (2 * KEYS + VALUES) + head // (HEADS // KEY_HEADS) * KEY_DIM + line
        query = tl.load(queries, in_key, 0.0).to(tl.float32)[:, None]
        key = tl.load(queries + KEYS, in_key, 0.0).to(tl.float32)[:, None]
        own, factor = (
            values + row * VALUES + head * VALUE_DIM + column,
            factors + (row * HEADS + head) * 4,
        )
        # Both sums are of the state before this row, so neither waits for the other.
        recalled, read = tl.sum(held * key, 0), tl.sum(held * query, 0)
        change = tl.load(own, in_value, 0.0) - tl.load(factor + 1) * recalled
        held = tl.load(factor) * held + key * change[None, :]
        tl.store(own, tl.load(factor + 2) * read + tl.load(factor + 3) * change, in_value)
        slot = tl.load(saves + row).to(tl.int64)
        if slot >= 0:
            tl.store(cells + slot * state_stride, held, inside)


@triton.jit
def gated_norm_kernel(
    x, gates, gates_stride, gain, epsilon, out, live_rows,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    follow()
    row, head = tl.program_id(0), tl.program_id(1) * SOME_HEADS + tl.arange(0, SOME_HEADS)[:, None]
    column = tl.arange(0, SPAN)[None, :]
    inside = (head < tl.where(row < tl.load(live_rows), HEADS, 0)) & (column < VALUE_DIM)
    own = head * VALUE_DIM + column
    values = tl.load(x + row * HEADS * VALUE_DIM + own, inside, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / VALUE_DIM + epsilon)[:, None]
    values *= tl.load(gain + column, column < VALUE_DIM, 0.0)
    z = tl.load(gates + row * gates_stride + own, inside, 0.0).to(tl.float32)
    tl.store(out + row * HEADS * VALUE_DIM + own, values * z * tl.sigmoid(z), inside)
