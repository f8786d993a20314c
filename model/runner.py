"""Runs steps: fills the batch, finds the plan for its size, and replays it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llamita.kernels.cpu.library import Flight
from llamita.kernels.dispatch.buckets import Buckets, Plans
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.memory.batch import Batch, Chunk
from llamita.kernels.ops import Op, Sample
from llamita.model.capacity import Capacity as Capacity
from llamita.model.capacity import StepShape
from llamita.model.families import family_of
from llamita.model.kv import KVPool
from llamita.model.packed import PackedModel
from llamita.model.sampling import Draw, Logprobs, Scores


class StepResult(NamedTuple):
    tokens: list[int]  # one for each draw; -1 if its logits were not finite
    logprobs: dict[int, Logprobs]  # by draw, for those that asked
    backends: dict[str, list[str]]
    activation_bytes: int
    seconds: float


class Pass(NamedTuple):
    chunks: Sequence[Chunk]
    plans: Plans
    temporary_bytes: int
    flight: Flight | None
    began: float


class Runner:
    def __init__(self, parameters: PackedModel, selection: Selection, capacity: Capacity) -> None:
        assert parameters.format == selection.format and parameters.layouts >= selection.needed_layouts
        self.parameters = parameters
        self.config = config = parameters.config
        self.selection = selection
        self.device = device = selection.device
        self.capacity = capacity
        self.max_context = capacity.context_for(config)
        self.kv = KVPool(config, device, selection.kv_format, capacity.kv_megabytes)
        dtype = torch.float32 if selection.format == "f32" or device.kind == "cpu" else torch.bfloat16
        self._family = family_of(config)
        largest = StepShape(capacity.rows, capacity.logit_rows, self.max_context)
        self.buffers = self._family.Activations(config, device, dtype, largest)
        sizes = capacity.rows, capacity.logit_rows, capacity.sequences, self.max_context
        self.batch, self._staged = Batch(device, *sizes), Batch(device, *sizes)
        self._buckets = Buckets(selection)
        self.under_way: Pass | None = None
        torch.set_num_threads(device.threads)

    def step(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepResult:
        """Runs the chunks and makes one draw for each row that needs logits, in order."""
        self.start(chunks)
        return self.finish(draws)

    def start(self, chunks: Sequence[Chunk]) -> None:
        """Begins the forward pass, which goes on beside Python."""
        self._launch(chunks, self.prepare(chunks))

    def finish(self, draws: Sequence[Draw], following: Sequence[Chunk] = ()) -> StepResult:
        """Draws from the pass under way. Where the backends allow, the next is under way before the tokens are read.

        `following` has a chunk of one token for each draw, and the drawn token takes its place.
        """
        assert self.under_way
        (chunks, plans, temporaries, flight, began), batch, logits = self.under_way, self.batch, self.buffers.logits
        held = sum(len(chunk.tokens) for chunk in chunks) * self.buffers.row_bytes
        held += len(draws) * self.buffers.logit_row_bytes
        if next_plans := self._plans(following) if following else None:
            self._staged.fill(following)
        if draws:
            batch.set_sampling([draw.settings for draw in draws])

        scores = {}
        for row, draw in enumerate(draws):
            if flight and (draw.edits or draw.top_logprobs is not None):  # otherwise the draw waits for it
                flight.end()
            if draw.top_logprobs is not None:
                scores[row] = Scores(logits[row], draw)
            if draw.edits:
                draw.edits.apply(logits[row])
        sample_bytes, self.under_way = plans.sample.run(), None
        for row, score in scores.items():
            score.download(batch.sampled.device[row])
        batch.download()
        wait_for_tokens = self.device.mark()
        if next_plans and next_plans.forward.detached:
            batch.follow(self._staged)
            self._launch(following, next_plans)

        wait_for_tokens()
        if self.under_way and not self.under_way.flight:  # on a GPU it was only queued, and begins now
            self.under_way = self.under_way._replace(began=time.perf_counter())
        logprobs = {row: score.read() for row, score in scores.items()}
        tokens = batch.sampled.host[: len(draws)].tolist()
        held += max(temporaries, sample_bytes + len(scores) * 4 * self.config.vocab)
        return StepResult(tokens, logprobs, plans.forward.backends, held, time.perf_counter() - began)

    def abandon(self) -> None:
        """Drops the pass under way, if any. What it was to write in the KV may or may not be there."""
        if self.under_way and self.under_way.flight:
            self.under_way.flight.end(abandon=True)
        self.under_way = None

    def logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """Runs the chunks and returns a copy of the logits that they ask for."""
        self.prepare(chunks).forward.run()
        return self.buffers.logits[: sum(chunk.logits for chunk in chunks)].to("cpu", copy=True)

    def prepare(self, chunks: Sequence[Chunk]) -> Plans:
        """Loads the chunks into the batch and returns the plans that fit them."""
        self.abandon()
        plans = self._plans(chunks)
        self.batch.fill(chunks)
        self.batch.upload()
        return plans

    def ops(self, rows: int, logit_rows: int, context: int) -> list[Op]:
        model, buffers, batch = self.parameters, self.buffers, self.batch
        shape = StepShape(rows, logit_rows, context)
        return [
            *self._family.forward(model, buffers, self.kv.layers, batch, shape),
            self._family.head(model, buffers, batch, logit_rows),
            Sample(buffers.logits[:logit_rows], batch, keyed=True),
        ]

    def _plans(self, chunks: Sequence[Chunk]) -> Plans:
        return self._buckets.plans(*self.capacity.measure(chunks, self.config, self.kv.blocks), self.ops)

    def _launch(self, chunks: Sequence[Chunk], plans: Plans) -> None:
        began = time.perf_counter()
        self.under_way = Pass(chunks, plans, *plans.forward.start(), began)
