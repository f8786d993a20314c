"""Whoever waits for a request to be prepared, as the threads that prepare it see them."""

from dataclasses import dataclass

from starlette.requests import ClientDisconnect


class WouldWait(Exception):
    pass


@dataclass
class Caller:
    may_wait: bool = True  # whether the work is on a thread where a new grammar holds up only other new grammars
    gone: bool = False

    def check(self) -> None:
        if self.gone:
            raise ClientDisconnect

    def waiting(self) -> None:
        self.check()
        if not self.may_wait:
            raise WouldWait
