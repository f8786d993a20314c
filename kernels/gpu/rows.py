# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The kernels that move whole rows: look-ups, norms and gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llamita.kernels.batch import Field
from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Kernel, Scratch
from llamita.kernels.gpu.rotate import rotate_back
from llamita.kernels.gpu.widen import load_weights, rotated_copy, weight_arguments
from llamita.kernels.layouts import weights
from llamita.kernels.ops import AddNorm, AddRows, Embed, Gate, Gather, LayerNorm, Norm, SigmoidGate

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(256)
GATE_RUN = tl.constexpr(weights.GATE_RUN)
THREAD_RUN = tl.constexpr(64)  # the inputs that `by_thread` reorders among themselves


def embed(op: Embed, scratch: Scratch) -> list[Kernel]:
    table, batch, rotated = weight_arguments(op.table, scratch), op.batch, rotated_copy(op.table)
    out = scratch.take(torch.float32, len(op.out), len(rotated.balance)) if rotated else op.out
    look_up = Kernel(
        embed_kernel, _grid(out), *table, batch.tokens.device, batch.rows.device, out, out.shape[1]
    )
    return (
        [look_up, rotate_back(out, rotated.balance, batch.rows, op.out, scratch)]
        if rotated
        else [look_up]
    )


def gather(op: Gather) -> Kernel:
    index, live = op.batch.logit_index.device, op.batch.logit_rows.device
    return Kernel(gather_kernel, _grid(op.out), op.x, index, live, op.out, op.out.shape[1], False)


def add_rows(op: AddRows) -> Kernel:
    source = op.table, op.index.device, op.live.device
    return Kernel(gather_kernel, _grid(op.out), *source, op.out, op.out.shape[1], True)


def gate(op: Gate) -> Kernel:
    source = op.x, op.x.shape[1], op.live.device
    return Kernel(gate_kernel, _grid(op.out), *source, op.out, op.out.shape[1], op.epilogue)


def sigmoid_gate(op: SigmoidGate) -> Kernel:
    source = op.gates, op.live.device
    return Kernel(sigmoid_gate_kernel, _grid(op.out), *source, op.out, op.out.shape[1])


def add_norm(op: AddNorm) -> Kernel:
    grid, shape = whole_rows(op.x)
    source = op.x, op.x.shape[1], op.live.device
    return Kernel(add_norm_kernel, grid, *source, *op.norm, op.out, **shape)


def layer_norm(op: LayerNorm) -> Kernel:
    grid, shape = whole_rows(op.x)
    source = op.x, op.x.shape[1], op.live.device
    out = op.x if op.out is None else op.out
    return Kernel(layer_norm_kernel, grid, *source, *op.norm, op.bias, out, **shape)


def normalize(
    x: Tensor, norm: Norm | None, live: Field, out: Tensor, reorder: bool = False
) -> Kernel:
    """With `reorder`, it writes in the order of `by_thread`, and the rows of `out` are padded to whole runs."""
    grid, shape = whole_rows(out)
    source = x, x.shape[1], live.device, *(norm or (None, 0.0))
    return Kernel(norm_kernel, grid, *source, out, out.shape[1], REORDER=reorder, **shape)


def whole_rows(x: Tensor) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the tile of a kernel that calls `load_rows`. Narrow rows share a program."""
    width = triton.next_power_of_2(x.shape[1])
    height = max(1, 2048 // width)
    return (triton.cdiv(len(x), height),), {
        "HEIGHT": height,
        "WIDTH": width,
        "num_warps": 4 if width <= 4096 else 8,
    }


def _grid(out: Tensor) -> tuple[int, int]:
    return triton.cdiv(len(out), ROWS.value), triton.cdiv(out.shape[1], COLUMNS.value)


@triton.jit
def embed_kernel(matrix, width, scale, tokens, live_rows, out, out_width):
    follow()
    row, start = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS
    alive = row < tl.load(live_rows)
    token = tl.load(tokens + row, alive, 0)
    values = load_weights(matrix, width, token, start, COLUMNS).to(tl.float32)
    values *= tl.load(scale + token)[:, None]
    column = start + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + row[:, None] * out_width + column, values, alive[:, None] & (column < out_width))


@triton.jit
def gather_kernel(x, index, live_rows, out, width, ADD: tl.constexpr):
    follow()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    alive = row < tl.load(live_rows)
    inside = alive & (column < width)
    values = tl.load(x + tl.load(index + row, alive, 0) * width + column, inside)
    if ADD:
        values += tl.load(out + row * width + column, inside)
    tl.store(out + row * width + column, values, inside)


@triton.jit
def gate_kernel(x, width, live_rows, out, out_width, EPILOGUE: tl.constexpr):
    follow()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < tl.load(live_rows)) & (column < out_width)
    source = x + row * width + column // GATE_RUN * (2 * GATE_RUN) + column % GATE_RUN
    gates = tl.load(source, inside, 0.0).to(tl.float32)
    ups = tl.load(source + GATE_RUN, inside, 0.0).to(tl.float32)
    tl.store(out + row * out_width + column, activate(gates, EPILOGUE) * ups, inside)


@triton.jit
def activate(gates, EPILOGUE: tl.constexpr):
    """Both SiLU and GELU by tanh are a value times a sigmoid."""
    odds = gates
    if EPILOGUE == "geglu":
        odds = gates * (1.5957691216 + 0.0713548163 * gates * gates)
    return gates / (1 + tl.exp(-odds))


@triton.jit
def sigmoid_gate_kernel(gates, live_rows, out, width):
    follow()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    offset, inside = row * width + column, (row < tl.load(live_rows)) & (column < width)
    opened = tl.sigmoid(tl.load(gates + offset, inside, 0.0).to(tl.float32))
    tl.store(out + offset, tl.load(out + offset, inside, 0.0).to(tl.float32) * opened, inside)


@triton.jit
def add_norm_kernel(
    x, width, live_rows, gain, epsilon, out, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):
    follow()
    values, row, column, alive = load_rows(x, width, live_rows, gain, epsilon, HEIGHT, WIDTH)
    target, inside = out + row * width + column, alive & (column < width)
    tl.store(target, tl.load(target, inside, 0.0) + values, inside)


@triton.jit
def layer_norm_kernel(
    x, width, live_rows, gain, epsilon, bias, out, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):
    follow()
    values, row, column, alive = load_rows(x, width, live_rows, None, 0.0, HEIGHT, WIDTH)
    inside = column < width
    values = tl.where(inside, values - tl.sum(values, 1)[:, None] / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + epsilon)
    values = values * tl.load(gain + column, inside, 0.0) + tl.load(bias + column, inside, 0.0)
    tl.store(out + row * width + column, values, alive & inside)


@triton.jit
def norm_kernel(
    x,
    width,
    live_rows,
    gain,
    epsilon,
    out,
    out_width,
    REORDER: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    follow()
    values, row, column, alive = load_rows(x, width, live_rows, gain, epsilon, HEIGHT, WIDTH)
    if REORDER:
        values = by_thread(values.to(out.dtype.element_ty))
    tl.store(out + row * out_width + column, values, alive & (column < out_width))


@triton.jit
def by_thread(tile):
    """A sum's order is free. In this one, the 16 inputs of 64 that a thread gives to wgmma are neighbours in memory.
    Otherwise they come in pairs, and Triton copies byte-wide weights 8 at a time."""
    pairs = tl.reshape(tile, (tile.shape[0], tile.shape[1] // THREAD_RUN, 4, 8, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def load_rows(x, width, live_rows, gain, epsilon, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """This program's rows in float32, normalized if there is a gain, with their indices and which of them are live."""
    row, column = (
        tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None],
        tl.arange(0, WIDTH)[None, :],
    )
    alive = row < tl.load(live_rows)
    values = tl.load(x + row * width + column, alive & (column < width), 0.0).to(tl.float32)
    if gain is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + epsilon)
        values *= tl.load(gain + column, column < width, 0.0)
    return values, row, column, alive
