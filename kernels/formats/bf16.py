"""bfloat16."""

import torch

from llamita.kernels.formats.base import FloatCodec, Format

FORMAT = Format("bf16", FloatCodec(torch.bfloat16))
