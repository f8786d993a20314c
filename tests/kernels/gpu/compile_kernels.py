"""Compiles every Triton kernel, tile and weight format for GPUs that are not here, as the backends really bind them."""

import argparse
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from absent_gpu import AbsentGpu, step_ops
from triton.backends.compiler import GPUTarget

from llamita.kernels.gpu.backend import Triton
from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.gpu.scaled_mm import ScaledMm
from llamita.kernels.gpu.widen import READABLE
from llamita.kernels.ops import Attention, Linear, Norm, NormedRopeStore
from llamita.model.config import Config

# sm_80 itself has 163 KB of shared memory and sm_90 227 KB. Both are held to what sm_86 and sm_89 have.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 99 << 10),
    "sm_90": (GPUTarget("cuda", 90, 32), 99 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10),
}
MODEL = Config(8192, 576, 1536, 1, 9, 3, 64, 1024, tied=True, attention_bias=True)
SOURCES = (Path(__file__).parents[3] / "kernels/gpu").glob("*.py")
KERNELS = {name for file in SOURCES for name in re.findall(r"^def (\w+_kernel)\(", file.read_text(), re.MULTILINE)}


def named_ops(device, format, rows, config=MODEL):
    return {
        op.name if isinstance(op, Linear) else type(op).__name__: op for op in step_ops(device, config, format, rows)
    }


def cases(device):
    def tiles(op):  # a count of splits is only a grid size, so one and two stand for all
        return [config for config in Triton(device).configs(op) if config.endswith(("/1", "/2"))]

    for format, rows in product(READABLE, (16, 128, 512)):
        ops = named_ops(device, format, rows)
        yield Triton, format, ops["Embed"], None
        for name in ("gate_up", "down", "head") if format == "fp8" else ("gate_up",):  # the three epilogues
            yield from ((Triton, format, ops[name], config) for config in tiles(ops[name]))
        if format == "fp8":
            yield from ((Triton, format, op, None) for op in ops.values())
            yield Triton, format, NormedRopeStore(ops["RopeStore"], Norm(torch.ones(128), 1e-6)), None
            yield from ((ScaledMm, format, ops[name], None) for name in ("qkv", "gate_up", "down"))
    for head_dim, rows in product((64, 128, 256), (16, 512)):
        op = named_ops(device, "bf16", rows, replace(MODEL, vocab=32, head_dim=head_dim))["Attention"]
        yield from ((Triton, "bf16", op, config) for config in tiles(op))


def check(arch):
    """Prints each distinct kernel, and returns what is wrong with any."""
    target, shared_limit = TARGETS[arch]
    driver = SimpleNamespace(
        get_current_device=lambda: arch, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    device = AbsentGpu(arch)
    seen, faults = {}, []
    for backend, format, op, config in cases(device):
        for kernel in backend(device).bind(op, config).calls:
            if not isinstance(kernel, Kernel):
                continue
            binary = kernel.function.warmup(*kernel.args, grid=kernel.grid, **kernel.constants)
            if binary.hash in seen:
                continue
            seen[binary.hash] = binary.name
            label = f"{arch} {binary.name} {format} {getattr(op, 'name', '')} {config or 'default'}"
            print(f"{label}: {binary.metadata.shared} bytes of shared memory\n", end="", flush=True)  # in one write
            if binary.metadata.shared > shared_limit:
                faults.append(f"{label} needs more than {shared_limit} bytes of shared memory")
            if binary.name in ("linear_kernel", "attention_kernel"):
                faults += [f"{label} has no {word}" for word in missing_instructions(binary, arch, op)]
    return faults + [f"{arch} {name} was never compiled" for name in KERNELS - set(seen.values())]


def missing_instructions(binary, arch, op):
    """A product must run on tensor cores, and on NVIDIA be fed by asynchronous copies of whole vectors."""
    if arch == "gfx942":
        code, wanted = binary.asm["amdgcn"], ["v_mfma"]
    else:
        prefill = len(op.query if isinstance(op, Attention) else op.x) == 512
        code, wanted = binary.asm["ptx"], ["wgmma" if arch == "sm_90" and prefill else "mma", "cp.async.cg"]
    return [instruction for instruction in wanted if instruction not in code]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=TARGETS, help="all of them by default")
    targets = parser.parse_args().target or TARGETS
    with ProcessPoolExecutor(len(targets), initializer=torch.set_num_threads, initargs=(1,)) as pool:
        faults = [fault for found in pool.map(check, targets) for fault in found]
    raise SystemExit("\n".join(faults) or 0)
