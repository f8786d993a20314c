"""Counter-based random numbers: one for each seed and position."""

from typing import Any

GOLDEN, MASK = 0x9E3779B97F4A7C15, 2**64 - 1


def random_key(seed: int, first_position: int) -> int:
    """For a sequence whose first token is sampled at this position."""
    return int(_mix(seed + GOLDEN & MASK) - first_position * GOLDEN) & MASK


def uniform(key: Any, position: Any) -> Any:
    """From [0, 1), and it depends on nothing else: not on the batch, a preemption or a draft.

    It takes integers, or arrays of uint64.
    """
    return (_mix(key + position * GOLDEN & MASK) >> 40) / 2**24


def _mix(bits: Any) -> Any:
    """SplitMix64's."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    return bits ^ bits >> 31
