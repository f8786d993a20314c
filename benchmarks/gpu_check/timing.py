"""Times work that runs asynchronously."""

import statistics
import time
from collections.abc import Callable

from llamita.kernels.device import Device


def microseconds(device: Device, run: Callable[[], object]) -> float:
    """For one run: the median of five bursts, each long enough to hide the cost of synchronizing."""

    def burst(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            run()
        device.synchronize()
        return (time.perf_counter() - start) / runs

    once = burst(1)
    if device.kind == "cuda":
        once = statistics.median(burst(1 + int(0.02 / once)) for _ in range(5))
    return once * 1e6
