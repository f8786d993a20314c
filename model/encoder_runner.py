"""Runs an encoder, from tokens to their hidden states. A step's texts are packed with no padding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from llamita.kernels.batch import Batch, Segment
from llamita.kernels.dispatch.buckets import Buckets
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.layouts.paged import BLOCK, blocks_for
from llamita.kernels.ops import Op, StepShape
from llamita.model.capacity import Capacity
from llamita.model.families import bert, family_of
from llamita.model.kv import KVPool, block_bytes
from llamita.model.packed import PackedModel
from llamita.model.pooling import Floats


class Encoded(NamedTuple):
    states: Floats  # [rows, hidden]. With cls pooling, only each text's first may be final
    backends: dict[str, list[str]]
    activation_bytes: int


class EncoderRunner:
    """A decoder takes a text in segments. With attention both ways, a step must hold it whole, and keeps no KV."""

    def __init__(self, model: PackedModel, selection: Selection, capacity: Capacity) -> None:
        self.model = model
        self.config = config = model.config
        self.selection = selection
        selection.fit_width(config.hidden)
        self.device = device = selection.device
        kv_format = selection.kv_format_for(model.kv_format)
        context = capacity.context_for(config)
        # Unless one text that cannot be cut is longer.
        self.step_rows = capacity.rows if device.kind == "cuda" else Capacity.rows
        if not config.causal:
            rows = max(capacity.rows, context)
            nbytes = (blocks_for(rows) + capacity.sequences) * block_bytes(config, kv_format)
            capacity = replace(capacity, rows=rows, kv_megabytes=nbytes / 2**20)
        self.capacity = capacity
        self.kv = KVPool(config, device, kv_format, capacity.kv_megabytes, model.key_transform)
        self.max_context = min(context, self.kv.blocks * BLOCK)
        dtype = torch.bfloat16 if device.kind == "cuda" else torch.float32
        largest = StepShape(capacity.rows, capacity.sequences, self.max_context)
        texts = capacity.sequences
        self.batch = Batch(device, capacity.rows, texts, texts, self.max_context)
        self.network = family_of(config).network(model, self.batch, device, dtype, largest)
        # Where it leaves each text's first row, if the last layer is to finish no others.
        self._first_rows: Floats | None = None
        assert config.pooling
        is_first_only = config.pooling.modes == ("cls",) and device.kind == "cpu"
        if is_first_only and isinstance(self.network, bert.Bert):
            self._first_rows = self.network.last_residual.numpy()
        self._buckets = Buckets(selection, self.max_context)
        self.weights_bytes = model.nbytes + selection.copy_weights(self.ops(largest))

    def run(
        self,
        segments: Sequence[Segment],
        token_types: Sequence[int],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Encoded:
        """`meanwhile` is called while a GPU, or the CPU's other threads, are at work."""
        shape = self.capacity.measure(segments, self.config, self.kv.blocks)
        self.batch.fill(segments)
        starts = self.batch.query_start.host[: len(segments)]
        if self._first_rows is not None:
            shape = shape._replace(logit_rows=len(segments))
            self.batch.logit_rows.host[0] = len(segments)
            self.batch.logit_index.host[: len(segments)] = starts
        plan = self._buckets.plans(shape, self.ops).whole
        if self.config.token_types > 1:
            types = np.asarray(token_types)
            if types.min() < 0 or types.max() >= self.config.token_types:
                raise ValueError("a token's type is not one of the model's")
            self.batch.token_types.host[: shape.rows] = types
        self.batch.upload()
        held = plan.program.start() + shape.rows * self.network.row_bytes
        try:
            # From a GPU, this queues a copy to pinned memory. On a CPU, it is the buffer itself.
            states = self.network.residual[: shape.rows].to("cpu", non_blocking=True).numpy()
            meanwhile()
        finally:
            plan.program.wait()
        self.device.synchronize()
        if self._first_rows is not None:
            states[starts] = self._first_rows[: len(segments)]
        return Encoded(states.copy() if self.device.kind == "cpu" else states, plan.backends, held)

    def ops(self, shape: StepShape) -> list[Op]:
        needs_gather, pooled = self._first_rows is not None, min(shape.logit_rows, shape.rows)
        return self.network.forward(
            self.kv.caches, shape._replace(needs_gather=needs_gather, logit_rows=pooled)
        )
