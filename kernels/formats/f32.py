"""float32, which the other formats are measured against."""

import torch

from llamita.kernels.formats.base import Floats, Format

FORMAT = Format("f32", Floats(torch.float32))
