"""The `triton` backend, for both attention and linear: binds each op to its kernels."""

from collections.abc import Callable, Sequence

import triton

from llamita.kernels.device import Device
from llamita.kernels.gpu import attention, linear
from llamita.kernels.gpu.cache import rope_store
from llamita.kernels.gpu.launch import Launches, Scratch
from llamita.kernels.gpu.rows import embed, gather
from llamita.kernels.gpu.sample import sample
from llamita.kernels.gpu.widen import READABLE
from llamita.kernels.memory.weights import Layout
from llamita.kernels.ops import Attention, Embed, Gather, Linear, NormedRopeStore, Op, RopeStore, Sample


class Triton:
    layout: Layout | None = "rows"

    def __init__(self, device: Device) -> None:
        self.device = device
        self.capturable = device.kind == "cuda"
        self.scratch = Scratch(device)

    def unavailable(self, format: str) -> str | None:
        interpreted = triton.knobs.runtime.interpret
        if self.device.kind == "cpu" and not interpreted:
            return "it needs a GPU (or TRITON_INTERPRET=1, which is only fast enough for tests)"
        if self.device.kind == "cuda" and interpreted:
            return "TRITON_INTERPRET is set, and the interpreter cannot multiply a GPU's bf16 activations"
        if self.device.arch.startswith("sm_") and int(self.device.arch[3:]) < 80:
            return f"it needs bf16 tensor cores, which start at sm_80, and this GPU is {self.device.arch}"
        return None if format in READABLE else f"it has no kernel for {format} weights"

    def configs(self, op: Op) -> Sequence[str]:
        match op:
            case Linear():
                return [tile.name for tile in linear.candidates(op)]
            case Attention():
                return [tile.name for tile in attention.candidates(op)]
        return ()

    def bind(self, op: Op, config: str | None = None) -> Launches:
        self.scratch.taken = 0
        calls = self.calls(op, config)
        return Launches(calls, self.scratch.taken)

    def calls(self, op: Op, config: str | None) -> Sequence[Callable[[], object]]:
        match op:
            case Embed():
                return [embed(op, self.device)]
            case Linear():
                return linear.linear(op, config, self.device, self.scratch)
            case RopeStore():
                return [rope_store(op)]
            case NormedRopeStore():
                return [rope_store(op.rope, op.norm)]
            case Attention():
                return [attention.attention(op, config, self.device, self.scratch)]
            case Gather():
                return [gather(op)]
            case Sample():
                return [sample(op)]
