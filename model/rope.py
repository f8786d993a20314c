"""The tables of rotary position angles."""

import math

import torch
from torch import Tensor

from llamita.model.config import Config


def rotation_tables(config: Config, positions: int, device: str = "cpu") -> list[Tensor]:
    """One for each layer. Layers that are alike share theirs."""
    rotates = [index not in config.unrotated_layers for index in range(config.layers)]
    tables = {each: rotation_table(config, positions, each).to(device) for each in set(rotates)}
    return [tables[each] for each in rotates]


def rotation_table(config: Config, positions: int, rotates: bool = True) -> Tensor:
    """[positions, 2, head_dim / 2]: cosines, then sines. In float32 throughout, as the models were trained.

    Both queries and keys pass through it, so it also carries the root of any factor on their scores.
    """
    angles = torch.outer(torch.arange(positions).float(), _frequencies(config) * rotates)
    gain = config.rope_scaling.get("attention_factor", 1) if rotates else 1
    return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(
        gain * math.sqrt(config.score_scale)
    )


def _frequencies(config: Config) -> Tensor:
    frequencies: Tensor = 1.0 / config.rope_theta ** (
        torch.arange(0, config.head_dim, 2).float() / config.head_dim
    )
    if config.rope_divisors:
        frequencies = frequencies / torch.tensor(config.rope_divisors)
    if config.rope_type == "default":
        return frequencies
    scaling = config.rope_scaling
    stretched = frequencies / scaling["factor"]
    if config.rope_type == "linear":
        return stretched
    # Waves that turn often within the trained context stay, slow ones are stretched, and those between blend.
    first_wave_turns = scaling["original_max_position_embeddings"] / (2 * math.pi)
    if config.rope_type == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = (frequencies * first_wave_turns - low) / max(high - low, 1e-9)
    else:  # YaRN blends by a wave's index, and not by its turns
        waves = len(frequencies)
        per_wave = max(math.log(config.rope_theta), 1e-9) / waves
        fast, slow = (
            math.log(first_wave_turns / scaling[name]) / per_wave
            for name in ("beta_fast", "beta_slow")
        )
        if scaling["truncate"]:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, config.head_dim - 1)
        kept = 1 - (torch.arange(waves) - fast) / (slow - fast or 1e-3)
    return torch.lerp(stretched, frequencies, kept.clamp(0, 1))
