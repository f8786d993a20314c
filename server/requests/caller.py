"""Whoever waits for a request to be prepared, as the threads that prepare it see them."""

from dataclasses import dataclass


class CallerGone(Exception):
    pass


class WouldWait(Exception):
    pass


@dataclass
class Caller:
    may_wait: bool = True  # whether a new grammar on this thread holds up only other new grammars
    gone: bool = False

    def check(self) -> None:
        if self.gone:
            raise CallerGone

    def waiting(self) -> None:
        self.check()
        if not self.may_wait:
            raise WouldWait
