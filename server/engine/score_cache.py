"""The logprobs of scored prompts, block by block, so that a shared prefix is scored once."""

from array import array
from collections import OrderedDict

from llamita.kernels.memory.paged import BLOCK
from llamita.model.sampling import Logprobs
from llamita.server.engine.sequence import Sequence

Key = tuple[bytes, int, int]


def score_key(sequence: Sequence, index: int) -> Key | None:
    """All that a block's logprobs depend on, or None if the sequence does not score the whole block."""
    end = (index + 1) * BLOCK
    if not sequence.params.score_prompt or end >= len(sequence.prompt):
        return None
    # A position scores the token after it, so the block's last one reaches into the next block.
    return sequence.block_hash(index), sequence.prompt[end], sequence.params.logprobs or 0


class ScoreCache:
    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._blocks: OrderedDict[Key, array[float]] = OrderedDict()  # least recently used first

    def __len__(self) -> int:
        return len(self._blocks)

    def publish(self, sequence: Sequence, index: int) -> None:
        if (key := score_key(sequence, index)) and key not in self._blocks:
            self._blocks[key] = _pack(sequence.prompt_logprobs[index * BLOCK : (index + 1) * BLOCK])
            if len(self._blocks) > self._max_blocks:
                self._blocks.popitem(last=False)

    def recall(self, sequence: Sequence) -> None:
        """Extends the sequence's prompt logprobs as far as they are known."""
        scored = sequence.prompt_logprobs
        while (key := score_key(sequence, len(scored) // BLOCK)) and key in self._blocks:
            self._blocks.move_to_end(key)
            scored += _unpack(self._blocks[key])[len(scored) % BLOCK :]


def _pack(block: list[Logprobs]) -> "array[float]":
    """As Python objects they would take seven times the memory."""
    packed = array("d")
    for chosen, top in block:
        packed.extend([chosen, *(number for pair in top for number in pair)])
    return packed


def _unpack(packed: "array[float]") -> list[Logprobs]:
    width = len(packed) // BLOCK
    rows = (packed[start : start + width] for start in range(0, len(packed), width))
    return [Logprobs(row[0], list(zip(map(int, row[1::2]), row[2::2], strict=True))) for row in rows]
