"""A smaller model that guesses a stream's next tokens, with the very draws that the stream will make.

Its KV pool has as many blocks as the target's, so one table of blocks serves both. That KV is filled only when a guess
is wanted. If it is ever wrong, so are the guesses, and the answer stays the same.
"""

import logging
from functools import reduce

from llamita.kernels.memory.batch import Chunk
from llamita.kernels.memory.paged import BLOCK
from llamita.model.runner import Runner
from llamita.model.sampling import Draw
from llamita.model.text.grammar.mask_threads import Budget
from llamita.server.engine.draft_lengths import Acceptance, DraftLengths
from llamita.server.engine.sampler import Sampler
from llamita.server.engine.sequence import Sequence
from llamita.server.engine.work import Work

log = logging.getLogger(__name__)

CATCH_UP_ROWS = 256  # of unread context in one step, so that other streams keep their pace
LIKELY_OUTPUT = 128  # tokens still to come, beside as many again as there are
UNREAD_PER_OUTPUT = 16  # tokens of context that one token of output pays for reading


class DraftModel:
    def __init__(self, runner: Runner, target: Runner) -> None:
        assert runner.kv.blocks >= target.kv.blocks
        self.runner = runner
        self._target_vocab = target.config.vocab  # the two may differ in their padding
        self.lengths = DraftLengths()
        self._acceptance = Acceptance()  # of all streams, which a new one starts from
        self._holds: dict[int, bytes | None] = {}  # for each block, the hash of the tokens whose KV fills it

    def plan(self, limits: dict[Sequence, int], rows: int) -> dict[Sequence, int]:
        """How many guesses are worth making for each, in a step that has these rows without them."""
        usual = self._acceptance.rate(self.lengths.target.steps)
        hopes = {
            each: (each.acceptance.rate(len(each.outputs), usual), limit)
            for each, limit in limits.items()
            if len(each.tokens) < self.runner.max_context
            and self._unread(each) <= UNREAD_PER_OUTPUT * min(each.room, len(each.outputs) + LIKELY_OUTPUT)
        }
        return self.lengths.choose(hopes, rows)

    def guess(
        self, counts: dict[Sequence, int], leads: dict[Sequence, list[int]], masks: Budget
    ) -> dict[Sequence, list[int]]:
        """Up to that many tokens for each, to follow its lead. One with much context unread only catches up."""
        guesses: dict[Sequence, list[int]] = {each: [] for each in counts}
        samplers = {each: reduce(Sampler.after, leads[each], each.sampler) for each in counts}
        while samplers:
            chunks = self._chunks({each: each.tokens + leads[each] + guesses[each] for each in samplers})
            drawing = [each for each, chunk in chunks.items() if chunk.logits]
            tokens = self._step(chunks, [self._draw(samplers[each]) for each in drawing])
            before, samplers = samplers, {}
            for each, token in zip(drawing, tokens, strict=True):
                if 0 <= token < self._target_vocab and before[each].viable([token], masks):
                    guesses[each].append(token)
                    if len(guesses[each]) < counts[each]:
                        samplers[each] = before[each].after(token)
        return guesses

    def learn(self, batch: list[Work], seconds: float) -> None:
        """From a step of the target, once its tokens are taken."""
        self.lengths.target.add(sum(len(work.chunk.tokens) for work in batch), seconds)
        for work in batch:
            if work.modelled and not work.sequence.finish_reason:
                outcome = work.hits(work.sequence.computed), work.guesses
                work.sequence.acceptance.learn(*outcome, len(work.sequence.outputs))
                self._acceptance.learn(*outcome, self.lengths.target.steps)

    def _draw(self, sampler: Sampler) -> Draw:
        draw = sampler.draw()
        return Draw(draw.settings, draw.edits and draw.edits.within(self.runner.config.vocab))

    def _unread(self, sequence: Sequence) -> int:
        """Passes over the blocks that an earlier sequence left filled."""
        while (index := sequence.draft_computed // BLOCK) < sequence.computed // BLOCK:
            if self._holds.get(sequence.blocks[index]) != sequence.block_hash(index):
                break
            sequence.draft_computed = (index + 1) * BLOCK
        return sequence.computed - sequence.draft_computed

    def _chunks(self, texts: dict[Sequence, list[int]]) -> dict[Sequence, Chunk]:
        chunks, rows = {}, min(CATCH_UP_ROWS + len(texts), self.runner.capacity.rows)
        for sequence in sorted(texts, key=self._unread):
            start, text = sequence.draft_computed, texts[sequence]
            if tokens := text[start : min(start + rows, self.runner.max_context)]:
                tokens = [min(token, self.runner.config.vocab - 1) for token in tokens]
                chunks[sequence] = Chunk(tokens, start, sequence.blocks, int(start + len(tokens) == len(text)))
                rows -= len(tokens)
        return chunks

    def _step(self, chunks: dict[Sequence, Chunk], draws: list[Draw]) -> list[int]:
        if not chunks:
            return []
        try:
            result = self.runner.step(list(chunks.values()), draws)
        except Exception:
            log.exception("A step of the draft model failed, so its streams go on without those guesses")
            return [-1] * len(draws)
        self.lengths.draft.add(sum(len(chunk.tokens) for chunk in chunks.values()), result.seconds)
        for sequence, chunk in chunks.items():
            end = sequence.draft_computed = chunk.start + len(chunk.tokens)
            for index in range(chunk.start // BLOCK, -(-end // BLOCK)):
                final = (index + 1) * BLOCK <= min(end, len(sequence.tokens))
                self._holds[sequence.blocks[index]] = sequence.block_hash(index) if final else None
        return result.tokens
