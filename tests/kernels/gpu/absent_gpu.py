"""Ops with a GPU's types and layouts, in the CPU's memory."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from llamita.kernels.batch import Batch
from llamita.kernels.device import Device, probe
from llamita.kernels.gpu.backend import Triton
from llamita.kernels.ops import Sample, StepShape
from llamita.kernels.program import Program
from llamita.kernels.registry import Registry
from llamita.model import encoder_runner, runner
from llamita.model.convert.fuse import FusedSource
from llamita.model.convert.quantize import quantize
from llamita.model.families import family_of
from llamita.model.kv import KVPool
from llamita.model.sampling import Sampler
from llamita.model.sources.random_weights import RandomWeights

CONTEXT = 512


class AbsentGpu(Device):
    def __init__(self, arch):
        super().__init__("cuda", arch, 1, 80 << 30, arch=arch, processors=132)

    def reserve(self, nbytes):
        return torch.zeros(nbytes, dtype=torch.uint8)

    def join(self, programs):
        for program in programs[1:]:
            program.follow()
        joined = Program([launch for program in programs for launch in program.launches])
        joined.asynchronous = all(program.capturable for program in programs)
        return joined

    def synchronize(self):
        pass

    def record_event(self):
        return lambda: None

    def process_bytes(self):
        return 0

    def memory_budget(self):
        return self.memory_bytes, 0


def stand_in(monkeypatch):
    """Lets a runner take an absent GPU, and gives the interpreter and torch a GPU's arithmetic in bf16."""
    dot, mm, unavailable = InterpreterBuilder.create_dot, torch.mm, Triton.unavailable

    def widened(handle):
        """The interpreter holds bf16 as integers, and would multiply those."""
        if handle.dtype.scalar == tl.float32:
            return handle
        assert handle.dtype.scalar == tl.bfloat16
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(self, source, to, cast=InterpreterBuilder.cast_impl):
        """It would truncate."""
        if (source.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.tensor(source.data).bfloat16()
            return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        is_widening = (source.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32)
        return widened(source) if is_widening else cast(self, source, to)

    def multiply(a, b, out_dtype=None, **options):
        return mm(a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype), **options)

    def as_if_compiled(self, format):
        reason = unavailable(self, format)
        return None if reason and reason.startswith("TRITON_INTERPRET is set") else reason

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest),
    )
    monkeypatch.setattr(torch, "mm", multiply)
    monkeypatch.setattr(Triton, "unavailable", as_if_compiled)
    for module in (runner, encoder_runner):
        monkeypatch.setattr(module, "Batch", lambda device, *sizes: Batch(probe("cpu"), *sizes))


def step_ops(device, config, format, rows, kv_format="bf16", shape=None):
    layout = Registry(device).get("linear", "triton").layout(format)
    parameters = quantize(FusedSource(RandomWeights(config)), format, [layout], device)
    shape = shape or StepShape(rows, rows, CONTEXT)
    batch, kv = (
        Batch(probe("cpu"), rows, rows, 64, CONTEXT),
        KVPool(config, device, kv_format, 1, slots=1),
    )
    network = family_of(config).network(parameters, batch, device, torch.bfloat16, shape)
    ops = network.forward(kv.caches, shape)
    sampler = Sampler(device, network.logits, batch, 1)
    sampling = sampler.ops(Sample(network.logits, batch), processed=True, scored=True)
    return [*ops, network.head(shape), *sampling]
