"""Runs steps: fills the batch, finds the plan for its size, and replays it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llamita.kernels.dispatch.buckets import Buckets, Plans
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.memory.batch import Batch, Chunk
from llamita.kernels.ops import Op, Sample
from llamita.model import llama
from llamita.model.capacity import Capacity as Capacity
from llamita.model.kv import KVPool
from llamita.model.packed import PackedModel
from llamita.model.rope import rotation_tables
from llamita.model.sampling import Draw, Logprobs, Scores


class StepResult(NamedTuple):
    tokens: list[int]  # one for each draw; -1 if its logits were not finite
    logprobs: dict[int, Logprobs]  # by draw, for those that asked
    backends: dict[str, list[str]]
    activation_bytes: int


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
        self.rotations = rotation_tables(config, self.max_context, device.kind)
        dtype = torch.float32 if selection.format == "f32" or device.kind == "cpu" else torch.bfloat16
        self.buffers = llama.Activations(config, device, dtype, capacity.rows, capacity.logit_rows)
        self.batch = Batch(device, capacity.rows, capacity.logit_rows, capacity.sequences, self.max_context)
        self._buckets = Buckets(selection)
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
        rows, logit_rows, context = self.capacity.measure(chunks, self.config, self.kv.blocks)
        self.batch.fill(chunks)
        self.batch.upload()
        return self._buckets.plans(rows, logit_rows, context, self.ops)

    def ops(self, rows: int, logit_rows: int, context: int) -> list[Op]:
        ops = llama.forward(
            self.parameters, self.buffers, self.rotations, self.kv, self.batch, rows, logit_rows, context
        )
        return [*ops, Sample(self.buffers.logits[:logit_rows], self.batch, keyed=True)]
