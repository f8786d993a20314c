"""Where a request's masks are made. A call to llguidance can take seconds and cannot be stopped, only left behind."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

PATIENCE_SECONDS = 0.03  # of CPU
NICENESS = 10  # any lower a priority, and it could be kept off the CPU for long while it holds the GIL


@dataclass
class Budget:
    """The CPU time that a caller will still spend waiting for masks."""

    seconds: float


class MaskThread:
    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._latest: Future[None] | None = None
        self._lock = threading.Lock()

    def run(self, work: Callable[[], None], budget: Budget) -> None:
        """Starts the work, unless earlier work is still running. If it is slow, it goes on at a low priority."""
        with self._lock:
            if self._latest and not self._latest.done():
                return
            if not self._executor:
                self._executor = ThreadPoolExecutor(1, "llamita-mask")
                self._id, self._clock = self._executor.submit(_identify).result()
            start = time.clock_gettime(self._clock)
            self._latest = future = self._executor.submit(work)
            spent = 0.0
            while spent < PATIENCE_SECONDS and not future.done():
                with suppress(TimeoutError):
                    future.result(PATIENCE_SECONDS / 3)
                spent = time.clock_gettime(self._clock) - start
            budget.seconds -= spent
            if not future.done():
                os.setpriority(os.PRIO_PROCESS, self._id, NICENESS)
                self._executor = None  # a thread cannot get its priority back


def _identify() -> tuple[int, int]:
    return threading.get_native_id(), time.pthread_getcpuclockid(threading.get_ident())
