"""Weight formats: how a matrix becomes codes and scales, and how codes become numbers again."""

from typing import NamedTuple

import torch
from torch import Tensor

FP6_GROUP = 64  # inputs that share an fp6 scale
E4M3_MAX = 448.0
E2M3_MAX = 7.5
CODE_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
    "fp6": torch.uint8,
    "bf16": torch.bfloat16,
    "f32": torch.float32,  # the yardstick of tests and of `llamita quality`; not a setting
}


class Quantized(NamedTuple):
    """weight[n, k] = value(codes[n, k]) * scale[n] * group_scale[n, k // FP6_GROUP]"""

    codes: Tensor
    scale: Tensor
    group_scale: Tensor | None = None


def vocabulary_format(format: str) -> str:
    """The format of the embedding and the head. In int8 they take the bytes of FP8 at half the model's error."""
    return "int8" if format in ("fp8", "fp6") else format


def quantize(values: Tensor, format: str, fp8_scale: Tensor | None = None) -> Quantized:
    """`fp8_scale` is the row scale of a checkpoint that is already in FP8, whose values then survive unchanged."""
    if format in ("bf16", "f32"):
        return Quantized(values.to(CODE_DTYPES[format]), torch.ones(len(values)))
    values = values.float()
    if format == "int8":
        scale = _scale_to(127.0, values)
        return Quantized((values / scale[:, None]).round_().to(torch.int8), scale)
    if format == "fp8":
        scale = _scale_to(E4M3_MAX, values)
        if fp8_scale is not None:  # doubling a code is exact, and the AVX2 kernels read large codes best
            given = fp8_scale.where(fp8_scale != 0, 1.0)
            scale = given / (given.abs() / scale).log2().floor().clamp(min=0).exp2()
        return Quantized((values / scale[:, None]).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), scale)
    groups = values.unflatten(1, (-1, FP6_GROUP))
    group_scale = _scale_to(E2M3_MAX, groups).bfloat16()
    return Quantized(_to_e2m3(groups / group_scale[..., None]).flatten(1), torch.ones(len(values)), group_scale)


def dequantize(weight: Quantized) -> Tensor:
    if weight.codes.dtype in (torch.bfloat16, torch.float32):
        return weight.codes.float()
    if weight.group_scale is None:
        return weight.codes.float().mul_(weight.scale[:, None])
    groups = torch.unflatten(_from_e2m3(weight.codes), 1, (-1, FP6_GROUP))
    return groups.mul_(weight.group_scale[..., None]).flatten(1)


def pack_six_bits(codes: Tensor) -> Tensor:
    """[..., 4, n] codes to [..., 3, n] bytes: three keep their low six bits, and their top bits spell the fourth."""
    fourth = codes[..., 3:, :]
    return codes[..., :3, :] | torch.cat([fourth, fourth >> 2, fourth >> 4], dim=-2) << 6


def unpack_six_bits(packed: Tensor) -> Tensor:
    low, middle, high = (packed >> 6).split(1, dim=-2)
    return torch.cat([packed & 63, low | middle << 2 | high << 4], dim=-2)


def _scale_to(largest_code: float, values: Tensor) -> Tensor:
    peak = values.abs().amax(dim=-1)
    return torch.where(peak > 1e-30, peak / largest_code, 1.0)


def _to_e2m3(values: Tensor) -> Tensor:
    """Codes are sign, two exponent bits and three mantissa bits: steps of 1/8 up to 2, 1/4 up to 4, then 1/2."""
    size = values.abs()
    code = torch.minimum(torch.minimum(size * 8, size * 4 + 8), size * 2 + 16).round_().clamp_(max=31)
    return torch.where(values < 0, code + 32, code).to(torch.uint8)


def _from_e2m3(codes: Tensor) -> Tensor:
    # With the sign moved up, an E2M3 code is the E4M3 code of a 64th of its value.
    return (codes & 31 | (codes & 32) << 2).view(torch.float8_e4m3fn).float().mul_(64)
