"""Llama-3.2-1B with random weights: several streams that sample with top-p, through each side's whole loop."""

import time
from dataclasses import replace
from functools import partial

from benchmarks.gpu_check.decode import OURS, THEIRS, TOY, compiled, warmed
from benchmarks.gpu_check.jobs import Cases, Job
from llamita.kernels.device import Device
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.gpu.launch import capability
from llamita.model.capacity import Capacity
from llamita.model.config import Config
from llamita.model.convert.quantize import uncalibrated
from llamita.model.runner import Runner
from llamita.model.sources.random_weights import SHAPES, RandomWeights
from llamita.server.engine.engine import Engine
from llamita.server.engine.params import SamplingParams

MODEL, STREAMS, TOP_P = "llama-3.2-1b", (1, 8, 64), 0.9
DEPENDENT = "with dependent launch"


def jobs(device: Device, rehearse: bool) -> list[Job]:
    model, counts = (("toy", TOY, 2), (2,)) if rehearse else ((MODEL, SHAPES[MODEL], 128), STREAMS)
    work = [Job("engine", THEIRS, partial(theirs, device, *model, streams)) for streams in counts]
    return [Job("engine", OURS, partial(ours, device, *model, counts)), *work]


def ours(device: Device, name: str, config: Config, tokens: int, counts: tuple[int, ...]) -> Cases:
    variants = {OURS: Selection(device, "fp8"), "with RoPE apart": Selection(device, "fp8")}
    variants["with RoPE apart"].registry.get("linear", "triton").bind_both = lambda *_: None
    if capability(device) >= 90:  # last, since a fault would spoil what comes after it
        variants[DEPENDENT] = Selection(replace(device, dependent_launch=True), "fp8")
    if not variants[OURS].unavailable("linear", "cublas"):
        variants = {"on cublas and sdpa": Selection(device, "fp8", "sdpa", "cublas")} | variants
    model = uncalibrated(RandomWeights(config), variants[OURS])
    for contender, selection in variants.items():
        engine = Engine(
            Runner(model, selection, Capacity(context=2 * tokens, kv_megabytes=640)),
            prefix_cache=False,
        )
        for streams in counts[:1] if "cublas" in contender else counts:
            yield (
                f"{name} streams={streams}",
                warmed(partial(_generate, engine, streams, tokens), contender=contender),
            )


def _generate(engine: Engine, streams: int, tokens: int) -> list[float]:
    """A stamp for each token, from when every stream has begun until the first one ends."""
    params = SamplingParams(tokens, top_p=TOP_P)
    sequences = [
        engine.create([1] * min(tokens, Capacity.rows // streams), params) for _ in range(streams)
    ]
    for sequence in sequences:
        engine.add(sequence)
    stamps, before = [], 0
    while engine.busy:
        whole = not any(sequence.finish_reason for sequence in sequences)
        engine.step()
        count = sum(len(sequence.outputs) for sequence in sequences)
        if whole and all(sequence.outputs for sequence in sequences):
            stamps += [time.perf_counter()] * (count - before if stamps else 1)
        before = count
    if error := next((sequence.error for sequence in sequences if sequence.error), None):
        raise error
    return stamps


def theirs(device: Device, name: str, config: Config, tokens: int, streams: int) -> Cases:
    prompt = streams, min(tokens, Capacity.rows // streams)
    yield (
        f"{name} streams={streams}",
        compiled(device, config, prompt, tokens, do_sample=True, top_k=0, top_p=TOP_P),
    )
