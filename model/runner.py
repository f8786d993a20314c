"""Runs steps: fills the batch, finds the plan for its size, and replays it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llamita.kernels.batch import Batch, Decodes, Segment, StepInputs
from llamita.kernels.dispatch.buckets import BucketPlans, Buckets
from llamita.kernels.dispatch.plan import Plan
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.ops import Op, Sample, StepShape
from llamita.kernels.sampling import COLUMN, SAMPLING_COLUMNS, RowParams
from llamita.model.adapters import Adapters
from llamita.model.capacity import Capacity
from llamita.model.families import family_of
from llamita.model.kv import KVPool
from llamita.model.packed import PackedModel
from llamita.model.sampling import Logprobs, Sampler


class StepResult(NamedTuple):
    tokens: list[int]  # for each row of logits; -1 if its logits were not finite
    logprobs: list[Logprobs | None]
    backends: dict[str, list[str]]
    activation_bytes: int
    seconds: float


class PreparedStep(NamedTuple):
    """A step whose inputs are in a batch."""

    plans: BucketPlans
    params: NDArray[np.float32]
    processed: bool  # whether any row has penalties or a mask
    scored: bool


class Runner:
    def __init__(
        self,
        model: PackedModel,
        selection: Selection,
        capacity: Capacity,
        adapters: Adapters | None = None,
    ) -> None:
        assert model.format == selection.format
        assert model.layouts >= selection.needed_layouts
        self.model = model
        self.config = config = model.config
        self.adapters = adapters
        self.selection = selection
        selection.fit_width(config.hidden)
        self.device = device = selection.device
        self.capacity = capacity
        self.max_context = capacity.context_for(config)
        kv_format = selection.kv_format_for(model.kv_format)
        self.kv = KVPool(
            config,
            device,
            kv_format,
            capacity.kv_megabytes,
            model.key_transform,
            capacity.slots,
        )
        in_bf16 = device.kind == "cuda" and selection.format != "f32"
        dtype = torch.bfloat16 if in_bf16 else torch.float32
        largest = StepShape(capacity.rows, capacity.logit_rows, self.max_context)
        sizes = capacity.rows, capacity.logit_rows, capacity.sequences, self.max_context
        self.batch = Batch(device, *sizes, self.kv.slots)  # which the kernels read
        self._staged = Batch(device, *sizes, self.kv.slots)  # the next step's, while they do
        self.network = family_of(config).network(model, self.batch, device, dtype, largest)
        self.sampler = Sampler(device, self.network.logits, self.batch, capacity.sequences)
        self._buckets = Buckets(selection, self.max_context)
        self._adapted_buckets = Buckets(selection, self.max_context)
        self.weights_bytes = model.nbytes + selection.copy_weights(self.ops(largest))
        self._running: PreparedStep | None = None  # its forward pass runs beside Python, if it can
        self._temporary_bytes, self._began = 0, 0.0
        torch.set_num_threads(device.threads)

    def run_segments(self, segments: Sequence[Segment], params: Sequence[RowParams]) -> StepResult:
        """A whole step, for tools. The engine calls `launch` and `sample` itself."""
        self.launch(
            StepInputs(segments, None, np.array(params, np.float32).reshape(-1, len(COLUMN)))
        )
        return self.sample()

    def launch(self, inputs: StepInputs) -> None:
        self.abandon()
        prepared = self._fill(self.batch, inputs)
        self.batch.upload()
        self._start(prepared)

    def stage(self, inputs: StepInputs) -> PreparedStep | None:
        """Prepares the next step while this one runs. None if its backends cannot run beside Python."""
        prepared = self._fill(self._staged, inputs)
        return prepared if prepared.plans.forward.program.asynchronous else None

    def stage_again(self, params: NDArray[np.float32], context: int) -> PreparedStep | None:
        """As `stage`, for the decodes that were staged last, a token further on."""
        assert self._running
        plans, _, processed, scored = self._running
        if context - 1 in self.selection.rules["attention"].limits:
            return None
        self._staged.advance()
        self._staged.set_params(params)
        return PreparedStep(plans, params, processed, scored)

    @property
    def asynchronous(self) -> bool:
        return bool(self._running and self._running.plans.forward.program.asynchronous)

    def sample(
        self, masks: Mapping[int, bytes] | None = None, staged: PreparedStep | None = None
    ) -> StepResult:
        """Samples for the step that was launched, and launches any staged step before it waits for the tokens."""
        assert self._running
        plans, params, processed, scored = self._running
        batch, count, began = self.batch, len(params), self._began
        nbytes = batch.rows.host.item() * self.network.row_bytes
        nbytes += count * (
            self.network.logit_row_bytes + (processed or scored) * 4 * self.config.vocab
        )
        if masks:
            self.sampler.tables.set_masks(masks)
        sampling = self._sampling(plans, processed, scored)
        plans.forward.program.wait()
        nbytes += max(self._temporary_bytes, sampling.program.run())
        batch.download(scored)
        if staged:
            batch.take_staged(self._staged)
        wait_for_tokens = self.device.record_event()  # a CPU has them already
        if staged:
            self._start(staged)

        wait_for_tokens()
        tokens = batch.sampled.host[:count].tolist()
        logprobs: list[Logprobs | None] = [None] * count
        if scored:
            logprobs = self.sampler.read_logprobs(params)
        self._began = time.perf_counter()  # a GPU queued the staged step behind this one
        return StepResult(tokens, logprobs, plans.forward.backends, nbytes, self._began - began)

    def abandon(self) -> None:
        """Stops the forward pass, if one is running. On a GPU it runs to its end."""
        if self._running:
            self._running.plans.forward.program.wait(abandon=True)

    def logits(self, segments: Sequence[Segment]) -> Tensor:
        """Runs the segments and returns a copy of the logits that they ask for."""
        self.prepare(segments, only_sampled=False).forward.program.run()
        return self.network.logits[: self.batch.logit_rows.host[0]].to("cpu", copy=True)

    def prepare(self, segments: Sequence[Segment], only_sampled: bool = True) -> BucketPlans:
        """Loads the segments into the batch and returns the plans that fit them."""
        self.abandon()
        plans = self.plans(segments, None, only_sampled)
        self.batch.fill(segments)
        self.batch.upload()
        return plans

    def plans(
        self, segments: Sequence[Segment], decodes: Decodes | None = None, only_sampled: bool = True
    ) -> BucketPlans:
        shape = self.capacity.measure(segments, self.config, self.kv.blocks, decodes)
        if only_sampled and self.model.rough_head:
            shape = StepShape(*shape[:-1], only_sampled=True)
        if (adapters := self.adapters) and (
            (decodes and decodes.adapters is not None)
            or any(segment.adapter for segment in segments)
        ):
            return self._adapted_buckets.plans(
                shape, lambda bucket: adapters.add_to(self.ops(bucket), self.batch)
            )
        return self._buckets.plans(shape, self.ops)

    def ops(self, shape: StepShape) -> list[Op]:
        rough = self.model.rough_head
        head = replace(self.network.head(shape), rough=rough, only_sampled=shape.only_sampled)
        ops = self.network.forward(self.kv.caches, shape)
        return [*ops, head, Sample(head.out, self.batch, head)]

    def _fill(self, batch: Batch, inputs: StepInputs) -> PreparedStep:
        segments, decodes, params, drafts = inputs
        penalized, masked, scored = np.add.reduce(
            params[:, SAMPLING_COLUMNS : SAMPLING_COLUMNS + 3]
        ).tolist()
        plans = self.plans(segments, decodes, not scored)
        batch.fill(segments, decodes)
        batch.set_params(params, drafts)
        return PreparedStep(plans, params, bool(penalized or masked), bool(scored))

    def _sampling(self, plans: BucketPlans, processed: bool, scored: bool) -> Plan:
        if (key := (processed, scored)) not in plans.sampling:
            plain = plans.ops[-1]
            assert isinstance(plain, Sample)
            plans.sampling[key] = plans.plan(self.sampler.ops(plain, *key))
        return plans.sampling[key]

    def _start(self, prepared: PreparedStep) -> None:
        self._running, self._began = prepared, time.perf_counter()
        self._temporary_bytes = prepared.plans.forward.program.start()
