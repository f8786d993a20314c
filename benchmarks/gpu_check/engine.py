"""Llama-3.2-1B with random weights: several streams that sample with top-p, through each side's whole loop."""

import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.gpu_check.jobs import Cases, Entry, Job
from benchmarks.gpu_check.steps import TOY
from llamita.kernels.device import Device
from llamita.kernels.dispatch.selection import Selection
from llamita.model.capacity import Capacity
from llamita.model.config import Config
from llamita.model.convert.quantize import uncalibrated
from llamita.model.runner import Runner
from llamita.model.sources.random_weights import SHAPES, RandomWeights
from llamita.server.core.params import SamplingParams
from llamita.server.engine import Engine

MODEL, STREAMS, TOP_P = "llama-3.2-1b", (1, 8, 64), 0.9
OURS, THEIRS = "llamita fp8", "transformers bf16"


def jobs(device: Device, rehearse: bool) -> list[Job]:
    model, counts = ((TOY, 2), (2,)) if rehearse else ((SHAPES[MODEL], 128), STREAMS)
    work = [Job("engine", THEIRS, partial(theirs, device, *model, streams)) for streams in counts]
    return [Job("engine", OURS, partial(ours, device, *model, counts)), *work]


def ours(device: Device, config: Config, tokens: int, counts: tuple[int, ...]) -> Cases:
    selection = Selection(device, "fp8")
    model = uncalibrated(RandomWeights(config), selection)
    runner = Runner(model, selection, Capacity(context=2 * tokens, kv_megabytes=640))
    engine = Engine(runner, prefix_cache=False)
    for streams in counts:
        yield f"streams={streams}", warmed(partial(_generate, engine, streams, tokens))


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


def theirs(device: Device, config: Config, tokens: int, streams: int) -> Cases:
    """With a static cache, `generate` runs its decode step through torch.compile with CUDA graphs."""
    from torch._dynamo.utils import counters

    model, length = random_model(device, config), min(tokens, Capacity.rows // streams)
    prompt = torch.ones(streams, length, dtype=torch.long, device=device.kind)
    options = {"do_sample": True, "top_k": 0, "top_p": TOP_P, "cache_implementation": "static"}

    def generate() -> list[float]:
        stamps = Stamps()
        model.generate(prompt, max_new_tokens=tokens, streamer=stamps, **options)
        return stamps[2 * streams - 1 :]  # from the last stream's first token

    measure = warmed(generate)
    if device.kind == "cuda" and not counters["stats"]["unique_graphs"]:
        raise RuntimeError(
            "transformers did not compile the model, so the comparison would be unfair to it"
        )
    yield f"streams={streams}", measure


def random_model(device: Device, config: Config) -> torch.nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    shape = LlamaConfig(
        vocab_size=config.vocab,
        hidden_size=config.hidden,
        intermediate_size=config.intermediate,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        tie_word_embeddings=config.tied,
        eos_token_id=None,
    )
    with torch.device(device.kind):
        return AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).eval()


class Stamps(list[float]):
    """A streamer that notes when each token reaches the host."""

    def put(self, tokens: torch.Tensor) -> None:
        self.extend([time.perf_counter()] * len(tokens))

    def end(self) -> None:
        pass


def warmed(generate: Callable[[], list[float]]) -> Callable[[], Entry]:
    """`generate` returns the time at which each token came."""

    def measure() -> Entry:
        rate = max(
            (len(stamps) - 1) / (stamps[-1] - stamps[0]) for stamps in (generate(), generate())
        )
        return {"tokens_per_second": rate}

    generate()
    generate()  # torch.compile records its graphs only now
    return measure
