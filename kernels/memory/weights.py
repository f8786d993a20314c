"""Weights in memory: padded, laid out as the chosen backends read them, and counted."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.formats import FP6_GROUP, Quantized, dequantize, pack_six_bits, quantize, unpack_six_bits

TILE = 32  # outputs are padded to this, and inputs to FP6_GROUP
GATE_RUN = TILE // 2  # a SwiGLU weight alternates this many gate rows with as many up rows
SLAB_BYTES = 64 << 20
SLICE_VALUES = 1 << 18  # quantized or dequantized at a time, so that temporaries stay small and in cache

# "rows":  [N, K]. In fp6, [N, K / 64, 3, 16]. Group scales are [N, K / 64].
# "tiles": [N / 32, K / 2, 32, 2]: outputs across SIMD lanes, each a pair of inputs. In fp6, [N / 32, K / 8, 3, 64].
#          Group scales are [N / 32, K / 64, 32].
Layout = Literal["rows", "tiles"]


class Packed(NamedTuple):
    data: Tensor
    group_scale: Tensor | None


@dataclass(frozen=True, eq=False)
class Weight:
    format: str
    outputs: int  # before padding
    inputs: int
    copies: dict[Layout, Packed]
    scale: Tensor  # float32, one for each padded output
    bias: Tensor | None

    @property
    def nbytes(self) -> int:
        tensors = [self.scale, self.bias, *(tensor for packed in self.copies.values() for tensor in packed)]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def slices(self) -> list[slice]:
        return _slices(len(self.scale), self.inputs)

    def dense(self, outputs: slice) -> Tensor:
        """Whole tiles of rows in float32, from whichever copy there is."""
        layout: Layout = "rows" if "rows" in self.copies else "tiles"
        data, group_scale = self.copies[layout]
        span = outputs if layout == "rows" else slice(outputs.start // TILE, outputs.stop // TILE)
        codes = unpack_six_bits(data[span]) if self.format == "fp6" else data[span]
        group_scale = None if group_scale is None else group_scale[span]
        if layout == "tiles":
            codes = _untile(codes.view(len(codes), -1, TILE, 2))
            group_scale = None if group_scale is None else _untile(group_scale)
        return dequantize(Quantized(codes.flatten(1), self.scale[outputs], group_scale))[:, : self.inputs]


class WeightStore:
    """Packs weights one after another, so that a decode step reads memory in one sweep."""

    def __init__(self, device: Device, layouts: Collection[Layout]) -> None:
        self.device = device
        self.layouts = layouts
        self.nbytes = 0
        self._slab = torch.empty(0, dtype=torch.uint8)

    def matrix(
        self, values: Tensor, format: str, bias: Tensor | None = None, fp8_scale: Tensor | None = None
    ) -> Weight:
        outputs, inputs = values.shape
        extra_rows = -outputs % TILE
        if fp8_scale is not None:
            fp8_scale = F.pad(fp8_scale, (0, extra_rows))

        def pack(rows: slice) -> tuple[Tensor, dict[Layout, Packed]]:
            padded = F.pad(values[rows], (0, -inputs % FP6_GROUP, 0, max(0, rows.stop - outputs)))
            part = quantize(padded, format, None if fp8_scale is None else fp8_scale[rows])
            return part.scale, {layout: _lay_out(part, format, layout) for layout in self.layouts}

        with ThreadPoolExecutor(self.device.threads) as threads:
            scales, parts = zip(*threads.map(pack, _slices(outputs + extra_rows, inputs)), strict=True)
        copies = {}
        for layout in self.layouts:
            packed = [part[layout] for part in parts]
            group_scales = [part.group_scale for part in packed if part.group_scale is not None]
            data = self._keep([part.data for part in packed])
            copies[layout] = Packed(data, self._keep(group_scales) if group_scales else None)
        scale = self._keep(list(scales))
        bias = None if bias is None else self.vector(F.pad(bias, (0, extra_rows)))
        return Weight(format, outputs, inputs, copies, scale, bias)

    def vector(self, values: Tensor) -> Tensor:
        return self._keep([values.float()])

    def _keep(self, parts: list[Tensor]) -> Tensor:
        nbytes = sum(part.nbytes for part in parts)
        if nbytes > len(self._slab):
            self._slab = self.device.reserve(max(nbytes, SLAB_BYTES))
        kept = self._slab[:nbytes].view(parts[0].dtype).view(-1, *parts[0].shape[1:])
        self._slab = self._slab[nbytes + -nbytes % 256 :]
        for target, part in zip(kept.split([len(part) for part in parts]), parts, strict=True):
            target.copy_(part)
        self.nbytes += nbytes
        return kept


def interleave_gate_up(halves: list[Tensor]) -> Tensor:
    """Puts each gate row in the same tile as its up row, so that SwiGLU can be the epilogue of one product."""
    padding = (0, 0) * (halves[0].dim() - 1) + (0, -len(halves[0]) % GATE_RUN)
    runs = [F.pad(half, padding).unflatten(0, (-1, GATE_RUN)) for half in halves]
    return torch.stack(runs, dim=1).flatten(0, 2)


def _slices(padded_outputs: int, inputs: int) -> list[slice]:
    step = max(1, SLICE_VALUES // inputs // TILE) * TILE
    return [slice(start, min(start + step, padded_outputs)) for start in range(0, padded_outputs, step)]


def _lay_out(weight: Quantized, format: str, layout: Layout) -> Packed:
    codes, _, group_scale = weight
    if layout == "tiles":
        pair = {1: torch.int16, 2: torch.int32, 4: torch.int64}[codes.itemsize]  # much faster to move as one
        codes = _tile(codes.contiguous().view(pair)).contiguous().view(codes.dtype).unflatten(2, (TILE, 2))
        group_scale = None if group_scale is None else _tile(group_scale)
    if format == "fp6":
        codes = pack_six_bits(codes.reshape(len(codes), -1, 4, 2 * TILE if layout == "tiles" else FP6_GROUP // 4))
    return Packed(codes, group_scale)


def _tile(rows: Tensor) -> Tensor:
    return torch.unflatten(rows, 0, (-1, TILE)).transpose(1, 2)


def _untile(tiles: Tensor) -> Tensor:
    return tiles.transpose(1, 2).flatten(0, 1)
