"""How an engine's thread wakes its readers on the event loop: with one call for all that a step has changed."""

import asyncio
import time
from collections import deque


class Wakeups:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[asyncio.Event] = deque()
        self._is_coming = False
        self._last = 0.0

    def wake(self, event: asyncio.Event, interval: float = 0) -> bool:
        """Sets it, but no sooner than `interval` after the last ones. Returns whether that took waking the loop."""
        self._events.append(event)
        if self._is_coming or self._loop.is_closed():
            return False
        self._is_coming = True
        wait = self._last + interval - time.perf_counter()
        if wait > 0:
            self._loop.call_soon_threadsafe(self._loop.call_later, wait, self._set_all)
        else:
            self._loop.call_soon_threadsafe(self._set_all)
        return True

    def _set_all(self) -> None:
        self._is_coming, self._last = False, time.perf_counter()
        while self._events:
            self._events.popleft().set()
