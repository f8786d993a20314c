"""SIGHUP, which asks for a reload, unless it comes because the server's terminal has gone."""

import math
import os
import signal
import time
from contextlib import suppress
from queue import SimpleQueue

# A shell that exits signals its jobs first, and its terminal goes a moment later.
LATE_SECONDS = 2


class Hangups:
    def __init__(self) -> None:
        # The one queue that a signal handler may use.
        self.reloads: SimpleQueue[None] = SimpleQueue()
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._terminals = set() if under_nohup else _terminals()
        self._latest = -math.inf

    def receive(self) -> bool:
        """Returns whether it ends the server. If not, it has asked for a reload."""
        self._latest = time.monotonic()
        if not (ends := self.lost_terminal()):
            self.reloads.put(None)
        return ends

    def lost_terminal(self) -> bool:
        """Whether one that the server began with is gone, at about the time of a SIGHUP. A service never had one."""
        is_recent = time.monotonic() - self._latest < LATE_SECONDS
        return is_recent and not self._terminals <= _terminals()


def _terminals() -> set[int | str]:
    """The standard streams that are terminals, and the controlling one. None counts once it has hung up."""
    found: set[int | str] = {stream for stream in range(3) if os.isatty(stream)}
    with suppress(OSError):
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
        found.add("controlling")
    return found
