"""Drafts that are always accepted: the tokens for which a grammar leaves no choice."""

from llamita.server.engine.sequence import Sequence
from llamita.server.engine.speculation.proposer import Drafts, Proposer, Room


class GrammarProposer(Proposer):
    def propose(self, prefixes: Drafts, room: Room) -> Drafts:
        return {each: each.sampler.forced(room.limit(each), room.masks) for each in prefixes}

    def expects_to_propose(self, streams: list[Sequence]) -> bool:
        return any(each.sampler.constrained for each in streams)
