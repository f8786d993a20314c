"""A forward pass with its head on the default backends, in `fp8` on random weights, as a graph replay."""

from functools import partial

from benchmarks.gpu_check.jobs import Cases, Entry, Job
from benchmarks.gpu_check.random_lora import RandomLora
from benchmarks.gpu_check.timing import microseconds
from llamita.kernels.batch import MAX_SHORT_QUERY, Segment
from llamita.kernels.device import Device
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.layouts.paged import blocks_for
from llamita.model.capacity import Capacity
from llamita.model.config import Config
from llamita.model.convert.adapters import load_adapters
from llamita.model.convert.quantize import uncalibrated
from llamita.model.kv import block_bytes
from llamita.model.runner import Runner
from llamita.model.sources.random_weights import SHAPES, RandomWeights

TOY = Config(64, 64, 64, 1, 2, 1, 32, 1024, tied=True)
MODELS = ("smollm2-135m", "qwen2.5-0.5b", "qwen3-0.6b", "llama-3.2-1b")
ADAPTED = "1 stream with an adapter"
# Sequences, new tokens in each, and their context after the step.
STEPS = {
    "1 stream after 250 tokens": (1, 1, 250),
    "After 2,000": (1, 1, 2000),
    "After 8,000": (1, 1, 8000),
    "1 stream with 3 drafts": (1, 4, 250),
    ADAPTED: (1, 1, 250),
    **{f"{count} streams": (count, 1, 250) for count in (8, 16, 32, 64, 256)},
    **{f"A prompt of {length:,}": (1, length, length) for length in (128, 512, 4096)},
}
# Microseconds for each of MODELS on an H100, when these kernels ran with nothing around them.
BARE_KERNELS = {
    "1 stream after 250 tokens": (286, 371, 456, 540),
    "After 2,000": (338, 407, 564, 584),
    "After 8,000": (416, 475, 851, 664),
    "1 stream with 3 drafts": (302, 384, 513, 568),
    "8 streams": (326, 412, 592, 605),
    "16 streams": (395, 475, 723, 713),
    "32 streams": (503, 645, 1074, 1203),
    "64 streams": (583, 1054, 1818, 1535),
    "256 streams": (1490, 1588, 4149, 2436),
    "A prompt of 128": (831, 1005, 1192, 1327),
    "A prompt of 512": (1131, 1527, 1787, 2217),
    "A prompt of 4,096": (5302, 8213, 12946, 14852),
}


def jobs(device: Device, rehearse: bool) -> list[Job]:
    models = {"toy": TOY} if rehearse else {name: SHAPES[name] for name in MODELS}
    steps = {"2 streams": (2, 1, 9), ADAPTED: (1, 1, 9)} if rehearse else STEPS
    return [
        Job("steps", name, partial(cases, device, each, steps)) for name, each in models.items()
    ]


def cases(device: Device, config: Config, steps: dict[str, tuple[int, int, int]]) -> Cases:
    selection = Selection(device, "fp8")
    model = uncalibrated(RandomWeights(config), selection)
    blocks = max(count * blocks_for(context) for count, _, context in steps.values())
    megabytes = blocks * block_bytes(config, "bf16") / 2**20
    capacity = Capacity(4096, 256, 256, min(8192, config.max_context), megabytes)
    adapters = load_adapters({"rank 16": RandomLora(config, 16)}, model, device, capacity.rows)
    runner = Runner(model, selection, capacity, adapters)
    for cache in runner.kv.layers:
        cache.keys.normal_()
        cache.values.normal_()

    def measure(segments: list[Segment]) -> Entry:
        return {"us": microseconds(device, runner.prepare(segments).forward.program.run)}

    for name, (count, new, context) in steps.items():
        span, logits = blocks_for(context), new if new <= MAX_SHORT_QUERY else 1
        segments = [
            Segment(
                [1] * new, context - new, range(at * span, (at + 1) * span), logits, name == ADAPTED
            )
            for at in range(count)
        ]
        runner.prepare(segments).forward.program.run()
        yield name, partial(measure, segments)
