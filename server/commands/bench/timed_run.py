"""One point of a sweep, as steps of a runner: each prompt in chunks, and then all sequences decoding together."""

import random
import time
from typing import NamedTuple

from llamita.kernels.batch import Segment
from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.paged import blocks_for
from llamita.kernels.sampling import RowParams
from llamita.model.capacity import Capacity
from llamita.model.config import Config
from llamita.model.runner import Runner
from llamita.server.commands.bench.op_cost import OpCost, cost_of
from llamita.server.commands.models import Step, capacity_for
from llamita.server.commands.output import backends_used


class Point(NamedTuple):
    length: int  # of each prompt
    batch: int
    output_tokens: int
    chunk: int  # prompt tokens in a step

    def capacity(self, config: Config, kv_format: str) -> Capacity:
        rows, context = max(self.chunk, self.batch), self.length + self.output_tokens
        return capacity_for(config, context, rows, self.batch, self.batch, kv_format)


class TimedRun:
    """Its tokens are random and fixed beforehand, so every setup does the same work."""

    def __init__(self, runner: Runner, point: Point) -> None:
        self.runner = runner
        length, batch, output_tokens, chunk = point
        rng, context = random.Random(0), length + output_tokens
        span = blocks_for(context)
        self.prompts: list[list[Step]] = []
        self.decode: list[Step] = [[] for _ in range(output_tokens)]
        for sequence in range(batch):
            tokens = rng.choices(range(runner.config.vocab), k=context)
            blocks = list(range(sequence * span, (sequence + 1) * span))
            spans = [(start, min(start + chunk, length)) for start in range(0, length, chunk)]
            self.prompts.append(
                [
                    [Segment(tokens[start:end], start, blocks, int(end == length))]
                    for start, end in spans
                ]
            )
            for position, step in enumerate(self.decode, length):
                step.append(Segment([tokens[position]], position, blocks, 1))
        # The other prompts only fill the KV.
        self.phases = {"prefill": self.prompts[0], "decode": self.decode}
        self.backends: dict[str, dict[str, list[str]]] = {}
        self.activation_bytes = 0

    def run_whole(self) -> None:
        """Also binds every plan and touches every page, so that later runs are warm."""
        prefill = [step for prompt in self.prompts for step in prompt]
        for phase, steps in (("prefill", prefill), ("decode", self.decode)):
            used = []
            for step in steps:
                result = self.runner.run_segments(step, _greedy(step))
                if -1 in result.tokens:
                    raise LlamitaError("the model's logits are NaN or infinite")
                self.activation_bytes = max(self.activation_bytes, result.activation_bytes)
                used.append(result.backends)
            self.backends[phase] = backends_used(used)

    def seconds(self, phase: str) -> float:
        start = time.perf_counter()
        for step in self.phases[phase]:
            self.runner.run_segments(step, _greedy(step))
        return time.perf_counter() - start

    def cost(self, phase: str) -> OpCost:
        steps = self.phases[phase]
        costs = (cost_of(op) for step in steps for op in self.runner.prepare(step).whole.ops)
        return OpCost(*map(sum, zip(*costs, strict=True)))


def _greedy(step: Step) -> list[RowParams]:
    return [RowParams()] * sum(segment.logits for segment in step)
