"""FP6 E2M3: a sign, two exponent bits and three mantissa bits, so steps of 1/8 up to 2, 1/4 up to 4, and then 1/2."""

import torch
from torch import Tensor

from llamita.kernels.formats.base import GROUP, Codec, Format, Levels, Quantized, scale_to

E2M3_MAX = 7.5
SIZES = (*range(16), *range(16, 32, 2), *range(32, 61, 4))  # in eighths
EIGHTHS = (*(-size for size in SIZES), *SIZES)


class E2M3(Codec):
    """With a bf16 scale for each group."""

    def quantize(self, values: Tensor) -> Quantized:
        groups = values.float().unflatten(1, (-1, GROUP))
        group_scale = scale_to(E2M3_MAX, groups).bfloat16()
        size = (groups / group_scale[..., None]).abs_()
        code = torch.minimum(torch.minimum(size * 8, size * 4 + 8), size * 2 + 16)
        code.round_().clamp_(max=31)
        codes = torch.where(groups < 0, code + 32, code).to(torch.uint8)
        return Quantized(codes.flatten(1), torch.ones(len(values)), group_scale)

    def dequantize(self, weight: Quantized) -> Tensor:
        codes, _, group_scale = weight
        assert group_scale is not None
        # With the sign moved up, an E2M3 code is the E4M3 code of a 64th of its value.
        values = (codes & 31 | (codes & 32) << 2).view(torch.float8_e4m3fn).float().mul_(64)
        return torch.unflatten(values, 1, (-1, GROUP)).mul_(group_scale[..., None]).flatten(1)

    def pack(self, codes: Tensor) -> Tensor:
        """[n, ..., 4, 16] codes to [n, ..., 3, 16] bytes: the top two bits of three hold the fourth."""
        three, fourth = codes.reshape(len(codes), -1, 4, 16).split(3, dim=-2)
        packed: Tensor = three | torch.cat([fourth, fourth >> 2, fourth >> 4], dim=-2) << 6
        return packed

    def unpack(self, packed: Tensor) -> Tensor:
        low, middle, high = (packed >> 6).split(1, dim=-2)
        return torch.cat([packed & 63, low | middle << 2 | high << 4], dim=-2)


FORMAT = Format("fp6", E2M3(), Levels(6, EIGHTHS, spread=16), {"embedding": "int8", "head": "int8"})
