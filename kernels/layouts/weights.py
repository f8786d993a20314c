"""A weight in memory: padded, and laid out as the chosen backends read it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels import formats
from llamita.kernels.formats.base import Codec, Levels, Quantized
from llamita.kernels.layouts.rotated import TILE, Rotated, decode
from llamita.kernels.layouts.rotation import rotate

GATE_RUN = TILE // 2  # a SwiGLU weight alternates this many gate rows with as many up rows
# Quantized or dequantized at a time, so that temporaries stay small and in cache.
SLICE_VALUES = 1 << 18

# "rows":    [N, K], and group scales [N, K / 64]. Narrow codes are packed.
# "tiles":   [N / 32, K / 2, 32, 2]: outputs across SIMD lanes, each a pair of inputs. It has no group scales.
# "rotated": see rotated.py. A backend that asks for it gets "tiles" where the values must stay as they are.
Layout = Literal["rows", "tiles", "rotated"]


class Packed(NamedTuple):
    data: Tensor
    group_scale: Tensor | None


@dataclass(frozen=True, eq=False)
class Weight:
    format: str
    outputs: int  # before padding
    inputs: int
    copies: dict[Layout, Packed]  # those of the matrix as it is
    scale: Tensor  # float32, one for each padded output: that of `copies`, or with none, that of `rotated`
    bias: Tensor | None
    rotated: Rotated | None = None

    @property
    def nbytes(self) -> int:
        tensors = {self.scale, self.bias, *(self.rotated or ())}.union(*self.copies.values())
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    @property
    def copy_bytes(self) -> int:
        """What one backend reads."""
        return self.nbytes // (len(self.copies) + bool(self.rotated))

    @property
    def levels(self) -> Levels:
        levels = formats.get(self.format).levels
        assert levels
        return levels

    def slices(self) -> list[slice]:
        values = SLICE_VALUES * (1 if self.scale.is_cpu else 64)  # a GPU would wait on Python
        return row_slices(len(self.scale), self.inputs, values)

    def dense(self, outputs: slice) -> Tensor:
        """Whole tiles of the matrix's rows in float32, from whichever copy there is."""
        if not self.copies:
            assert self.rotated
            return rotate(self.dense_rotated(outputs)).mul_(self.rotated.balance)[:, : self.inputs]
        if "rows" in self.copies:
            return self._from_rows(outputs)
        codes = self.copies["tiles"].data[_tiles_of(outputs)].transpose(1, 2)
        rows = Quantized(codes.flatten(0, 1).flatten(1), self.scale[outputs])
        return self._codec.dequantize(rows)[:, : self.inputs]

    def take(self, outputs: Tensor) -> Tensor:
        """Any of the matrix's rows in float32, from its "rows" copy or its rotated one."""
        if "rows" in self.copies:
            return self._from_rows(outputs)
        assert self.rotated
        data, scale, balance = self.rotated
        padded = F.pad(outputs, (0, -len(outputs) % TILE))
        words = data.view(torch.int32)[padded // TILE, :, :, padded % TILE]
        tiles = words.unflatten(0, (-1, TILE)).permute(0, 2, 3, 1).contiguous().view(torch.uint8)
        rows = rotate(decode(tiles, scale[padded], self.levels)).mul_(balance)
        return rows[: len(outputs), : self.inputs]

    def dense_rotated(self, outputs: slice) -> Tensor:
        assert self.rotated
        data, scale, _ = self.rotated
        return decode(data[_tiles_of(outputs)], scale[outputs], self.levels)

    @property
    def _codec(self) -> Codec:
        codec = formats.get(self.format).plain
        assert codec
        return codec

    def _from_rows(self, outputs: slice | Tensor) -> Tensor:
        data, group_scale = self.copies["rows"]
        codes = self._codec.unpack(data.view(torch.uint8)[outputs].view(data.dtype))
        group_scale = None if group_scale is None else group_scale[outputs]
        rows = Quantized(codes.flatten(1), self.scale[outputs], group_scale)
        return self._codec.dequantize(rows)[:, : self.inputs]


def lay_out(weight: Quantized, codec: Codec, layout: Layout) -> Packed:
    codes, _, group_scale = weight
    if layout == "rows":
        return Packed(codec.pack(codes), group_scale)
    assert group_scale is None
    # Much faster to move as one.
    pair = {1: torch.int16, 2: torch.int32, 4: torch.int64}[codes.itemsize]
    tiles = codes.contiguous().view(pair).unflatten(0, (-1, TILE)).transpose(1, 2)
    return Packed(tiles.contiguous().view(codes.dtype).unflatten(2, (TILE, 2)), None)


def interleave_gate_up(halves: list[Tensor]) -> Tensor:
    """Puts each gate row in the same tile as its up row, so that SwiGLU can be the epilogue of one product."""
    padding = (0, 0) * (halves[0].dim() - 1) + (0, -len(halves[0]) % GATE_RUN)
    runs = [F.pad(half, padding).unflatten(0, (-1, GATE_RUN)) for half in halves]
    return torch.stack(runs, dim=1).flatten(0, 2)


def row_slices(padded_outputs: int, inputs: int, values: int = SLICE_VALUES) -> list[slice]:
    step = max(1, values // inputs // TILE) * TILE
    return [
        slice(start, min(start + step, padded_outputs)) for start in range(0, padded_outputs, step)
    ]


def _tiles_of(outputs: slice) -> slice:
    return slice(outputs.start // TILE, outputs.stop // TILE)
