"""A smaller model that guesses a sequence's next tokens, with the very random numbers that the target will use.

Its KV pool has as many blocks as the target's, so one table of blocks serves both. That KV is filled only when a guess
is wanted. If it is ever wrong, so are the guesses, and the answer stays the same.

If it has recurrent layers, a sequence takes two slots: for the state after its own tokens, and after the guesses.
"""

import logging
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, ref

import numpy as np

from llamita.kernels.batch import Segment, StepInputs
from llamita.kernels.layouts.paged import BLOCK, blocks_for
from llamita.kernels.recurrent import NO_SLOT, StateSlots
from llamita.kernels.sampling import COLUMN
from llamita.model.runner import Runner
from llamita.server.core.sequence import Sequence
from llamita.server.core.speculation.draft_lengths import AcceptanceRate, DraftLengths
from llamita.server.core.speculation.grammar import viable
from llamita.server.core.speculation.proposer import DraftBudget, Drafts, Proposer
from llamita.server.core.table import SequenceTable

if TYPE_CHECKING:
    from llamita.model.grammar.grammar import Grammar

log = logging.getLogger(__name__)

CATCH_UP_ROWS = 256  # of unread context in one step, so that other decodes keep their pace
LIKELY_OUTPUT = 128  # tokens still to come, beside as many again as there are
UNREAD_PER_OUTPUT = 16  # tokens of context that one token of output pays for reading


@dataclass
class DraftProgress:
    preemptions: int  # after another, the sequence has other blocks
    computed: int = 0  # tokens whose KV the draft model has
    final: int = 0  # tokens before its first slot's state
    acceptance: AcceptanceRate = field(default_factory=AcceptanceRate)


class ModelProposer(Proposer):
    def __init__(self, runner: Runner, target: Runner, table: SequenceTable) -> None:
        assert runner.kv.blocks >= target.kv.blocks
        self.lengths = DraftLengths()
        self._runner, self._table = runner, table
        self._target_vocab = target.config.vocab  # the two may differ in their padding
        self._acceptance = AcceptanceRate()  # of all decodes, which a new one starts from
        self._tracked: WeakKeyDictionary[Sequence, DraftProgress] = WeakKeyDictionary()
        self._holds: dict[int, bytes | None] = {}  # by block, the hash of the tokens that fill it
        self._places: list[ref[Sequence] | None] = [None] * (runner.kv.slots // 2)  # pairs of slots

    def propose(self, prefixes: Drafts, budget: DraftBudget) -> Drafts:
        """A sequence with much context unread only catches up."""
        limits = {each: budget.limit(each) - len(prefix) for each, prefix in prefixes.items()}
        counts = self._plan(limits, budget.rows)
        guesses: Drafts = {
            each: []
            for each, count in counts.items()
            if (not self._places or self._place(each) is not None)
            and budget.allocate(each, len(each.tokens) + len(prefixes[each]) + count)
        }
        for each in guesses if self._places else ():  # back to before the last guesses
            self._state(each).computed = self._state(each).final
        # A grammar that has failed is reported by the step itself, for its own request alone.
        drafts = {
            each: prefixes[each]
            for each in guesses
            if not (grammar := _grammar_after(each, prefixes[each]))
            or grammar.has_mask(budget.masks)
        }
        while drafts:
            segments = self._segments(
                {each: each.tokens + tokens for each, tokens in drafts.items()}
            )
            drawing = {each: drafts[each] for each, segment in segments.items() if segment.logits}
            drafts = {}
            for each, token in zip(drawing, self._step(segments, drawing), strict=True):
                longer = [*drawing[each], token]
                if 0 <= token < self._target_vocab and viable(each, longer, budget.masks) == longer:
                    guesses[each].append(token)
                    if len(guesses[each]) < counts[each]:
                        drafts[each] = longer
        return guesses

    def expects_to_propose(self, decodes: list[Sequence]) -> bool:
        return bool(self._plan({each: each.tokens_left - 1 for each in decodes}, len(decodes)))

    def observe(self, sequence: Sequence, proposed: int, accepted: int) -> None:
        sequence.costs.model_drafted += proposed
        sequence.costs.model_accepted += accepted
        self._state(sequence).acceptance.learn(accepted, proposed, sequence.generated)
        self._acceptance.learn(accepted, proposed, self.lengths.target.steps)

    def after_step(self, sequences: list[Sequence], rows: int, seconds: float) -> None:
        self.lengths.target.add(rows, seconds)
        for sequence in sequences:  # the KV of a rejected guess is wrong here too
            state = self._state(sequence)
            state.computed = min(state.computed, sequence.computed)

    def _state(self, sequence: Sequence) -> DraftProgress:
        preemptions = sequence.costs.preemptions
        if (state := self._tracked.get(sequence)) is None:
            state = self._tracked[sequence] = DraftProgress(preemptions)
        if state.preemptions != preemptions:
            state.preemptions, state.computed, state.final = preemptions, 0, 0
        return state

    def _plan(self, limits: dict[Sequence, int], rows: int) -> dict[Sequence, int]:
        """How many guesses are worth making for each, in a step that has these rows without them."""
        usual, rates = self._acceptance.rate(self.lengths.target.steps), {}
        for each, limit in limits.items():
            likely_output = min(each.tokens_left - 1, each.generated + LIKELY_OUTPUT)
            fits = len(each.tokens) < self._runner.max_context
            if fits and self._unread(each) <= UNREAD_PER_OUTPUT * likely_output:
                rates[each] = self._state(each).acceptance.rate(each.generated, usual), limit
        return self.lengths.choose(rates, rows)

    def _inputs(self, segments: list[Segment], drafts: Drafts) -> StepInputs:
        indices = np.array([each.index for each in drafts], np.intp)
        counts = np.array([len(tokens) for tokens in drafts.values()], np.int32)
        positions = counts + np.array([len(each.tokens) - 1 for each in drafts], np.int32)
        params = self._table.params(indices, positions)
        params[:, COLUMN.first_draft], params[:, COLUMN.drafts] = counts.cumsum() - counts, counts
        params[:, COLUMN.scored] = False
        return StepInputs(
            segments, None, params, [token for each in drafts.values() for token in each]
        )

    def _unread(self, sequence: Sequence) -> int:
        """Passes over the blocks that an earlier sequence left filled."""
        state = self._state(sequence)
        if self._places:  # but no state
            return max(sequence.computed - state.final, 0)
        while (index := state.computed // BLOCK) < sequence.computed // BLOCK:
            if self._holds.get(sequence.blocks[index]) != sequence.block_hash(index):
                break
            state.computed = (index + 1) * BLOCK
        return sequence.computed - state.computed

    def _segments(self, texts: Drafts) -> dict[Sequence, Segment]:
        runner, segments = self._runner, {}
        rows = min(CATCH_UP_ROWS + len(texts), runner.capacity.rows)
        for sequence in sorted(texts, key=self._unread):
            start, text = self._state(sequence).computed, texts[sequence]
            end = min(start + rows, runner.max_context, len(text))
            if tokens := [min(token, runner.config.vocab - 1) for token in text[start:end]]:
                logits, slots = int(end == len(text)), self._slots(sequence, start, end)
                segments[sequence] = Segment(tokens, start, sequence.blocks, logits, state=slots)
                rows -= len(tokens)
        return segments

    def _place(self, sequence: Sequence) -> int | None:
        """Its pair of slots. It may take that of a sequence that is not running."""
        holders = [each and each() for each in self._places]
        if sequence in holders:
            return holders.index(sequence)
        place = next((at for at, each in enumerate(holders) if not (each and each.blocks)), None)
        if place is not None:
            self._places[place] = ref(sequence)
        return place

    def _slots(self, sequence: Sequence, start: int, end: int) -> StateSlots | None:
        if not self._places or (place := self._place(sequence)) is None:
            return None
        own, guessed, final = 2 * place, 2 * place + 1, min(end, len(sequence.tokens))
        source = guessed if start > self._state(sequence).final else own
        saves = {end: guessed} | ({final: own} if final > start else {})
        return StateSlots(source if start else NO_SLOT, saves)

    def _step(self, segments: dict[Sequence, Segment], drafts: Drafts) -> list[int]:
        """Each sequence of `drafts` samples the token after those."""
        if not segments:
            return []
        try:
            self._runner.launch(self._inputs(list(segments.values()), drafts))
            result = self._runner.sample(_masks(drafts))
        except Exception:
            log.exception(
                "A step of the draft model failed, so its decodes go on without those guesses"
            )
            for sequence in segments if self._places else ():  # whose states are now unknown
                self._state(sequence).final = 0
            return [-1] * len(drafts)
        self.lengths.draft.add(
            sum(len(segment.tokens) for segment in segments.values()), result.seconds
        )
        for sequence, segment in segments.items():
            end = self._state(sequence).computed = segment.start + len(segment.tokens)
            self._state(sequence).final = min(end, len(sequence.tokens))
            for index in range(segment.start // BLOCK, blocks_for(end)):
                final = (index + 1) * BLOCK <= min(end, len(sequence.tokens))
                self._holds[sequence.blocks[index]] = sequence.block_hash(index) if final else None
        return result.tokens


def _grammar_after(sequence: Sequence, tokens: list[int]) -> "Grammar | None":
    return sequence.grammar and reduce(
        lambda each, token: each.after(token), tokens, sequence.grammar
    )


def _masks(drafts: Drafts) -> dict[int, bytes]:
    grammars = map(_grammar_after, drafts, drafts.values())
    return {row: grammar.mask() for row, grammar in enumerate(grammars) if grammar}
