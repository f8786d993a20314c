"""Runs steps: fills the batch, finds the plan for its size, and replays it."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llamita.kernels.dispatch.buckets import Buckets, Plans, StepShape
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.memory.batch import Batch, Chunk, NextTokens
from llamita.kernels.ops import BoundLogits, Mix, Op
from llamita.model.adapters import Adapters
from llamita.model.capacity import Capacity
from llamita.model.families import DECODERS
from llamita.model.head import TwoStageHead, WholeHead
from llamita.model.kv import KVPool
from llamita.model.packed import PackedModel
from llamita.model.sampling import Draw, Logprobs, Scores


class StepResult(NamedTuple):
    tokens: list[int]  # for each draw; -1 if its logits were not finite
    logprobs: list[Logprobs | None]
    backends: dict[str, list[str]]
    activation_bytes: int
    seconds: float


class ForwardPass(NamedTuple):
    """One that was launched. On a GPU and on the native kernels, it runs beside Python."""

    plans: Plans
    temporary_bytes: int
    began: float


class Runner:
    def __init__(
        self,
        parameters: PackedModel,
        selection: Selection,
        capacity: Capacity,
        adapters: Adapters | None = None,
    ) -> None:
        assert parameters.format == selection.format
        assert parameters.layouts >= selection.needed_layouts
        self.parameters = parameters
        self.config = config = parameters.config
        self.adapters = adapters
        self.selection = selection
        selection.fit_width(config.hidden)
        self.device = device = selection.device
        self.capacity = capacity
        self.max_context = capacity.context_for(config)
        kv_format = selection.kv_format_for(parameters.kv_format)
        self.kv = KVPool(
            config,
            device,
            kv_format,
            capacity.kv_megabytes,
            parameters.key_transform,
            capacity.slots,
        )
        self._family = DECODERS[config.architecture]
        in_bf16 = device.kind == "cuda" and selection.format != "f32"
        dtype = torch.bfloat16 if in_bf16 else torch.float32
        largest = StepShape(capacity.rows, capacity.logit_rows, self.max_context)
        self.buffers = self._family.Activations(config, device, dtype, largest)
        sizes = capacity.rows, capacity.logit_rows, capacity.sequences, self.max_context
        self.batch = Batch(device, *sizes, bool(self.kv.slots))  # which the kernels read
        self._staged = Batch(device, *sizes, bool(self.kv.slots))  # the next step's, while they do
        self._head = WholeHead(self.buffers.logits, self.batch)
        if parameters.rough_head and selection.all_native:
            self._head = TwoStageHead(
                self.buffers.logits, self.batch, parameters.rough_head, device
            )
        self._buckets = Buckets(selection, self.max_context)
        self._adapted_buckets = Buckets(selection, self.max_context)
        self._head_buckets = Buckets(selection, self.max_context)
        self.weights_bytes = parameters.nbytes + selection.copy_weights(self.ops(largest))
        self._launched: Plans | None = None
        self._last_result = 0.0
        torch.set_num_threads(device.threads)

    def step(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepResult:
        """Runs the chunks and makes one draw for each row that needs logits, in order."""
        forward = self.launch(chunks)
        return self.sample(forward, self.set_draws(draws))[0]

    def launch(self, chunks: Sequence[Chunk]) -> ForwardPass:
        return self._start(self.prepare(chunks))

    def set_draws(self, draws: Sequence[Draw]) -> dict[int, Draw]:
        """Puts their settings in the batch. Returns those that `sample` needs too, by row."""
        if draws:
            self.batch.set_sampling([draw.settings for draw in draws])
        rows = enumerate(draws)
        return {row: draw for row, draw in rows if draw.edits or draw.top_logprobs is not None}

    def sample(
        self, forward: ForwardPass, draws: Mapping[int, Draw], staged: Plans | None = None
    ) -> tuple[StepResult, ForwardPass | None]:
        """Draws, and launches any staged step before it waits for the tokens.

        Each of that step's rows takes the token that it has just drawn, or 0 if that failed.
        """
        batch, logits, plans = self.batch, self.buffers.logits, forward.plans
        count = int(batch.logit_rows.host[0])
        held = int(batch.rows.host[0]) * self.buffers.row_bytes
        held += count * self.buffers.logit_row_bytes
        scores = {}
        if scored := [row for row, draw in draws.items() if draw.top_logprobs is not None]:
            plans = self._exact_logits(plans)
            scores = {row: Scores(logits[row], draws[row]) for row in scored}
        edits = {row: draw.edits for row, draw in draws.items() if draw.edits}
        self._head.edit(edits, plans.forward.program.wait)
        sample_bytes = plans.sample.program.run() + len(scores) * 4 * self.config.vocab
        for row, score in scores.items():
            score.download(batch.sampled.device[row])
        batch.download()
        if staged:
            batch.take_staged(self._staged)
        wait_for_tokens = self.device.mark()
        following = self._start(staged) if staged else None

        wait_for_tokens()
        tokens = batch.sampled.host[:count].tolist()
        logprobs: list[Logprobs | None] = [None] * count
        for row, score in scores.items():
            logprobs[row] = score.read()
        peak = held + max(forward.temporary_bytes, sample_bytes)
        began = max(forward.began, self._last_result)  # a GPU queued it behind the last step
        self._last_result = time.perf_counter()
        backends = forward.plans.forward.backends
        return StepResult(tokens, logprobs, backends, peak, self._last_result - began), following

    def stage(self, step: NextTokens) -> Plans | None:
        """Prepares the next step while this one runs. None if its backends cannot run beside Python."""
        staged, rows = self._staged, len(step.rows)
        staged.advance(self.batch, step)
        context = max(staged.context.host[:rows].tolist())
        if (
            context > self.max_context
            or not 0 <= min(step.blocks) <= max(step.blocks) < self.kv.blocks
        ):
            raise ValueError("a position is outside the context, or a block outside the pool")
        shape = StepShape(rows, rows, context, False, Mix(rows, 0))
        plans = self._plans_for(shape, bool(self.adapters and staged.adapters.host[:rows].any()))
        return plans if plans.forward.program.asynchronous else None

    def abandon(self) -> None:
        """Stops the forward pass, if one is running. On a GPU it runs to its end."""
        if self._launched:
            self._launched.forward.program.wait(abandon=True)

    def logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """Runs the chunks and returns a copy of the logits that they ask for."""
        self._exact_logits(self.launch(chunks).plans)
        return self.buffers.logits[: sum(chunk.logits for chunk in chunks)].to("cpu", copy=True)

    def prepare(self, chunks: Sequence[Chunk]) -> Plans:
        """Loads the chunks into the batch and returns the plans that fit them."""
        self.abandon()
        plans = self.plans(chunks)
        self.batch.fill(chunks)
        self.batch.upload()
        return plans

    def ops(self, shape: StepShape) -> list[Op]:
        model, buffers, batch = self.parameters, self.buffers, self.batch
        ops = self._family.forward(model, buffers, self.kv.caches, batch, shape)
        head = self._family.head(model, buffers, batch, shape)
        return ops + self._head.ops(head, whole=False)

    def _exact_logits(self, plans: Plans) -> Plans:
        """Waits for the forward pass. If that gave only bounds, runs the whole head, and returns its plans."""
        plans.forward.program.wait()
        last = plans.forward.ops[-1]
        if isinstance(last, BoundLogits):
            head, rows = last.head, len(last.head.out)
            shape = StepShape(rows, rows, 0)
            plans = self._head_buckets.plans(shape, lambda _: self._head.ops(head, True))
            plans.forward.program.run()
        return plans

    def plans(self, chunks: Sequence[Chunk]) -> Plans:
        shape = self.capacity.measure(chunks, self.config, self.kv.blocks, self.kv.slots)
        return self._plans_for(shape, any(chunk.adapter for chunk in chunks))

    def _plans_for(self, shape: StepShape, adapted: bool) -> Plans:
        if adapted and (adapters := self.adapters):
            return self._adapted_buckets.plans(
                shape, lambda bucket: adapters.add_to(self.ops(bucket), self.batch)
            )
        return self._buckets.plans(shape, self.ops)

    def _start(self, plans: Plans) -> ForwardPass:
        self._launched, began = plans, time.perf_counter()
        return ForwardPass(plans, plans.forward.program.start(), began)
