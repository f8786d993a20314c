"""Decode against what the machine can read and multiply, measured in the same rounds.

On a shared machine both move within a second, so each is averaged over one.
"""

import json
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from statistics import harmonic_mean

from rounds import Row, alternate, row
from servers import OUTPUT_TOKENS, SAMPLING, llamita, prompt

from llamita.kernels.cpu.backend import Native
from llamita.kernels.device import probe
from llamita.kernels.memory.paged import BLOCK
from llamita.model.config import Config
from llamita.model.kv import block_bytes
from llamita.model.sources.checkpoint import Checkpoint
from llamita.model.sources.hub import locate
from llamita.server.settings import Settings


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
        multiply = Native(device).pool.peak_flops
        ours, ceilings = alternate(options.rounds, decode, lambda _: harmonic_mean(bursts(multiply)) / token_flops)
    yield row("Decode of 16 streams after 128", "compute, sustained", ours, ceilings)


def read_burst(options: Namespace) -> Callable[[], float]:
    device = probe("cpu", options.threads)
    return partial(Native(device).pool.read_bandwidth, device.reserve(512 << 20).fill_(1))


def token_bytes(config: Config, weight_bytes: int, prompt_tokens: int, steps: int) -> float:
    """What a decode step reads, on average, of a model with a tied head."""
    return weight_bytes + block_bytes(config, "bf16") / BLOCK * (prompt_tokens + steps / 2)


def bursts(burst: Callable[[], float]) -> list[float]:
    rates, end = [], time.perf_counter() + 1
    while time.perf_counter() < end:
        rates.append(burst())
    return rates


def _weights(config: Config) -> int:
    """Those that every token is multiplied by."""
    layer = 2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.intermediate
    return config.hidden * (config.layers * layer + config.vocab)
