"""Whoever waits for a request to be prepared, as the threads that prepare it see them."""

import math
from dataclasses import dataclass


class CallerGone(Exception):
    pass


class WouldWait(Exception):
    pass


class TooLarge(Exception):
    """The request belongs with those that have a larger body."""


@dataclass
class Caller:
    may_wait: bool = True  # whether a new grammar on this thread holds up only other new grammars
    gone: bool = False
    size: int = 0  # bytes of the body, and of what it recalls
    max_size: float = math.inf  # for this thread

    def check(self) -> None:
        if self.gone:
            raise CallerGone

    def reading(self, size: int) -> None:
        self.size += size
        if self.size > self.max_size:
            raise TooLarge

    def waiting(self) -> None:
        self.check()
        if not self.may_wait:
            raise WouldWait
