"""Keeps the logprobs of prompts by block, since a block that is reused computes no logits."""

from array import array
from collections import OrderedDict

from llamita.kernels.layouts.paged import BLOCK
from llamita.model.sampling import Logprobs
from llamita.server.core.sequence import Sequence

Key = tuple[bytes, int, int]


class PromptLogprobs:
    def __init__(self, most_blocks: int) -> None:
        self._most = most_blocks
        self.blocks: OrderedDict[Key, array[float]] = OrderedDict()  # least recently used first

    def fill(self, sequence: Sequence) -> None:
        known = sequence.prompt_logprobs
        while (key := _key(sequence, len(known) // BLOCK)) and key in self.blocks:
            self.blocks.move_to_end(key)
            known += _unpack(self.blocks[key])[len(known) % BLOCK :]

    def add(self, sequence: Sequence, index: int) -> None:
        if (key := _key(sequence, index)) and key not in self.blocks:
            self.blocks[key] = _pack(sequence.prompt_logprobs[index * BLOCK : (index + 1) * BLOCK])
            if len(self.blocks) > self._most:
                self.blocks.popitem(last=False)

    def will_come_from(self, other: Sequence, sequence: Sequence) -> bool:
        """Whether the other is about to score the next block that this one lacks."""
        index = len(sequence.prompt_logprobs) // BLOCK
        key, is_behind = _key(sequence, index), len(other.prompt_logprobs) // BLOCK <= index
        return bool(key and is_behind and _key(other, index) == key)


def _key(sequence: Sequence, index: int) -> Key | None:
    """All that a block's logprobs depend on, or None if the sequence does not score the whole block."""
    end = (index + 1) * BLOCK
    if not sequence.params.score_prompt or end >= len(sequence.prompt):
        return None
    # A position scores the token after it, so the block's last one reaches into the next block.
    return sequence.block_hash(index), sequence.prompt[end], sequence.params.logprobs or 0


def _pack(block: list[Logprobs]) -> "array[float]":
    """As Python objects they would take seven times the memory."""
    packed = array("d")
    for chosen, top in block:
        packed.extend([chosen, *(number for pair in top for number in pair)])
    return packed


def _unpack(packed: "array[float]") -> list[Logprobs]:
    width = len(packed) // BLOCK
    rows = (packed[start : start + width] for start in range(0, len(packed), width))
    return [
        Logprobs(row[0], list(zip(map(int, row[1::2]), row[2::2], strict=True))) for row in rows
    ]
