"""bfloat16."""

import torch

from llamita.kernels.formats.base import Floats, Format

FORMAT = Format("bf16", Floats(torch.bfloat16))
