"""The least that an op costs: each operand moved once, and the FLOPs of its matrix products."""

import re
from typing import NamedTuple

from llamita.kernels import ops
from llamita.kernels.cpu.head import runs_rough


class OpCost(NamedTuple):
    bytes: int
    flops: int = 0


def op_name(op: ops.Op) -> str:
    if isinstance(op, ops.Linear):
        return "rough_head" if runs_rough(op) else op.name
    return re.sub(r"\B(?=[A-Z])", "_", type(op).__name__).lower()


def cost_of(op: ops.Op) -> OpCost:
    """For the step that is in the batch now."""
    match op:
        case ops.Embed(table, out, batch):
            row_bytes = table.copy_bytes // table.outputs + out[0].nbytes
            return OpCost(int(batch.rows.host[0]) * row_bytes)
        case ops.Linear(_, x, weight, out, live, _, epilogue):
            rows = int(live.host[0])
            row_bytes = x[0].nbytes + out[0].nbytes * (2 if epilogue == "add" else 1)
            weight_bytes = op.rough.nbytes if op.rough and runs_rough(op) else weight.copy_bytes
            weight_bytes *= rows > 0
            return OpCost(
                weight_bytes + rows * row_bytes, 2 * rows * weight.outputs * weight.inputs
            )
        case ops.RopeStore(qkv, _, cache, batch):
            stored = 2 * cache.kv_heads * cache.head_dim * cache.keys.element_size()
            row_bytes = qkv[0].nbytes + qkv[0, : -2 * cache.kv_heads].nbytes + stored
            return OpCost(int(batch.rows.host[0]) * row_bytes)
        case ops.Attention(query, cache, out, batch):
            token_bytes = 2 * cache.kv_heads * cache.head_dim * cache.keys.element_size()
            spans = [(rows.stop - rows.start, context) for rows, context, _ in batch.per_sequence()]
            window = op.window or op.max_context
            moved = sum(
                min(context, window + rows - 1) * token_bytes + 2 * rows * out[0].nbytes
                for rows, context in spans
            )
            unmasked = sum(
                min(context - row, window) for rows, context in spans for row in range(rows)
            )
            return OpCost(moved, 4 * unmasked * query[0].numel())
        case ops.AddNorm(x, _, out, live) | ops.SigmoidGate(x, out, live):
            return OpCost(int(live.host[0]) * (x[0].nbytes + 2 * out[0].nbytes))
        case ops.Conv(x, filter, _, state, out, batch):
            rows, states = int(batch.rows.host[0]), 2 * int(batch.sequences.host[0])
            moved = filter.nbytes + states * state[0].nbytes + rows * (x[0].nbytes + out[0].nbytes)
            return OpCost(moved, 2 * rows * filter.numel())
        case ops.DeltaRule(qkv, gates, _, _, state, out, batch):
            rows, states = int(batch.rows.host[0]), 2 * int(batch.sequences.host[0])
            row_bytes = qkv[0].nbytes + gates[0].nbytes + out[0].nbytes
            return OpCost(states * state[0].nbytes + rows * row_bytes, 6 * rows * state[0].numel())
        case ops.Gather(_, out, batch):
            return OpCost(2 * int(batch.logit_rows.host[0]) * out[0].nbytes)
        case ops.Sample(logits, batch):
            return OpCost(int(batch.logit_rows.host[0]) * logits[0].nbytes)
    raise TypeError(f"a benchmark's steps have no {type(op).__name__}")
