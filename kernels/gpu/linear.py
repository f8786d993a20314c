# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The matrix product: weights widened in registers, bf16 activations, float32 sums.

It computes the transpose, weights @ x.T. Tensor cores take their left operand from registers, where the widened
weights already are, and a step's few rows then pad only the narrow side of the instruction.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from llamita.kernels.device import Device
from llamita.kernels.gpu import tiles
from llamita.kernels.gpu.launch import Kernel, Scratch
from llamita.kernels.gpu.rows import normalize
from llamita.kernels.gpu.split import arrives_last, load_part
from llamita.kernels.gpu.widen import load_weights, weight_arguments
from llamita.kernels.memory import weights
from llamita.kernels.ops import Linear

GATE_RUN = tl.constexpr(weights.GATE_RUN)
MIN_SPLIT_INPUTS = 256


def candidates(op: Linear) -> list[tiles.Tile]:
    return tiles.candidates(tiles.LINEAR, len(op.x), min(8, op.weight.inputs // MIN_SPLIT_INPUTS))


def linear(op: Linear, config: str | None, device: Device, scratch: Scratch) -> list[Callable[[], object]]:
    x, weight, norm = op.x, op.weight, op.norm
    rows, outputs = len(x), len(weight.scale)

    def grid(tile: tiles.Tile) -> tuple[int, int]:
        return triton.cdiv(rows, tile.shape[0]), triton.cdiv(outputs, tile.shape[1])

    tile = tiles.choose(candidates(op), config, lambda tile: torch.Size(grid(tile)).numel(), device)
    tile_rows, tile_outputs, depth = tile.shape
    if weight.format == "bf16":  # the same bytes in a stage
        depth //= 2
    interpreted = device.kind == "cpu"  # the interpreter cannot multiply in bf16

    calls: list[Callable[[], object]] = []
    if norm and rows > tiles.DECODE_ROWS:  # too much work to repeat in every tile of outputs
        normed = scratch.take(torch.float32 if interpreted else torch.bfloat16, *x.shape)
        calls.append(normalize(x, norm, op.live, normed))
        x, norm = normed, None
    parts = counters = None
    if tile.splits > 1:
        count = torch.Size(grid(tile)).numel()
        parts = scratch.take(torch.float32, count, tile.splits, tile_outputs + 1, tile_rows)
        counters = scratch.counters(count)
    product = Kernel(
        linear_kernel,
        (*grid(tile), tile.splits),
        *(x, weight.inputs, op.live.device, *(norm or (None, 0.0))),
        *(*weight_arguments(weight, device), weight.scale, weight.bias, outputs),
        *(op.out, op.out.shape[1], parts, counters),
        EPILOGUE=op.epilogue,
        DOT=tl.float32 if interpreted else tl.bfloat16,
        ROWS=tile_rows,
        OUTPUTS=tile_outputs,
        DEPTH=depth,
        **tile.options(device),
    )
    return [*calls, product]


@triton.jit
def linear_kernel(
    x, inputs, live_rows, gain, epsilon,
    codes, group_scale, width, scale, bias, outputs,
    out, out_width, parts, counters,
    EPILOGUE: tl.constexpr, DOT: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    live = tl.load(live_rows)
    if tl.program_id(0) * ROWS >= live:
        return
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    alive = row < live
    weight_rows = tl.minimum(tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS), outputs - 1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    steps = (width + DEPTH - 1) // DEPTH

    y = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
    squares = tl.full((ROWS, DEPTH), 0.0, tl.float32)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        column = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        values = tl.load(x + row[:, None] * inputs + column, alive[:, None] & (column < inputs), 0.0)
        if gain is not None:  # the norm's divisor is the same along a row, so it can wait until the end
            values = values.to(tl.float32)
            squares += values * values
            values *= tl.load(gain + column, column < inputs, 0.0)
        tile = load_weights(codes, group_scale, width, weight_rows, step * DEPTH, DEPTH)
        y = tl.dot(tile.to(DOT), tl.trans(values.to(DOT)), y)
    square_sum = tl.sum(squares, 1)[None, :]

    if parts is not None:
        index = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        PART: tl.constexpr = (OUTPUTS + 1) * ROWS
        part_squares = parts + index * splits * PART + tl.arange(0, ROWS)[None, :]
        part_sums = part_squares + (1 + tl.arange(0, OUTPUTS)[:, None]) * ROWS
        tl.store(part_sums + split * PART, y)
        tl.store(part_squares + split * PART, square_sum)
        if not arrives_last(counters + index, splits):
            return
        y, square_sum = tl.full(y.shape, 0.0, tl.float32), tl.full(square_sum.shape, 0.0, tl.float32)
        for other in tl.range(splits, loop_unroll_factor=2):
            y += load_part(part_sums + other * PART, True)
            square_sum += load_part(part_squares + other * PART, True)

    if gain is not None:
        y *= tl.rsqrt(square_sum / inputs + epsilon)
    finish(y, row[None, :], alive[None, :], tl.program_id(1), scale, bias, outputs, out, out_width, EPILOGUE)


@triton.jit
def finish(y, row, alive, output_tile, scale, bias, outputs, out, out_width, EPILOGUE: tl.constexpr):
    """Scales a tile of [outputs, rows], adds the bias, and applies the epilogue."""
    OUTPUTS: tl.constexpr = y.shape[0]
    ROWS: tl.constexpr = y.shape[1]
    column = output_tile * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    y *= tl.load(scale + column, column < outputs, 0.0)
    if bias is not None:
        y += tl.load(bias + column, column < outputs, 0.0)
    if EPILOGUE == "swiglu":
        gate, up = tl.split(tl.permute(tl.reshape(y, (OUTPUTS // GATE_RUN // 2, 2, GATE_RUN, ROWS)), (0, 2, 3, 1)))
        y = tl.reshape(gate / (1 + tl.exp(-gate)) * up, (OUTPUTS // 2, ROWS))
        column = output_tile * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)[:, None]
    target, inside = out + row.to(tl.int64) * out_width + column, alive & (column < out_width)
    if EPILOGUE == "add":
        y += tl.load(target, inside).to(tl.float32)
    tl.store(target, y, inside)
