"""Small models in shapes that `gluon` and `cublas` take."""

from dataclasses import replace

import torch

from benchmarks.gpu_check.random_lora import RandomLora
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.gpu.launch import Kernel
from llamita.model.capacity import Capacity
from llamita.model.config import Config, DeltaNetConfig
from llamita.model.convert.adapters import load_adapters
from llamita.model.convert.quantize import uncalibrated
from llamita.model.families import gemma3, lfm2, qwen3_5
from llamita.model.kv import block_bytes
from llamita.model.runner import Runner
from llamita.model.sources.random_weights import RandomWeights

LLAMA = Config(64, 64, 64, 2, 1, 1, 64, 1024, tied=True)
OTHER = replace(LLAMA, head_norms=True)
FAMILIES = {
    "llama": LLAMA,
    "qwen2": replace(LLAMA, layers=1, heads=2, qkv_bias=True),
    "qwen3": replace(OTHER, layers=1, head_dim=128),
    "gemma": replace(
        OTHER, architecture=gemma3.MODEL_TYPE.architecture, sliding_layers=(0,), window=20
    ),
    "lfm2": replace(
        OTHER, architecture=lfm2.MODEL_TYPE.architecture, recurrent_layers=(0,), conv_taps=3
    ),
    "qwen3.5": replace(
        OTHER,
        architecture=qwen3_5.MODEL_TYPE.architecture,
        rotary_dim=16,
        recurrent_layers=(0,),
        conv_taps=4,
        delta=DeltaNetConfig(1, 1, 32, 64),
    ),
}


def make_runner(
    device, config=LLAMA, format="fp8", backends=(), kv_format="bf16", blocks=16, ranks=(), **sizes
):
    """Its KV pool is full of NaN."""
    selection = Selection(device, format, *backends, kv_format=kv_format)
    model = uncalibrated(RandomWeights(config), selection)
    megabytes = blocks * block_bytes(config, kv_format) / 2**20
    capacity = Capacity(kv_megabytes=megabytes, **{"slots": 16} | sizes)
    loras = {f"rank{rank}": RandomLora(config, rank) for rank in ranks}
    adapters = load_adapters(loras, model, device, capacity.rows) if loras else None
    runner = Runner(model, selection, capacity, adapters)
    for cache in runner.kv.layers if kv_format == "bf16" else ():
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
    return runner


def reference_for(runner, **sizes):
    selection = Selection(
        runner.device, runner.selection.format, "sdpa", "reference", runner.kv.format
    )
    return Runner(runner.model, selection, replace(runner.capacity, **sizes), runner.adapters)


def calls_of(plan):
    return [call for launch in plan.program.launches for call in launch.calls]


def names_of(plan):
    """Of its kernels, and "library" for a call into cuBLAS."""
    return [
        call.function.__name__.removesuffix("_kernel") if isinstance(call, Kernel) else "library"
        for call in calls_of(plan)
    ]
