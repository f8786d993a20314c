"""The `naive` and `sdpa` attention backends. Both copy each sequence's KV out of the pool and call torch on it."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from llamita.kernels.layouts.paged import BLOCK, DTYPES
from llamita.kernels.ops import Attention, Backend, Launch, Op

# All but cuDNN, which builds a plan for each new length, and so at every decode step.
UNPLANNED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class GatheredAttention(Backend):
    kv_formats = tuple(DTYPES)
    # Unless the scores are in float32 inside `attend`, its inputs are widened. Biases as large as
    # Qwen2's give scores in the thousands, where bf16 has steps of 8.
    widens = True

    def bind(self, op: Op, config: str | None = None) -> Launch:
        assert isinstance(op, Attention)
        return partial(self._run, op)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, int]:
        """[heads, rows, head_dim] against [kv_heads, context, head_dim]. Also returns its temporaries' bytes."""
        raise NotImplementedError

    def attend_both_ways(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, int]:
        """A lone token sees every key, so each row passes for a head of its own."""
        out, temporaries = self.attend(query.flatten(0, 1)[:, None], keys, values)
        return out.view(query.shape), temporaries

    def attend_where(
        self, query: Tensor, keys: Tensor, values: Tensor, seen: Tensor
    ) -> tuple[Tensor, int]:
        """`seen` is [rows, context]. Each row goes alone, so that `attend` needs no mask."""
        outs, temporaries = zip(
            *(
                self.attend(query[:, row, None], keys[:, visible], values[:, visible])
                for row, visible in enumerate(seen)
            ),
            strict=True,
        )
        return torch.cat(outs, dim=1), max(temporaries) + keys.nbytes + values.nbytes

    def _run(self, op: Attention) -> int:
        held = 0
        for rows, context, blocks in op.batch.per_sequence():
            query = op.query[rows].float() if self.widens else op.query[rows]
            attend = self.attend if op.causal else self.attend_both_ways
            if 0 < op.window < context:
                unseen = max(context - len(query) + 1 - op.window, 0) // BLOCK
                blocks, context = blocks[unseen:], context - unseen * BLOCK
                attend = partial(self.attend_where, seen=_in_window(op, len(query), context))
            keys, values = op.cache.read(blocks, context, query.dtype)
            out, temporaries = attend(query.transpose(0, 1), keys, values)
            temporaries += 0 if query.dtype == op.query.dtype else query.nbytes
            op.out[rows].view(op.query[rows].shape).copy_(out.transpose(0, 1))
            copied, staged = keys.untyped_storage().nbytes(), len(blocks) * op.cache.keys[0].nbytes
            held = max(held, 2 * copied + max(staged, temporaries + out.nbytes))
            del keys, values, out
        return held


class Naive(GatheredAttention):
    """Unfused: it holds every score at once, so its memory is quadratic in the length of an unchunked prompt."""

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, int]:
        return self._unfused(query, keys, values, causal_mask(query.shape[1], keys))

    def attend_where(
        self, query: Tensor, keys: Tensor, values: Tensor, seen: Tensor
    ) -> tuple[Tensor, int]:
        return self._unfused(query, keys, values, torch.where(seen, 0, -torch.inf))

    def _unfused(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor
    ) -> tuple[Tensor, int]:
        heads, rows, head_dim = query.shape
        grouped = query.reshape(len(keys), -1, head_dim) * head_dim**-0.5
        scores = (grouped @ keys.mT).view(heads, rows, -1).add_(mask)
        weights = scores.softmax(dim=-1)
        out = weights.view(len(keys), -1, keys.shape[1]) @ values
        return out.view(query.shape), grouped.nbytes + mask.nbytes + scores.nbytes + weights.nbytes


class Sdpa(GatheredAttention):
    """torch's fused attention."""

    widens = False

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, int]:
        rows, context = query.shape[1], keys.shape[1]
        # `is_causal` aligns the first query with the first key, which is right only if nothing is cached.
        mask = causal_mask(rows, keys) if 1 < rows < context else None
        return self.attend_where(query, keys, values, mask, rows == context)

    def attend_both_ways(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, int]:
        return self.attend_where(query, keys, values, None)

    def attend_where(
        self, query: Tensor, keys: Tensor, values: Tensor, seen: Tensor | None, causal: bool = False
    ) -> tuple[Tensor, int]:
        rows, context = query.shape[1], keys.shape[1]
        with sdpa_kernel(UNPLANNED) if self.device.kind == "cuda" else nullcontext():
            out = F.scaled_dot_product_attention(
                query[None], keys[None], values[None], seen, is_causal=causal, enable_gqa=True
            )
        # It keeps each softmax's total.
        held = 4 * len(query) * rows + (0 if seen is None else seen.nbytes)
        # There each thread has a tile of scores, of a size that torch fixes.
        if self.device.kind == "cpu":
            tile_rows = min(rows, 256 if rows >= 768 else 64 if rows >= 192 else 32)
            tile = tile_rows * (min(context, 512) + 2 + query.shape[2])
            held += 4 * torch.get_num_threads() * tile
        return out[0], held


def _in_window(op: Attention, rows: int, context: int) -> Tensor:
    """Which keys each of a sequence's last `rows` tokens sees."""
    seen = torch.ones(rows, context, dtype=torch.bool, device=op.query.device)
    ahead = 0 if op.causal else op.window - 1
    return seen.triu_(context - rows + 1 - op.window).tril_(context - rows + ahead)


def causal_mask(rows: int, keys: Tensor) -> Tensor:
    """What to add to the scores of a sequence's last `rows` tokens."""
    context = keys.shape[1]
    return keys.new_full((rows, context), -torch.inf).triu_(context - rows + 1)
