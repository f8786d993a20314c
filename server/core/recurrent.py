"""Scheduling for models with recurrent layers: each running sequence's state, and snapshots for later prompts.

Unlike the KV, a state cannot be cut back to an earlier token. So wherever a sequence may have to go on from, a step
saves one to a spare slot: at the end of a block for the prefix cache, and after drafts in case they are accepted.
"""

from llamita.kernels.layouts.paged import BLOCK
from llamita.kernels.recurrent import NO_SLOT, StateSlots
from llamita.model.capacity import Capacity
from llamita.model.kv import LEAST_SLOTS, KVPool
from llamita.model.tokenizer.text_format import TextFormat
from llamita.server.core.blocks import BlockPool
from llamita.server.core.scheduler import Scheduler
from llamita.server.core.sequence import Sequence
from llamita.server.core.step import ScheduledSegment, Step
from llamita.server.core.table import Indices

# A large snapshot's priority. A prompt has one that is key, from which any next turn can start.
IN_A_REPLY, USEFUL, KEY = 0, 1, 8
# Of a sequence, in which each block gets a snapshot. Drafts can add a block at once.
TAIL = 2 * BLOCK
REWRITTEN = 8  # tokens at the end of a prompt, such as those that open a block of reasoning


class SnapshotPool(BlockPool):
    """Evicts by GreedyDual: a snapshot outlasts about as many turnovers of the pool as its priority."""

    def __init__(self, total: int) -> None:
        super().__init__(total)
        self._credits = [0] * total
        self._floor = 0  # the credit of the last to be evicted

    def prioritize(self, slot: int, priority: int, at_least: bool = False) -> None:
        self._credits[slot] = max(self._floor + priority, self._credits[slot] * at_least)

    def _take(self) -> int:
        if not self._empty:
            slot = min(self._evictable, key=self._credits.__getitem__)
            self._floor = max(self._floor, self._credits[slot])
            self._evictable.move_to_end(slot, last=False)
        return super()._take()


class RecurrentScheduler(Scheduler):
    can_rewind = False  # a launched row has overwritten its sequence's state

    def __init__(
        self,
        pool: BlockPool,
        capacity: Capacity,
        context: int,
        prefix_cache: bool,
        kv: KVPool,
        text: TextFormat | None,
    ) -> None:
        super().__init__(pool, capacity, context, prefix_cache)
        # Small states get a snapshot at every block, and are saved after every draft.
        self.has_small_states = kv.has_small_states
        self.state_pool = BlockPool(kv.slots) if kv.has_small_states else SnapshotPool(kv.slots)
        self.takes_snapshots = prefix_cache
        self._end_tokens = frozenset(text.end_tokens if text else ())
        self._states: dict[Sequence, SequenceState] = {}

    def make_step(self, decodes: Indices, scheduled: list[ScheduledSegment], ahead: bool) -> Step:
        states, table = self._states, self.table
        for place, each in enumerate(scheduled):
            slots = states[each.sequence].slots_for(each.segment.start, each.end)
            scheduled[place] = each._replace(segment=each.segment._replace(state=slots))
        step = Step(table, decodes, scheduled, ahead)
        if plain := step.inputs.decodes:
            placed = zip(step.decoding, plain.positions.tolist(), strict=True)
            all_slots = [states[each].slots_for(at, at + 1) for each, at in placed]
            step.inputs = step.inputs._replace(decodes=plain._replace(states=all_slots))
        step.repeats_left = 0
        return step

    def advance(self, sequence: Sequence, computed: int) -> None:
        super().advance(sequence, self._states[sequence].advance(computed))

    def extend_fast_path(self, sequence: Sequence) -> None:
        """Never, since its state advances with each token."""

    def remove(self, sequence: Sequence, trust_kv: bool = True) -> None:
        if state := self._states.pop(sequence, None):
            state.close(trust_kv)
        super().remove(sequence, trust_kv)

    def snapshot(self, sequence: Sequence, tokens: int) -> list[int]:
        """The slot of the one after so many of its tokens, if there is one."""
        if not 0 < tokens <= len(sequence.tokens):
            return []
        return self.state_pool.lookup([sequence.block_hash(tokens // BLOCK - 1)])

    def prioritize(
        self, sequence: Sequence, tokens: int, priority: int, at_least: bool = False
    ) -> None:
        """Also counts as a use of the snapshot there, if there is one."""
        pool = self.state_pool
        for slot in self.snapshot(sequence, tokens):
            if isinstance(pool, SnapshotPool):
                pool.prioritize(slot, priority, at_least)
            pool.free(pool.allocate([slot], 0) or [])

    def _is_full(self) -> bool:
        return super()._is_full() or self.state_pool.available < LEAST_SLOTS

    def _usable(self, sequence: Sequence, found: list[int]) -> list[int]:
        """Those before the last snapshot."""
        blocks = len(found)
        while blocks and not self.snapshot(sequence, blocks * BLOCK):
            blocks -= 1
        return found[:blocks]

    def _start(self, sequence: Sequence, found: list[int]) -> None:
        checkpoints = self._checkpoints(sequence, len(found))
        self._states[sequence] = SequenceState(self, sequence, checkpoints)
        super()._start(sequence, found)

    def _checkpoints(self, sequence: Sequence, cached_blocks: int) -> dict[int, int]:
        """The ends of blocks at which another prompt is likely to diverge from this one, and their priorities."""
        prompt, start = sequence.prompt, sequence.computed
        if self.has_small_states:
            return dict.fromkeys(range(BLOCK, len(sequence.tokens) + 1, BLOCK), USEFUL)
        useful, key = [start, len(prompt) - BLOCK, len(prompt)], [len(prompt) - REWRITTEN]
        if cached_blocks * BLOCK > start:  # one has diverged here, and had no snapshot
            key.append(cached_blocks * BLOCK)
        # A chat's first turn is its system prompt, and the next opens with the same few tokens.
        if ends := self._end_tokens.intersection(prompt):
            first_end = min(map(prompt.index, ends))
            for place in (first_end, first_end + BLOCK):
                (key if place // BLOCK * BLOCK == start else useful).append(place)
        priorities = dict.fromkeys(useful, USEFUL) | dict.fromkeys(key, KEY)
        return {
            place // BLOCK * BLOCK: priorities[place]
            for place in sorted(priorities, key=priorities.__getitem__)
        }


class SequenceState:
    """One running sequence's slots. Its own has the state of tokens that are final, and the others are spare."""

    def __init__(
        self, scheduler: RecurrentScheduler, sequence: Sequence, checkpoints: dict[int, int]
    ) -> None:
        self._scheduler, self._pool = scheduler, scheduler.state_pool
        self._sequence, self._checkpoints = sequence, checkpoints
        start = sequence.computed
        for tokens in sorted(checkpoints, reverse=True):
            scheduler.prioritize(sequence, tokens, checkpoints[tokens], at_least=True)
        source = scheduler.snapshot(sequence, start)
        slots = self._pool.allocate(source, 1)
        assert slots
        self._own = slots[-1]
        self._slots = {start: source[0] if source else NO_SLOT}  # by the tokens that each is after

    def slots_for(self, start: int, end: int) -> StateSlots:
        """For a segment. The rows after the sequence's own tokens are drafts."""
        self._free([tokens for tokens in self._slots if tokens > start])
        final = max(start + 1, min(end, len(self._sequence.tokens)))
        saves = {final: self._own}
        for tokens in range(end, start, -1):
            is_draft = tokens > final and (tokens == end or self._scheduler.has_small_states)
            if (is_draft or self._wants_snapshot(tokens)) and (spare := self._pool.allocate((), 1)):
                saves[tokens] = spare[0]
        self._slots |= saves
        costs, held = self._sequence.costs, {self._own, *self._slots.values()} - {NO_SLOT}
        costs.peak_slots = max(costs.peak_slots, len(held))
        return StateSlots(self._slots[start], saves)

    def advance(self, computed: int) -> int:
        """After a step. Returns how many of those tokens it has a state for; the rest are computed again."""
        *passed, reached = sorted(tokens for tokens in self._slots if tokens <= computed)
        for tokens in [*passed, reached][1:]:
            if self._slots[tokens] != self._own and self._wants_snapshot(tokens):
                self._cache(tokens)
        self._free(passed)
        return reached

    def close(self, trusted: bool) -> None:
        for tokens in range(0 if trusted else self._sequence.computed // BLOCK * BLOCK, 0, -BLOCK):
            for slot in self._scheduler.snapshot(self._sequence, tokens):
                self._pool.evict(slot)
        self._free(list(self._slots))
        self._pool.free([self._own])

    def _cache(self, tokens: int) -> None:
        scheduler, sequence = self._scheduler, self._sequence
        self._pool.cache(self._slots[tokens], sequence.block_hash(tokens // BLOCK - 1))
        scheduler.prioritize(sequence, tokens, self._checkpoints.get(tokens, USEFUL))
        if tokens - BLOCK > len(sequence.prompt) and tokens - BLOCK not in self._checkpoints:
            scheduler.prioritize(sequence, tokens - BLOCK, IN_A_REPLY)

    def _wants_snapshot(self, tokens: int) -> bool:
        if tokens % BLOCK or not self._scheduler.takes_snapshots:
            return False
        is_wanted = tokens in self._checkpoints or tokens > len(self._sequence.tokens) - TAIL
        return is_wanted and not self._scheduler.snapshot(self._sequence, tokens)

    def _free(self, places: list[int]) -> None:
        slots = [self._slots.pop(tokens) for tokens in places]
        if spare := [slot for slot in slots if slot not in (self._own, NO_SLOT)]:
            self._pool.free(spare)
