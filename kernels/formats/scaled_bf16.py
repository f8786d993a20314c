"""bfloat16, with each row scaled by a power of two to just under 2^14. x86 then multiplies it as int16.

It is no setting: encoders hold their matrices so in `bf16` on the CPU kernels.
"""

import torch
from torch import Tensor

from llamita.kernels.formats.base import Codec, Format, Quantized, scale_to

LARGEST = 2.0**14  # see csrc/ops/pack.h


class ScaledBf16(Codec):
    def quantize(self, values: Tensor) -> Quantized:
        values = values.float()
        scale = torch.exp2(scale_to(LARGEST, values).frexp().exponent.float())
        return Quantized((values / scale[:, None]).bfloat16(), scale)


FORMAT = Format("scaled_bf16", ScaledBf16())
