"""Where masks are made. A call to llguidance can take seconds, and can only be left behind."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from llamita.model.utils.threads import lower_priority, own_clock

PATIENCE_SECONDS = 0.03  # of CPU
NICENESS = 10  # any lower, and it could be kept off the CPU for long while it holds the GIL
MAX_LEFT_BEHIND = 8  # threads. A request whose last mask was slow may bring it to only half


@dataclass
class Budget:
    """The CPU time that a caller will still spend waiting for masks."""

    seconds: float


class MaskThreads:
    """One thread serves all grammars. If its work is slow, it goes on at a low priority and is replaced."""

    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._left_behind: list[Future[None]] = []
        self._lock = threading.Lock()

    def run(self, work: Callable[[], None], budget: Budget, slow: bool) -> Future[None] | None:
        """None if the work must be offered again later."""
        with self._lock:
            self._left_behind = [each for each in self._left_behind if not each.done()]
            if len(self._left_behind) >= MAX_LEFT_BEHIND // (2 if slow else 1):
                return None
            if not self._executor:
                executor = ThreadPoolExecutor(1, "llamita-mask")
                self._id, self._clock = executor.submit(_identify).result()
                self._executor = executor
            start = self._clock()
            future, spent = self._executor.submit(work), 0.0
            while spent < PATIENCE_SECONDS and not future.done():
                with suppress(TimeoutError):
                    future.result(PATIENCE_SECONDS / 3)
                spent = self._clock() - start
            budget.seconds -= spent
            if not future.done():
                lower_priority(NICENESS, self._id)
                self._left_behind.append(future)
                self._executor = None  # a thread cannot get its priority back
            return future


class MaskQueue:
    """One request's share of the threads: a mask at a time, however many sequences it has."""

    def __init__(self, threads: MaskThreads) -> None:
        self._threads = threads
        self._latest: Future[None] | None = None
        self._slow = False

    def run(self, work: Callable[[], None], budget: Budget) -> None:
        """Starts the work, unless it has to wait for its turn."""
        if self._latest and not self._latest.done():
            return
        if future := self._threads.run(work, budget, self._slow):
            self._latest, self._slow = future, not future.done()


def _identify() -> tuple[int, Callable[[], float]]:
    return threading.get_native_id(), own_clock()
