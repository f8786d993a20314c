"""Chooses each step's rows: one for each sequence that is decoding, then chunks of prompts."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from llamita.kernels.layouts.paged import BLOCK, blocks_for
from llamita.model.capacity import Capacity
from llamita.server.core.blocks import BlockPool
from llamita.server.core.fairness import FairShare
from llamita.server.core.prefix_cache import PrefixCache
from llamita.server.core.sequence import Sequence
from llamita.server.core.step import ScheduledSegment, Step
from llamita.server.core.table import Indices, SequenceTable


class Schedule(NamedTuple):
    decodes: Indices
    prefills: list[ScheduledSegment]
    spare_rows: int  # for each decode's drafts


class Scheduler:
    can_rewind = True  # whether a row that was launched can be ignored and run again

    def __init__(
        self, pool: BlockPool, capacity: Capacity, context: int, prefix_cache: bool = True
    ) -> None:
        self.pool = pool
        self.cache = PrefixCache(pool, prefix_cache)
        self.capacity = capacity
        self.table = SequenceTable(capacity.sequences, context)
        self.waiting: deque[Sequence] = deque()  # they hold no blocks
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.rows_beside_decodes = capacity.rows_beside_decodes
        self._prefilling: dict[Sequence, None] = {}  # those running that are not decoding
        self._fair = FairShare()

    def schedule(self, is_ready: Callable[[Sequence], bool]) -> Schedule:
        """A sequence that is not ready keeps its place, and gets no rows."""
        table = self.table
        short = {*table.needing_a_block(table.decoding()), *self._prefilling}
        for sequence in [each for each in self.running if each in short] if short else ():
            # It has no blocks if it was itself the victim.
            while sequence.blocks and not self.allocate(sequence, len(sequence.tokens)):
                self._preempt(self._fair.victim(self.running))
        if self._must_make_room():
            self._admit(may_preempt=True)
        decodes = table.decoding()
        if table.constrained:
            decodes = decodes[list(map(is_ready, table.at(decodes)))]
        return self._add_prefills(decodes, is_ready)

    def schedule_ahead(self, is_ready: Callable[[Sequence], bool]) -> Schedule | None:
        """The step after the one in flight, as if no sequence were to stop. None if it would take a preemption."""
        decodes = self.table.decoding()
        for sequence in self.table.needing_a_block(decodes):
            if not self.allocate(sequence, len(sequence.blocks) * BLOCK + 1):
                return None
        return None if self._must_make_room() else self._add_prefills(decodes, is_ready)

    def make_step(self, decodes: Indices, scheduled: list[ScheduledSegment], ahead: bool) -> Step:
        return Step(self.table, decodes, scheduled, ahead)

    def allocate(self, sequence: Sequence, tokens: int) -> bool:
        """Gives a running sequence the blocks for this many tokens, if there are enough."""
        missing = blocks_for(tokens) - len(sequence.blocks)
        if blocks := self.pool.allocate((), missing) if missing > 0 else []:
            sequence.blocks += blocks
            self.table.set_blocks(sequence)
        return blocks is not None

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records that the KV of this many tokens is final."""
        if computed // BLOCK > sequence.computed // BLOCK:
            self.cache.add(sequence, computed)
        sequence.computed = computed
        if sequence.decoding and computed >= self.table.decode_from[sequence.index]:
            self._prefilling.pop(sequence, None)
        else:
            self._prefilling[sequence] = None

    def extend_fast_path(self, sequence: Sequence) -> None:
        """Its tokens are only appended, until it fills a block, opens one or ends."""
        if not sequence.needs_each_token:
            position = sequence.computed
            edge = position | BLOCK - 1 if position % BLOCK else position
            last = len(sequence.prompt) + sequence.max_tokens - 2
            sequence.fast_path_until = min(edge, last)

    def remove(self, sequence: Sequence, trust_kv: bool = True) -> None:
        if not sequence.blocks:
            return self.waiting.remove(sequence)
        self.running.remove(sequence)
        self.table.remove(sequence)
        self._prefilling.pop(sequence, None)
        self._fair.remove(sequence)
        if not trust_kv:
            for block in sequence.blocks:
                self.pool.evict(block)
        self.pool.free(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def _add_prefills(self, decodes: Indices, is_ready: Callable[[Sequence], bool]) -> Schedule:
        count = len(decodes)
        rows, logit_rows = self.capacity.rows - count, self.capacity.logit_rows - count
        if count:
            rows = min(rows, self.rows_beside_decodes + count - 1)
        prefills, begun = [], deque(self._prefilling)
        while rows > 0 and logit_rows > 0:
            sequence = begun.popleft() if begun else self._admit()
            if not sequence:
                break
            start = int(self.table.positions[sequence.index])
            if start < len(sequence.tokens) and is_ready(sequence):
                first_logit = max(sequence.first_logit, start)
                end = min(len(sequence.tokens), start + rows, first_logit + logit_rows)
                logits = max(0, end - first_logit)
                segment = sequence.segment(sequence.tokens[start:end], start, logits)
                prefills.append(ScheduledSegment(sequence, segment))
                rows, logit_rows = rows - (end - start), logit_rows - logits
        return Schedule(decodes, prefills, max(min(rows, logit_rows), 0) // max(count, 1))

    def _admit(self, may_preempt: bool = False) -> Sequence | None:
        """Starts the next waiting sequence if all its tokens fit, with a block to spare for each that runs."""
        if not self.waiting or (self._is_full() and not may_preempt):
            return None
        sequence = self._fair.next_in_line(self.waiting)
        found = self.cache.lookup(sequence)
        if self.cache.is_being_computed(sequence, len(found), self._prefilling):
            return None  # it waits, and then shares that block
        cached = self._usable(sequence, found)
        fresh = blocks_for(len(sequence.tokens)) - len(cached)
        while self._is_full() or not (
            blocks := self.pool.allocate(cached, fresh, len(self.running))
        ):
            if not (may_preempt and self._fair.is_below_share(sequence)):
                return None
            self._preempt(self._fair.victim(self.running))
        sequence.blocks, sequence.computed = blocks, len(cached) * BLOCK
        self._start(sequence, found)
        return sequence

    def _usable(self, sequence: Sequence, found: list[int]) -> list[int]:
        """Of the blocks that were found in the cache."""
        return found

    def _start(self, sequence: Sequence, found: list[int]) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.table.add(sequence)
        self._fair.add(sequence)
        if not sequence.decoding:
            self._prefilling[sequence] = None

    def _preempt(self, sequence: Sequence) -> None:
        """Frees a sequence's KV. It is computed again, to the same bits, when there is room."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        sequence.costs.preemptions += 1
        self.preemptions += 1

    def _must_make_room(self) -> bool:
        """For a request that has less than its share."""
        fair = self._fair
        return bool(self.waiting) and fair.is_below_share(fair.next_in_line(self.waiting))

    def _is_full(self) -> bool:
        return len(self.running) >= self.capacity.sequences
