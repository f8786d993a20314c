"""Chooses each step's rows: one for each stream, then prompts in order of arrival, in segments.

A stream is a running sequence that is decoding.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from llamita.kernels.layouts.paged import BLOCK, blocks_for
from llamita.model.capacity import Capacity
from llamita.server.core.blocks import BlockPool
from llamita.server.core.fairness import FairShare
from llamita.server.core.prefix_cache import PrefixCache
from llamita.server.core.sequence import Sequence
from llamita.server.core.states import States
from llamita.server.core.step import Scheduled
from llamita.server.core.table import Rows, SequenceTable


class Schedule(NamedTuple):
    streams: Rows  # of the table
    prefills: list[Scheduled]
    spare_rows: int  # for each stream's drafts


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        capacity: Capacity,
        context: int,
        prefix_cache: bool = True,
        states: States | None = None,
    ) -> None:
        self.pool = pool
        self.states = states or States()
        self.cache = PrefixCache(pool, prefix_cache)
        self.capacity = capacity
        self.table = SequenceTable(capacity.sequences, context)
        self.waiting: deque[Sequence] = deque()  # they hold no blocks
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.rows_beside_decodes = capacity.rows_beside_decodes
        self._prompts: dict[Sequence, None] = {}  # those running that are not decoding
        self._shares = FairShare()

    def schedule(self, is_ready: Callable[[Sequence], bool]) -> Schedule:
        """A sequence that is not ready keeps its place, and gets no rows."""
        table = self.table
        short = {*table.out_of_room(table.decoding()), *self._prompts}
        for sequence in [each for each in self.running if each in short] if short else ():
            # It has no blocks if it was itself the victim.
            while sequence.blocks and not self.reserve(sequence, len(sequence.tokens)):
                self._preempt(self._shares.victim(self.running))
        if self._owes_a_place():
            self._admit(may_preempt=True)
        streams = table.decoding()
        if table.constrained:
            streams = streams[list(map(is_ready, table.at(streams)))]
        return self._fill(streams, is_ready)

    def schedule_ahead(self, is_ready: Callable[[Sequence], bool]) -> Schedule | None:
        """The step after the one in flight, as if no stream were to stop. None if it would take a preemption."""
        table = self.table
        streams = table.decoding()
        for sequence in table.out_of_room(streams):
            if not self.reserve(sequence, len(sequence.blocks) * BLOCK + 1):
                return None
        return None if self._owes_a_place() else self._fill(streams, is_ready)

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Gives a running sequence the blocks for this many tokens, if there are enough."""
        missing = blocks_for(tokens) - len(sequence.blocks)
        if blocks := self.pool.claim((), missing) if missing > 0 else []:
            sequence.blocks += blocks
            self.table.set_blocks(sequence)
        return blocks is not None

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records that the KV of this many tokens is final."""
        if sequence.state:
            computed = sequence.state.advance(computed)
        if computed // BLOCK > sequence.computed // BLOCK:
            self.cache.publish(sequence, computed)
        sequence.computed = computed
        if sequence.decoding and computed >= self.table.decode_from[sequence.row]:
            self._prompts.pop(sequence, None)
        else:
            self._prompts[sequence] = None

    def remove(self, sequence: Sequence, trust_kv: bool = True) -> None:
        if not sequence.blocks:
            return self.waiting.remove(sequence)
        self.running.remove(sequence)
        self.table.remove(sequence)
        self._prompts.pop(sequence, None)
        self._shares.remove(sequence)
        if not trust_kv:
            for block in sequence.blocks:
                self.pool.forget(block)
        self.pool.release(sequence.blocks)
        if sequence.state:
            sequence.state.close(trust_kv)
        sequence.blocks, sequence.computed, sequence.state = [], 0, None

    def _fill(self, streams: Rows, is_ready: Callable[[Sequence], bool]) -> Schedule:
        count = len(streams)
        rows, logit_rows = self.capacity.rows - count, self.capacity.logit_rows - count
        if count:
            rows = min(rows, self.rows_beside_decodes + count - 1)
        prefills, prompts = [], deque(self._prompts)
        while rows > 0 and logit_rows > 0:
            prompt = prompts.popleft() if prompts else self._admit()
            if not prompt:
                break
            start = int(self.table.positions[prompt.row])
            if start < len(prompt.tokens) and is_ready(prompt):
                first_logit = max(prompt.first_logit, start)
                end = min(len(prompt.tokens), start + rows, first_logit + logit_rows)
                logits = max(0, end - first_logit)
                prefills.append(
                    Scheduled(prompt, prompt.segment(prompt.tokens[start:end], start, logits))
                )
                rows, logit_rows = rows - (end - start), logit_rows - logits
        return Schedule(streams, prefills, max(min(rows, logit_rows), 0) // max(count, 1))

    def _admit(self, may_preempt: bool = False) -> Sequence | None:
        """Starts the next waiting sequence if all its tokens fit, with a block to spare for each that runs."""
        if not self.waiting or (self._is_full() and not may_preempt):
            return None
        sequence = self._shares.next_in_line(self.waiting)
        found = self.cache.lookup(sequence)
        if self.cache.is_coming(sequence, len(found), self._prompts):
            return None  # until then, and it shares that block too
        cached = found[: self.states.usable(sequence, len(found))]
        fresh = blocks_for(len(sequence.tokens)) - len(cached)
        while self._is_full() or not (blocks := self.pool.claim(cached, fresh, len(self.running))):
            if not (may_preempt and self._shares.is_owed_a_place(sequence)):
                return None
            self._preempt(self._shares.victim(self.running))
        sequence.blocks, sequence.computed = blocks, len(cached) * BLOCK
        self.states.start(sequence, len(found))
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.table.add(sequence)
        self._shares.add(sequence)
        if not sequence.decoding:
            self._prompts[sequence] = None
        return sequence

    def _preempt(self, sequence: Sequence) -> None:
        """Frees a sequence's KV. It is computed again, to the same bits, when there is room."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        sequence.costs.preemptions += 1
        self.preemptions += 1

    def _owes_a_place(self) -> bool:
        shares = self._shares
        return bool(self.waiting) and shares.is_owed_a_place(shares.next_in_line(self.waiting))

    def _is_full(self) -> bool:
        return len(self.running) >= self.capacity.sequences or self.states.is_full
