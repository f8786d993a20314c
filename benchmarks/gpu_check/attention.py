"""One layer of Llama-3.2-1B's attention: a whole prompt at once, and one token after it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu_check.jobs import Cases, Job
from benchmarks.gpu_check.timing import Timer
from llamita.kernels.device import Device
from llamita.kernels.memory.batch import Batch, Chunk
from llamita.kernels.memory.paged import BLOCK
from llamita.kernels.ops import Attention
from llamita.kernels.registry import Registry
from llamita.model.config import Config
from llamita.model.kv import KVPool
from llamita.model.sources.random_weights import SHAPES

LENGTHS = (128, 512, 2048, 8192)
DENSE = "dense SDPA"  # torch's call alone, on KV that needs no gathering from pages


def jobs(device: Device, rehearse: bool) -> list[Job]:
    config = replace(SHAPES["llama-3.2-1b"], layers=1)
    if rehearse:
        config, lengths, contenders = (
            replace(config, heads=2, kv_heads=1),
            (BLOCK,),
            ("triton", DENSE),
        )
    else:
        lengths, contenders = LENGTHS, ("triton", DENSE, "sdpa", "cublaslt")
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
        batch.fill([Chunk([0] * rows, length - rows, range(length // BLOCK), 0)])
        batch.upload()
        query = torch.randn(rows, config.heads, config.head_dim, dtype=dtype, device=device.kind)
        op = Attention(query, cache, torch.empty_like(query).flatten(1), batch, length)
        keys, values = cache.read(batch.block_table.device[0], length, dtype)
        bind = partial(_bind, contender, device, op, keys, values)
        timer = Timer(
            device, [bind()] * (16 if rows == 1 else 1), capturable=contender in ("triton", DENSE)
        )
        peak = {"peak_bytes": _peak_bytes(bind) if device.kind == "cuda" else 0}
        yield (
            f"{phase} length={length}",
            lambda timer=timer, peak=peak: {"us": timer.microseconds()} | peak,
        )


def _bind(
    contender: str, device: Device, op: Attention, keys: Tensor, values: Tensor
) -> Callable[[], object]:
    if contender == DENSE:
        operands = op.query.transpose(0, 1)[None], keys[None], values[None]
        return partial(
            F.scaled_dot_product_attention, *operands, is_causal=len(op.query) > 1, enable_gqa=True
        )
    return Registry(device).get("attention", contender).bind(op)


def _peak_bytes(bind: Callable[[], Callable[[], object]]) -> int:
    """Of a new backend's scratch and one call. The libraries already have their workspaces, so those do not count."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    bind()()
    torch.cuda.empty_cache()  # the other processes need the gigabytes that long unfused scores took
    return torch.cuda.max_memory_allocated() - before
