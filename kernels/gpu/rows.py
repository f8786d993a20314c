# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The kernels that move whole rows: look-ups, norms and gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llamita.kernels.batch import Field
from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Kernel, Scratch
from llamita.kernels.gpu.rotate import rotate_rows
from llamita.kernels.gpu.widen import load_weights, rotated_copy, weight_arguments
from llamita.kernels.layouts import weights
from llamita.kernels.ops import AddNorm, AddRows, Embed, Gate, Gather, LayerNorm, Norm, SigmoidGate

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(256)
GATE_RUN = tl.constexpr(weights.GATE_RUN)
THREAD_RUN = tl.constexpr(64)  # the inputs that `by_thread` reorders among themselves


def embed(op: Embed, scratch: Scratch) -> list[Kernel]:
    table, batch, rotated = weight_arguments(op.table, scratch), op.batch, rotated_copy(op.table)
    out = scratch.take(torch.float32, len(op.out), len(rotated.balance)) if rotated else op.out
    look_up = _by_tiles(embed_kernel, *table, batch.tokens, batch.rows, out=out)
    if rotated:
        return [look_up, rotate_rows(out, batch.rows, op.out, scratch, after=rotated.balance)]
    return [look_up]


def gather(op: Gather) -> Kernel:
    index, live = op.batch.logit_index, op.batch.logit_rows
    return _by_tiles(gather_kernel, op.x, index, live, out=op.out, ADD=False)


def add_rows(op: AddRows) -> Kernel:
    return _by_tiles(gather_kernel, op.table, op.index, op.live, out=op.out, ADD=True)


def gate(op: Gate) -> Kernel:
    return _by_tiles(gate_kernel, op.x, op.x.shape[1], op.live, out=op.out, EPILOGUE=op.epilogue)


def sigmoid_gate(op: SigmoidGate) -> Kernel:
    return _by_tiles(sigmoid_gate_kernel, op.gates, op.live, out=op.out)


def add_norm(op: AddNorm) -> Kernel:
    return by_rows(norm_kernel, op.x, op.live, op.norm, op.out, op.out.shape[1], "add")


def layer_norm(op: LayerNorm) -> Kernel:
    out = op.x if op.out is None else op.out
    return by_rows(layer_norm_kernel, op.x, op.live, op.norm, out, op.bias)


def by_rows(
    function: object, x: Tensor, live: Field, norm: Norm | None, out: Tensor, *rest: object
) -> Kernel:
    """For a kernel that calls `load_rows`. Narrow rows share a program."""
    width = triton.next_power_of_2(out.shape[1])
    height = max(1, 2048 // width)
    shape = {"HEIGHT": height, "WIDTH": width, "num_warps": 4 if width <= 4096 else 8}
    source = x, x.shape[1], live, *(norm or (None, 0.0))
    return Kernel(function, (triton.cdiv(len(out), height),), *source, out, *rest, **shape)


def _by_tiles(function: object, *source: object, out: Tensor, **constants: object) -> Kernel:
    grid = triton.cdiv(len(out), ROWS.value), triton.cdiv(out.shape[1], COLUMNS.value)
    return Kernel(function, grid, *source, out, out.shape[1], **constants)


@triton.jit
def _own_tile():
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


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
    row, column = _own_tile()
    alive = row < tl.load(live_rows)
    inside = alive & (column < width)
    values = tl.load(x + tl.load(index + row, alive, 0) * width + column, inside)
    if ADD:
        values += tl.load(out + row * width + column, inside)
    tl.store(out + row * width + column, values, inside)


@triton.jit
def gate_kernel(x, width, live_rows, out, out_width, EPILOGUE: tl.constexpr):
    follow()
    row, column = _own_tile()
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
    row, column = _own_tile()
    offset, inside = row * width + column, (row < tl.load(live_rows)) & (column < width)
    opened = tl.sigmoid(tl.load(gates + offset, inside, 0.0).to(tl.float32))
    tl.store(out + offset, tl.load(out + offset, inside, 0.0).to(tl.float32) * opened, inside)


@triton.jit
def layer_norm_kernel(
    x, width, live_rows, gain, epsilon, out, bias, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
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
    EPILOGUE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """With "reorder", it writes in the order of `by_thread`, and the rows of `out` are padded to whole runs."""
    follow()
    values, row, column, alive = load_rows(x, width, live_rows, gain, epsilon, HEIGHT, WIDTH)
    if EPILOGUE == "reorder":
        values = by_thread(values.to(out.dtype.element_ty))
    target, inside = out + row * out_width + column, alive & (column < out_width)
    if EPILOGUE == "add":
        values = tl.load(target, inside, 0.0) + values
    tl.store(target, values, inside)


@triton.jit
def by_thread(tile):
    """A sum's order is free. In this one, the 16 inputs of 64 that a thread gives to wgmma are neighbours in memory.
    Otherwise they come in pairs, and Triton copies byte-wide weights 8 at a time."""
    pairs = tl.reshape(tile, (tile.shape[0], tile.shape[1] // THREAD_RUN, 4, 8, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def load_rows(x, width, live_rows, gain, epsilon, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """This program's rows in float32, normalized if there is a gain, with their indices and which of them are live."""
    row = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    alive = row < tl.load(live_rows)
    values = tl.load(x + row * width + column, alive & (column < width), 0.0).to(tl.float32)
    if gain is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + epsilon)
        values *= tl.load(gain + column, column < width, 0.0)
    return values, row, column, alive
