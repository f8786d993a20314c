"""The `triton` backend, for both attention and linear: binds each op to its kernels."""

from collections.abc import Sequence

import triton

from llamita.kernels import formats
from llamita.kernels.device import Device
from llamita.kernels.gpu import attention, linear, tiles
from llamita.kernels.gpu.cache import rope_arguments, rope_store, store_int8
from llamita.kernels.gpu.chain import Chain
from llamita.kernels.gpu.launch import Calls, Launches, Scratch, capability
from llamita.kernels.gpu.logits import process_logits, top_logprobs
from llamita.kernels.gpu.low_rank import low_rank
from llamita.kernels.gpu.rows import (
    add_norm,
    add_rows,
    embed,
    gate,
    gather,
    layer_norm,
    sigmoid_gate,
)
from llamita.kernels.gpu.sample import sample
from llamita.kernels.gpu.stages import Product, Stage, into_stages
from llamita.kernels.gpu.state import conv, delta_rule
from llamita.kernels.gpu.widen import is_readable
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
        return None if is_readable(format) else f"it has no kernel for {format} weights"

    def configs(self, op: Op) -> Sequence[str]:
        match op:
            case Linear():
                return [tile.name for tile in linear.candidates(op)]
            case Attention():
                return [tile.name for tile in attention.candidates(op)]
        return ()

    def bind(self, op: Op, config: str | None = None) -> Launch:
        return self._compile([op], [config]).launches[0]

    def compile(self, ops: Sequence[Op], configs: Sequence[str | None] = ()) -> Program:
        return self._compile(ops, configs)

    def product(self, product: Product, before: Stage | None, after: Stage | None) -> Calls:
        """In a short step, RoPE and the KV store become its epilogue, if a tile holds whole heads."""
        op, config, rope = product.op, product.config, product.rope
        if not rope or product.low_rank or len(op.x) > tiles.SPLIT_ROWS:
            return self.apart(product)
        head_dim = rope.cache.head_dim
        whole = [
            tile
            for tile in linear.candidates(op)
            if tile.shape[1] % head_dim == 0 and config in (None, tile.name)
        ]
        # The epilogue pairs a head's two halves.
        if not whole or rope.rotation[0].numel() < head_dim:
            return self.apart(product)
        tile = linear.choose(op, whole, config, self.scratch)
        fused = linear.linear(op, tile, self.scratch, rope_arguments(rope), head_dim)
        return [*fused, *store_int8(rope, self.scratch)]

    def apart(self, product: Product) -> Calls:
        return [call for op in product.ops for call in self.calls(op, product.config)]

    def single(self, op: Op, config: str | None, after: Stage | None) -> Calls:
        """For an op that is no part of a product."""
        return self.calls(op, config)

    def calls(self, op: Op, config: str | None) -> Calls:
        match op:
            case Embed():
                return embed(op, self.scratch)
            case Linear():
                return linear.linear(
                    op, linear.choose(op, linear.candidates(op), config, self.scratch), self.scratch
                )
            case RopeStore():
                return rope_store(op, self.scratch)
            case Attention():
                return [attention.attention(op, config, self.device, self.scratch)]
            case Gather():
                return [gather(op)]
            case Sample():
                return sample(op, self.scratch)
            case ProcessLogits():
                return [process_logits(op)]
            case TopLogprobs():
                return [top_logprobs(op)]
            case AddRows():
                return [add_rows(op)]
            case LayerNorm():
                return [layer_norm(op)]
            case LowRank():
                return [low_rank(op)]
            case Gate():
                return [gate(op)]
            case AddNorm():
                return [add_norm(op)]
            case SigmoidGate():
                return [sigmoid_gate(op)]
            case Conv():
                return [conv(op)]
            case DeltaRule():
                return [delta_rule(op)]
        raise TypeError(f"triton does not run {type(op).__name__}")

    def _compile(self, ops: Sequence[Op], configs: Sequence[str | None]) -> Program:
        """A stage's kernels count as its first op's."""
        config_of, stages = dict(zip(ops, configs, strict=False)), into_stages(ops, configs)
        launches: list[Launches] = []
        substitutes: dict[object, str] = {}
        chained: list[Calls] = []
        for index, stage in enumerate(stages):
            before = stages[index - 1] if index else None
            after = stages[index + 1] if index + 1 < len(stages) else None
            self.scratch.taken = 0
            lead: Op
            if isinstance(stage, Product):
                lead, own, calls = stage.gated, stage.ops, self.product(stage, before, after)
            else:
                lead, own, calls = stage, [stage], self.single(stage, config_of.get(stage), after)
            launches += [Launches(calls, self.scratch.taken), *[Launches([], 0)] * (len(own) - 1)]
            declined = self.declines(lead)
            substitutes |= {op: "triton" for op in own if declined or self.declines(op)}
            # Triton's two large kernels load nothing before their wait, and are slower for starting early.
            if self.chains and not (declined and isinstance(lead, Linear | Attention)):
                chained.append(calls)
        return Chain(launches, chained, self.capturable, substitutes)
