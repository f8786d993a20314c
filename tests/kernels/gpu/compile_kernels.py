"""Compiles every Triton kernel, tile and weight format for GPUs that are not here, as the backends really bind them."""

import argparse
import csv
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path
from types import SimpleNamespace

import machine_code
import torch
import triton
from absent_gpu import AbsentGpu, step_ops
from triton.backends.compiler import GPUTarget

from llamita.kernels import formats
from llamita.kernels.gpu.backend import Triton
from llamita.kernels.gpu.cublas_bf16 import Cublas
from llamita.kernels.gpu.gluon.backend import Gluon
from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.gpu.scaled_mm import ScaledMm
from llamita.kernels.layouts.factors import Part
from llamita.kernels.ops import AddRows, Attention, Gate, LayerNorm, Linear, LowRank, Mix, StepShape
from llamita.kernels.packing.factors import pack_factors
from llamita.kernels.packing.weight_store import WeightStore
from llamita.model.config import Config
from llamita.model.sources.random_weights import SHAPES

# sm_80 itself has 163 KB of shared memory and sm_90 227 KB. Both are held to what sm_86 and sm_89 have.
TARGETS = {
    "sm_90": (GPUTarget("cuda", 90, 32), 99 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10),
    "sm_80": (GPUTarget("cuda", 80, 32), 99 << 10),
}
MODEL = Config(64, 576, 1536, 1, 9, 3, 64, 1024, tied=True, attention_bias=True)
SOURCES = (Path(__file__).parents[3] / "kernels/gpu").rglob("*.py")
KERNELS = {
    name
    for file in SOURCES
    for name in re.findall(r"^def (\w+_kernel)\(", file.read_text(), re.MULTILINE)
}
GLUON_KERNELS = {"few_rows_kernel", "decodes_kernel", "prompts_kernel", "embed_with_norm_kernel"}
# Those that may read before their wait. test_chain_rules.py watches what they read.
EARLY_KERNELS = GLUON_KERNELS | {"add_and_norm_kernel", "rope_heads_kernel", "low_rank_kernel"}
# One layer's launches as they were timed on an H100, with what decides their speed.
TIMED = Path(__file__).with_name("timed_launches.csv")
PRODUCTS = ("linear_kernel", "attention_kernel")
# For each weight in a decode loop. Widening them one at a time takes 6.7 or more.
MOST_FP8_INSTRUCTIONS = 6


def named_ops(device, format, rows, config=MODEL, kv_format="bf16"):
    ops = step_ops(device, config, format, rows, kv_format)
    return {op.name if isinstance(op, Linear) else type(op).__name__: op for op in ops}


def edge_ops(device, ops):
    """Those of encoders and adapters."""
    linear, attention = ops["gate_up"], ops["Attention"]
    x, live, batch = linear.x, linear.live, attention.batch
    parts = [[], [Part(torch.ones(16, x.shape[1]), torch.ones(64, 16), 0)]]
    factors = pack_factors(parts, torch.bfloat16, WeightStore(device))
    yield "two-way", replace(attention, causal=False)
    yield "fp8 gelu", replace(linear, epilogue="gelu", norm=None)
    yield "positions", AddRows(x, batch.positions, x, live)
    yield "layer norm", LayerNorm(x, linear.norm, linear.norm.gain, live)
    yield "adapter", LowRank(x, factors, batch.adapters, linear.out, live, linear.norm)
    yield "gate", Gate(linear.out, linear.out, live)


def other_families_ops(device):
    """With the real models' heads and states."""
    wanted = {
        "gemma-3-270m": ("Attention", "gate_up", "AddNorm"),
        "lfm2-1.2b": ("Conv",),
        "qwen3.5-0.8b": ("Conv", "DeltaRule", "RopeStore", "SigmoidGate"),
    }
    for shape, names in wanted.items():
        small = {"vocab": 64, "hidden": 256, "intermediate": 256, "layers": 2}
        recurrent = SHAPES[shape].recurrent_layers[:1]
        ops = named_ops(
            device, "fp8", 16, replace(SHAPES[shape], **small, recurrent_layers=recurrent)
        )
        yield from ((f"fp8 {shape}", ops[name]) for name in names)


def cases(device):
    """Labels and launches."""

    def bound(label, op, backend=Triton, config=None):
        return f"{label} {getattr(op, 'name', '')} {config or 'default'}", backend(device).bind(
            op, config
        )

    def tiled(label, op, both=False):
        """A count of splits is only a grid size, so two stands for all. Its code includes that of one."""
        unsplit, split = (
            [each for each in Triton(device).configs(op) if each.endswith(end)]
            for end in ("/1", "/2")
        )
        return [
            bound(label, op, config=each)
            for each in (unsplit + split if both else split or unsplit)
        ]

    for format, rows in product(formats.NAMES, (16, 128, 512)):
        ops = named_ops(device, format, rows)
        yield bound(format, ops["Embed"])
        # The three epilogues.
        for name in ("gate_up", "down", "head") if format == "fp8" else ("gate_up",):
            yield from tiled(format, ops[name], both=format == "fp8")
        if format == "fp8":
            yield from (bound(format, op) for op in ops.values())
            yield from (bound(format, ops[name], ScaledMm) for name in ("qkv", "gate_up", "down"))
        if format == "int5":
            yield bound(format, ops["head"])  # which is rotated fp6
    for kv_format, head_dim, rows in product(("bf16", "int8"), (64, 128, 256), (16, 512)):
        config, label = (
            replace(MODEL, head_dim=head_dim, head_norms=head_dim > 64),
            f"{kv_format} KV of {head_dim}",
        )
        _, qkv, rope, attention, *_ = named_ops(device, "fp8", rows, config, kv_format).values()
        yield from (bound(label, rope), *tiled(label, attention, both=head_dim == 64))
        yield f"fp8 qkv with {label}", Triton(device).compile([qkv, rope]).launches[0]
    ops = named_ops(device, "fp8", 16)
    yield from (bound(label, op) for label, op in edge_ops(device, ops))
    yield from (bound(label, op) for label, op in other_families_ops(device))
    yield bound("151,936 logits", replace(ops["Sample"], logits=torch.empty(16, 151936)))
    for backend in (Cublas, Gluon) if device.arch == "sm_90" else (Cublas,):
        for format in ("fp8", "int8", "bf16") if backend is Gluon else ("fp8",):
            ops = step_ops(device, replace(MODEL, head_norms=format == "int8"), format, 128)
            ops = [each for op in ops for each in with_adapter(device, op, format == "bf16")]
            for launch in backend(device).compile(ops).launches:
                yield f"{format} on {backend.__name__}", launch


def with_adapter(device, op, wanted):
    if not (wanted and isinstance(op, Linear) and op.epilogue == "add"):
        return [op]
    parts = [[], [Part(torch.ones(16, op.x.shape[1]), torch.ones(op.out.shape[1], 16), 0)]]
    factors = pack_factors(parts, torch.bfloat16, WeightStore(device))
    return [op, LowRank(op.x, factors, op.live, op.out, op.live)]


def compiled(kernel):
    return kernel.function.warmup(*kernel.args, grid=kernel.grid, **kernel.constants)


def timed_layer(device, shape, rows):
    """The kernels of a first layer. A step of few rows comes after 2,000 tokens."""
    config = replace(SHAPES[shape], layers=2, vocab=64)
    gluon, few = Gluon(device), rows <= Mix.FEW_ROWS
    linear, bucket = gluon if few else Cublas(device), StepShape(rows, 1, 2048, mix=Mix(0, 1))
    ops = step_ops(device, config, "fp8", rows, shape=bucket)
    runs = groupby(
        ops if few else ops[1:], lambda op: gluon if isinstance(op, Attention) else linear
    )
    launches = [each for backend, run in runs for each in backend.compile([*run]).launches]
    return [call for each in launches for call in each.calls if isinstance(call, Kernel)]


def changes_since_timed(device):
    suffix = "_3_6" if triton.__version__.startswith("3.6") else ""
    with TIMED.open() as file:
        lines = list(csv.DictReader(file))
    for (shape, rows), group in groupby(lines, lambda line: (line["shape"], int(line["rows"]))):
        for timed, kernel in zip(group, timed_layer(device, shape, rows), strict=False):
            binary = compiled(kernel)
            code = machine_code.disassemble(binary.asm["cubin"])
            label = f"Triton {triton.__version__} {shape}, {rows} rows: {binary.name}"
            launch = binary.name, "x".join(map(str, kernel.grid)), binary.metadata.num_warps
            if launch != (f"{timed['kernel']}_kernel", timed["grid"], int(timed["warps"])):
                yield f"{label} is launched as {launch}, and not as {timed}"
            if machine_code.spilled_bytes(binary.asm["cubin"]):
                yield f"{label} spills registers"
            if (count := machine_code.barriers(code)) > int(timed[f"barriers{suffix}"]):
                yield f"{label} has {count} barriers, and had {timed[f'barriers{suffix}']}"
            if (count := machine_code.early_vector_loads(code)) < int(
                timed[f"early_loads{suffix}"]
            ):
                yield f"{label} has {count} early loads, and had {timed[f'early_loads{suffix}']}"
            yield from (f"{label} {fault}" for fault in chain_faults(binary, code))


def chain_faults(binary, code):
    early = {name.split(".")[0] for name in machine_code.before_the_wait(code)}
    forbidden = {"STG", "ATOM", "ATOMG", "RED", "REDG", "EXIT"}
    if found := early & (
        forbidden if binary.name in EARLY_KERNELS else forbidden | {"LDG", "LDGSTS"}
    ):
        yield f"has {', '.join(found)} before its wait"


def check(arch):
    """Prints each distinct kernel, and returns what is wrong with any."""
    target, shared_limit = TARGETS[arch]
    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    seen, faults = {}, []
    for case, launches in cases(AbsentGpu(arch)):
        for kernel in (call for call in launches.calls if isinstance(call, Kernel)):
            binary = compiled(kernel)
            if binary.hash in seen:
                continue
            is_new, seen[binary.hash] = binary.name not in seen.values(), binary.name
            label = f"Triton {triton.__version__} {arch} {binary.name} {case}"
            # In one write.
            print(f"{label}: {binary.metadata.shared} bytes of shared memory\n", end="", flush=True)
            if binary.metadata.shared > shared_limit:
                faults.append(f"{label} needs more than {shared_limit} bytes of shared memory")
            # Disassembling is as slow as compiling.
            if binary.name in PRODUCTS or (is_new and arch == "sm_90"):
                inspect = amd_faults if arch == "gfx942" else nvidia_faults
                faults += [f"{label} {fault}" for fault in inspect(binary, kernel, arch)]
    missing = KERNELS - set(seen.values()) - (set() if arch == "sm_90" else GLUON_KERNELS)
    faults += changes_since_timed(AbsentGpu(arch)) if arch == "sm_90" else []
    return faults + [f"{arch} {name} was never compiled" for name in missing]


def amd_faults(binary, kernel, arch):
    if "v_mfma" not in binary.asm["amdgcn"]:
        yield "does not use the matrix cores"


def nvidia_faults(binary, kernel, arch):
    code = machine_code.disassemble(binary.asm["cubin"])
    if addresses := machine_code.overwritten_operands(code):
        yield f"overwrites a register that a wgmma is reading, at {addresses[0]:#x}"
    if arch == "sm_90":
        yield from chain_faults(binary, code)
    if binary.name not in PRODUCTS:
        return
    given = dict(zip(kernel.function.arg_names, kernel.args, strict=False)) | kernel.constants
    loop = machine_code.product_loop(code)
    names = [instruction.name for instruction in loop]
    if (
        arch == "sm_90"
        and given.get("PAIRS", 64) >= 64
        and not any(name.startswith("HGMMA") for name in names)
    ):
        yield "does not use wgmma"
    if binary.name == "attention_kernel":
        wanted = 2 * given["KEYS"] * given["DIMS"] * given["keys"].itemsize
    elif len(given["matrix"]) == 1:  # codes of whole bytes
        weights, codes = given["OUTPUTS"] * given["DEPTH"], given["matrix"][0]
        wanted = weights * codes.itemsize
        each = len(loop) * 32 * given["num_warps"] / weights
        if (
            codes.dtype in (torch.uint8, torch.float8_e4m3fn)
            and given["ROWS"] == 16
            and each > MOST_FP8_INSTRUCTIONS
        ):
            yield f"takes {each:.1f} instructions for each weight"
    else:
        return
    activations = given["ROWS"] * given["DEPTH"] * given["x"].itemsize if "x" in given else 0
    copied = (
        32 * given["num_warps"] * sum(size for size in machine_code.copy_sizes(loop) if size == 16)
    )
    if copied < wanted + activations:
        yield f"copies {copied} of its {wanted + activations} bytes a step asynchronously, 16 at a time"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=TARGETS, help="all of them by default")
    targets = parser.parse_args().target or TARGETS
    with ProcessPoolExecutor(
        len(targets), initializer=torch.set_num_threads, initargs=(1,)
    ) as pool:
        faults = [fault for found in pool.map(check, targets) for fault in found]
    raise SystemExit("\n".join(faults) or 0)
