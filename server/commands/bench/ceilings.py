"""What this machine can do at best, measured now: bytes read from memory, and FLOPs."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from llamita.kernels.cpu.backend import Native
from llamita.kernels.device import Device

READ_BYTES = {"cpu": 512 << 20, "cuda": 2 << 30}  # far more than the caches hold
PRODUCT_SIZE = {"cpu": 1024, "cuda": 8192}


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float
    method: str


def measure_ceilings(device: Device, rounds: int = 12) -> Ceilings:
    """The best of some rounds, in about a second. Other load moves it, so call it right beside what it is held to."""
    memory = device.reserve(min(READ_BYTES[device.kind], device.memory_bytes >> 23 << 20))
    memory.fill_(1)  # untouched pages would all be one page of zeros, in cache
    native = Native(device)
    read: Callable[[], float]
    compute: Callable[[], float]
    if native.unavailable("bf16") is None:
        method = f"native {native.isa} loads and dot products"
        read, compute = partial(native.pool.read_bandwidth, memory), native.pool.peak_flops
    else:
        torch.set_num_threads(device.threads)
        size = PRODUCT_SIZE[device.kind]
        dtype = torch.bfloat16 if device.kind == "cuda" else torch.float32
        method = f"torch.sum and torch.mm in {str(dtype).removeprefix('torch.')}"
        square = torch.randn(size, size, dtype=dtype, device=device.kind)
        read = partial(_rate, device, memory.nbytes, memory.view(torch.float32).sum)
        compute = partial(_rate, device, 2 * size**3, partial(torch.mm, square, square))
    reads, computes = zip(*[(read(), compute()) for _ in range(rounds)], strict=True)
    return Ceilings(max(reads), max(computes), method)


def _rate(device: Device, amount: int, work: Callable[[], object]) -> float:
    device.synchronize()
    start = time.perf_counter()
    work()
    device.synchronize()
    return amount / (time.perf_counter() - start)
