"""The `cublaslt` attention backend: two batched GEMMs. The first takes the scale as alpha and the mask as C."""

import torch
from torch import Tensor

from llamita.kernels.ops import Attention
from llamita.kernels.torch_attention import Naive, causal_mask


class CublasLt(Naive):
    def unavailable(self, format: str) -> str | None:
        return None if self.device.kind == "cuda" else "it needs a GPU"

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, int]:
        rows = query.shape[1]  # a single token sees every key
        return self._unfused(query, keys, values, causal_mask(rows, keys) if rows > 1 else None)

    def _unfused(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, int]:
        heads, rows, head_dim = query.shape
        kv_heads, context, _ = keys.shape
        # A KV head's queries are one matrix, so no key is repeated.
        grouped = query.reshape(kv_heads, -1, head_dim)
        scores = query.new_empty(kv_heads, grouped.shape[1], context)
        if mask is not None:  # otherwise beta is 0, and the GEMM does not read C
            scores.view(heads, rows, context).copy_(mask)
        scores.baddbmm_(grouped, keys.mT, alpha=head_dim**-0.5, beta=int(mask is not None))
        weights = scores.softmax(dim=-1)
        out = torch.bmm(weights, values)
        return out.view(query.shape), grouped.nbytes + scores.nbytes + weights.nbytes

    def _run(self, op: Attention) -> int:
        if self.device.kind != "cuda":  # tests run the rest on a CPU
            return super()._run(op)
        # torch has no per-call choice of library. On ROCm this selects hipBLASLt.
        before = torch.backends.cuda.preferred_blas_library()
        torch.backends.cuda.preferred_blas_library("cublaslt")
        try:
            return super()._run(op)
        finally:
            torch.backends.cuda.preferred_blas_library(before)
