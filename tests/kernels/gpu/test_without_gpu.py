"""What can be shown of the GPU path on a CPU, beyond the suite that all backends share."""

import numpy as np
import pytest
import torch
import triton.language as tl
from absent_gpu import AbsentGpu, step_ops
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.gpu.backend import Triton
from llamita.kernels.gpu.scaled_mm import ScaledMm
from llamita.kernels.memory.batch import Chunk
from llamita.kernels.ops import Attention
from llamita.kernels.reference import Reference
from llamita.kernels.torch_attention import Sdpa
from llamita.model.config import Config

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the kernels run for real")


@pytest.fixture
def bf16_dot(monkeypatch):
    """The interpreter holds bf16 as integers, and multiplies those."""
    dot = InterpreterBuilder.create_dot

    def widened(handle):
        assert handle.dtype.scalar == tl.bfloat16
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )


@pytest.mark.parametrize(
    ("arch", "backend", "format", "prompt", "tolerance"),
    [
        ("sm_90", Triton, "fp8", 5, 0.03),
        ("sm_80", Triton, "fp6", 20, 0.03),
        ("gfx942", Triton, "bf16", 5, 0.03),
        ("sm_90", ScaledMm, "fp8", 5, 0.1),
        ("gfx942", ScaledMm, "fp8", 5, 0.1),
    ],
)
def test_a_step_with_a_gpus_types_layout_and_splits(bf16_dot, arch, backend, format, prompt, tolerance):
    device, config = AbsentGpu(arch), Config(100, 96, 512, 1, 3, 1, 32, 512)

    def logits(linear, attention):
        ops = step_ops(device, config, format, 16 if prompt < 16 else 32)
        torch.manual_seed(0)
        cache = next(op.cache for op in ops if isinstance(op, Attention))
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
        cache.write(torch.arange(300), *torch.randn(2, 300, 1, 32))
        ops[0].batch.fill([Chunk([7], 300, range(10), 1), Chunk(range(prompt), 0, [11], 2)])
        for op in ops:
            (attention if isinstance(op, Attention) else linear).bind(op)()
        return ops[-1].logits[:3]

    expected = logits(Reference(device), Sdpa(device))
    assert (logits(backend(device), Triton(device)) - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("arch", "backend", "format", "reason"),
    [
        ("sm_80", ScaledMm, "fp8", "FP8 tensor cores"),
        ("gfx90a", ScaledMm, "fp8", "FP8 tensor cores"),
        ("sm_90", ScaledMm, "int8", "fp8 weights only"),
        ("sm_75", Triton, "fp8", "start at sm_80"),
        ("sm_90", Triton, "f32", "no kernel for f32"),
        ("sm_89", ScaledMm, "fp8", None),
        ("gfx942", ScaledMm, "fp8", None),
        ("sm_120", Triton, "fp6", None),
    ],
)
def test_backends_say_why_a_gpu_cannot_run_them(monkeypatch, arch, backend, format, reason):
    monkeypatch.delenv("TRITON_INTERPRET")
    said = backend(AbsentGpu(arch)).unavailable(format)
    assert reason in said if reason else said is None


@pytest.mark.parametrize("request_", [{"attention": "cublaslt"}, {"attention": "triton"}, {"linear": "scaled_mm"}])
def test_asking_for_a_gpu_backend_on_a_cpu_is_an_error(monkeypatch, request_):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(LlamitaError, match="cannot run here: it needs a GPU"):
        Selection(probe("cpu"), "fp8", **request_)
