"""The `native` backend, for both attention and linear: turns ops into launches for the C++ kernels."""

from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from llamita.kernels import formats
from llamita.kernels.batch import Batch
from llamita.kernels.cpu import library
from llamita.kernels.cpu.head import runs_rough
from llamita.kernels.cpu.library import EPILOGUES, KINDS, NativeLaunch, NativeProgram, ThreadPool
from llamita.kernels.device import Device
from llamita.kernels.layouts.paged import Int8Cache, LayerCache, padded_head_dim
from llamita.kernels.layouts.rotated import level_bytes
from llamita.kernels.layouts.rotation import mixing
from llamita.kernels.layouts.weights import Layout, Weight
from llamita.kernels.ops import (
    AddNorm,
    AddRows,
    Attention,
    Backend,
    Conv,
    DeltaRule,
    Embed,
    Gate,
    Gather,
    LayerNorm,
    Linear,
    LowRank,
    Op,
    ProcessLogits,
    RopeStore,
    Sample,
    SigmoidGate,
    TopLogprobs,
)

ROW_BLOCK, AMX_ROW_BLOCK = 264, 132  # rows that share one unpacking of a weight tile
LOOKAHEAD = 4096  # prefetch distance in bytes; integer products of many rows use a slab instead
MAX_IN_ORDER_ROWS = 8  # a step with more does not wait on memory alone
LINEAR_CONFIGS: dict[str, dict[str, int]] = {
    **{
        f"ahead{ahead}": {"lookahead": ahead, "spread": False}
        for ahead in (2048, 4096, 8192, 16384)
    },
    **{f"block{rows}": {"row_block": rows} for rows in (48, 96, 132, 264)},
}


class Native(Backend):
    kv_formats = ("bf16", "int8")
    processes_logits = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._library = library.load()
        self.isas = library.supported_isas(self._library) if self._library else []
        self.isa = self.isas[0] if device.isa == "auto" and self.isas else device.isa

    def layout(self, format: str) -> Layout | None:
        return "rotated"

    def unavailable(self, format: str) -> str | None:
        if self.device.kind != "cpu":
            return "it runs on the CPU only"
        if self._library is None:
            return "its extension was not built; install a C++20 compiler (GCC or Clang) and reinstall llamita"
        if self.isa not in self.isas:
            return f"`isa` is {self.isa}, but this CPU has only {', '.join(self.isas)}"
        readable = (
            formats.get(format).levels or self._library.llamita_find_format(format.encode()) >= 0
        )
        return None if readable else f"it has no kernel for {format} weights"

    @cached_property
    def pool(self) -> ThreadPool:
        assert self._library is not None
        return ThreadPool(self._library, self.isa, self.device.threads)

    @cached_property
    def _prefetches_in_order(self) -> bool:
        return bool(self.pool.library.llamita_prefetches_in_order())

    def configs(self, op: Op) -> Sequence[str]:
        if not isinstance(op, Linear):
            return ()
        return [
            name
            for name in LINEAR_CONFIGS
            if name.startswith("block" if len(op.x) > 48 else "ahead")
        ]

    def bind(self, op: Op, config: str | None = None) -> NativeLaunch:
        fields = self.describe(op, config)
        addresses = {
            name: value.data_ptr() if isinstance(value, Tensor) else value
            for name, value in fields.items()
        }
        return self.pool.bind(addresses, op)

    def compile(self, ops: Sequence[Op], configs: Sequence[str | None] = ()) -> NativeProgram:
        return NativeProgram([self.bind(op, config) for op, config in zip_longest(ops, configs)])

    def describe(self, op: Op, config: str | None) -> dict[str, Any]:
        """The op's fields of Args, with tensors where the pointers go."""
        fields: dict[str, Any] = _fields(op) | {
            "threads": self.device.threads,
            "lookahead": LOOKAHEAD,
        }
        fields["spread"] = not self._prefetches_in_order or fields["max_rows"] > MAX_IN_ORDER_ROWS
        if isinstance(op, Linear):
            fields |= {"row_block": AMX_ROW_BLOCK if self.isa == "amx" else ROW_BLOCK}
            fields |= LINEAR_CONFIGS[config] if config else {}
        if name := fields.get("format"):
            fields["format"] = self.pool.library.llamita_find_format(name.encode())
            if fields["format"] < 0 or (isinstance(op, Embed) and name != "bf16"):
                raise TypeError(
                    f"native has no {type(op).__name__} kernel for {name} weights in tiles"
                )
        return fields


def _fields(op: Op) -> dict[str, Any]:
    fields: dict[str, Any]
    match op:
        case Embed(table, out, batch):
            return (
                _rows("embed", out, batch.rows.device, out)
                | _weight(table)
                | {"index": batch.tokens.device}
            )
        case Linear():
            return _two_stages("rough_head", op) if runs_rough(op) else _linear("linear", op)
        case RopeStore(qkv, rotation, cache, batch, norm):
            fields = {
                "rotation": rotation,
                "rotary_dim": rotation[0].numel(),
                "index": batch.positions.device,
                "kv_indices": batch.kv_indices.device,
            }
            fields |= norm._asdict() if norm else {}
            heads = qkv.shape[1] - 2 * cache.kv_heads
            return _rows("rope_store", qkv, batch.rows.device, qkv) | _cache(cache, heads) | fields
        case Attention(query, cache, out, batch, max_context, causal, window):
            blocks = batch.block_table.device
            fields = {"query_start": batch.query_start.device, "context": batch.context.device}
            fields |= {
                "block_table": blocks,
                "table_stride": blocks.stride(0),
                "max_context": max_context,
                "causal": causal,
                "window": window,
            }
            return (
                _rows("attention", query, batch.sequences.device, out)
                | _cache(cache, query.shape[1])
                | fields
            )
        case Gather(x, out, batch):
            return _rows("gather", x, batch.logit_rows.device, out) | {
                "index": batch.logit_index.device
            }
        case AddRows(table, index, out, live):
            return _rows("add_rows", table, live.device, out) | {"index": index.device}
        case LayerNorm(x, norm, bias, live, normed):
            out = x if normed is None else normed
            return _rows("layer_norm", x, live.device, out) | norm._asdict() | {"bias": bias}
        case LowRank(x, factors, adapters, out, live, norm):
            assert factors.lines.dtype == torch.bfloat16
            fields = {"weight": factors.lines, "parts": factors.table, "rank": factors.rank}
            fields |= {"index": adapters.device} | (norm._asdict() if norm else {})
            return _rows("low_rank", x, live.device, out) | fields
        case Gate(x, out, live, epilogue):
            return _rows("gate", x, live.device, out) | {"epilogue": EPILOGUES.index(epilogue)}
        case AddNorm(x, norm, out, live):
            return _rows("add_norm", x, live.device, out) | norm._asdict()
        case SigmoidGate(gates, out, live):
            return _rows("sigmoid_gate", gates, live.device, out)
        case Conv(x, filter, bias, state, out, batch, gated):
            assert len(filter) <= Conv.MOST_TAPS
            fields = {"scale": filter, "bias": bias, "taps": len(filter), "gated": gated}
            return _rows("conv", x, batch.sequences.device, out) | _state(state, batch) | fields
        case DeltaRule(qkv, gates, rates, norm, state, out, batch):
            fields = {"gates": gates, "gates_stride": gates.stride(0), "scale": rates}
            fields |= {"heads": op.heads, "kv_heads": op.key_heads}
            fields |= {"head_dim": op.key_dim, "value_dim": op.value_dim}
            fields |= norm._asdict() | _state(state, batch)
            return _rows("delta_rule", qkv, batch.sequences.device, out) | fields
        case ProcessLogits(logits, out, _, batch):
            return _rows("process_logits", logits, batch.logit_rows.device, out) | _processing(op)
        case Sample(logits, batch, head, process):
            fields = {"sampling": batch.sampling.device, "index": batch.sampled.device}
            if not (head and head.rough):
                return _rows("sample", logits, batch.logit_rows.device, logits) | fields
            fields |= {"out": logits, "rough_first": runs_rough(head)}
            return _two_stages("sample", head) | fields | (_processing(process) if process else {})
        case TopLogprobs(logits, batch):
            fields = {"processing": batch.processing.device, "index": batch.sampled.device}
            out = batch.logprobs.device[: len(logits)]
            return _rows("top_logprobs", logits, batch.logit_rows.device, out) | fields


def _linear(kind: str, op: Linear) -> dict[str, Any]:
    fields = {"epilogue": EPILOGUES.index(op.epilogue)} | (op.norm._asdict() if op.norm else {})
    return _rows(kind, op.x, op.live.device, op.out) | _weight(op.weight) | fields


def _two_stages(kind: str, head: Linear) -> dict[str, Any]:
    assert head.rough
    data, terms, centre, mean_row, directions = head.rough
    fields = {"rough": data, "rough_terms": terms, "centre": centre, "mean_row": mean_row}
    return _linear(kind, head) | fields | {"directions": directions}


def _processing(op: ProcessLogits) -> dict[str, Any]:
    tables, batch = op.tables, op.batch
    fields = {"counts": tables.counts, "logit_bias": tables.bias, "masks": tables.masks}
    rows = {"processing": batch.processing.device, "drafts": batch.drafts.device}
    return fields | rows | {"table_stride": tables.width}


def _rows(kind: str, x: Tensor, live: Tensor, out: Tensor) -> dict[str, Any]:
    assert x.dtype == out.dtype == torch.float32 and out.is_contiguous()
    shape = {
        "max_rows": out.shape[0],
        "inputs": x.shape[1],
        "outputs": out.shape[1],
        "x_stride": x.stride(0),
    }
    return {"kind": KINDS.index(kind), "x": x, "out": out, "live": live, **shape}


def _state(state: Tensor, batch: Batch) -> dict[str, Any]:
    return {
        "state": state,
        "state_stride": state.stride(0),
        "query_start": batch.query_start.device,
        "state_sources": batch.state_sources.device,
        "state_saves": batch.state_saves.device,
    }


def _weight(weight: Weight) -> dict[str, Any]:
    fields: dict[str, Any]
    if weight.rotated:
        data, scale, balance = weight.rotated
        levels = weight.levels
        fields = {
            "bits": levels.bits,
            "levels": level_bytes(levels),
            "balance": balance,
            "mix": mixing(len(balance)),
        }
    else:
        data, scale, fields = weight.copies["tiles"].data, weight.scale, {"format": weight.format}
    shape = {"tiles": len(data), "tile_bytes": data[0].nbytes}
    return {"weight": data, "scale": scale, "bias": weight.bias} | shape | fields


def _cache(cache: LayerCache, heads: int) -> dict[str, Any]:
    keys = cache.keys
    assert (keys.dtype, cache.pack) in ((torch.bfloat16, 2), (torch.int8, 4))
    shape = {
        "heads": heads,
        "kv_heads": cache.kv_heads,
        "head_dim": cache.head_dim,
        "kv_bits": 8 * keys.itemsize,
    }
    strides = {
        "block_stride": keys.stride(0) * keys.itemsize,
        "head_stride": keys.stride(1) * keys.itemsize,
    }
    fields: dict[str, Any] = {"keys": keys, "values": cache.values} | shape | strides
    if isinstance(cache, Int8Cache):
        mix = mixing(padded_head_dim(cache.head_dim))
        fields |= {"centre": cache.centre, "balance": cache.balance, "mix": mix}
    return fields
