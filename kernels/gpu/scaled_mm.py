# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The `scaled_mm` linear backend: FP8 weights times FP8 activations, scaled row by row, through torch._scaled_mm.

A kernel before the product normalizes and quantizes, and one after it applies both scales and the epilogue. The
library is thus asked only for a product with one scale a tensor, which every FP8 GPU has. The int8 head and the
other ops run on the `triton` kernels.
"""

from collections.abc import Sequence
from functools import partial
from typing import TypeGuard

import torch
import triton
import triton.language as tl

from llamita.kernels.formats import fp8
from llamita.kernels.gpu.backend import Triton
from llamita.kernels.gpu.chain import follow
from llamita.kernels.gpu.launch import Calls, Kernel
from llamita.kernels.gpu.linear import finish, scale_outputs
from llamita.kernels.gpu.rows import by_rows, load_rows
from llamita.kernels.gpu.stages import Product, Stage
from llamita.kernels.gpu.widen import has_e4m3
from llamita.kernels.ops import Linear, Op

E4M3_MAX = tl.constexpr(fp8.E4M3_MAX)
ROWS, OUTPUTS = tl.constexpr(16), tl.constexpr(256)


class ScaledMm(Triton):
    def unavailable(self, format: str) -> str | None:
        if format != "fp8":
            return f"it multiplies fp8 weights only, and these are {format}"
        if self.device.kind == "cuda" and not (
            has_e4m3(self.device) or self.device.arch in ("gfx942", "gfx950")
        ):
            return f"it needs FP8 tensor cores (sm_89 or later, gfx942 or gfx950), and this GPU is {self.device.arch}"
        return super().unavailable(format)

    def declines(self, op: Op) -> str | None:
        return f"{op.weight.format} weights" if isinstance(op, Linear) and not _is_fp8(op) else None

    def configs(self, op: Op) -> Sequence[str]:
        return () if _is_fp8(op) else super().configs(op)

    def fuse(self, stage: Stage, before: Stage | None, after: Stage | None) -> Calls:
        """The library's product has no epilogue to take RoPE."""
        if not (isinstance(stage, Product) and _is_fp8(op := stage.op)):
            return []
        x, weight = op.x, op.weight
        codes = weight.copies["rows"].data.view(torch.uint8)
        rows, (outputs, width) = len(x), codes.shape
        fnuz = self.device.arch == "gfx942"  # E4M3FNUZ reads the same bytes as half the value
        dtype = torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
        unit = self.scratch.constant(dtype, lambda: torch.tensor([2.0 if fnuz else 1.0]))
        if fnuz:
            codes.masked_fill_(codes == 0x80, 0)  # -0 is its NaN; every backend reads +0 alike
        x_codes = self.scratch.take(torch.uint8, rows, width)
        x_scale = self.scratch.take(torch.float32, rows)
        y_dtype = torch.float32 if self.device.kind == "cpu" else torch.bfloat16
        y = self.scratch.take(y_dtype, rows, outputs)

        operands = x_codes.view(dtype), codes.view(dtype).T, unit, unit
        epilogue = weight.scale, weight.bias, outputs, op.out, op.out.shape[1], op.epilogue
        tiles = triton.cdiv(rows, ROWS.value), triton.cdiv(outputs, OUTPUTS.value)
        return [
            by_rows(quantize_kernel, x, op.live, op.norm, x_codes, width, x_scale),
            partial(torch._scaled_mm, *operands, out_dtype=y.dtype, out=y),
            Kernel(finish_kernel, tiles, y, x_scale, op.live, *epilogue),
            *(call for other in stage.ops[1:] for call in self.calls(other)),
        ]


def _is_fp8(op: Op) -> TypeGuard[Linear]:
    return isinstance(op, Linear) and op.weight.format == "fp8"


@triton.jit
def quantize_kernel(
    x,
    inputs,
    live_rows,
    gain,
    epsilon,
    codes,
    width,
    scales,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    follow()
    values, row, column, alive = load_rows(x, inputs, live_rows, gain, epsilon, HEIGHT, WIDTH)
    # So that NaN is not lost.
    peak = tl.max(tl.where(values == values, tl.abs(values), float("inf")), 1)[:, None]
    scale = tl.maximum(peak, 1e-30) / E4M3_MAX
    # Encoded by hand, so that every GPU gets the same bytes and never -0: an E4M3 code is the top of a float32 that
    # is 2^120 times smaller.
    bits = (tl.abs(values) / scale * 2.0**-120).to(tl.int32, bitcast=True)
    code = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
    code = tl.where((values < 0) & (code > 0), code + 0x80, code)
    tl.store(codes + row * width + column, code.to(tl.uint8), alive & (column < width))
    tl.store(scales + row, scale, alive)


@triton.jit
def finish_kernel(
    y, x_scale, live_rows, scale, bias, outputs, out, out_width, EPILOGUE: tl.constexpr
):
    follow()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    column = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    alive = row < tl.load(live_rows)
    tile = tl.load(y + row * outputs + column, alive & (column < outputs), 0.0).to(tl.float32)
    tile *= tl.load(x_scale + row, alive, 0.0)
    tile = scale_outputs(tile, tl.program_id(1), scale, bias, outputs)
    finish(tile, row, alive, tl.program_id(1), out, out_width, EPILOGUE)
