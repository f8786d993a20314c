"""A plan is a list of ops compiled by their backends, once, and then replayed at every step."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from llamita.kernels.device import Device
from llamita.kernels.ops import Attention, Backend, Linear, Op
from llamita.kernels.program import Program


class Assignment(NamedTuple):
    op: Op
    name: str
    backend: Backend
    config: str | None = None


class Timing(NamedTuple):
    op: Op
    backend: str
    seconds: float
    temporary_bytes: int


def kind_of(op: Op) -> str:
    return "attention" if isinstance(op, Attention) else "linear"


class Plan:
    def __init__(self, assignments: Sequence[Assignment], device: Device) -> None:
        self.ops = [each.op for each in assignments]
        self.backends: dict[str, list[str]] = {"attention": [], "linear": []}
        self._names: list[str] = []  # of the backend that runs each op
        self._device = device
        programs = []
        for backend, neighbours in groupby(assignments, lambda each: each.backend):
            ops, names, _, configs = zip(*neighbours, strict=True)
            programs.append(backend.compile(ops, configs))
            self._note_backends(ops, names, programs[-1])
        self.program = device.join(programs)  # to run one after another

    def profile(self) -> list[Timing]:
        """Runs the plan with a timestamp after each op."""
        measured = self.program.profile(self._device.synchronize)
        return [
            Timing(op, name, *figures)
            for op, name, figures in zip(self.ops, self._names, measured, strict=True)
        ]

    def _note_backends(self, ops: Sequence[Op], names: Sequence[str], program: Program) -> None:
        for op, assigned in zip(ops, names, strict=True):
            name, listed = program.substitutes.get(op, assigned), self.backends[kind_of(op)]
            self._names.append(name)
            if name not in listed and (name != assigned or isinstance(op, Attention | Linear)):
                listed.append(name)
