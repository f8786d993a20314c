"""The bare product on each model's projections. The library calls get their activations already in their format."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from benchmarks.gpu_check.jobs import Cases, Job
from benchmarks.gpu_check.timing import Timer
from llamita.kernels.device import Device
from llamita.kernels.memory.batch import Batch, Chunk
from llamita.kernels.memory.store import WeightStore
from llamita.kernels.memory.weights import Packed, Weight
from llamita.kernels.ops import Backend, Linear
from llamita.kernels.registry import Registry
from llamita.model.sources.random_weights import SHAPES

MODELS = ("smollm2-135m", "tinyllama-1.1b", "llama-3.2-1b")
ROWS = (1, 4, 16, 64, 128, 512, 4096)
# Calls take turns over this many bytes of copies, so that no weight is still in the L2 cache.
COLD_BYTES = 128 << 20


def jobs(device: Device, rehearse: bool) -> list[Job]:
    shapes = {"toy qkv": (64, 64)} if rehearse else _projections()
    contenders = ["triton", "bf16 cuBLAS"]
    if not Registry(device).unavailable("linear", "scaled_mm", "fp8"):
        contenders += ["torch._scaled_mm", "scaled_mm"]
    return [
        Job("linear", name, partial(cases, device, name, shapes, (1,) if rehearse else ROWS))
        for name in contenders
    ]


def cases(
    device: Device, contender: str, shapes: dict[str, tuple[int, int]], row_counts: tuple[int, ...]
) -> Cases:
    backend = Registry(device).get("linear", "scaled_mm" if contender == "scaled_mm" else "triton")
    for name, (outputs, inputs) in shapes.items():
        format = "bf16" if contender == "bf16 cuBLAS" else "fp8"
        weight = WeightStore(device, ["rows"]).matrix(
            torch.randn(outputs, inputs) / inputs**0.5, format
        )
        codes = weight.copies["rows"].data
        count = 1 + COLD_BYTES // codes.nbytes if device.kind == "cuda" else 1
        copies = [
            replace(weight, copies={"rows": Packed(codes.clone(), None)}) for _ in range(count)
        ]
        for rows in row_counts:
            batch = Batch(device, rows, 1, 1, rows)
            batch.fill([Chunk([0] * rows, 0, [0] * -(-rows // 32), 0)])
            batch.upload()
            x, out = (
                torch.randn(rows, size, device=device.kind).bfloat16() for size in (inputs, outputs)
            )
            bind = partial(
                _bind, contender, backend, device, Linear(name, x, weight, out, batch.rows)
            )
            timer = Timer(device, bind(copies), capturable=True)
            yield (
                f"{name} rows={rows}",
                lambda timer=timer, rows=rows: {"rows": rows, "us": timer.microseconds()},
            )


def _bind(
    contender: str, backend: Backend, device: Device, op: Linear, weights: list[Weight]
) -> list[Callable]:
    matrices = [weight.copies["rows"].data.T for weight in weights]
    if contender == "bf16 cuBLAS":
        return [partial(torch.mm, op.x, matrix, out=op.out) for matrix in matrices]
    if contender == "torch._scaled_mm":
        fp8 = torch.float8_e4m3fnuz if device.arch == "gfx942" else torch.float8_e4m3fn
        x, scales = (
            op.x.to(fp8),
            (torch.ones(len(op.x), 1, device=device.kind), op.weight.scale[None, :]),
        )
        product = partial(torch._scaled_mm, out_dtype=torch.bfloat16, out=op.out)
        return [partial(product, x, matrix.view(fp8), *scales) for matrix in matrices]
    return [backend.bind(replace(op, weight=weight)) for weight in weights]


def _projections() -> dict[str, tuple[int, int]]:
    shapes = {}
    for model in MODELS:
        config = SHAPES[model]
        shapes |= {
            f"{model} qkv": ((config.heads + 2 * config.kv_heads) * config.head_dim, config.hidden),
            f"{model} output": (config.hidden, config.heads * config.head_dim),
            f"{model} gate_up": (2 * config.intermediate, config.hidden),
            f"{model} down": (config.hidden, config.intermediate),
        }
    return shapes
