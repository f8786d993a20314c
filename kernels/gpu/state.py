# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The ops with state. A program keeps its part of one sequence's state in registers, and takes the rows in turn."""

import triton
import triton.language as tl

from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.ops import Conv, DeltaRule

CHANNELS, STRIP = tl.constexpr(128), tl.constexpr(DeltaRule.STRIP)


def conv(op: Conv) -> Kernel:
    taps, channels = op.filter.shape
    return Kernel(
        conv_kernel,
        (_most_sequences(op), triton.cdiv(channels, CHANNELS.value)),
        *(op.x, op.x.stride(0), op.filter, op.bias, op.out, channels, *_state_arguments(op)),
        GATED=op.gated,
        TAPS=taps,
        LINES=triton.next_power_of_2(taps),
    )


def delta_rule(op: DeltaRule) -> Kernel:
    return Kernel(
        delta_rule_kernel,
        (_most_sequences(op), op.heads),
        *(op.qkv, op.gates, op.gates.stride(0), op.rates, *op.norm, op.out, *_state_arguments(op)),
        HEADS=op.heads,
        KEY_HEADS=op.key_heads,
        KEY_DIM=op.key_dim,
        VALUE_DIM=op.value_dim,
        LINES=triton.next_power_of_2(op.key_dim),
        COLUMNS=triton.next_power_of_2(op.value_dim),
        num_warps=8,
    )


def _most_sequences(op: Conv | DeltaRule) -> int:
    return min(len(op.out), len(op.batch.context.device))


def _state_arguments(op: Conv | DeltaRule) -> tuple[object, ...]:
    batch = op.batch
    fields = batch.sequences, batch.query_start, batch.state_sources, batch.state_saves
    return op.state, op.state.stride(0), *fields


@triton.jit
def conv_kernel(
    x, x_stride, filter, bias, out, channels,
    state, state_stride, live_sequences, query_start, sources, saves,
    GATED: tl.constexpr, TAPS: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    follow()
    sequence = tl.program_id(0)
    if sequence >= tl.load(live_sequences):
        return
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    line = tl.arange(0, LINES)[:, None]
    inside = channel < channels
    source = tl.load(sources + sequence).to(tl.int64)
    earlier = inside[None, :] & (line < tl.where(source >= 0, TAPS - 1, 0))
    # A ring of the latest inputs. Each row takes the line of the oldest.
    ring = tl.load(state + source * state_stride + line * channels + channel[None, :], earlier, 0.0)
    tl.debug_barrier()  # a save may overwrite what another thread has yet to read
    first_row, in_ring = tl.load(query_start + sequence), inside[None, :] & (line < TAPS)
    for row in range(first_row, tl.load(query_start + sequence + 1)):
        inputs = x + row * x_stride + channel
        value = tl.load(inputs, inside, 0.0).to(tl.float32)
        if GATED:
            value *= tl.load(inputs + 2 * channels, inside, 0.0).to(tl.float32)
        tap = (line + TAPS - (row - first_row) % TAPS) % TAPS
        ring = tl.where((tap == TAPS - 1) & in_ring, value[None, :], ring)
        offset = tap * channels + channel[None, :]
        y = tl.sum(ring * tl.load(filter + offset, in_ring, 0.0), 0)
        if bias is not None:
            y += tl.load(bias + channel, inside, 0.0)
        y *= tl.load(inputs + channels, inside, 0.0).to(tl.float32) if GATED else tl.sigmoid(y)
        tl.store(out + row * channels + channel, y, inside)
        slot = tl.load(saves + row).to(tl.int64)
        if slot >= 0:
            tl.store(state + slot * state_stride + offset - channels, ring, in_ring & (tap > 0))


@triton.jit
def delta_rule_kernel(
    qkv, gates, gates_stride, rates, gain, epsilon, out,
    state, state_stride, live_sequences, query_start, sources, saves,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    LINES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    follow()
    sequence, head = tl.program_id(0), tl.program_id(1)
    if sequence >= tl.load(live_sequences):
        return
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    line, column = tl.arange(0, LINES), tl.arange(0, COLUMNS)
    in_key, in_value = line < KEY_DIM, column < VALUE_DIM
    strip = head * ((VALUE_DIM + STRIP - 1) // STRIP) + column[None, :] // STRIP
    cells = state + (strip * KEY_DIM + line[:, None]) * STRIP + column[None, :] % STRIP
    inside = in_key[:, None] & in_value[None, :]
    source = tl.load(sources + sequence).to(tl.int64)
    earlier = (line < tl.where(source >= 0, KEY_DIM, 0))[:, None] & in_value[None, :]
    held = tl.load(cells + source * state_stride, earlier, 0.0)
    rate, bias = tl.exp(tl.load(rates + head)), tl.load(rates + HEADS + head)
    gains, own = tl.load(gain + column, in_value, 0.0), head * VALUE_DIM + column

    for row in range(tl.load(query_start + sequence), tl.load(query_start + sequence + 1)):
        inputs = qkv + row * (2 * KEYS + VALUES)
        scalars = gates + row * gates_stride + VALUES + head
        queries = inputs + head // (HEADS // KEY_HEADS) * KEY_DIM + line
        query, key = _load_unit(queries, in_key) * KEY_DIM**-0.5, _load_unit(queries + KEYS, in_key)
        value = tl.load(inputs + 2 * KEYS + own, in_value, 0.0).to(tl.float32)
        raw = tl.load(scalars + HEADS).to(tl.float32) + bias
        held *= tl.exp(-rate * (tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw)))))
        change = (value - tl.sum(held * key, 0)) * tl.sigmoid(tl.load(scalars).to(tl.float32))
        held += key * change[None, :]
        result = tl.sum(held * query, 0)
        result *= tl.rsqrt(tl.sum(result * result, 0) / VALUE_DIM + epsilon) * gains
        z = tl.load(gates + row * gates_stride + own, in_value, 0.0).to(tl.float32)
        tl.store(out + row * VALUES + own, result * z * tl.sigmoid(z), in_value)
        slot = tl.load(saves + row).to(tl.int64)
        if slot >= 0:
            tl.store(cells + slot * state_stride, held, inside)


@triton.jit
def _load_unit(pointers, inside):
    """As a column of unit length."""
    values = tl.load(pointers, inside, 0.0).to(tl.float32)
    return (values * tl.rsqrt(tl.sum(values * values, 0) + 1e-6))[:, None]
