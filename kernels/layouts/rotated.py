"""The "rotated" layout, which the CPU multiplies in integers.

x @ W.T equals rotate(x * balance) @ rotate(W / balance).T. After that, both sides are close to normally distributed, so
one scale for each row is enough for each.

Codes are [N / 32, K / 32, bits, 128]: for each tile of outputs and each run of inputs, the lines of formats/levels.h.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from llamita.kernels.formats.base import GROUP, Levels

TILE = 32  # outputs are padded to this
ZERO = 120  # the byte for level 0
# AVX2 adds this many steps in 16 bits, by the bits of a code, so their length is limited: see ops/quantize.h.
SUM_STEPS, LONGEST = {8: 4, 6: 8, 5: 16, 4: 16}, 190


class Rotated(NamedTuple):
    data: Tensor
    scale: Tensor  # float32, one for each padded output
    balance: Tensor  # float32, one for each padded input


def decode(data: Tensor, scale: Tensor, levels: Levels) -> Tensor:
    """Whole tiles of rows, still balanced and rotated."""
    rows = levels_of(_unpack(data), levels).mul_(scale[:, None])
    return rows.view(len(rows), -1, GROUP // 4, 4).transpose(2, 3).flatten(1)


def with_sign_bit(data: Tensor) -> Tensor:
    """From 6-bit codes that count the levels from the lowest up, as in version 1 of the packed folder."""
    codes = _unpack(data)
    return pack_codes(torch.where(codes < 32, 31 - codes, codes), 6)


@cache
def level_bytes(levels: Levels) -> Tensor:
    """The byte that each code is unpacked to."""
    values = range(256) if levels.bits == 8 else [value + ZERO for value in levels.values]
    return torch.tensor(values, dtype=torch.uint8)


def by_step(rows: Tensor) -> Tensor:
    """Puts side by side the four inputs of a step, which lie a quarter of a group apart."""
    return rows.view(len(rows), -1, 4, GROUP // 4).transpose(2, 3).flatten(1)


def levels_of(codes: Tensor, levels: Levels) -> Tensor:
    if levels.bits < 8:
        table = level_bytes(levels).to(codes.device)
        codes = table.index_select(0, codes.int().view(-1)).view(codes.shape)
    return codes.float().sub_(ZERO)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    # A step's four bytes move, and are shifted, as one int32.
    steps = codes.view(torch.int32).view(len(codes) // TILE, TILE, -1, 8)
    steps = steps.permute(0, 2, 3, 1).contiguous()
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
    rows = steps.view(torch.int32).permute(0, 3, 1, 2).contiguous()
    return rows.view(len(data) * TILE, -1).view(torch.uint8)
