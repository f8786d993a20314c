"""What a backend must do with ops."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import zip_longest

from llamita.kernels.device import Device
from llamita.kernels.layouts.weights import Layout
from llamita.kernels.ops.llama import LlamaOp
from llamita.kernels.ops.others import OtherOp
from llamita.kernels.program import Launch, Program

Op = LlamaOp | OtherOp


class Backend(ABC):
    """An attention backend binds Attention. A linear backend binds every other op."""

    kv_formats: tuple[str, ...] = ("bf16",)
    # Whether its launches read nothing on the host, so a CUDA graph can replay them.
    capturable = False
    computes_dead_rows = False  # if so, its buckets of rows are finer
    processes_logits = False  # if not, ProcessLogits and TopLogprobs go to `reference`

    def __init__(self, device: Device) -> None:
        self.device = device

    @abstractmethod
    def bind(self, op: Op, config: str | None = None) -> Launch:
        """Does all the choosing and checking, so that the launch only computes."""

    def compile(self, ops: Sequence[Op], configs: Sequence[str | None] = ()) -> Program:
        """One program for neighbouring ops, which it may fuse. It leaves all that later ops read."""
        launches = [self.bind(op, config) for op, config in zip_longest(ops, configs)]
        return Program(launches, self.capturable)

    def declines(self, op: Op) -> str | None:
        """What it is about this op that makes it leave it to `triton`, if anything."""
        return None

    def copy_weights(self, ops: Sequence[Op]) -> int:
        """Makes any copies of their weights that it needs for itself, and returns their bytes."""
        return 0

    def layout(self, format: str) -> Layout | None:
        """The layout in which it reads such weights, or None if `Weight.dense` is enough."""
        return None

    def unavailable(self, format: str) -> str | None:
        """Why it cannot run on this device with these weights, or None if it can."""
        return None

    def configs(self, op: Op) -> Sequence[str]:
        """The tile configs that `llamita tune` may try. On a CPU they all give the same bits."""
        return ()
