"""Rounds a matrix to a format's levels, in the layout of layouts/rotated.py."""

import ctypes
from functools import cache

import numpy as np
import torch
from torch import Tensor

from llamita.kernels.formats.base import Levels
from llamita.kernels.layouts.rotated import (
    LONGEST,
    SUM_STEPS,
    TILE,
    ZERO,
    by_step,
    level_bytes,
    levels_of,
    pack_codes,
)
from llamita.kernels.layouts.rotation import mixing, rotate
from llamita.kernels.packing.error_feedback import compensate

FINE = 8  # steps for each level in the table that finds the nearest
MOST_BALANCE = 16.0  # the most that an input is scaled up or down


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
            lambda part: levels_of(_nearest(part, step, levels), levels) * step[:, None],
        )
    codes = _nearest(targets, step, levels)
    rounded = levels_of(codes, levels)
    while (over := _longest(rounded, levels) > LONGEST).any():
        step[over] *= 1.02
        codes[over] = _nearest(rows[over], step[over], levels)
        rounded[over] = levels_of(codes[over], levels)
    # Rounding to few levels shortens a row. With this scale, what is left of the error is at right angles to it.
    overlap = (rows * rounded).sum(dim=1)
    scale = torch.where(overlap > 0, rows.square().sum(dim=1) / overlap, 0)
    return pack_codes(codes, levels.bits), scale


def encode_natively(
    library: ctypes.CDLL, values: Tensor, balance: Tensor, levels: Levels
) -> tuple[Tensor, Tensor]:
    """The same but for the order of float additions, and several times as fast."""
    balanced = (values / balance).float().contiguous()
    (rows, width) = values.shape
    mix = mixing(len(balance))
    data = torch.empty(rows // TILE, width // 32, levels.bits, 4 * TILE, dtype=torch.uint8)
    scale, tables = torch.empty(rows), (_nearest_codes(levels), level_bytes(levels))
    library.llamita_encode(
        *(balanced.data_ptr(), rows, width, None if mix is None else mix.data_ptr()),
        *(levels.bits, SUM_STEPS[levels.bits], levels.spread or 0, max(levels.values)),
        *(each.data_ptr() for each in (*tables, data, scale)),
    )
    return data, scale


def _longest(rows: Tensor, levels: Levels) -> Tensor:
    """Of what each row puts in one sum: the first two inputs, or the last two, of some steps."""
    size = 4 * SUM_STEPS[levels.bits]
    halves = torch.arange(size)[:, None] // 2 % 2 == torch.arange(2)
    squares = rows.square().view(-1, size) @ halves.float()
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
