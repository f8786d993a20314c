"""The "rotated" layout, which the CPU multiplies in integers.

x @ W.T equals rotate(x * balance) @ rotate(W / balance).T. After that, both sides are close to normally distributed, so
one scale for each row is enough for each.

Codes are [N / 32, K / 32, bits, 128]: for each tile of outputs and each run of inputs, the lines of formats/levels.h.
"""

import ctypes
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llamita.kernels.formats.base import GROUP, Levels
from llamita.kernels.layouts.feedback import compensate
from llamita.kernels.layouts.rotation import mixing, rotate

TILE = 32  # outputs are padded to this
ZERO = 120  # the byte for level 0
# AVX2 adds this many steps in 16 bits, by the bits of a code, so their length is limited: see ops/integer_staging.h.
SUM_STEPS, LONGEST = {8: 4, 6: 8, 5: 16, 4: 16}, 190
FINE = 8  # steps for each level in the table that finds the nearest
MOST_BALANCE = 16.0  # the most that an input is scaled up or down


class Rotated(NamedTuple):
    data: Tensor
    scale: Tensor  # float32, one for each padded output
    balance: Tensor  # float32, one for each padded input


def balance_for(input_squares: Tensor, weight_squares: Tensor) -> Tensor:
    """From each input's mean square and its column's. It gives both the same size, which makes the least error."""
    floored = [
        (each + each.mean() * 1e-6 + 1e-30).log() for each in (weight_squares, input_squares)
    ]
    exponent = (floored[0] - floored[1]) / 4
    return (exponent - exponent.median()).exp().clamp(1 / MOST_BALANCE, MOST_BALANCE)


def signs(width: int) -> Tensor:
    """Fixed, but as if random. Without them, inputs that share a sign would all rotate into one."""
    return torch.from_numpy(np.random.RandomState(0).randint(0, 2, width) * 2 - 1).float()


def encode(
    values: Tensor, balance: Tensor, levels: Levels, feedback: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Whole tiles of padded rows to their lines and scales."""
    rows = by_step(rotate(values / balance))
    if levels.spread:
        step = rows.square().mean(dim=1).sqrt() / levels.spread
    else:
        step = torch.maximum(
            rows.abs().amax(dim=1) / max(levels.values), _longest(rows, levels) / (LONGEST - 1)
        )
    step = step.clamp_(min=1e-30)
    targets = rows
    if feedback is not None:
        step *= 1.01  # so that few rows have to be rounded again below
        targets = compensate(
            rows,
            feedback,
            lambda part: _levels_of(_nearest(part, step, levels), levels) * step[:, None],
        )
    codes = _nearest(targets, step, levels)
    rounded = _levels_of(codes, levels)
    while (over := _longest(rounded, levels) > LONGEST).any():
        step[over] *= 1.02
        codes[over] = _nearest(rows[over], step[over], levels)
        rounded[over] = _levels_of(codes[over], levels)
    # Rounding to few levels shortens a row. With this scale, what is left of the error is at right angles to it.
    overlap = (rows * rounded).sum(dim=1)
    return _pack(codes, levels.bits), torch.where(
        overlap > 0, rows.square().sum(dim=1) / overlap, 0
    )


def encode_natively(
    library: ctypes.CDLL, values: Tensor, balance: Tensor, levels: Levels
) -> tuple[Tensor, Tensor]:
    """The same but for the order of float additions, and several times as fast."""
    balanced, (rows, width), mix = (
        (values / balance).float().contiguous(),
        values.shape,
        mixing(len(balance)),
    )
    data = torch.empty(rows // TILE, width // 32, levels.bits, 4 * TILE, dtype=torch.uint8)
    scale, tables = torch.empty(rows), (_nearest_codes(levels), level_bytes(levels))
    library.llamita_encode(
        *(balanced.data_ptr(), rows, width, None if mix is None else mix.data_ptr()),
        *(levels.bits, SUM_STEPS[levels.bits], levels.spread or 0, max(levels.values)),
        *(each.data_ptr() for each in (*tables, data, scale)),
    )
    return data, scale


def decode(data: Tensor, scale: Tensor, levels: Levels) -> Tensor:
    """Whole tiles of rows, still balanced and rotated."""
    rows = _levels_of(_unpack(data), levels).mul_(scale[:, None])
    return rows.view(len(rows), -1, GROUP // 4, 4).transpose(2, 3).flatten(1)


def with_sign_bit(data: Tensor) -> Tensor:
    """From 6-bit codes that count the levels from the lowest up, as in version 1 of the packed folder."""
    codes = _unpack(data)
    return _pack(torch.where(codes < 32, 31 - codes, codes), 6)


@cache
def level_bytes(levels: Levels) -> Tensor:
    """The byte that each code is unpacked to."""
    values = range(256) if levels.bits == 8 else [value + ZERO for value in levels.values]
    return torch.tensor(values, dtype=torch.uint8)


def by_step(rows: Tensor) -> Tensor:
    """Puts side by side the four inputs of a step, which lie a quarter of a group apart."""
    return rows.view(len(rows), -1, 4, GROUP // 4).transpose(2, 3).flatten(1)


def _longest(rows: Tensor, levels: Levels) -> Tensor:
    """Of what each row puts in one sum: the first two inputs, or the last two, of some steps."""
    size = 4 * SUM_STEPS[levels.bits]
    squares = (
        rows.square().view(-1, size)
        @ (torch.arange(size)[:, None] // 2 % 2 == torch.arange(2)).float()
    )
    return squares.view(len(rows), -1).amax(dim=1).sqrt()


def _nearest(rows: Tensor, step: Tensor, levels: Levels) -> Tensor:
    places = (rows * (FINE / step)[:, None]).add_(128 * FINE).clamp_(0, 256 * FINE - 1).int()
    return _nearest_codes(levels).index_select(0, places.view(-1)).view(rows.shape)


@cache
def _nearest_codes(levels: Levels) -> Tensor:
    values = torch.tensor(levels.values)
    places = (torch.arange(256 * FINE) + 0.5) / FINE - 128
    index = (places[:, None] - values).abs().argmin(dim=1)
    return (values[index] + ZERO if levels.bits == 8 else index).to(torch.uint8)


def _levels_of(codes: Tensor, levels: Levels) -> Tensor:
    if levels.bits < 8:
        codes = (
            level_bytes(levels)
            .to(codes.device)
            .index_select(0, codes.int().view(-1))
            .view(codes.shape)
        )
    return codes.float().sub_(ZERO)


def _pack(codes: Tensor, bits: int) -> Tensor:
    # A step's four bytes move, and are shifted, as one int32.
    steps = (
        codes.view(torch.int32)
        .view(len(codes) // TILE, TILE, -1, 8)
        .permute(0, 2, 3, 1)
        .contiguous()
    )
    if bits < 8:
        lines = [steps[:, :, ::2] & 0x0F0F0F0F | (steps[:, :, 1::2] & 0x0F0F0F0F) << 4]
        for bit in range(4, bits):
            spread = (steps >> bit & 0x01010101) << torch.arange(8, dtype=torch.int32)[:, None]
            lines.append(spread.sum(dim=2, keepdim=True, dtype=torch.int32))
        steps = torch.cat(lines, dim=2)
    return steps.view(torch.uint8)


def _unpack(data: Tensor) -> Tensor:
    steps, bits = data, data.shape[2]
    if bits < 8:
        steps = torch.stack([data[:, :, :4] & 15, data[:, :, :4] >> 4], dim=3).flatten(2, 3)
        shifts = torch.arange(8, dtype=torch.uint8, device=data.device)[:, None]
        for bit in range(4, bits):
            steps |= (data[:, :, bit, None] >> shifts & 1) << bit
    return (
        steps.view(torch.int32)
        .permute(0, 3, 1, 2)
        .contiguous()
        .view(len(data) * TILE, -1)
        .view(torch.uint8)
    )
