"""The `reference` linear backend: every op but attention in plain float32 torch. Other backends are held to it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.batch import Batch
from llamita.kernels.layouts.factors import STRIP
from llamita.kernels.layouts.paged import DTYPES
from llamita.kernels.layouts.rotated import TILE
from llamita.kernels.layouts.rotation import rotate
from llamita.kernels.layouts.weights import GATE_RUN
from llamita.kernels.ops import (
    GATED,
    AddNorm,
    AddRows,
    Backend,
    Conv,
    DeltaRule,
    Embed,
    Gate,
    Gather,
    Launch,
    LayerNorm,
    Linear,
    LowRank,
    Norm,
    Op,
    ProcessLogits,
    RopeStore,
    Sample,
    SigmoidGate,
    TopLogprobs,
)
from llamita.kernels.reference_state import conv, delta_rule
from llamita.kernels.sampling import RowParams
from llamita.kernels.token_tables import DISCOURAGED, IS_END, ONCE


class Reference(Backend):
    kv_formats = tuple(DTYPES)
    processes_logits = True

    def bind(self, op: Op, config: str | None = None) -> Launch:
        if type(op) not in RUNS:
            raise TypeError(f"reference does not run {type(op).__name__}")
        return partial(RUNS[type(op)], op)


def normed(x: Tensor, norm: Norm | None) -> Tensor:
    return F.rms_norm(x, x.shape[1:], *norm) if norm else x


def embed(op: Embed) -> int:
    for row, token in enumerate(op.batch.tokens.host[: op.batch.rows.host[0]].tolist()):
        first = token - token % TILE
        op.out[row] = op.table.dense(slice(first, first + TILE))[token - first]
    return TILE * op.table.inputs * 4


def linear(op: Linear) -> int:
    rows, weight = int(op.live.host[0]), op.weight
    x = normed(op.x[:rows].float(), op.norm)
    held, read = 0, weight.dense
    # Rotating a few inputs is far cheaper than rotating every weight back.
    if weight.rotated and not weight.copies:
        balance = weight.rotated.balance
        x, read = rotate(F.pad(x, (0, len(balance) - x.shape[1])) * balance), weight.dense_rotated
    for outputs in weight.slices():
        dense = read(outputs)
        y = F.linear(x, dense, None if weight.bias is None else weight.bias[outputs])
        gates = y.nbytes // 2 if op.epilogue in GATED else 0
        copied = 0 if weight.format == "f32" else dense.untyped_storage().nbytes()
        held = max(held, y.nbytes + gates + copied)
        finish_linear(op, y, outputs.start)
        del dense, y
    return held + (x.nbytes if op.norm else 0)


def finish_linear(op: Linear, y: Tensor, first_output: int = 0) -> None:
    """Applies the epilogue to `y`, which is whole tiles of the padded product."""
    if op.epilogue in GATED:
        y, first_output = _gated(y, op.epilogue), first_output // 2
    elif op.epilogue == "gelu":
        y = F.gelu(y)
    out = op.out[: len(y), first_output : first_output + y.shape[1]]
    (out.add_ if op.epilogue == "add" else out.copy_)(y[:, : out.shape[1]])


def _gated(y: Tensor, epilogue: str) -> Tensor:
    gates, ups = y.unflatten(1, (-1, 2, GATE_RUN)).unbind(2)
    opened = F.silu(gates) if epilogue == "swiglu" else F.gelu(gates, approximate="tanh")
    return opened.mul_(ups).flatten(1)


def gate(op: Gate) -> int:
    y = _gated(op.x[: op.live.host[0]].float(), op.epilogue)
    op.out[: len(y)] = y[:, : op.out.shape[1]]
    return y.nbytes


def sigmoid_gate(op: SigmoidGate) -> int:
    gates = op.gates[: op.live.host[0]].float().sigmoid()
    op.out[: len(gates)] *= gates
    return gates.nbytes


def add_norm(op: AddNorm) -> int:
    x = op.x[: op.live.host[0]].float()
    op.out[: len(x)] += normed(x, op.norm)
    return x.nbytes


def low_rank(op: LowRank) -> int:
    adapters, held = op.adapters.device[: op.live.host[0]], 0
    for adapter in adapters.unique().tolist():
        (rows,) = torch.where(adapters == adapter)
        x = normed(op.x[rows].float(), op.norm)
        for down, up, first_output, pitch in op.factors.parts(adapter, x.shape[1]):
            y, outputs = x @ down.T @ up.T, torch.arange(len(up), device=x.device)
            columns = first_output + outputs // STRIP * pitch + outputs % STRIP
            op.out[rows[:, None], columns] += y.to(op.out.dtype)
            held = max(held, x.nbytes + 2 * y.nbytes)
    return held


def add_rows(op: AddRows) -> int:
    added = op.table[op.index.device[: op.live.host[0]]]
    op.out[: len(added)] += added
    return added.nbytes


def layer_norm(op: LayerNorm) -> int:
    x = op.x[: op.live.host[0]]
    out = x if op.out is None else op.out[: len(x)]
    out.copy_(F.layer_norm(x, x.shape[1:], op.norm.gain, op.bias, op.norm.epsilon))
    return x.nbytes


def rope_store(op: RopeStore) -> int:
    rows, kv_heads = int(op.batch.rows.host[0]), op.cache.kv_heads
    qkv, rotated = op.qkv[:rows], rotated_heads(op, op.batch.positions.device[:rows])
    qkv[:, : -2 * kv_heads] = rotated[:, :-kv_heads]
    op.cache.write(op.batch.kv_indices.device[:rows], rotated[:, -kv_heads:], qkv[:, -kv_heads:])
    return 2 * rotated.nbytes + rows * op.rotation[0].nbytes


def rotated_heads(op: RopeStore, positions: Tensor) -> Tensor:
    """The queries and keys of the first rows, as they would be at these positions."""
    kv_heads = op.cache.kv_heads
    heads = op.qkv[: len(positions), :-kv_heads].float()
    if norm := op.norm:
        parts = zip(heads.tensor_split([-kv_heads], dim=1), norm.gain.chunk(2), strict=True)
        heads = torch.cat(
            [F.rms_norm(part, gain.shape, gain, norm.epsilon) for part, gain in parts], dim=1
        )
    cos, sin = op.rotation[positions, None].unbind(2)
    low, high, rest = heads.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def gather(op: Gather) -> int:
    rows = int(op.batch.logit_rows.host[0])
    torch.index_select(op.x, 0, op.batch.logit_index.device[:rows], out=op.out[:rows])
    return 0


def _row_params(batch: Batch) -> Iterator[RowParams]:
    for row in range(batch.logit_rows.host[0]):
        yield RowParams(*batch.sampling.host[row].tolist(), *batch.processing.host[row].tolist())


def process_logits(op: ProcessLogits) -> int:
    tables, vocab = op.tables, op.logits.shape[1]
    tokens = torch.arange(vocab, device=op.logits.device)
    for row, params in enumerate(_row_params(op.batch)):
        logits = op.logits[row]
        if params.penalized:
            drafts = op.batch.drafts.device[int(params.first_draft) :][: int(params.drafts)]
            entries = tables.counts[int(params.sequence), :vocab]
            entries = entries + ONCE * (tokens == drafts[:, None]).sum(dim=0)
            counts, bias = entries // ONCE, tables.bias[int(params.sequence), :vocab]
            penalty = torch.where(entries & ~IS_END != 0, params.repetition_penalty, 1)
            lowered = bias - params.presence_penalty - params.frequency_penalty * counts
            added = torch.where(counts > 0, lowered, bias)
            if params.below_min_tokens:
                added = torch.where(entries & IS_END != 0, DISCOURAGED, added)
            logits = torch.where(logits > 0, logits / penalty, logits * penalty) + added
        if params.masked:
            allowed = tables.masks[row, tokens // 32] >> tokens % 32 & 1
            logits = torch.where(allowed != 0, logits, logits - torch.inf)  # NaN stays NaN
        op.out[row] = logits
    return 4 * tokens.nbytes


def top_logprobs(op: TopLogprobs) -> int:
    for row, params in enumerate(_row_params(op.batch)):
        if params.scored:
            logprobs, out = op.logits[row].log_softmax(dim=0), op.batch.logprobs.device[row]
            sampled = op.batch.sampled.device[row].long()
            out[0] = logprobs.take(sampled) if params.target < 0 else logprobs[int(params.target)]
            values, tokens = logprobs.topk(int(params.top_logprobs))
            out[1 : 1 + 2 * len(tokens)] = torch.stack([tokens, values], dim=1).flatten()
    return op.logits[0].nbytes


def sample(op: Sample) -> int:
    held = 0
    for row, settings in enumerate(op.batch.sampling.host[: op.batch.logit_rows.host[0]].tolist()):
        temperature, top_k, top_p, min_p, uniform = settings
        logits = op.logits[row]
        peak, token = logits.max(dim=0)
        if temperature > 0 and top_k != 1:
            weights = ((logits - peak).double() / temperature).exp()
            ranked = weights.sort(descending=True).values
            if 0 < top_k < len(ranked):
                ranked = ranked * (ranked >= ranked[int(top_k) - 1])
            mass = ranked.cumsum(0)
            last = (mass < top_p * mass[-1]).sum() if top_p < 1 else ranked.count_nonzero() - 1
            kept = weights * (weights >= ranked.take(last).clamp(min=min_p))
            best, winner = (kept / noise(uniform, len(kept), kept.device)).max(dim=0)
            token = torch.where(best > 0, winner, token)
            held = 5 * weights.nbytes
        op.batch.sampled.device[row] = torch.where(peak.isfinite(), token, -1)
    return held


def noise(uniform: float, vocab: int, device: torch.device) -> Tensor:
    """An exponential variate for each token, from a hash of the row's random number and the token's id."""

    def mix(bits: Tensor) -> Tensor:
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32)):
            bits = (bits ^ bits >> shift) * factor & 0xFFFFFFFF
        return bits ^ bits >> 16

    key = mix(torch.full((), int(uniform * 2**24), device=device))
    bits = mix(key + torch.arange(vocab, device=device) * 0x9E3779B1 & 0xFFFFFFFF)
    return ((bits >> 1 | 1).float() * -(2**-31)).log1p().neg()


RUNS: dict[type[Op], Callable[[Any], int]] = {
    Embed: embed,
    Linear: linear,
    RopeStore: rope_store,
    Gather: gather,
    Sample: sample,
    ProcessLogits: process_logits,
    TopLogprobs: top_logprobs,
    AddRows: add_rows,
    LayerNorm: layer_norm,
    LowRank: low_rank,
    Gate: gate,
    AddNorm: add_norm,
    SigmoidGate: sigmoid_gate,
    Conv: conv,
    DeltaRule: delta_rule,
}
