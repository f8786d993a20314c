"""The `triton` backend, for both attention and linear: binds each op to its kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import triton

from llamita.kernels import formats
from llamita.kernels.device import Device
from llamita.kernels.gpu import attention, linear, logits, rows, state
from llamita.kernels.gpu.cache import rope_store
from llamita.kernels.gpu.chain import Chain
from llamita.kernels.gpu.launch import Calls, Kernel, Launches, Scratch, capability
from llamita.kernels.gpu.low_rank import low_rank
from llamita.kernels.gpu.sample import sample
from llamita.kernels.gpu.stages import Product, Stage, into_stages
from llamita.kernels.gpu.widen import PLAIN
from llamita.kernels.layouts.weights import Layout
from llamita.kernels.ops import (
    AddNorm,
    AddRows,
    Attention,
    Backend,
    Conv,
    DeltaRule,
    Embed,
    Gate,
    Gather,
    Launch,
    LayerNorm,
    Linear,
    LowRank,
    Op,
    ProcessLogits,
    RopeStore,
    Sample,
    SigmoidGate,
    TopLogprobs,
)
from llamita.kernels.program import Program

# The ops that take one kernel, and no scratch memory.
KERNELS: dict[type[Op], Callable[[Any], Kernel]] = {
    Gather: rows.gather,
    AddRows: rows.add_rows,
    LayerNorm: rows.layer_norm,
    Gate: rows.gate,
    AddNorm: rows.add_norm,
    SigmoidGate: rows.sigmoid_gate,
    ProcessLogits: logits.process_logits,
    TopLogprobs: logits.top_logprobs,
    LowRank: low_rank,
    Conv: state.conv,
}


class Triton(Backend):
    """The other GPU backends build on it, and leave to it what they have no kernel for."""

    kv_formats = ("bf16", "int8")
    processes_logits = True
    chains = False  # whether its kernels are dependent launches

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.capturable = device.kind == "cuda"
        self.scratch = Scratch(device)

    def layout(self, format: str) -> Layout | None:
        return "rows" if formats.get(format).plain else "rotated"

    def unavailable(self, format: str) -> str | None:
        interpreted = triton.knobs.runtime.interpret
        if self.device.kind == "cpu" and not interpreted:
            return "it needs a GPU (or TRITON_INTERPRET=1, which is only fast enough for tests)"
        if self.device.kind == "cuda" and interpreted:
            return "TRITON_INTERPRET is set, and the interpreter cannot multiply a GPU's bf16 activations"
        if 0 < capability(self.device) < 80:
            return f"it needs bf16 tensor cores, which start at sm_80, and this GPU is {self.device.arch}"
        # A format with no plain codec is read rotated, through its table of levels.
        codec, levels = formats.get(format).plain, formats.get(format).levels
        readable = format in PLAIN if codec else levels and levels.bits < 8
        return None if readable else f"it has no kernel for {format} weights"

    def configs(self, op: Op) -> Sequence[str]:
        if not isinstance(op, Linear | Attention):
            return ()
        tiles = linear.candidates(op) if isinstance(op, Linear) else attention.candidates(op)
        return [tile.name for tile in tiles]

    def bind(self, op: Op, config: str | None = None) -> Launch:
        return self.compile([op], [config]).launches[0]

    def compile(self, ops: Sequence[Op], configs: Sequence[str | None] = ()) -> Program:
        """A stage's kernels count as its first op's."""
        config_of, stages = dict(zip(ops, configs, strict=False)), into_stages(ops)
        launches: list[Launches] = []
        substitutes: dict[object, str] = {}
        chained: list[Kernel] = []
        for before, stage, after in zip([None, *stages], stages, [*stages[1:], None], strict=False):
            self.scratch.taken = 0
            lead = stage.gated if isinstance(stage, Product) else stage
            own = stage.ops if isinstance(stage, Product) else [stage]
            calls = self.fuse(stage, before, after) or self._plain(stage, config_of.get(own[0]))
            launches += [Launches(calls, self.scratch.taken), *[Launches([], 0)] * (len(own) - 1)]
            declined = self.declines(lead)
            substitutes |= {op: "triton" for op in own if declined or self.declines(op)}
            # Triton's two large kernels load nothing before their wait, and are slower for starting early.
            if self.chains and not (declined and isinstance(lead, Linear | Attention)):
                chained += [call for call in calls if isinstance(call, Kernel)]
        for kernel in chained:
            if kernel is not launches[0].calls[0]:  # the first is left to `follow`
                kernel.start_early()
        program = Chain(launches, self.capturable, substitutes)
        program.first = chained[0] if chained else None
        return program

    def fuse(self, stage: Stage, before: Stage | None, after: Stage | None) -> Calls:
        """A subclass's own kernels for a stage, or none to leave it to `calls`."""
        return []

    def calls(self, op: Op, config: str | None = None) -> Calls:
        match op:
            case Embed():
                return rows.embed(op, self.scratch)
            case Linear():
                return linear.linear(op, config, self.scratch)
            case RopeStore():
                return rope_store(op, self.scratch)
            case Attention():
                return [attention.attention(op, config, self.scratch)]
            case Sample():
                return sample(op, self.scratch)
            case DeltaRule():
                return state.delta_rule(op, self.scratch)
        if type(op) not in KERNELS:
            raise TypeError(f"triton does not run {type(op).__name__}")
        return [KERNELS[type(op)](op)]

    def _plain(self, stage: Stage, config: str | None) -> Calls:
        if not isinstance(stage, Product):
            return self.calls(stage, config)
        can_fuse = stage.rope and not stage.low_rank
        if can_fuse and (fused := linear.linear(stage.op, config, self.scratch, stage.rope)):
            return fused
        return [call for op in stage.ops for call in self.calls(op, config)]
