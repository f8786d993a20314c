"""A program is a run of ops that a backend has compiled, ready to be replayed at every step."""

import time
from collections.abc import Callable, Mapping, Sequence

Launch = Callable[[], int]  # returns the most bytes of temporaries that it held at once


class Program:
    """This one calls a launch for each op. A native one is a C call, and a GPU's is a CUDA graph."""

    asynchronous = False  # whether it needs no Python once it has started
    scratch_bytes = 0  # the part of its temporaries that stays allocated while others run

    def __init__(
        self,
        launches: Sequence[Launch],
        capturable: bool = False,
        substitutes: Mapping[object, str] | None = None,
    ) -> None:
        self.launches = launches
        self.capturable = capturable
        self.substitutes = substitutes or {}  # the ops that another backend's kernels run

    def run(self) -> int:
        """Returns the most bytes of temporaries that it held at once."""
        return max([launch() for launch in self.launches])

    def start(self) -> int:
        """As `run`, but an `asynchronous` one returns at once, and other threads or the GPU do the work."""
        return self.run()

    def wait(self, abandon: bool = False) -> None:
        """Until what `start` left to the CPU's threads has ended. To abandon it is to skip its remaining ops."""

    def follow(self) -> None:
        """Tells it that it comes after another program in a CUDA graph, so its first kernel may start early."""

    def profile(self, synchronize: Callable[[], None]) -> list[tuple[float, int]]:
        """Runs, and returns each op's seconds and temporary bytes."""
        measured = []
        for launch in self.launches:
            synchronize()
            start = time.perf_counter()
            held = launch()
            synchronize()
            measured.append((time.perf_counter() - start, held))
        return measured
