"""Integers, with a scale for each row."""

import torch
from torch import Tensor

from llamita.kernels.formats.base import Codec, Format, Levels, Quantized, scale_to


class Int8(Codec):
    def quantize(self, values: Tensor) -> Quantized:
        values = values.float()
        scale = scale_to(127.0, values)
        return Quantized((values / scale[:, None]).round_().to(torch.int8), scale)


FORMAT = Format("int8", Int8(), Levels(8, tuple(range(-120, 121))))
