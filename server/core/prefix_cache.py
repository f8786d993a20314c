"""Finds the blocks that an earlier prompt left filled."""

from collections.abc import Iterable

from llamita.kernels.layouts.paged import BLOCK
from llamita.server.core.blocks import BlockPool
from llamita.server.core.prompt_logprobs import PromptLogprobs
from llamita.server.core.sequence import Sequence


class PrefixCache:
    def __init__(self, pool: BlockPool, enabled: bool) -> None:
        self._pool = pool
        self._enabled = enabled
        self.logprobs = PromptLogprobs(pool.total)  # only for requests that ask for those

    def lookup(self, sequence: Sequence) -> list[int]:
        """The blocks that it can share."""
        self.logprobs.fill(sequence)
        return self._pool.lookup(map(sequence.block_hash, range(sequence.first_logit // BLOCK)))

    def add(self, sequence: Sequence, computed: int) -> None:
        """Offers the blocks that have become full."""
        for index in range(sequence.computed // BLOCK, computed // BLOCK) if self._enabled else ():
            self._pool.cache(sequence.blocks[index], sequence.block_hash(index))
            self.logprobs.add(sequence, index)

    def is_being_computed(self, sequence: Sequence, index: int, others: Iterable[Sequence]) -> bool:
        """Whether one of the others is about to fill its block at `index`."""
        end = (index + 1) * BLOCK
        wanted = sequence.block_hash(index) if end <= sequence.first_logit else None
        for other in others if self._enabled else ():
            fills_one = wanted and other.computed < end <= len(other.tokens)
            if fills_one and other.block_hash(index) == wanted:
                return True
            if self.logprobs.will_come_from(other, sequence):
                return True
        return False
