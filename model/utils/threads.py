"""A thread's own CPU time and priority, which only Linux lets another thread see and set."""

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

LOWEST_PRIORITY = 19


def own_clock() -> Callable[[], float]:
    """For any thread to read: the calling thread's CPU time, or elsewhere the time that has passed."""
    if sys.platform == "linux":
        return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))
    return time.monotonic


def lower_priority(niceness: int, native_id: int = 0) -> None:
    """By default, the calling thread's. Elsewhere it would slow the whole process, so nothing is done."""
    if sys.platform == "linux":
        lowered = min(os.getpriority(os.PRIO_PROCESS, native_id) + niceness, LOWEST_PRIORITY)
        os.setpriority(os.PRIO_PROCESS, native_id, lowered)
