"""Finds the blocks that an earlier prompt left filled, and the logprobs of those that it scored."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable

from llamita.kernels.layouts.paged import BLOCK
from llamita.model.sampling import Logprobs
from llamita.server.core.blocks import BlockPool
from llamita.server.core.sequence import Sequence

Key = tuple[bytes, int, int]


class PrefixCache:
    def __init__(self, pool: BlockPool, enabled: bool) -> None:
        self._pool = pool
        self._enabled = enabled
        self.scores: OrderedDict[Key, array[float]] = OrderedDict()  # least recently used first

    def lookup(self, sequence: Sequence) -> list[int]:
        """The blocks that it can share. A prompt that is scored first gets the logprobs that are known."""
        scored = sequence.prompt_logprobs
        while (key := _score_key(sequence, len(scored) // BLOCK)) and key in self.scores:
            self.scores.move_to_end(key)
            scored += _unpack(self.scores[key])[len(scored) % BLOCK :]
        return self._pool.lookup(map(sequence.block_hash, range(sequence.first_logit // BLOCK)))

    def add(self, sequence: Sequence, computed: int) -> None:
        """Offers the blocks that have become full."""
        for index in range(sequence.computed // BLOCK, computed // BLOCK) if self._enabled else ():
            self._pool.cache(sequence.blocks[index], sequence.block_hash(index))
            if (key := _score_key(sequence, index)) and key not in self.scores:
                self.scores[key] = _pack(
                    sequence.prompt_logprobs[index * BLOCK : (index + 1) * BLOCK]
                )
                if len(self.scores) > self._pool.total:
                    self.scores.popitem(last=False)

    def is_coming(self, sequence: Sequence, index: int, prompts: Iterable[Sequence]) -> bool:
        """Whether a running prompt is about to fill its block at `index`, or to score its next."""
        end, unscored = (index + 1) * BLOCK, len(sequence.prompt_logprobs) // BLOCK
        wanted = sequence.block_hash(index) if end <= sequence.first_logit else None
        key = _score_key(sequence, unscored)
        for other in prompts if self._enabled else ():
            if (
                wanted
                and other.computed < end <= len(other.tokens)
                and other.block_hash(index) == wanted
            ):
                return True
            if (
                key
                and len(other.prompt_logprobs) // BLOCK <= unscored
                and _score_key(other, unscored) == key
            ):
                return True
        return False


def _score_key(sequence: Sequence, index: int) -> Key | None:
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
