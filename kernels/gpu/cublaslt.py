"""The `cublaslt` attention backend: two batched GEMMs. The first takes the scale as alpha and the mask as C."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from llamita.kernels.ops import Attention
from llamita.kernels.torch_attention import GatheredAttention, causal_mask


class CublasLt(GatheredAttention):
    def unavailable(self, format: str) -> str | None:
        return None if self.device.kind == "cuda" else "it needs a GPU"

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, int]:
        heads, rows, head_dim = query.shape
        kv_heads, context, _ = keys.shape
        # A KV head's queries are one matrix, so no key is repeated.
        grouped = query.reshape(kv_heads, -1, head_dim)
        scores = query.new_empty(kv_heads, grouped.shape[1], context)
        masked = rows > 1  # a single token sees every key, and with beta 0 the GEMM does not read C
        if masked:
            scores.view(heads, rows, context).copy_(causal_mask(rows, keys))
        scores.baddbmm_(grouped, keys.mT, alpha=head_dim**-0.5, beta=int(masked))
        weights = scores.softmax(dim=-1)
        return torch.bmm(weights, values).view(
            query.shape
        ), grouped.nbytes + scores.nbytes + weights.nbytes

    def _run(self, op: Attention) -> int:
        # Tests run the rest on a CPU.
        with _prefer_cublaslt() if self.device.kind == "cuda" else nullcontext():
            return super()._run(op)


@contextmanager
def _prefer_cublaslt() -> Iterator[None]:
    """torch has no per-call choice of library. On ROCm this selects hipBLASLt."""
    before = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library("cublaslt")
    try:
        yield
    finally:
        torch.backends.cuda.preferred_blas_library(before)
