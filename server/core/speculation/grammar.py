"""Drafts that are always accepted: the tokens for which a grammar leaves no choice."""

from collections.abc import Iterable
from itertools import islice, takewhile

from llamita.model.grammar.mask_threads import Budget
from llamita.server.core.sequence import Sequence
from llamita.server.core.speculation.proposer import DraftBudget, Drafts, Proposer


class GrammarProposer(Proposer):
    def propose(self, prefixes: Drafts, budget: DraftBudget) -> Drafts:
        return {
            each: viable(
                each, islice(each.grammar.forced(budget.masks), budget.limit(each)), budget.masks
            )
            for each in prefixes
            if each.grammar
        }

    def expects_to_propose(self, decodes: list[Sequence]) -> bool:
        return any(each.grammar for each in decodes)


def viable(sequence: Sequence, drafts: Iterable[int], budget: Budget) -> list[int]:
    """The drafts up to the first that the grammar forbids, or that nothing would follow."""
    drafts = takewhile(lambda token: token not in sequence.end_tokens, drafts)
    return list(sequence.grammar.viable(drafts, budget) if sequence.grammar else drafts)
