"""Chooses each step's tokens: running streams first, then prompts in order of arrival, in chunks.

When places or blocks are short, requests share them evenly, however many sequences each has.
"""

import time
from collections import Counter, deque

from llamita.kernels.memory.batch import Chunk
from llamita.kernels.memory.paged import BLOCK
from llamita.model.runner import Capacity
from llamita.model.text.grammar.mask_threads import Budget
from llamita.server.engine.blocks import BlockPool
from llamita.server.engine.draft_model import DraftModel
from llamita.server.engine.score_cache import ScoreCache, score_key
from llamita.server.engine.sequence import Sequence
from llamita.server.engine.speculation import Speculation
from llamita.server.engine.work import Work

PREFILL_BESIDE_STREAMS = 64  # prompt tokens beside one stream, so that it keeps its pace. Each other stream adds one
NOT_DRAWN_YET = 0
MASK_SECONDS = 0.05  # of CPU, for a step's grammars. A sequence whose mask is not made in them sits the step out
MASK_PENALTY = 200  # a mask puts off its sequence's next turn by this many times its cost


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        capacity: Capacity,
        prefix_cache: bool = True,
        speculate: bool = True,
        draft: DraftModel | None = None,
    ) -> None:
        self.pool = pool
        self.scores = ScoreCache(pool.total)
        self.capacity = capacity
        self.prefix_cache = prefix_cache
        self.speculate = speculate
        self.speculation = Speculation(draft)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0

    def schedule(self) -> list[Work]:
        for sequence in list(self.running):
            while sequence.blocks and not self._grow(sequence, len(sequence.tokens)):
                self._preempt(self._most_favoured())
        if self.waiting and self._is_owed(self._next_in_line()):
            self._admit(make_room=True)
        masks = Budget(MASK_SECONDS)
        ready = {each for each in sorted(self.running, key=lambda each: each.mask_turn) if _has_mask(each, masks)}
        streams = [sequence for sequence in self.running if sequence.decoding and sequence in ready]
        rows, logit_rows = self.capacity.rows - len(streams), self.capacity.logit_rows - len(streams)
        if streams:
            rows = min(rows, PREFILL_BESIDE_STREAMS + len(streams) - 1)

        prefills: list[Work] = []
        prompts = deque(sequence for sequence in self.running if not sequence.decoding)
        while rows > 0 and logit_rows > 0 and (prompt := prompts.popleft() if prompts else self._admit()):
            if not _has_mask(prompt, masks):
                continue
            start, first_logit = prompt.computed, prompt.first_logit
            end = min(len(prompt.tokens), start + rows, first_logit + logit_rows)
            chunk = Chunk(prompt.tokens[start:end], start, prompt.blocks, max(0, end - first_logit))
            prefills.append(Work(prompt, chunk, []))
            rows, logit_rows = rows - len(chunk.tokens), logit_rows - chunk.logits

        if not streams:
            return prefills
        spare = max(min(rows, logit_rows), 0) // len(streams) if self.speculate else 0
        return self.speculation.works(streams, spare, not prefills, masks, self._grow) + prefills

    def ahead(self, batch: list[Work]) -> list[Work]:
        """The step after this one, if only its tokens are unknown: the same streams again, with no drafts."""
        streams = [work.sequence for work in batch if work.sequence.decoding and not work.drafts]
        if self.waiting or len(streams) < len(self.running):
            return []
        if not all(each.room and len(each.tokens) < len(each.blocks) * BLOCK for each in streams):
            return []  # a new block could push another out of the cache, for a step that may be discarded
        if self.speculate and self.speculation.may_draft(streams):
            return []
        return [Work(each, Chunk([NOT_DRAWN_YET], len(each.tokens), each.blocks, 1), []) for each in streams]

    def still_wanted(self, ahead: list[Work]) -> set[Sequence]:
        """Of a step that has begun, the sequences that have not ended since, and whose masks are made in time."""
        masks = Budget(MASK_SECONDS)
        live = sorted((work.sequence for work in ahead if work.sequence.blocks), key=lambda each: each.mask_turn)
        return {sequence for sequence in live if _has_mask(sequence, masks)}

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records that the KV of this many tokens is final, and offers the blocks that they fill for reuse."""
        if self.prefix_cache:
            for index in range(sequence.computed // BLOCK, computed // BLOCK):
                self.pool.publish(sequence.blocks[index], sequence.block_hash(index))
                self.scores.publish(sequence, index)
        sequence.computed, sequence.draft_computed = computed, min(sequence.draft_computed, computed)

    def remove(self, sequence: Sequence, trust_kv: bool = True) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        if not trust_kv:
            for block in sequence.blocks:
                self.pool.forget(block)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.draft_computed = [], 0, 0

    def _admit(self, make_room: bool = False) -> Sequence | None:
        """Starts the next waiting sequence if its whole prompt fits, with a block to spare for each running one."""
        if not self.waiting or (self._is_full() and not make_room):
            return None
        sequence = self._next_in_line()
        self.scores.recall(sequence)  # first: only the KV of positions that have their scores can be reused
        shared = self.pool.lookup(map(sequence.block_hash, range(sequence.first_logit // BLOCK)))
        if self.prefix_cache and (self._is_being_computed(sequence, len(shared)) or self._is_being_scored(sequence)):
            return None  # for one step, after which it shares that block too
        fresh = -(-len(sequence.tokens) // BLOCK) - len(shared)
        while self._is_full() or (blocks := self.pool.claim(shared, fresh, spare=len(self.running))) is None:
            if not (make_room and self._is_owed(sequence)):
                return None
            self._preempt(self._most_favoured())
        sequence.blocks, sequence.computed = blocks, len(shared) * BLOCK
        sequence.costs.start(cached_tokens=sequence.computed)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return sequence

    def _is_full(self) -> bool:
        return len(self.running) >= self.capacity.sequences

    def _shares(self) -> Counter[object]:
        return Counter(sequence.request for sequence in self.running)

    def _next_in_line(self) -> Sequence:
        """The first of the request that has the fewest running."""
        shares = self._shares()
        left_out = next((each for each in self.waiting if each.request not in shares), None)
        return left_out or min(self.waiting, key=lambda each: shares[each.request])

    def _most_favoured(self) -> Sequence:
        """The youngest of the request that has the most running. So the oldest of all always goes on."""
        shares = self._shares()
        return max(reversed(self.running), key=lambda each: shares[each.request])

    def _is_owed(self, sequence: Sequence) -> bool:
        """Whether another request could give up a place to it and still have as many."""
        shares = self._shares()
        return max(shares.values(), default=0) > shares[sequence.request] + 1

    def _is_being_computed(self, sequence: Sequence, index: int) -> bool:
        """Whether a running sequence is about to fill a block that this one could reuse."""
        end = (index + 1) * BLOCK
        return end <= sequence.first_logit and any(
            other.computed < end <= len(other.tokens) and other.block_hash(index) == sequence.block_hash(index)
            for other in self.running
        )

    def _is_being_scored(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to score the block that this one would score next."""
        index = len(sequence.prompt_logprobs) // BLOCK
        key = score_key(sequence, index)
        return key is not None and any(
            len(other.prompt_logprobs) < (index + 1) * BLOCK and score_key(other, index) == key
            for other in self.running
        )

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        missing = -(-tokens // BLOCK) - len(sequence.blocks)
        blocks = self.pool.claim((), missing) if missing > 0 else []
        sequence.blocks += blocks or []
        return blocks is not None

    def _preempt(self, sequence: Sequence) -> None:
        """Frees a sequence's KV. It will be computed again, to the same bits, when there is room."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        sequence.costs.preemptions += 1
        self.preemptions += 1


def _has_mask(sequence: Sequence, budget: Budget) -> bool:
    before, ready = budget.seconds, sequence.sampler.prepare(budget)
    if cost := before - budget.seconds:
        sequence.mask_turn = time.monotonic() + MASK_PENALTY * cost
    return ready
