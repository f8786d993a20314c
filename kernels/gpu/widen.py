# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Reads a tile of weights in any format, inside a kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.formats import base
from llamita.kernels.gpu.launch import Scratch, capability
from llamita.kernels.layouts import rotated
from llamita.kernels.layouts.weights import Weight

PLAIN = ("fp8", "int8", "fp6", "bf16")  # the codecs that `load_weights` has code for
GROUP, TILE = tl.constexpr(base.GROUP), tl.constexpr(rotated.TILE)

# Four E4M3 codes to two pairs of bf16, by the method of `_small_float`. Triton would take them one at a time.
E4M3_TO_BF16 = tl.constexpr("""{
.reg .b32 low, high, scale, zero;
mov.b32 scale, 0x7B807B80;
mov.b32 zero, 0x80008000;
prmt.b32 low, $2, 0, 0x9180;
prmt.b32 high, $2, 0, 0xB3A2;
shl.b32 low, low, 4;
shl.b32 high, high, 4;
and.b32 low, low, 0x87F087F0;
and.b32 high, high, 0x87F087F0;
fma.rn.bf16x2 $0, low, scale, zero;
fma.rn.bf16x2 $1, high, scale, zero;
}""")


def has_e4m3(device: Device) -> bool:
    """Whether the hardware reads our FP8. MI300's is E4M3FNUZ, which has another bias and takes -0 for NaN."""
    return capability(device) >= 89


def rotated_copy(weight: Weight) -> rotated.Rotated | None:
    """If that is the one to read."""
    return None if "rows" in weight.copies else weight.rotated


def weight_arguments(weight: Weight, scratch: Scratch) -> tuple[tuple[object, ...], int, Tensor]:
    """The first two arguments of `load_weights`, whose types tell it the format, and the scale of each row."""
    width = weight.inputs + -weight.inputs % base.GROUP
    if copy := rotated_copy(weight):
        levels = weight.levels
        assert levels.bits < 8, weight.format
        table = scratch.constant(levels, lambda: torch.tensor(levels.values, dtype=torch.bfloat16))
        return (copy.data.view(torch.int32), table, tl.constexpr(levels.bits)), width, copy.scale
    assert weight.format in PLAIN, weight.format
    codes, group_scale = weight.copies["rows"]
    if weight.format == "fp8" and not has_e4m3(scratch.device):
        codes = codes.view(torch.uint8)
    return (codes,) if group_scale is None else (codes, group_scale), width, weight.scale


@triton.jit
def load_weights(matrix, width, rows, start, DEPTH: tl.constexpr):
    """weights[rows, start : start + DEPTH] before the row scale. Past the padded `width` they are finite."""
    rows = rows.to(tl.int64)
    groups, first = width // GROUP, start // GROUP
    if len(matrix) == 3:
        values = _load_levels(matrix[0], matrix[1], groups, rows, first, DEPTH // GROUP, matrix[2])
    elif len(matrix) == 2:
        values = _load_fp6(matrix[0], matrix[1], groups, rows, first, DEPTH // GROUP)
    else:
        inputs = start + tl.arange(0, DEPTH)[None, :]
        values = widen(tl.load(matrix[0] + rows[:, None] * width + inputs, inputs < width, 0.0))
    return values


@triton.jit
def widen(codes):
    """To float32 or bf16. Unsigned bytes are E4M3."""
    if codes.dtype == tl.uint8:
        if tl.target_info.is_cuda():
            codes = tl.inline_asm_elementwise(
                E4M3_TO_BF16, "=r,=r,r", [codes], tl.bfloat16, is_pure=True, pack=4
            )
        else:
            codes = _small_float(codes.to(tl.int8, bitcast=True).to(tl.int32) << 20, 7) * 2.0**120
    elif codes.dtype == tl.int8:
        # Added into the mantissa of 1.5 * 2^23: a GPU converts integers more slowly than it reads them.
        codes = (codes.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    elif codes.dtype == tl.float8e4nv:
        codes = codes.to(tl.float16).to(tl.float32)
    return codes


@triton.jit
def _load_levels(words, levels, groups, rows, first, COUNT: tl.constexpr, BITS: tl.constexpr):
    """From the lines of layouts/rotated.py. The axes are row, group, byte of a word, pair of steps, and step."""
    rows = rows[:, None, None, None, None]
    group = first + tl.arange(0, COUNT)[None, :, None, None, None]
    byte = tl.arange(0, 4)[None, None, :, None, None]
    pair = tl.arange(0, 8)[None, None, None, :, None]
    odd = tl.arange(0, 2)[None, None, None, None, :]
    lines = words + (((rows // TILE * groups + group) * 2 + pair // 4) * BITS) * TILE + rows % TILE
    code = tl.load(lines + pair % 4 * TILE, group < groups, 0) >> (8 * byte + 4 * odd) & 15
    for bit in tl.static_range(4, BITS):
        word = tl.load(lines + bit * TILE, group < groups, 0)
        code |= (word >> (8 * byte + pair % 4 * 2 + odd) & 1) << bit
    return tl.load(levels + tl.reshape(code, (rows.shape[0], COUNT * GROUP)))


@triton.jit
def _load_fp6(codes, group_scale, groups, rows, first, COUNT: tl.constexpr):
    group = first + tl.arange(0, COUNT)[None, :, None]
    index, inside = rows[:, None, None] * groups + group, group < groups
    RUN: tl.constexpr = GROUP // 4
    packed = codes + index * (3 * RUN) + tl.arange(0, RUN)[None, None, :]
    a = tl.load(packed, inside, 0)
    b = tl.load(packed + RUN, inside, 0)
    c = tl.load(packed + 2 * RUN, inside, 0)
    d = (a >> 6) | (b >> 6 << 2) | (c >> 6 << 4)
    runs = tl.permute(tl.join(tl.join(a, c), tl.join(b, d)), (0, 1, 3, 4, 2))
    bits = tl.reshape(runs, (rows.shape[0], COUNT, GROUP)).to(tl.int32) << 26 >> 6
    values = _small_float(bits, 5) * 2.0**126
    values *= tl.load(group_scale + index, inside, 0.0).to(tl.float32)
    return tl.reshape(values, (rows.shape[0], COUNT * GROUP))


@triton.jit
def _small_float(bits, MAGNITUDE: tl.constexpr):
    """`bits` is a sign-extended code with its three mantissa bits at the top of a float32's. Without the extension it
    is the code's exact value, subnormals included, times 2^(bias - 127)."""
    return (bits & (-(2**31) + (2**MAGNITUDE - 1) * 2**20)).to(tl.float32, bitcast=True)
