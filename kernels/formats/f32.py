"""float32, which the other formats are measured against."""

import torch

from llamita.kernels.formats.base import FloatCodec, Format

FORMAT = Format("f32", FloatCodec(torch.float32))
