"""What a source of draft tokens must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from llamita.model.grammar.mask_threads import Budget
from llamita.server.core.sequence import Sequence

Drafts = dict[Sequence, list[int]]


class DraftBudget(NamedTuple):
    """What a step can give to drafts."""

    decodes: int
    rows: int  # the step's so far
    spare_rows: int  # for each sequence
    allocate: Callable[[Sequence, int], bool]  # blocks for this many tokens, if there are enough
    masks: Budget

    def limit(self, sequence: Sequence) -> int:
        """The most drafts for a sequence, its prefix included."""
        return min(self.spare_rows, sequence.tokens_left - 1)


class Proposer(ABC):
    @abstractmethod
    def propose(self, prefixes: Drafts, budget: DraftBudget) -> Drafts:
        """For any of these decodes, tokens to follow the drafts that it already has."""

    @abstractmethod
    def expects_to_propose(self, decodes: list[Sequence]) -> bool:
        """Whether it is likely to have drafts for the step after the one in flight."""

    def observe(self, sequence: Sequence, proposed: int, accepted: int) -> None:  # noqa: B027
        """How many of its tokens were accepted."""

    def after_step(self, sequences: list[Sequence], rows: int, seconds: float) -> None:  # noqa: B027
        """Called for every step, once its tokens are committed."""
