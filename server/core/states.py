"""The states of recurrent layers: each running sequence's, and the snapshots that a later prompt can start from.

Unlike the KV, a state cannot be cut back to an earlier token. So wherever a sequence may have to go on from, a step
saves one to a spare slot: at the end of a block for the prefix cache, and after drafts in case they are accepted.
"""

from collections.abc import Collection

from llamita.kernels.batch import NO_SLOT, StateSlots
from llamita.kernels.layouts.paged import BLOCK
from llamita.model.kv import LEAST_SLOTS
from llamita.server.core.blocks import BlockPool
from llamita.server.core.sequence import Sequence

# What a large snapshot is worth. A prompt has one that is key, from which any next turn can start.
IN_A_REPLY, USEFUL, KEY = 0, 1, 8
TAIL = (
    2 * BLOCK
)  # of a sequence, in which each block gets a snapshot. Drafts can add a block at once
REWRITTEN = 8  # tokens at the end of a prompt, such as those that open a block of reasoning


class SnapshotPool(BlockPool):
    """Evicts by GreedyDual: a snapshot outlasts about as many turnovers of the pool as it is worth."""

    def __init__(self, total: int) -> None:
        super().__init__(total)
        self._credits = [0] * total
        self._floor = 0  # the credit of the last to be evicted

    def rate(self, slot: int, worth: int, at_least: bool = False) -> None:
        self._credits[slot] = max(self._floor + worth, self._credits[slot] * at_least)

    def _take(self) -> int:
        if not self._empty:
            slot = min(self._idle, key=self._credits.__getitem__)
            self._floor = max(self._floor, self._credits[slot])
            self._idle.move_to_end(slot, last=False)
        return super()._take()


class States:
    """For a model that has only attention, it has no slots, and every cached block can be used."""

    def __init__(
        self,
        slots: int = 0,
        are_small: bool = False,
        caches: bool = True,
        end_tokens: Collection[int] = (),
    ) -> None:
        # Small states get a snapshot at every block, and are saved after every draft.
        self.are_small = are_small
        self.pool = BlockPool(slots) if are_small else SnapshotPool(slots)
        self.caches = caches
        self._end_tokens = frozenset(end_tokens)

    @property
    def is_full(self) -> bool:
        return bool(self.pool.total) and self.pool.available < LEAST_SLOTS

    def usable(self, sequence: Sequence, blocks: int) -> int:
        """Of its cached blocks, how many lie before the last snapshot."""
        while self.pool.total and blocks and not self.snapshot(sequence, blocks * BLOCK):
            blocks -= 1
        return blocks

    def start(self, sequence: Sequence, cached_blocks: int) -> None:
        if self.pool.total:
            sequence.state = State(self, sequence, self._marks(sequence, cached_blocks))

    def snapshot(self, sequence: Sequence, tokens: int) -> list[int]:
        """The slot of the one after so many of its tokens, if there is one."""
        if not 0 < tokens <= len(sequence.tokens):
            return []
        return self.pool.lookup([sequence.block_hash(tokens // BLOCK - 1)])

    def rate(self, sequence: Sequence, tokens: int, worth: int, at_least: bool = False) -> None:
        """Also counts as a use of the snapshot there, if there is one."""
        for slot in self.snapshot(sequence, tokens):
            if isinstance(self.pool, SnapshotPool):
                self.pool.rate(slot, worth, at_least)
            self.pool.release(self.pool.claim([slot], 0) or [])

    def _marks(self, sequence: Sequence, cached_blocks: int) -> dict[int, int]:
        """The ends of blocks at which another prompt is likely to diverge from this one, and their worth."""
        prompt, start = sequence.prompt, sequence.computed
        if self.are_small:
            return dict.fromkeys(range(BLOCK, len(sequence.tokens) + 1, BLOCK), USEFUL)
        useful, key = [start, len(prompt) - BLOCK, len(prompt)], [len(prompt) - REWRITTEN]
        if cached_blocks * BLOCK > start:  # one has diverged here, and had no snapshot
            key.append(cached_blocks * BLOCK)
        # A chat's first turn is its system prompt, and the next opens with the same few tokens.
        if ends := self._end_tokens.intersection(prompt):
            first_end = min(map(prompt.index, ends))
            for place in (first_end, first_end + BLOCK):
                (key if place // BLOCK * BLOCK == start else useful).append(place)
        worths = dict.fromkeys(useful, USEFUL) | dict.fromkeys(key, KEY)
        return {
            place // BLOCK * BLOCK: worths[place]
            for place in sorted(worths, key=worths.__getitem__)
        }


class State:
    """One running sequence's slots. Its own has the state of tokens that are final, and the others are spare."""

    def __init__(self, states: States, sequence: Sequence, marks: dict[int, int]) -> None:
        self._states, self._pool = states, states.pool
        self._sequence, self._marks = sequence, marks
        start = sequence.computed
        for mark in sorted(marks, reverse=True):
            states.rate(sequence, mark, marks[mark], at_least=True)
        source = states.snapshot(sequence, start)
        claimed = self._pool.claim(source, 1)
        assert claimed
        self._own = claimed[-1]
        self._slots = {start: source[0] if source else NO_SLOT}  # by the tokens that each is after

    def plan(self, start: int, end: int) -> StateSlots:
        """For a chunk. The rows after the sequence's own tokens are drafts."""
        self._release([tokens for tokens in self._slots if tokens > start])
        final = max(start + 1, min(end, len(self._sequence.tokens)))
        saves = {final: self._own}
        for tokens in range(end, start, -1):
            is_guess = tokens > final and (tokens == end or self._states.are_small)
            if (is_guess or self._wants_snapshot(tokens)) and (spare := self._pool.claim((), 1)):
                saves[tokens] = spare[0]
        self._slots |= saves
        costs = self._sequence.costs
        costs.peak_slots = max(
            costs.peak_slots, len({self._own, *self._slots.values()} - {NO_SLOT})
        )
        return StateSlots(self._slots[start], saves)

    def advance(self, computed: int) -> int:
        """After a step. Returns how many of those tokens it has a state for; the rest are computed again."""
        *passed, reached = sorted(tokens for tokens in self._slots if tokens <= computed)
        for tokens in [*passed, reached][1:]:
            if self._slots[tokens] != self._own and self._wants_snapshot(tokens):
                self._publish(tokens)
        self._release(passed)
        return reached

    def close(self, trusted: bool) -> None:
        for tokens in range(0 if trusted else self._sequence.computed // BLOCK * BLOCK, 0, -BLOCK):
            for slot in self._states.snapshot(self._sequence, tokens):
                self._pool.forget(slot)
        self._release(list(self._slots))
        self._pool.release([self._own])

    def _publish(self, tokens: int) -> None:
        states, sequence = self._states, self._sequence
        self._pool.publish(self._slots[tokens], sequence.block_hash(tokens // BLOCK - 1))
        states.rate(sequence, tokens, self._marks.get(tokens, USEFUL))
        if tokens - BLOCK > len(sequence.prompt) and tokens - BLOCK not in self._marks:
            states.rate(sequence, tokens - BLOCK, IN_A_REPLY)

    def _wants_snapshot(self, tokens: int) -> bool:
        if tokens % BLOCK or not self._states.caches:
            return False
        is_wanted = tokens in self._marks or tokens > len(self._sequence.tokens) - TAIL
        return is_wanted and not self._states.snapshot(self._sequence, tokens)

    def _release(self, places: list[int]) -> None:
        slots = [self._slots.pop(tokens) for tokens in places]
        if spare := [slot for slot in slots if slot not in (self._own, NO_SLOT)]:
            self._pool.release(spare)
