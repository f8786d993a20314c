"""The tables of rotary position angles."""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from llamita.model.config import Config


def rotation_tables(config: Config, positions: int, device: str = "cpu") -> list[Tensor]:
    """For each layer, [positions, 2, pairs that turn]: cosines, then sines. Layers that are alike share theirs.

    In float32 throughout, as the models were trained. Both queries and keys pass through a table, so it also carries
    the root of any factor on their scores.
    """
    unscaled = replace(config, rope_type="default", rope_scaling={}, rope_divisors=())
    local = replace(unscaled, rope_theta=config.sliding_rope_theta)

    @cache
    def table(is_local: bool, rotates: bool) -> Tensor:
        own = local if is_local else config
        angles = torch.outer(torch.arange(positions).float(), _frequencies(own) * rotates)
        gain = own.rope_scaling.get("attention_factor", 1) if rotates else 1
        turns = torch.stack([angles.cos(), angles.sin()], dim=1)
        return turns.mul_(gain * math.sqrt(config.score_scale)).to(device)

    local_layers = config.sliding_layers if config.sliding_rope_theta else ()
    # Learned positions take the place of RoPE.
    unrotated = range(config.layers) if config.positions else config.unrotated_layers
    return [table(index in local_layers, index not in unrotated) for index in range(config.layers)]


def _frequencies(config: Config) -> Tensor:
    turned = config.rotary_dim or config.head_dim
    frequencies: Tensor = 1.0 / config.rope_theta ** (torch.arange(0, turned, 2).float() / turned)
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
        fast, slow = max(fast, 0), min(slow, turned - 1)
        kept = 1 - (torch.arange(waves) - fast) / (slow - fast or 1e-3)
    return torch.lerp(stretched, frequencies, kept.clamp(0, 1))
