"""When places or blocks are short, requests share them evenly, however many sequences each has."""

from collections import Counter, deque

from llamita.server.core.sequence import Sequence


class FairShare:
    def __init__(self) -> None:
        self._running: Counter[object] = Counter()  # sequences, by request

    def add(self, sequence: Sequence) -> None:
        self._running[sequence.group] += 1

    def remove(self, sequence: Sequence) -> None:
        self._running[sequence.group] -= 1
        if not self._running[sequence.group]:
            del self._running[sequence.group]

    def next_in_line(self, waiting: deque[Sequence]) -> Sequence:
        """The first of the request that has the fewest running."""
        left_out = next((each for each in waiting if each.group not in self._running), None)
        return left_out or min(waiting, key=lambda each: self._running[each.group])

    def victim(self, running: list[Sequence]) -> Sequence:
        """The youngest of the request that has the most running. So the oldest of all goes on."""
        return max(reversed(running), key=lambda each: self._running[each.group])

    def is_below_share(self, sequence: Sequence) -> bool:
        """Whether another request could give up a place to it and still have as many."""
        return max(self._running.values(), default=0) > self._running[sequence.group] + 1
