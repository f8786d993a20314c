"""Fills a step's spare rows with drafts: what a grammar forces, then guesses from n-grams or the draft model."""

from collections.abc import Callable

from llamita.kernels.memory.batch import Chunk
from llamita.model.text.grammar.mask_threads import Budget
from llamita.server.engine.draft_model import DraftModel
from llamita.server.engine.sequence import Sequence
from llamita.server.engine.work import Work

CHEAP_ROWS = 8  # beyond this a step is bound by arithmetic, and a draft costs as much as a token
TRUSTED_COPY = 4  # a match that earns this many guesses is a better bet than the draft model

Grow = Callable[[Sequence, int], bool]  # gives a sequence the blocks for this many tokens, if there are enough


class Speculation:
    def __init__(self, draft: DraftModel | None) -> None:
        self._draft = draft

    def works(self, streams: list[Sequence], spare_rows: int, guess: bool, masks: Budget, grow: Grow) -> list[Work]:
        """A forced token is worth any spare row, since it always stands. A guess is worth only a cheap one."""
        works = []
        for sequence in streams:
            limit = min(spare_rows, sequence.room)
            drafts = forced = sequence.sampler.forced(limit, masks)
            if guess and (copied := _copied(sequence, forced, limit, len(streams))):
                drafts = sequence.sampler.viable(forced + copied, masks)
            if drafts and not grow(sequence, len(sequence.tokens) + len(drafts)):
                drafts = forced = []
            works.append(_work(sequence, drafts, len(forced)))
        return self._with_model(self._draft, works, spare_rows, masks, grow) if self._draft and guess else works

    def may_draft(self, streams: list[Sequence]) -> bool:
        """Whether the step after the one under way is likely to have drafts. It cannot be begun early, if so."""
        if any(each.sampler.constrained or _copied(each, [], 1, len(streams)) for each in streams):
            return True
        return bool(self._draft and self._draft.plan({each: each.room for each in streams}, len(streams)))

    def _with_model(self, draft: DraftModel, works: list[Work], spare: int, masks: Budget, grow: Grow) -> list[Work]:
        leads = {each: drafts[:forced] for each, _, drafts, forced, _ in works if len(drafts) - forced < TRUSTED_COPY}
        rows = sum(1 + len(leads.get(work.sequence, work.drafts)) for work in works)
        counts = draft.plan({each: min(spare, each.room) - len(lead) for each, lead in leads.items()}, rows)
        counts = {each: n for each, n in counts.items() if grow(each, len(each.tokens) + len(leads[each]) + n)}
        guessed = {
            each: _work(each, leads[each] + guesses, len(leads[each]), modelled=True)
            for each, guesses in draft.guess(counts, leads, masks).items()
            if guesses
        }
        return [guessed.get(work.sequence, work) for work in works]


def _copied(sequence: Sequence, forced: list[int], limit: int, streams: int) -> list[int]:
    room = min(limit, CHEAP_ROWS // streams - 1) - len(forced)
    return sequence.drafter.propose(sequence.tokens + forced, room, streams - 1) if room > 0 else []


def _work(sequence: Sequence, drafts: list[int], forced: int, modelled: bool = False) -> Work:
    tokens = [sequence.tokens[-1], *drafts]
    return Work(sequence, Chunk(tokens, sequence.computed, sequence.blocks, len(tokens)), drafts, forced, modelled)
