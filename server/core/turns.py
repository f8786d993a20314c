"""Engines that share a device take turns, a step at a time."""

import threading
import time


class Turns:
    """Of those with work, the one that has had the least time goes next. So short steps get as much as long ones."""

    def __init__(self) -> None:
        self.started = 0.0  # the step under way, if there is one
        self._seconds: dict[object, float] = {}
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    def begin(self, taker: object) -> None:
        """Waits for its turn, which lasts until `end`."""
        with self._lock:
            # Time spent idle earns nothing.
            if taker not in self._seconds:
                self._seconds[taker] = min(self._seconds.values(), default=0)
            while self.started or (len(self._seconds) > 1 and self._next() is not taker):
                self._changed.wait()
            self.started = time.monotonic()

    def end(self, taker: object) -> None:
        with self._lock:
            self._seconds[taker] += time.monotonic() - self.started
            self.started = 0.0
            if len(self._seconds) > 1:
                self._changed.notify_all()

    def leave(self, taker: object) -> None:
        """When it has no more work. Until then, others wait for it whenever it is next."""
        with self._lock:
            self._seconds.pop(taker, None)
            self._changed.notify_all()

    def _next(self) -> object:
        return min(self._seconds, key=self._seconds.__getitem__)
