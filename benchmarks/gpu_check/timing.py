"""Times work that runs asynchronously."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

from llamita.kernels.device import Device
from llamita.kernels.gpu.graph import Graph, Recorder


class Timer:
    """Warms up the calls. Those that can be captured are timed as a graph, so that Python's cost is left out."""

    def __init__(
        self, device: Device, calls: Sequence[Callable[[], object]], capturable: bool
    ) -> None:
        self.device, self.count = device, len(calls)
        run_all = partial(_run_all, calls)
        self.run = Graph([run_all], Recorder()) if capturable and device.kind == "cuda" else run_all
        self.run()
        device.synchronize()

    def microseconds(self) -> float:
        """For one call: the median of five bursts, each long enough to hide the cost of synchronizing."""
        once = self._burst(1)
        if self.device.kind == "cuda":
            once = statistics.median(self._burst(1 + int(0.005 / once)) for _ in range(5))
        return once / self.count * 1e6

    def _burst(self, runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            self.run()
        self.device.synchronize()
        return (time.perf_counter() - start) / runs


def _run_all(calls: Sequence[Callable[[], object]]) -> int:
    for call in calls:
        call()
    return 0
