"""Replays a plan's launches as one CUDA graph, and times them on the GPU's own clock."""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import pairwise
from weakref import WeakSet

import torch

from llamita.kernels.program import Launch, Program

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

    def record(self, calls: Sequence[Launch]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        peer = next(iter(self._alive), None)
        with ExitStack() as stack:
            if gc.isenabled():  # collecting an older graph would abort the capture
                gc.disable()
                stack.callback(gc.enable)
            # Other threads may call CUDA meanwhile, as the HTTP thread does for memory metrics.
            # torch.cuda.graph would also wait for the device, and empty the allocators' caches.
            stack.enter_context(torch.cuda.stream(self._stream))
            graph.capture_begin(peer.pool() if peer else None, "thread_local")
            stack.callback(graph.capture_end)
            for call in calls:
                call()
        self._alive.add(graph)
        return graph


class Graph(Program):
    """The first run calls the launches for real, which also compiles them, and then records them. Recording runs
    nothing, so no step is computed twice: a second run would add to the residual and rotate the queries again."""

    asynchronous = True

    def __init__(self, programs: Sequence[Program], recorder: Recorder) -> None:
        super().__init__([launch for program in programs for launch in program.launches])
        for program in programs[1:]:
            program.follow()
        self._recorder = recorder
        self._graph: torch.cuda.CUDAGraph | None = None
        self._temporary_bytes = 0

    def run(self) -> int:
        if self._graph is None:
            self._temporary_bytes = super().run()
            self._graph = self._recorder.record(self.launches)
        else:
            self._graph.replay()
        return self._temporary_bytes

    def profile(self, synchronize: Callable[[], None]) -> list[tuple[float, int]]:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(self.launches) + 1)]
        # Most kernels take less time than their launch from Python, so the GPU is held back until all are queued.
        torch.cuda._sleep(HEAD_START_CYCLES * len(self.launches))
        marks[0].record()
        held = []
        for launch, mark in zip(self.launches, marks[1:], strict=True):
            held.append(launch())
            mark.record()
        synchronize()
        seconds = [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]
        return list(zip(seconds, held, strict=True))
