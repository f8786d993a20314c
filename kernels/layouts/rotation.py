"""An orthogonal transform that spreads a few large values over their whole row. Applied twice, it changes nothing.

The row is cut into blocks, as wide as the largest power of two that divides it. Each gets a Hadamard transform, and if
they are few, a Hartley transform then mixes them with one another.
"""

import math
from functools import cache

import torch
from torch import Tensor

MOST_MIXED_BLOCKS = 15  # mixing costs a multiplication for each block


@cache
def mixing(width: int) -> Tensor | None:
    blocks = width // (width & -width)
    if not 1 < blocks <= MOST_MIXED_BLOCKS:
        return None
    angles = torch.outer(torch.arange(blocks), torch.arange(blocks)).double() * (
        2 * math.pi / blocks
    )
    return ((angles.cos() + angles.sin()) / math.sqrt(blocks)).float()


def rotate(rows: Tensor) -> Tensor:
    """Along the last dimension, in float32."""
    outer, inner = factors(rows.shape[-1], rows.device)
    return (outer @ (torch.unflatten(rows.float(), -1, (-1, len(inner))) @ inner)).flatten(-2)


@cache
def factors(width: int, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """The transform is their Kronecker product."""
    block, mix = width & -width, mixing(width)
    inner = min(block, 64)
    outer = torch.kron(torch.eye(width // block) if mix is None else mix, _hadamard(block // inner))
    return outer.to(device), _hadamard(inner).to(device)


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)
