"""A Llama with random weights and odd sizes, small enough to build for each case."""

from dataclasses import replace

import torch

from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.packing.rough_head import make_rough_head
from llamita.kernels.packing.weight_store import WeightStore
from llamita.model.capacity import Capacity
from llamita.model.config import Config, DeltaNetConfig
from llamita.model.convert.quantize import uncalibrated
from llamita.model.families import gemma3, lfm2, qwen3_5
from llamita.model.kv import block_bytes
from llamita.model.runner import Runner
from llamita.model.sources.random_weights import RandomWeights

SMALL = Config(
    vocab=75,
    hidden=72,
    intermediate=300,
    layers=2,
    heads=6,
    kv_heads=2,
    head_dim=24,
    max_context=1024,
)
OTHER = replace(SMALL, layers=3, intermediate=100, head_norms=True)
FAMILIES = {
    "gemma": replace(
        OTHER,
        architecture=gemma3.MODEL_TYPE.architecture,
        kv_heads=1,
        sliding_layers=(0, 2),
        window=150,
        sliding_rope_theta=100.0,
    ),
    "lfm2": replace(
        OTHER, architecture=lfm2.MODEL_TYPE.architecture, recurrent_layers=(0, 2), conv_taps=3
    ),
    "qwen": replace(
        OTHER,
        architecture=qwen3_5.MODEL_TYPE.architecture,
        rotary_dim=8,
        recurrent_layers=(0, 1),
        conv_taps=4,
        delta=DeltaNetConfig(2, 4, 24, 40),
    ),
}


def small_runner(
    format="fp8",
    isa="auto",
    threads=2,
    attention="auto",
    linear="auto",
    blocks=256,
    kv_format="bf16",
    two_stages=False,
    config=SMALL,
    **capacity,
):
    selection = Selection(probe("cpu", threads, isa), format, attention, linear, kv_format)
    capacity = Capacity(kv_megabytes=blocks * block_bytes(config, kv_format) / 2**20, **capacity)
    model = uncalibrated(RandomWeights(config), selection)
    if two_stages:
        rough = make_rough_head(
            model.weights["head"], torch.zeros(1, SMALL.hidden), WeightStore(selection.device)
        )
        rough.terms[:, 2] = (
            0  # so half of the bounds are too low, and a path that left one out would show
        )
        model = replace(model, rough_head=rough)
    return Runner(model, selection, capacity)


def guessing_at_random(engine, chance):
    """The lengths of the draft model's guesses follow the clock, which a test must not."""

    def choose(rates, rows):
        counts = {
            stream: min(chance.choice([0, 1, 3, 8]), limit) for stream, (_, limit) in rates.items()
        }
        return (
            {stream: count for stream, count in counts.items() if count > 0}
            if chance.random() < 0.7
            else {}
        )

    engine.speculator._guessers[-1].lengths.choose = choose
    return engine
