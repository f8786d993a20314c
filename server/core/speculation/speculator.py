"""Fills a step's spare rows with drafts: first what a grammar forces, then guesses."""

from collections.abc import Callable

from llamita.model.grammar.mask_threads import Budget
from llamita.model.runner import Runner
from llamita.server.core.scheduler import Schedule
from llamita.server.core.sequence import Sequence
from llamita.server.core.speculation.draft_model import ModelProposer
from llamita.server.core.speculation.grammar import GrammarProposer
from llamita.server.core.speculation.ngram import NgramProposer
from llamita.server.core.speculation.proposer import DraftBudget, Drafts, Proposer
from llamita.server.core.table import SequenceTable

CONFIDENT = 4  # a proposer that makes this many guesses is a better bet than any later one


class Speculator:
    def __init__(self, target: Runner, draft: Runner | None, table: SequenceTable) -> None:
        self._table = table
        self._grammar = GrammarProposer()
        self._guessers: list[Proposer] = [NgramProposer()]
        if draft:
            self._guessers.append(ModelProposer(draft, target, table))
        self._guessed: dict[Sequence, tuple[Proposer, int]] = {}  # in this step: by whom, how many

    def propose(
        self, schedule: Schedule, allocate: Callable[[Sequence, int], bool], masks: Budget
    ) -> Drafts:
        """A forced token is worth any spare row. Beside a prompt, rows cost too much for a guess."""
        decodes, self._guessed = self._table.at(schedule.decodes), {}
        budget = DraftBudget(len(decodes), len(decodes), schedule.spare_rows, allocate, masks)
        forced: Drafts = {each: [] for each in decodes}
        forced |= _allocated(self._grammar.propose(forced, budget), forced, budget)
        drafts = dict(forced)
        # A later guesser's tokens replace an earlier one's.
        for guesser in [] if schedule.prefills else self._guessers:
            prefixes = {
                each: prefix
                for each, prefix in forced.items()
                if len(drafts[each]) - len(prefix) < CONFIDENT
            }
            rows = sum(1 + len(tokens) for tokens in (drafts | prefixes).values())
            guesses = guesser.propose(prefixes, budget._replace(rows=rows))
            for each, tokens in _allocated(guesses, prefixes, budget).items():
                drafts[each] = forced[each] + tokens
                self._guessed[each] = guesser, len(tokens)
        return {each: tokens for each, tokens in drafts.items() if tokens}

    def expects_drafts(self, decodes: list[Sequence], beside_prompts: bool = False) -> bool:
        if self._table.constrained and self._grammar.expects_to_propose(decodes):
            return True
        for guesser in () if beside_prompts or not decodes else self._guessers:
            if guesser.expects_to_propose(decodes):
                return True
        return False

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        sequence.costs.drafted += drafted
        sequence.costs.accepted += accepted
        if sequence in self._guessed:
            guesser, guessed = self._guessed.pop(sequence)
            forced = drafted - guessed
            guesser.observe(sequence, guessed, max(accepted - forced, 0))

    def after_step(self, sequences: list[Sequence], rows: int, seconds: float) -> None:
        for guesser in self._guessers:
            guesser.after_step(sequences, rows, seconds)


def _allocated(proposals: Drafts, prefixes: Drafts, budget: DraftBudget) -> Drafts:
    """Those for whose KV there are blocks."""
    return {
        each: tokens
        for each, tokens in proposals.items()
        if tokens and budget.allocate(each, len(each.tokens) + len(prefixes[each]) + len(tokens))
    }
