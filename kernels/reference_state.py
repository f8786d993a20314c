"""The `reference` backend's ops with state, which take one sequence at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.ops import Conv, DeltaRule
from llamita.kernels.recurrent import NO_SLOT


def conv(op: Conv) -> int:
    taps, held = len(op.filter), 0
    for rows, earlier, saves in _sequences(op):
        x = op.x[rows].float()
        if op.gated:
            before, after, x = x.chunk(3, dim=1)
            x = before * x
        inputs = torch.cat([earlier, x])
        y = (inputs.unfold(0, taps, 1) * op.filter.T).sum(dim=2)
        if op.bias is not None:
            y += op.bias
        op.out[rows] = after * y if op.gated else F.silu(y)
        for row, slot in saves.items():
            op.state[slot] = inputs[row + 1 : row + taps]
        held = max(held, inputs.nbytes + (taps + 1) * y.nbytes)
    return held


def delta_rule(op: DeltaRule) -> int:
    heads, key_width, held = op.heads, op.key_heads * op.key_dim, 0
    log_rates, bias = op.rates.chunk(2)
    for rows, stored, saves in _sequences(op):
        queries, keys, values = op.qkv[rows].float().tensor_split([key_width, 2 * key_width], dim=1)
        queries, keys = _unit_heads(op, queries) * op.key_dim**-0.5, _unit_heads(op, keys)
        values = F.pad(values.unflatten(1, (heads, 1, -1)), (0, -op.value_dim % op.STRIP))
        z, b, a = op.gates[rows].float().tensor_split([-2 * heads, -heads], dim=1)
        strengths = b.sigmoid()[..., None, None]
        decays = (-log_rates.exp() * F.softplus(a + bias)).exp()[..., None, None]

        state, results = stored.transpose(1, 2).flatten(2), torch.empty_like(values)
        for row, key in enumerate(keys):
            state = state * decays[row]
            state += key.mT * (strengths[row] * (values[row] - key @ state))
            results[row] = queries[row] @ state
            if row in saves:
                op.state[saves[row]] = state.unflatten(2, (-1, op.STRIP)).transpose(1, 2)
        normed = F.rms_norm(results[..., : op.value_dim], (op.value_dim,), *op.norm)
        op.out[rows] = normed.flatten(1) * F.silu(z)
        held = max(held, 3 * state.nbytes + 2 * keys.nbytes + 4 * values.nbytes)
    return held


def _unit_heads(op: DeltaRule, x: Tensor) -> Tensor:
    """[rows, value heads, 1, key_dim]"""
    x = torch.unflatten(x, 1, (op.key_heads, 1, -1))
    x = x * (x.square().sum(dim=3, keepdim=True) + 1e-6).rsqrt()
    return x.repeat_interleave(op.heads // op.key_heads, dim=1)


def _sequences(op: Conv | DeltaRule) -> Iterator[tuple[slice, Tensor, dict[int, int]]]:
    """Each one's rows, the state before them, and the slots that some of those rows save to."""
    for (rows, _, _), source in zip(
        op.batch.per_sequence(), op.batch.state_sources.host, strict=False
    ):
        state = torch.zeros_like(op.state[0]) if source == NO_SLOT else op.state[source]
        slots = op.batch.state_saves.host[rows].tolist()
        yield rows, state, {row: slot for row, slot in enumerate(slots) if slot != NO_SLOT}
