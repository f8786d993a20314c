"""Kernels trust the batch, so every index is checked before it goes in."""

from operator import le

from llamita.kernels.batch import Segment
from llamita.kernels.layouts.paged import BLOCK


def check_segment(segment: Segment, vocab: int, pool_blocks: int) -> None:
    tokens, start, blocks, logits, _, _ = segment
    end = start + len(tokens)
    if not (0 <= start < end <= len(blocks) * BLOCK and 0 <= logits <= len(tokens)):
        raise ValueError(f"positions {start} to {end} do not fit the blocks or the logit count")
    if min(tokens) < 0 or max(tokens) >= vocab or min(blocks) < 0 or max(blocks) >= pool_blocks:
        raise ValueError("a token is outside the vocabulary, or a block outside the pool")


def check_sizes(sizes: tuple[int, ...], most: tuple[int, ...]) -> None:
    if not sizes[0] or not all(map(le, sizes, most)):
        raise ValueError(f"sequences, rows, logit rows and context of {sizes} do not fit {most}")
