"""One layer of Llama-3.2-1B's attention: a whole prompt at once, and one token after it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu_check.jobs import Cases, Entry, Job
from benchmarks.gpu_check.timing import microseconds
from llamita.kernels.batch import Batch, Segment
from llamita.kernels.device import Device
from llamita.kernels.layouts.paged import BLOCK
from llamita.kernels.ops import Attention, Mix
from llamita.kernels.program import Program
from llamita.kernels.registry import Registry
from llamita.model.config import Config
from llamita.model.kv import KVPool
from llamita.model.sources.random_weights import SHAPES

LENGTHS = (128, 512, 2048, 8192)
GRAPHED = ("gluon", "triton")
DENSE = "dense SDPA"  # torch's call alone, on KV that needs no gathering from pages


def jobs(device: Device, rehearse: bool) -> list[Job]:
    config = replace(SHAPES["llama-3.2-1b"], layers=1)
    graphed = [
        each for each in GRAPHED if not Registry(device).unavailable("attention", each, "fp8")
    ]
    if rehearse:
        config, lengths, contenders = (
            replace(config, heads=2, kv_heads=1),
            (BLOCK,),
            ("triton", DENSE),
        )
    else:
        lengths, contenders = LENGTHS, (*graphed, DENSE, "sdpa", "cublaslt")
    return [
        Job("attention", name, partial(cases, device, name, config, lengths)) for name in contenders
    ]


def cases(device: Device, contender: str, config: Config, lengths: tuple[int, ...]) -> Cases:
    dtype = torch.bfloat16 if device.kind == "cuda" else torch.float32
    (cache,) = KVPool(config, device, "bf16", megabytes=32).layers
    cache.keys.normal_()
    cache.values.normal_()
    for phase, length in product(("prefill", "decode"), lengths):
        rows = length if phase == "prefill" else 1
        batch = Batch(device, rows, 1, 1, length)
        batch.fill([Segment([0] * rows, length - rows, range(length // BLOCK), 0)])
        batch.upload()
        query = torch.randn(rows, config.heads, config.head_dim, dtype=dtype, device=device.kind)
        op = Attention(
            query, cache, torch.empty_like(query).flatten(1), batch, length, mix=Mix(0, 1)
        )
        keys, values = cache.read(batch.block_table.device[0], length, dtype)
        bind = partial(_bind, contender, device, op, keys, values)
        count, launch = 16 if rows == 1 else 1, bind()
        program = device.join([Program([launch] * count, contender in (*GRAPHED, DENSE))])
        program.run()
        peak = _peak_bytes(bind) if device.kind == "cuda" else 0
        yield f"{phase} length={length}", partial(_measure, device, program, count, peak)


def _measure(device: Device, program: Program, count: int, peak_bytes: int) -> Entry:
    return {"us": microseconds(device, program.run) / count, "peak_bytes": peak_bytes}


def _bind(
    contender: str, device: Device, op: Attention, keys: Tensor, values: Tensor
) -> Callable[[], object]:
    if contender == DENSE:
        operands = op.query.transpose(0, 1)[None], keys[None], values[None]
        causal = len(op.query) > 1
        attend = partial(F.scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
        return lambda: attend(*operands).nbytes
    return Registry(device).get("attention", contender).bind(op)


def _peak_bytes(bind: Callable[[], Callable[[], object]]) -> int:
    """Of a new backend's scratch and one call. The libraries already have their workspaces, so those do not count."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    bind()()
    torch.cuda.empty_cache()  # the other processes need the gigabytes that long unfused scores took
    return torch.cuda.max_memory_allocated() - before
