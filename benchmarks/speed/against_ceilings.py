"""Decode against what the machine can read and multiply, measured in the same rounds.

On a shared machine both move within a second, so each is given as sustained, and as its best burst of milliseconds.
"""

import json
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from statistics import harmonic_mean

from rounds import Row, alternate, row
from servers import OUTPUT_TOKENS, SAMPLING, llamita, prompt, stream

from llamita.kernels.cpu.backend import Native
from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.model.config import Config
from llamita.model.convert.quantize import uncalibrated
from llamita.model.runner import Capacity, Runner
from llamita.model.sources.checkpoint import Checkpoint
from llamita.model.sources.hub import locate
from llamita.model.sources.random_weights import SHAPES, RandomWeights
from llamita.server.engine import Engine, SamplingParams
from llamita.server.engine.report import report
from llamita.server.settings import Settings


def one_stream(options: Namespace) -> Iterator[Row]:
    for name in ("SmolLM2-135M", "SmolLM2-360M"):
        model = f"HuggingFaceTB/{name}-Instruct"
        with llamita(options.threads, model=model) as server:
            config = Checkpoint(locate(model)).config
            yield from _bandwidth(
                options, name, config, lambda number: stream(server, 512, number, ignore_eos=True).decode
            )

    config = SHAPES["tinyllama-1.1b"]
    selection = Selection(probe("cpu", options.threads), "fp8")
    engine = Engine(Runner(uncalibrated(RandomWeights(config), selection), selection, Capacity()))
    engine.scheduler.speculate = False

    def in_process(number: int) -> float:
        sequence = engine.generate(list(range(512)), SamplingParams(seed=number, **SAMPLING))
        return report([sequence], engine.runner)["timings"]["predicted_per_second"]

    yield from _bandwidth(options, "TinyLlama-1.1B's shape, in process", config, in_process)


def sixteen_streams(options: Namespace) -> Iterator[Row]:
    config, device = Checkpoint(locate(Settings.model)).config, probe("cpu", options.threads)
    token_flops = 2 * _weights(config) + 4 * config.layers * config.heads * config.head_dim * (128 + OUTPUT_TOKENS / 2)

    def decode(number: int) -> float:
        """From the last stream's first token to the first stream's last, when all sixteen are decoding."""
        prompts = [prompt(128, 16 * number + each) for each in range(16)]
        body = {"prompt": prompts, "stream": True, "ignore_eos": True, **SAMPLING}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            lines = [(time.perf_counter(), line) for line in response.iter_lines() if line.startswith("data: {")]
        times: list[list[float]] = [[] for _ in prompts]
        for arrived, line in lines:
            for choice in json.loads(line.removeprefix("data: "))["choices"]:
                if not choice["finish_reason"]:
                    times[choice["index"]].append(arrived)
        start, stop = max(each[0] for each in times), min(each[-1] for each in times)
        return sum(start < arrived <= stop for each in times for arrived in each) / (stop - start)

    with llamita(options.threads) as server:
        burn = Native(device).pool.peak_flops
        yield from _against(options, "Decode of 16 streams after 128", decode, "compute", burn, token_flops)


def _bandwidth(options: Namespace, name: str, config: Config, decode: Callable[[int], float]) -> Iterator[Row]:
    device = probe("cpu", options.threads)
    read = partial(Native(device).pool.read_bandwidth, device.reserve(512 << 20).fill_(1))
    token_bytes = _weights(config) + 4 * config.layers * config.kv_heads * config.head_dim * (512 + OUTPUT_TOKENS / 2)
    return _against(options, f"Decode after 512, {name}", decode, "read bandwidth", read, token_bytes)


def _against(
    options: Namespace, work: str, decode: Callable[[int], float], name: str, burst: Callable[[], float], cost: float
) -> Iterator[Row]:
    def bursts(_: int) -> list[float]:
        rates, end = [], time.perf_counter() + 1
        while time.perf_counter() < end:
            rates.append(burst() / cost)
        return rates

    ours, ceilings = alternate(options.rounds, decode, bursts)
    yield row(work, f"{name}, sustained", ours, map(harmonic_mean, ceilings))
    yield row(work, f"{name}, best burst", ours, map(max, ceilings))


def _weights(config: Config) -> int:
    """Those that every token is multiplied by."""
    layer = 2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.intermediate
    return config.hidden * (config.layers * layer + config.vocab)
