# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The kernels that move whole rows: embed, gather and RMS norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Kernel, Scratch
from llamita.kernels.gpu.rotate import rotate_back
from llamita.kernels.gpu.widen import load_weights, rotated_copy, weight_arguments
from llamita.kernels.memory.batch import Field
from llamita.kernels.ops import Embed, Gather, Norm

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(256)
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
    return Kernel(gather_kernel, _grid(op.out), op.x, index, live, op.out, op.out.shape[1])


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
def gather_kernel(x, index, live_rows, out, width):
    follow()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    alive = row < tl.load(live_rows)
    inside = alive & (column < width)
    tl.store(
        out + row * width + column,
        tl.load(x + tl.load(index + row, alive, 0) * width + column, inside),
        inside,
    )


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
