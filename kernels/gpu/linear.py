# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The matrix product: weights widened in registers, bf16 activations, float32 sums.

It computes the transpose, weights @ x.T. Tensor cores take their left operand from registers, where the widened
weights already are, and a step's few rows then pad only the narrow side of the instruction.
"""

import torch
import triton
import triton.language as tl

from llamita.kernels.gpu import tiles
from llamita.kernels.gpu.cache import rope_and_store, rope_arguments, store_int8
from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Kernel, Scratch
from llamita.kernels.gpu.rotate import rotate_rows
from llamita.kernels.gpu.rows import GATE_RUN, THREAD_RUN, activate, by_rows, by_thread, norm_kernel
from llamita.kernels.gpu.split import arrives_last, load_part
from llamita.kernels.gpu.widen import load_weights, rotated_copy, weight_arguments
from llamita.kernels.ops import Linear, RopeStore

MIN_SPLIT_INPUTS = 256
# A taller tile would move as many bytes as its weights have, so a launch before does it.
MOST_REORDERED_ROWS = 32
# The ptxas of earlier releases reuses registers that an unfinished wgmma is still reading: Triton's issue 9433.
UNSAFE_WGMMA = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)


def candidates(op: Linear) -> list[tiles.Tile]:
    return tiles.candidates(tiles.LINEAR, len(op.x), min(8, op.weight.inputs // MIN_SPLIT_INPUTS))


def linear(
    op: Linear, config: str | None, scratch: Scratch, rope: RopeStore | None = None
) -> list[Kernel]:
    """`rope` becomes the epilogue in a short step, if a tile holds whole heads. Otherwise it returns no kernels."""
    x, weight, norm, device = op.x, op.weight, op.norm, scratch.device
    among, head_dim = candidates(op), rope.cache.head_dim if rope else 0
    if rope:
        among = [
            tile for tile in among if tile.shape[1] % head_dim == 0 and config in (None, tile.name)
        ]
        # The epilogue pairs a head's two halves.
        if not among or len(x) > tiles.SPLIT_ROWS or rope.rotation[0].numel() < head_dim:
            return []
    tile = tiles.choose(among, config, lambda tile: _grid(op, tile).numel(), device)
    grid = _grid(op, tile)
    tile_rows, tile_outputs, depth = tile.shape
    if weight.format == "bf16":  # the same bytes in a stage
        depth //= 2
    interpreted, hopper = device.kind == "cpu", device.arch == "sm_90"
    # The interpreter cannot multiply in bf16.
    dtype = torch.float32 if interpreted else torch.bfloat16
    reorder = hopper and weight.format in ("fp8", "int8")

    kernels = []
    if rotated := rotated_copy(weight):
        x, norm = scratch.take(dtype, len(x), len(rotated.balance)), None
        kernels.append(rotate_rows(op.x, op.live, x, scratch, op.norm, before=rotated.balance))
    elif (op.norm and len(x) > tiles.DECODE_ROWS) or (reorder and tile_rows > MOST_REORDERED_ROWS):
        padding = -x.shape[1] % THREAD_RUN.value if reorder else 0
        x, norm = scratch.take(dtype, len(x), x.shape[1] + padding), None
        epilogue = "reorder" if reorder else "store"
        # Too much to repeat in every tile of outputs.
        kernels.append(by_rows(norm_kernel, op.x, op.live, op.norm, x, x.shape[1], epilogue))
    parts = counters = None
    if tile.splits > 1:
        part = tile_rows * (tile_outputs + 1)
        parts = scratch.take(torch.float32, grid.numel(), tile.splits, part)
        counters = scratch.counters(grid.numel())
    product = Kernel(
        linear_kernel,
        (*grid, tile.splits),
        *(x, x.shape[1], op.live, *(norm or (None, 0.0))),
        *(*weight_arguments(weight, scratch), weight.bias, len(weight.scale)),
        *(op.out, op.out.shape[1], parts, counters, rope_arguments(rope) if rope else None),
        HEAD_DIM=head_dim,
        EPILOGUE=op.epilogue,
        DOT=tl.float32 if interpreted else tl.bfloat16,
        ROWS=tile_rows,
        OUTPUTS=tile_outputs,
        DEPTH=depth,
        REORDER=reorder,
        REORDER_X=reorder and x is op.x,
        WAIT=hopper and UNSAFE_WGMMA and weight.format != "bf16",
        **tile.options(device),
    )
    return [*kernels, product, *(store_int8(rope, scratch) if rope else ())]


def _grid(op: Linear, tile: tiles.Tile) -> torch.Size:
    return torch.Size(
        [triton.cdiv(len(op.x), tile.shape[0]), triton.cdiv(len(op.weight.scale), tile.shape[1])]
    )


@triton.jit
def linear_kernel(
    x, inputs, live_rows, gain, epsilon,
    matrix, width, scale, bias, outputs,
    out, out_width, parts, counters, rope, HEAD_DIM: tl.constexpr,
    EPILOGUE: tl.constexpr, DOT: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    REORDER: tl.constexpr, REORDER_X: tl.constexpr, WAIT: tl.constexpr,
):  # fmt: skip
    first_row, output_tile = tl.program_id(0) * ROWS, tl.program_id(1)
    weight_rows = tl.minimum(output_tile * OUTPUTS + tl.arange(0, OUTPUTS), outputs - 1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    steps = (width + DEPTH - 1) // DEPTH
    follow()
    live = tl.load(live_rows)
    if first_row >= live:
        return
    row = first_row + tl.arange(0, ROWS)
    alive = row < live

    y = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
    squares = tl.full((ROWS, DEPTH), 0.0, tl.float32)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        column = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        source = x + row[:, None] * inputs + column
        values = tl.load(source, alive[:, None] & (column < inputs), 0.0)
        # The norm's divisor is the same along a row, so it can wait until the end.
        if gain is not None:
            values = values.to(tl.float32)
            squares += values * values
            values *= tl.load(gain + column, column < inputs, 0.0)
        tile = load_weights(matrix, width, weight_rows, step * DEPTH, DEPTH).to(DOT)
        values = values.to(DOT)
        if REORDER:
            tile = by_thread(tile)
        if REORDER_X:
            values = by_thread(values)
        y = tl.dot(tile, tl.trans(values), y)
        if WAIT and tl.target_info.is_cuda():  # any use of the result makes the loop wait for it
            y = tl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=f,f", [y], tl.float32, is_pure=True, pack=1
            )
    square_sum = tl.sum(squares, 1)[None, :]
    row, alive = row[None, :], alive[None, :]

    if parts is not None:  # a row's sums lie together, so idle rows cost no traffic
        index = output_tile * tl.num_programs(0) + tl.program_id(0)
        PART: tl.constexpr = (OUTPUTS + 1) * ROWS
        part, each = parts + index * splits * PART, tl.arange(0, ROWS)[None, :]
        part_squares = part + each
        part_sums = part + ROWS + each * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
        tl.store(part_sums + split * PART, y, alive)
        if gain is not None:
            tl.store(part_squares + split * PART, square_sum, alive)
        if not arrives_last(counters + index, splits):
            return
        y = tl.full(y.shape, 0.0, tl.float32)
        square_sum = tl.full(square_sum.shape, 0.0, tl.float32)
        for other in tl.range(splits, loop_unroll_factor=2):
            y += load_part(part_sums + other * PART, alive)
            if gain is not None:
                square_sum += load_part(part_squares + other * PART, alive)

    if gain is not None:
        y *= tl.rsqrt(square_sum / inputs + epsilon)
    y = scale_outputs(y, output_tile, scale, bias, outputs)
    if HEAD_DIM == 0:
        finish(y, row, alive, output_tile, out, out_width, EPILOGUE)
    else:
        HEADS: tl.constexpr = OUTPUTS // HEAD_DIM
        halves = tl.permute(tl.reshape(y, (HEADS, 2, HEAD_DIM // 2, ROWS)), (0, 3, 2, 1))
        low, high = tl.split(tl.reshape(halves, (HEADS * ROWS, HEAD_DIM // 2, 2)))
        line = tl.arange(0, HEADS * ROWS)[:, None]
        line_row, head = first_row + line % ROWS, output_tile * HEADS + line // ROWS
        rope_and_store(low, high, line_row, head, line_row < live, out, *rope)


@triton.jit
def scale_outputs(y, output_tile, scale, bias, outputs):
    """Scales a tile of [outputs, rows], and adds the bias."""
    column = output_tile * y.shape[0] + tl.arange(0, y.shape[0])[:, None]
    y *= tl.load(scale + column, column < outputs, 0.0)
    if bias is not None:
        y += tl.load(bias + column, column < outputs, 0.0)
    return y


@triton.jit
def finish(y, row, alive, output_tile, out, out_width, EPILOGUE: tl.constexpr):
    """Applies the epilogue to a tile of [outputs, rows]."""
    OUTPUTS: tl.constexpr = y.shape[0]
    ROWS: tl.constexpr = y.shape[1]
    column = output_tile * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    if EPILOGUE == "swiglu" or EPILOGUE == "geglu":
        runs = tl.reshape(y, (OUTPUTS // GATE_RUN // 2, 2, GATE_RUN, ROWS))
        gate, up = tl.split(tl.permute(runs, (0, 2, 3, 1)))
        y = tl.reshape(activate(gate, EPILOGUE) * up, (OUTPUTS // 2, ROWS))
        column = output_tile * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)[:, None]
    if EPILOGUE == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.5**0.5)
    target, inside = out + row.to(tl.int64) * out_width + column, alive & (column < out_width)
    if EPILOGUE == "add":
        y += tl.load(target, inside).to(tl.float32)
    tl.store(target, y, inside)
