"""Engines that share a device take turns, a step at a time."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """Of those with work, the one that has had the least time goes next. So short steps get as much as long ones."""

    def __init__(self) -> None:
        self.started: float | None = None  # the step under way
        self._seconds: dict[object, float] = {}
        self._changed = threading.Condition()

    @contextmanager
    def take(self, taker: object) -> Iterator[None]:
        with self._changed:
            # Time spent idle earns nothing.
            if taker not in self._seconds:
                self._seconds[taker] = min(self._seconds.values(), default=0)
            while self.started or (len(self._seconds) > 1 and self._next() is not taker):
                self._changed.wait()
            self.started = started = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                self._seconds[taker] += time.monotonic() - started
                self.started = None
                self._changed.notify_all()

    def leave(self, taker: object) -> None:
        """When it has no more work. Until then, others wait for it whenever it is next."""
        with self._changed:
            self._seconds.pop(taker, None)
            self._changed.notify_all()

    def _next(self) -> object:
        return min(self._seconds, key=self._seconds.__getitem__)
