"""The table of rotary position angles."""

import math

import torch
from torch import Tensor

from llamita.model.config import Config


def rotation_table(config: Config, positions: int) -> Tensor:
    """[positions, 2, head_dim / 2]: cosines, then sines. In float32 throughout, as the models were trained."""
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, config.head_dim, 2).float() / config.head_dim)
    scaling = config.rope_scaling
    if config.rope_type == "linear":
        frequencies = frequencies / scaling["factor"]
    elif config.rope_type == "llama3":
        # Waves that turn often within the trained context stay, slow ones are stretched, and those between blend.
        turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling["factor"], frequencies, kept)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)
