"""Replays a plan's launches as one CUDA graph, and times them on the GPU's own clock."""

import gc
from collections.abc import Callable, Sequence
from itertools import pairwise
from weakref import WeakSet

import torch

HEAD_START_CYCLES = 400_000  # for each launch: several times what Python takes to queue it


class Recorder:
    """Captures all of a device's graphs, on one stream and into one memory pool.

    cuBLAS has one workspace for each stream, taken from the pool of the first graph that needs it. With a pool each,
    dropping that graph would unmap memory that the later ones still use.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        # A pool lasts as long as any of its graphs.
        self._alive: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def record(self, calls: Sequence[Callable[[], int]]) -> torch.cuda.CUDAGraph:
        graph, peer, collecting = (
            torch.cuda.CUDAGraph(),
            next(iter(self._alive), None),
            gc.isenabled(),
        )
        gc.disable()  # collecting an older graph would abort the capture
        try:
            # Other threads may call CUDA meanwhile, as the HTTP thread does for memory figures.
            with torch.cuda.graph(
                graph, peer.pool() if peer else None, self._stream, "thread_local"
            ):
                for call in calls:
                    call()
        finally:
            if collecting:
                gc.enable()
        self._alive.add(graph)
        return graph


class Graph:
    """The first call runs the launches for real, which also compiles them, and then records them. Recording runs
    nothing, so no step is computed twice: a second run would add to the residual and rotate the queries again."""

    def __init__(self, calls: Sequence[Callable[[], int]], recorder: Recorder) -> None:
        self.calls = calls
        self._recorder = recorder
        self._graph: torch.cuda.CUDAGraph | None = None
        self._temporary_bytes = 0

    def __call__(self) -> int:
        if self._graph is None:
            self._temporary_bytes = max([call() for call in self.calls])
            self._graph = self._recorder.record(self.calls)
        else:
            self._graph.replay()
        return self._temporary_bytes

    def profile(self) -> list[tuple[float, int]]:
        """Runs, and returns each launch's seconds and temporary bytes."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(self.calls) + 1)]
        # Most kernels take less time than their launch from Python, so the GPU is held back until all are queued.
        torch.cuda._sleep(HEAD_START_CYCLES * len(self.calls))
        marks[0].record()
        held = []
        for call, mark in zip(self.calls, marks[1:], strict=True):
            held.append(call())
            mark.record()
        marks[-1].synchronize()
        return list(
            zip(
                (start.elapsed_time(end) / 1000 for start, end in pairwise(marks)),
                held,
                strict=True,
            )
        )
