"""The `gluon` backend for sm_90, for both attention and linear: a chain of kernels that load before they wait."""

from dataclasses import replace

import torch
import triton
from torch import Tensor

from llamita.kernels.gpu.between import add_and_norm, embed_with_norm
from llamita.kernels.gpu.chain_backend import ChainBackend
from llamita.kernels.gpu.gluon.attention import LARGEST_GROUP, attend_decodes
from llamita.kernels.gpu.gluon.flash import attend_prompts
from llamita.kernels.gpu.gluon.linear import LONGEST_ROW, OUTPUTS, StoredNorm, linear
from llamita.kernels.gpu.launch import Calls, Kernel
from llamita.kernels.gpu.low_rank import low_rank
from llamita.kernels.gpu.stages import Product, Stage, same
from llamita.kernels.ops import Attention, Embed, Linear, Mix, Op

FORMATS = ("fp8", "int8", "bf16")


class Gluon(ChainBackend):
    def unavailable(self, format: str) -> str | None:
        if self.device.kind == "cuda" and self.device.arch != "sm_90":
            return f"its kernels are made for sm_90, and this GPU is {self.device.arch}"
        return super().unavailable(format)

    def declines(self, op: Op) -> str | None:
        if reason := super().declines(op):
            return reason
        if isinstance(op, Linear):
            weight = op.weight
            if weight.format not in FORMATS:
                return f"{weight.format} weights"
            if weight.copies["rows"].data[0].nbytes > LONGEST_ROW:
                return f"{weight.inputs} inputs in {weight.format}"
            if weight.outputs * weight.inputs >= 2**31:
                return "a matrix that 32 bits cannot index"
        if isinstance(op, Attention) and op.query.shape[1] > LARGEST_GROUP * op.cache.kv_heads:
            return f"over {LARGEST_GROUP} query heads for each KV head"
        return None

    def fuse(self, stage: Stage, before: Stage | None, after: Stage | None) -> Calls:
        if isinstance(stage, Attention) and not self.declines(stage):
            return self._attention(stage)
        if isinstance(stage, Embed) and (stored := self._stored_norm(stage, after)):
            return [embed_with_norm(stage, *stored)]
        if not self.takes(stage):
            return []
        op, rope, calls = stage.gated, stage.rope, []
        addend = None
        if stage.low_rank:  # it goes first, so that the product keeps its epilogue
            addend = self.scratch.zeros("addend", torch.float32, *stage.op.out.shape)
            calls.append(low_rank(replace(stage.low_rank, out=addend)))
        x, squares = op.x, None
        if stored := self._stored_norm(before, stage):
            _, x, squares = stored
        elif op.norm:
            x = self.scratch.take(torch.bfloat16, *op.x.shape)
            calls.append(add_and_norm(op.x, None, op.norm, x))
        # No program holds a whole head, which a norm on each would need.
        fused = rope if rope and not rope.norm and not self.declines(rope) else None
        calls.append(linear(op, x, squares, addend, fused, self._stored_norm(stage, after)))
        return [*calls, *(self.calls(rope) if rope and not fused else ())]

    def _stored_norm(self, writer: Stage | None, reader: Stage | None) -> StoredNorm | None:
        """Only between neighbours, so nothing else has written the residual since."""
        if not (self.takes(reader) and reader.op.norm):
            return None
        if (residual := self._residual_of(writer)) is None or not same(residual, reader.op.x):
            return None
        rows, width = residual.shape
        parts = triton.next_power_of_2(width // OUTPUTS)
        # Named by the width, since another model's writers would spoil the padding.
        squares = self.scratch.zeros(f"squares of {width}", torch.float32, rows, parts)
        x = self.scratch.zeros("stored norm", torch.bfloat16, rows, width)
        return StoredNorm(reader.op.norm.gain, x, squares)

    def _residual_of(self, writer: Stage | None) -> Tensor | None:
        """What it writes, if it can store a norm of that."""
        match writer:
            case Embed(table, out) if table.format in ("int8", "bf16") and "rows" in table.copies:
                return out
            case Product(op) if op.epilogue == "add" and not op.norm and self.takes(writer):
                return op.out
        return None

    def _attention(self, op: Attention) -> list[Kernel]:
        rows, batch = len(op.query), op.batch
        if rows <= Mix.FEW_ROWS:  # a short prompt's rows pass for decodes'
            return [attend_decodes(op, rows, batch.rows, self.scratch)]
        mix, kernels = op.mix or Mix(rows, min(rows, len(batch.context.host))), []
        if decodes := min(mix.short_rows, rows):
            kernels.append(attend_decodes(op, decodes, batch.short_rows, self.scratch))
        return [*kernels, attend_prompts(op, mix.prompts)] if mix.prompts else kernels
