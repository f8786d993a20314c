"""Runs steps: fills the batch, finds the plan for its size, and replays it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from llamita.kernels.dispatch.plan import Plan
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.memory.batch import Batch, Chunk
from llamita.kernels.memory.paged import BLOCK
from llamita.kernels.memory.weights import WeightStore
from llamita.kernels.ops import Op, Sample
from llamita.model import llama
from llamita.model.kv import KVPool
from llamita.model.parameters import Parameters, load_parameters
from llamita.model.rope import rotation_table
from llamita.model.sampling import Draw, Logprobs, Scores
from llamita.model.sources.checkpoint import Source

MIN_CONTEXT_BUCKET = 256


@dataclass(frozen=True)
class Capacity:
    rows: int = 512  # tokens in a step
    logit_rows: int = 64
    sequences: int = 64
    context: int | None = None  # the model's own, if None
    kv_megabytes: float = 1024


class Plans(NamedTuple):
    whole: Plan  # the forward pass and the draw
    forward: Plan
    sample: Plan


class StepResult(NamedTuple):
    tokens: list[int]  # one for each draw; -1 if its logits were not finite
    logprobs: dict[int, Logprobs]  # by draw, for those that asked
    backends: dict[str, list[str]]
    activation_bytes: int


class Runner:
    def __init__(
        self, source: Source, selection: Selection, capacity: Capacity, parameters: Parameters | None = None
    ) -> None:
        """`parameters` are weights that are already loaded from `source`, in the selection's format and layouts."""
        self.config = config = source.config
        self.selection = selection
        self.device = device = selection.device
        self.capacity = capacity
        self.max_context = capacity.context or config.max_context
        if self.max_context > config.max_context:
            raise LlamitaError(
                f"LLAMITA_MAX_CONTEXT is {self.max_context}: this model allows 1 to {config.max_context}"
            )
        # Loading is thousands of small ops, and on busy cores torch's threads wait a whole time slice for each.
        torch.set_num_threads(1)
        kv_dtype = torch.float32 if selection.format == "f32" else torch.bfloat16
        self.kv = KVPool(config, device, kv_dtype, capacity.kv_megabytes)
        store = WeightStore(device, selection.layouts)
        self.parameters = parameters or load_parameters(source, selection.format, store)
        self.rotation = rotation_table(config, self.max_context).to(device.kind)
        dtype = torch.float32 if device.kind == "cpu" else kv_dtype
        self.buffers = llama.Activations(config, device, dtype, capacity.rows, capacity.logit_rows)
        self.batch = Batch(device, capacity.rows, capacity.logit_rows, capacity.sequences, self.max_context)
        self._plans: dict[tuple[int, int, int, str, str], Plans] = {}
        torch.set_num_threads(device.threads)

    def step(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepResult:
        """Runs the chunks and makes one draw for each row that needs logits, in order."""
        batch, logits = self.batch, self.buffers.logits
        if draws:
            batch.sampling.host[: len(draws)] = [draw.settings for draw in draws]
        plans = self.prepare(chunks)
        scores = {}
        if all(draw.edits is None and draw.top_logprobs is None for draw in draws):
            temporaries = plans.whole.run()
        else:
            temporaries = plans.forward.run()
            for row, draw in enumerate(draws):
                if draw.top_logprobs is not None:
                    scores[row] = Scores(logits[row], draw)
                if draw.edits:
                    draw.edits.apply(logits[row])
            temporaries = max(temporaries, plans.sample.run() + len(scores) * logits[0].nbytes)
            for row, score in scores.items():
                score.download(batch.sampled.device[row])
        batch.download()
        self.device.synchronize()
        held = int(batch.rows.host[0]) * self.buffers.row_bytes + len(draws) * self.buffers.logit_row_bytes
        logprobs = {row: score.read() for row, score in scores.items()}
        return StepResult(batch.sampled.host[: len(draws)].tolist(), logprobs, plans.whole.backends, held + temporaries)

    def logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """Runs the chunks and returns a copy of the logits that they ask for."""
        self.prepare(chunks).forward.run()
        return self.buffers.logits[: sum(chunk.logits for chunk in chunks)].to("cpu", copy=True)

    def prepare(self, chunks: Sequence[Chunk]) -> Plans:
        """Loads the chunks into the batch and returns the plans that fit them."""
        rows, logit_rows, context = self._measure(chunks)
        self.batch.fill(chunks)
        self.batch.upload()
        attention, linear = self.selection.pick(rows, context)
        buckets = _bucket(rows), _bucket(logit_rows), _bucket(max(context, MIN_CONTEXT_BUCKET))
        key = (*buckets, attention, linear)
        if key not in self._plans:
            steps = self.selection.bind(self.ops(*buckets), attention, linear)
            self._plans[key] = Plans(*(Plan(part, self.device) for part in (steps, steps[:-1], steps[-1:])))
        return self._plans[key]

    def ops(self, rows: int, logit_rows: int, context: int) -> list[Op]:
        ops = llama.forward(
            self.parameters, self.buffers, self.rotation, self.kv, self.batch, rows, logit_rows, context
        )
        return [*ops, Sample(self.buffers.logits[:logit_rows], self.batch)]

    def _measure(self, chunks: Sequence[Chunk]) -> tuple[int, int, int]:
        """Token rows, logit rows and the longest context. Kernels trust the batch, so every index is checked here."""
        rows = logit_rows = context = 0
        for tokens, start, blocks, logits in chunks:
            end = start + len(tokens)
            if not (0 <= start < end <= min(self.max_context, len(blocks) * BLOCK) and 0 <= logits <= len(tokens)):
                raise ValueError(f"positions {start} to {end} do not fit the context, the blocks or the logit count")
            if min(tokens) < 0 or max(tokens) >= self.config.vocab or min(blocks) < 0 or max(blocks) >= self.kv.blocks:
                raise ValueError("a token is outside the vocabulary, or a block outside the pool")
            rows, logit_rows, context = rows + len(tokens), logit_rows + logits, max(context, end)
        capacity = self.capacity
        if not 0 < len(chunks) <= capacity.sequences or rows > capacity.rows or logit_rows > capacity.logit_rows:
            raise ValueError(f"{len(chunks)} chunks, {rows} rows and {logit_rows} logit rows do not fit {capacity}")
        return rows, logit_rows, context


def _bucket(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
