"""Quantizes matrices into weights, and keeps them one after another, so that a decode step reads in one sweep."""

import ctypes
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels import formats
from llamita.kernels.cpu import library
from llamita.kernels.device import Device
from llamita.kernels.formats.base import GROUP, Codec, Levels
from llamita.kernels.formats.fp8 import recover
from llamita.kernels.layouts.rotated import TILE, Rotated, by_step
from llamita.kernels.layouts.rotation import rotate
from llamita.kernels.layouts.weights import Layout, Packed, Weight, lay_out, row_slices
from llamita.kernels.packing.error_feedback import feedback_for
from llamita.kernels.packing.rotated import balance_for, encode, encode_natively, signs

T = TypeVar("T")
SLAB_BYTES = 64 << 20


class WeightStore:
    def __init__(self, device: Device, layouts: Collection[Layout] = ()) -> None:
        self.device = device
        self.layouts = layouts
        self._slab = torch.empty(0, dtype=torch.uint8)

    @cached_property
    def _library(self) -> ctypes.CDLL | None:
        return library.load()

    def matrix(
        self,
        values: Tensor,
        format: str,
        bias: Tensor | None = None,
        fp8_scale: Tensor | None = None,
        input_squares: Tensor | None = None,
        sample: Tensor | None = None,
    ) -> Weight:
        """`fp8_scale` is the row scale of a matrix that is already in FP8, whose values then survive unchanged.

        `input_squares` is the mean square of each input, which a rotated copy is balanced by. With a `sample` of
        input rows, that copy is rounded with error feedback, which takes longer.
        """
        outputs, inputs = values.shape
        codec, levels = formats.get(format).plain, formats.get(format).levels
        if fp8_scale is not None:
            fp8_scale = F.pad(fp8_scale, (0, -outputs % TILE)) if format == "fp8" else None
        layouts: set[Layout] = {
            "tiles" if layout == "rotated" and (not levels or fp8_scale is not None) else layout
            for layout in self.layouts
        }
        rotated = None
        if levels and "rotated" in layouts:
            rotated = self._rotated(values, levels, input_squares, sample)
        if plain := sorted(layouts - {"rotated"}):
            assert codec, f"{format} has only a rotated layout"
            copies, scale = self._plain(values, codec, plain, fp8_scale)
        else:
            assert rotated
            copies, scale = {}, rotated.scale
        bias = None if bias is None else self.vector(F.pad(bias, (0, -outputs % TILE)))
        return Weight(format, outputs, inputs, copies, scale, bias, rotated)

    def vector(self, values: Tensor) -> Tensor:
        return self.keep(values.float())

    def keep(self, *parts: Tensor) -> Tensor:
        """A copy of them, joined."""
        nbytes = sum(part.nbytes for part in parts)
        if nbytes > len(self._slab):
            self._slab = self.device.reserve(max(nbytes, SLAB_BYTES))
        kept = self._slab[:nbytes].view(parts[0].dtype).view(-1, *parts[0].shape[1:])
        self._slab = self._slab[nbytes + -nbytes % 256 :]
        for target, part in zip(kept.split([len(part) for part in parts]), parts, strict=True):
            target.copy_(part)
        return kept

    def _plain(
        self, values: Tensor, codec: Codec, layouts: list[Layout], fp8_scale: Tensor | None
    ) -> tuple[dict[Layout, Packed], Tensor]:
        def pack(padded: Tensor, rows: slice) -> tuple[Tensor, dict[Layout, Packed]]:
            part = codec.quantize(padded) if fp8_scale is None else recover(padded, fp8_scale[rows])
            return part.scale, {layout: lay_out(part, codec, layout) for layout in layouts}

        scales, parts = zip(*self._by_slice(values, pack), strict=True)
        copies = {}
        for layout in layouts:
            data, group_scales = zip(*(part[layout] for part in parts), strict=True)
            copies[layout] = Packed(
                self.keep(*data), None if group_scales[0] is None else self.keep(*group_scales)
            )
        return copies, self.keep(*scales)

    def _rotated(
        self, values: Tensor, levels: Levels, input_squares: Tensor | None, sample: Tensor | None
    ) -> Rotated:
        inputs = values.shape[1]
        balance = signs(inputs + -inputs % GROUP)
        if input_squares is not None:
            squares = self._by_slice(
                values, lambda padded, _: padded.to(torch.float32, copy=True).square_().sum(dim=0)
            )
            columns = sum(squares, balance * 0)
            balance[:inputs] *= balance_for(input_squares, columns[:inputs])
        encoder = partial(encode_natively, self._library) if self._library else encode
        if sample is not None:
            seen = by_step(rotate(F.pad(sample, (0, -inputs % GROUP)) * balance))
            encoder = partial(encode, feedback=feedback_for(seen))
        parts = self._by_slice(values, lambda padded, _: encoder(padded, balance, levels))
        data, scales = zip(*parts, strict=True)
        return Rotated(self.keep(*data), self.keep(*scales), self.keep(balance))

    def map(self, work: Callable[[slice], T], slices: list[slice]) -> Iterator[T]:
        """Slices have a fixed size and each takes one thread, so no byte depends on the number of threads."""
        with ThreadPoolExecutor(
            self.device.threads, initializer=torch.set_num_threads, initargs=(1,)
        ) as threads:
            yield from threads.map(work, slices)

    def _by_slice(self, values: Tensor, work: Callable[[Tensor, slice], T]) -> Iterator[T]:
        """Of padded rows."""
        outputs, inputs = values.shape

        def run(rows: slice) -> T:
            padding = 0, -inputs % GROUP, 0, max(0, rows.stop - outputs)
            return work(F.pad(values[rows], padding) if any(padding) else values[rows], rows)

        return self.map(run, row_slices(outputs + -outputs % TILE, inputs))
