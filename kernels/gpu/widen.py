# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Reads a tile of weights in any format, inside a kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.formats import base
from llamita.kernels.memory.weights import Weight

READABLE = ("fp8", "int8", "fp6", "bf16")  # the formats that `load_weights` has code for
GROUP = tl.constexpr(base.GROUP)


def has_e4m3(device: Device) -> bool:
    """Whether the hardware reads our FP8. MI300's is E4M3FNUZ, which has another bias and takes -0 for NaN."""
    return device.arch.startswith("sm_") and int(device.arch[3:]) >= 89


def weight_arguments(weight: Weight, device: Device) -> tuple[Tensor, Tensor | None, int]:
    """The first three arguments of `load_weights`. Their types tell it the format."""
    assert weight.format in READABLE, weight.format
    codes, group_scale = weight.copies["rows"]
    if weight.format == "fp8" and not has_e4m3(device):
        codes = codes.view(torch.uint8)
    return codes, group_scale, weight.inputs + -weight.inputs % base.GROUP


@triton.jit
def load_weights(codes, group_scale, width, rows, start, DEPTH: tl.constexpr):
    """weights[rows, start : start + DEPTH] before the row scale, and zero past the padded `width`."""
    rows = rows.to(tl.int64)
    if group_scale is not None:
        values = _load_fp6(codes, group_scale, width // GROUP, rows, start // GROUP, DEPTH // GROUP)
    else:
        inputs = start + tl.arange(0, DEPTH)[None, :]
        values = tl.load(codes + rows[:, None] * width + inputs, inputs < width, 0.0)
        if values.dtype == tl.uint8:
            values = _small_float(values.to(tl.int8, bitcast=True).to(tl.int32) << 20, 7) * 2.0**120
        elif values.dtype == tl.int8:
            # Added into the mantissa of 1.5 * 2^23: a GPU converts integers more slowly than it reads them.
            values = (values.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
        elif values.dtype == tl.float8e4nv:
            values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def _load_fp6(codes, group_scale, groups, rows, first, COUNT: tl.constexpr):
    group = first + tl.arange(0, COUNT)[None, :, None]
    index, inside = rows[:, None, None] * groups + group, group < groups
    RUN: tl.constexpr = GROUP // 4
    packed = codes + index * (3 * RUN) + tl.arange(0, RUN)[None, None, :]
    a, b, c = tl.load(packed, inside, 0), tl.load(packed + RUN, inside, 0), tl.load(packed + 2 * RUN, inside, 0)
    d = (a >> 6) | (b >> 6 << 2) | (c >> 6 << 4)
    runs = tl.permute(tl.join(tl.join(a, c), tl.join(b, d)), (0, 1, 3, 4, 2))
    values = _small_float(tl.reshape(runs, (rows.shape[0], COUNT, GROUP)).to(tl.int32) << 26 >> 6, 5) * 2.0**126
    values *= tl.load(group_scale + index, inside, 0.0).to(tl.float32)
    return tl.reshape(values, (rows.shape[0], COUNT * GROUP))


@triton.jit
def _small_float(bits, MAGNITUDE: tl.constexpr):
    """`bits` is a sign-extended code with its three mantissa bits at the top of a float32's. Without the extension it
    is the code's exact value, subnormals included, times 2^(bias - 127)."""
    return (bits & (-(2**31) + (2**MAGNITUDE - 1) * 2**20)).to(tl.float32, bitcast=True)
