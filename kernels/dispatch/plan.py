"""A plan is a list of ops bound to launches, once, and then replayed at every step."""

import time
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from llamita.kernels.cpu.library import Program, Record
from llamita.kernels.device import Device
from llamita.kernels.gpu.graph import Graph, Recorder
from llamita.kernels.ops import Attention, Launch, Linear, Op


class Bound(NamedTuple):
    op: Op
    backend: str
    launch: Launch
    capturable: bool


class Timing(NamedTuple):
    bound: Bound
    seconds: float
    temporary_bytes: int


class Plan:
    def __init__(
        self, bound_ops: Sequence[Bound], device: Device, recorder: Recorder | None = None
    ) -> None:
        """With a recorder, ops that can all be captured are replayed as one CUDA graph."""
        self.bound_ops = bound_ops
        self.device = device
        self.backends = {
            kind: list(
                dict.fromkeys(each.backend for each in bound_ops if isinstance(each.op, op_type))
            )
            for kind, op_type in (("attention", Attention), ("linear", Linear))
        }
        self.calls: list[Callable[[], int]] = []
        for native, launches in groupby(
            (each.launch for each in bound_ops), lambda launch: isinstance(launch, Record)
        ):
            if native:
                self.calls.append(
                    Program([launch for launch in launches if isinstance(launch, Record)])
                )
            else:
                self.calls += [launch for launch in launches if not isinstance(launch, Record)]
        if recorder and all(each.capturable for each in bound_ops):
            self.calls = [Graph(self.calls, recorder)]
        # Whether it needs no Python once it has started.
        self.asynchronous = len(self.calls) == 1 and isinstance(self.calls[0], Program | Graph)
        self._scratch_bytes = max(
            (call.scratch_bytes for call in self.calls if isinstance(call, Program)), default=0
        )

    def run(self) -> int:
        """Returns the bytes of the native scratch, plus the most temporaries that any other launch held."""
        return self._scratch_bytes + max([call() for call in self.calls])

    def start(self) -> int:
        """As `run`, but a native program is left running. A GPU's launches are only ever queued."""
        if isinstance(program := self.calls[0], Program) and self.asynchronous:
            program.start()
            return self._scratch_bytes
        return self.run()

    def wait(self, abandon: bool = False) -> None:
        """Until what `start` left running has ended. To abandon it is to skip its remaining ops."""
        if isinstance(program := self.calls[0], Program):
            program.wait(abandon)

    def profile(self) -> list[Timing]:
        """Runs the plan with a timestamp after each op."""
        measured: list[tuple[float, int]] = []
        for call in self.calls:
            if isinstance(call, Program | Graph):
                measured += call.profile()
                continue
            self.device.synchronize()
            start = time.perf_counter()
            held = call()
            self.device.synchronize()
            measured.append((time.perf_counter() - start, held))
        return [
            Timing(each, *figures) for each, figures in zip(self.bound_ops, measured, strict=True)
        ]
