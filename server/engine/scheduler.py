"""Chooses each step's rows: one for each stream, then prompts in order of arrival, in chunks.

A stream is a running sequence that is decoding. When places or blocks are short, requests share them
evenly, however many sequences each has.
"""

from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from llamita.kernels.memory.batch import Chunk
from llamita.kernels.memory.paged import BLOCK, blocks_for
from llamita.model.capacity import Capacity
from llamita.server.engine.blocks import BlockPool
from llamita.server.engine.prefix_cache import PrefixCache
from llamita.server.engine.sequence import Sequence
from llamita.server.engine.states import States
from llamita.server.engine.step import Work


class Schedule(NamedTuple):
    streams: list[Sequence]
    prefills: list[Work]
    spare_rows: int  # for each stream's drafts


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        capacity: Capacity,
        prefix_cache: bool = True,
        states: States | None = None,
    ) -> None:
        self.pool = pool
        self.states = states or States()
        self.cache = PrefixCache(pool, prefix_cache)
        self.capacity = capacity
        self.waiting: deque[Sequence] = deque()  # they hold no blocks
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.rows_beside_streams = capacity.rows_beside_streams

    def sequences(self) -> list[Sequence]:
        return [*self.running, *self.waiting]

    def schedule(self, is_ready: Callable[[Sequence], bool]) -> Schedule:
        """A sequence that is not ready keeps its place, and gets no rows."""
        for sequence in list(self.running):
            # It has no blocks if it was itself the victim.
            while sequence.blocks and not self.reserve(sequence, len(sequence.tokens)):
                self._preempt(self._victim())
        if self.waiting and self._is_under_its_share(self._next_in_line()):
            self._admit(may_preempt=True)

        streams = [each for each in self.running if each.decoding and is_ready(each)]
        rows = self.capacity.rows - len(streams)
        logit_rows = self.capacity.logit_rows - len(streams)
        if streams:
            rows = min(rows, self.rows_beside_streams + len(streams) - 1)

        prefills = []
        prompts = deque(each for each in self.running if not each.decoding)
        while rows > 0 and logit_rows > 0:
            prompt = prompts.popleft() if prompts else self._admit()
            if not prompt:
                break
            if is_ready(prompt):
                chunk = _next_chunk(prompt, rows, logit_rows)
                prefills.append(Work(prompt, chunk))
                rows -= len(chunk.tokens)
                logit_rows -= chunk.logits
        spare_rows = min(rows, logit_rows) // len(streams) if streams else 0
        return Schedule(streams, prefills, max(spare_rows, 0))

    def would_repeat(self, streams: list[Sequence]) -> list[Sequence]:
        """Those of these streams that would be the next step, with their blocks for it. Empty if others may join.

        A sequence that awaited its mask in that step could not take its state back.
        """
        going_on = [each for each in streams if len(each.outputs) + 1 < each.max_tokens]
        if len(streams) < len(self.running) or (self.waiting and self._may_admit(len(going_on))):
            return []
        if self.states.pool.total and any(each.sampler.constrained for each in streams):
            return []
        at_edge = (each for each in going_on if len(each.tokens) == len(each.blocks) * BLOCK)
        return going_on if all(self.reserve(each, len(each.tokens) + 1) for each in at_edge) else []

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Gives a running sequence the blocks for this many tokens, if there are enough."""
        missing = blocks_for(tokens) - len(sequence.blocks)
        blocks = self.pool.claim((), missing) if missing > 0 else []
        sequence.blocks += blocks or []
        return blocks is not None

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records that the KV of this many tokens is final."""
        if sequence.state:
            computed = sequence.state.advance(computed)
        if computed // BLOCK > sequence.computed // BLOCK:
            self.cache.publish(sequence, computed)
        sequence.computed = computed

    def remove(self, sequence: Sequence, trust_kv: bool = True) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        if not trust_kv:
            for block in sequence.blocks:
                self.pool.forget(block)
        self.pool.release(sequence.blocks)
        if sequence.state:
            sequence.state.close(trust_kv)
        sequence.blocks, sequence.computed, sequence.state = [], 0, None

    def _admit(self, may_preempt: bool = False) -> Sequence | None:
        """Starts the next waiting sequence if all its tokens fit, with a block to spare for each that runs."""
        if not self.waiting or (self._is_full() and not may_preempt):
            return None
        sequence = self._next_in_line()
        found = self.cache.lookup(sequence)
        if self.cache.is_coming(sequence, len(found), self.running):
            return None  # for one step, after which it shares that block too
        cached = found[: self.states.usable(sequence, len(found))]
        fresh = blocks_for(len(sequence.tokens)) - len(cached)
        while self._is_full() or not (blocks := self.pool.claim(cached, fresh, len(self.running))):
            if not (may_preempt and self._is_under_its_share(sequence)):
                return None
            self._preempt(self._victim())
        sequence.blocks, sequence.computed = blocks, len(cached) * BLOCK
        self.states.start(sequence, len(found))
        sequence.costs.start(cached_tokens=sequence.computed)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return sequence

    def _preempt(self, sequence: Sequence) -> None:
        """Frees a sequence's KV. It is computed again, to the same bits, when there is room."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        sequence.costs.preemptions += 1
        self.preemptions += 1

    def _may_admit(self, running: int) -> bool:
        return running < self.capacity.sequences or self._is_under_its_share(self._next_in_line())

    def _is_full(self) -> bool:
        return len(self.running) >= self.capacity.sequences or self.states.is_full

    def _shares(self) -> Counter[object]:
        return Counter(sequence.request for sequence in self.running)

    def _next_in_line(self) -> Sequence:
        """The first of the request that has the fewest running."""
        shares = self._shares()
        left_out = next((each for each in self.waiting if each.request not in shares), None)
        return left_out or min(self.waiting, key=lambda each: shares[each.request])

    def _victim(self) -> Sequence:
        """The youngest of the request that has the most running. So the oldest of all goes on."""
        shares = self._shares()
        return max(reversed(self.running), key=lambda each: shares[each.request])

    def _is_under_its_share(self, sequence: Sequence) -> bool:
        """Whether another request could give up a place to it and still have as many."""
        shares = self._shares()
        return max(shares.values(), default=0) > shares[sequence.request] + 1


def _next_chunk(prompt: Sequence, rows: int, logit_rows: int) -> Chunk:
    start, first_logit = prompt.computed, prompt.first_logit
    end = min(len(prompt.tokens), start + rows, first_logit + logit_rows)
    return prompt.chunk(prompt.tokens[start:end], start, max(0, end - first_logit))
