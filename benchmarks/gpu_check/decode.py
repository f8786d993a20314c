"""Whole models with random weights: greedy decode of one stream, waiting for each token on the host."""

import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.gpu_check.jobs import Cases, Entry, Job
from benchmarks.gpu_check.linear import MODELS
from benchmarks.gpu_check.timing import Timer
from llamita.kernels.device import Device
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.memory.batch import Chunk
from llamita.kernels.memory.paged import BLOCK
from llamita.model.capacity import Capacity
from llamita.model.config import Config
from llamita.model.convert.quantize import uncalibrated
from llamita.model.runner import Runner
from llamita.model.sampling import Draw
from llamita.model.sources.random_weights import SHAPES, RandomWeights

TOY = Config(64, 64, 64, 1, 2, 1, 32, 1024, tied=True)
OURS, THEIRS = "llamita fp8", "transformers bf16"


def jobs(device: Device, rehearse: bool) -> list[Job]:
    models, tokens = (
        ({"toy": TOY}, 2) if rehearse else ({name: SHAPES[name] for name in MODELS}, 128)
    )
    work = [
        Job("bandwidth", "torch.sum", partial(bandwidth, device, 1 << (20 if rehearse else 30)))
    ]
    for contender, cases in ((OURS, ours), (THEIRS, theirs)):
        work += [
            Job("decode", contender, partial(cases, device, *model, tokens))
            for model in models.items()
        ]
    largest = [*models.items()][-1]
    return [
        *work,
        Job("decode", "int4, int8 KV", partial(ours, device, *largest, tokens, "int4", "int8")),
    ]


def bandwidth(device: Device, nbytes: int) -> Cases:
    timer = Timer(device, [device.reserve(nbytes).view(torch.float32).sum], capturable=True)
    yield "read", lambda: {"bytes_per_second": nbytes / timer.microseconds() * 1e6}


def ours(
    device: Device,
    name: str,
    config: Config,
    tokens: int,
    format: str = "fp8",
    kv_format: str = "bf16",
) -> Cases:
    selection = Selection(device, format, "triton", "triton", kv_format)
    runner = Runner(
        uncalibrated(RandomWeights(config), selection), selection, Capacity(kv_megabytes=16)
    )
    blocks = list(range(-(-2 * tokens // BLOCK)))

    def generate() -> list[float]:
        stamps, new, start = [], [1] * tokens, 0
        for _ in range(tokens):
            new, start = (
                runner.step([Chunk(new, start, blocks, 1)], [Draw()]).tokens,
                start + len(new),
            )
            stamps.append(time.perf_counter())
        return stamps

    parameters = runner.parameters
    yield (
        name,
        warmed(
            generate,
            bytes_per_token=parameters.nbytes - (0 if config.tied else parameters.embedding.nbytes),
        ),
    )


def theirs(device: Device, name: str, config: Config, tokens: int) -> Cases:
    yield name, compiled(device, config, (1, tokens), tokens, do_sample=False)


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


def compiled(
    device: Device, config: Config, prompts: tuple[int, int], tokens: int, **sampling: float
) -> Callable[[], Entry]:
    """With a static cache, `generate` runs its decode step through torch.compile with CUDA graphs."""
    from torch._dynamo.utils import counters

    model, prompt = (
        random_model(device, config),
        torch.ones(prompts, dtype=torch.long, device=device.kind),
    )

    def generate() -> list[float]:
        stamps = Stamps()
        model.generate(
            prompt,
            max_new_tokens=tokens,
            cache_implementation="static",
            streamer=stamps,
            **sampling,
        )
        return stamps[2 * len(prompt) - 1 :]  # from the last stream's first token

    nbytes = sum(each.nbytes for each in model.parameters())
    measure = warmed(
        generate,
        bytes_per_token=nbytes - (0 if config.tied else model.get_input_embeddings().weight.nbytes),
    )
    if device.kind == "cuda" and not counters["stats"]["unique_graphs"]:
        raise RuntimeError(
            "transformers did not compile the model, so the comparison would be unfair to it"
        )
    return measure


class Stamps(list[float]):
    """A streamer that notes when each token reaches the host."""

    def put(self, tokens: torch.Tensor) -> None:
        self.extend([time.perf_counter()] * len(tokens))

    def end(self) -> None:
        pass


def warmed(generate: Callable[[], list[float]], **facts: object) -> Callable[[], Entry]:
    """`generate` returns the time at which each token came."""

    def measure() -> Entry:
        rate = max(
            (len(stamps) - 1) / (stamps[-1] - stamps[0]) for stamps in (generate(), generate())
        )
        return {"tokens_per_second": rate, **facts}

    generate()
    generate()  # torch.compile records its graphs only now
    return measure
