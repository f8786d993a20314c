"""FP8 E4M3, with a scale for each row."""

import torch
from torch import Tensor

from llamita.kernels.formats.base import Codec, Format, Levels, Quantized, mirrored, scale_to

E4M3_MAX = 448.0
WHOLE_VALUES = mirrored(*range(16), *range(16, 32, 2), *range(32, 64, 4), *range(64, 121, 8))


class E4M3(Codec):
    def quantize(self, values: Tensor) -> Quantized:
        return _encode(values, scale_to(E4M3_MAX, values.float()))


def recover(values: Tensor, given_scale: Tensor) -> Quantized:
    """The codes of a matrix that was E4M3 times this scale for each row, so that its values survive unchanged."""
    given = given_scale.where(given_scale != 0, 1.0)
    # Doubling a code is exact, and the AVX2 kernels read large codes best.
    doublings = (given.abs() / scale_to(E4M3_MAX, values.float())).log2().floor().clamp(min=0)
    return _encode(values, given / doublings.exp2())


def _encode(values: Tensor, scale: Tensor) -> Quantized:
    codes = (values.float() / scale[:, None]).clamp_(-E4M3_MAX, E4M3_MAX)
    return Quantized(codes.to(torch.float8_e4m3fn), scale)


# In int8, the embedding and the head take the same bytes at half the model's error.
FORMAT = Format("fp8", E4M3(), Levels(8, WHOLE_VALUES), {"embedding": "int8", "head": "int8"})
