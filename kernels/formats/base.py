"""What a weight format says about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 64  # inputs are padded to this, and a format with group scales has one for each


class Quantized(NamedTuple):
    """weight[n, k] = value(codes[n, k]) * scale[n] * group_scale[n, k // GROUP]"""

    codes: Tensor
    scale: Tensor
    group_scale: Tensor | None = None


class Codec:
    """Between a matrix, as it is, and its codes."""

    def quantize(self, values: Tensor) -> Quantized:
        raise NotImplementedError

    def dequantize(self, weight: Quantized) -> Tensor:
        return weight.codes.float().mul_(weight.scale[:, None])

    def pack(self, codes: Tensor) -> Tensor:
        """Codes narrower than a byte share bytes."""
        return codes

    def unpack(self, packed: Tensor) -> Tensor:
        return packed


class FloatCodec(Codec):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def quantize(self, values: Tensor) -> Quantized:
        return Quantized(values.to(self.dtype), torch.ones(len(values)))

    def dequantize(self, weight: Quantized) -> Tensor:
        return weight.codes.float()


class Levels(NamedTuple):
    """The integers, from -120 to 120, that a rotated weight is rounded to.

    In 8 bits a weight is stored as its level. In 4, 5 or 6, it is stored as an index into exactly that many levels.
    In 6, the index's top bit is the sign: the second half of the levels are the negatives of the first.
    """

    bits: int
    values: tuple[int, ...]
    # The root mean square of a row, in levels; None fits its largest value instead.
    spread: float | None = None


@dataclass(frozen=True)
class Format:
    name: str
    plain: Codec | None = None  # for the layouts "rows" and "tiles"
    levels: Levels | None = None  # for the layout "rotated"
    # The matrices that are held in another format, by role.
    others: Mapping[str, str] = field(default_factory=dict)

    def of(self, role: str) -> str:
        return self.others.get(role, self.name)


def mirrored(*sizes: int) -> tuple[int, ...]:
    return (*(-size for size in reversed(sizes)), *sizes)


def scale_to(largest_code: float, values: Tensor) -> Tensor:
    peak = values.abs().amax(dim=-1)
    return torch.where(peak > 1e-30, peak / largest_code, 1.0)
