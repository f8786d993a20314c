"""Decode against what the machine can read and multiply, and 16 streams against llama.cpp's, in the same rounds.

On a shared machine the ceilings move within a second, so each is averaged over one.
"""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from statistics import harmonic_mean

from benchmarks.peers.client import llama_cpp, peer_files
from benchmarks.rounds import Row, alternate, row
from benchmarks.servers import OUTPUT_TOKENS, llamita, prompt, stream, together
from llamita.kernels.cpu.backend import Native
from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.layouts.paged import BLOCK
from llamita.model.config import Config
from llamita.model.convert.cache import cache_root
from llamita.model.convert.loader import ModelLoader
from llamita.model.kv import block_bytes
from llamita.model.packed import PackedModel
from llamita.server.settings import DEFAULT_WEIGHTS, Settings


def sixteen_streams(options: Namespace) -> Iterator[Row]:
    loader = ModelLoader(Settings.model, cache_root(None))
    config, multiply = loader.config, Native(probe("cpu", options.threads)).pool.peak_flops
    token_flops = 2 * _weights(config) + 4 * config.layers * config.heads * config.head_dim * (
        128 + OUTPUT_TOKENS / 2
    )

    def prompts(number: int) -> list[str]:
        return [prompt(128, 16 * number + each) for each in range(16)]

    file, encode = peer_files(options, loader, "135M")["Q8_0"], loader.text.tokenizer.encode
    with llamita(options.threads, weights="int8") as server, llama_cpp(options) as peer:
        theirs, ours, ceilings = alternate(
            options.rounds,
            lambda number: peer(
                "batch_rate", file, list(map(encode, prompts(number))), OUTPUT_TOKENS
            ),
            lambda number: together(server, prompts(number)),
            lambda _: harmonic_mean(bursts(multiply)) / token_flops,
        )
    yield row("Decode of 16 streams after 128, in int8", "llama_decode in Q8_0", ours, theirs)
    yield row("Decode of 16 streams after 128, in int8", "compute, sustained", ours, ceilings)


def one_stream(options: Namespace) -> Iterator[Row]:
    model = ModelLoader(Settings.model, cache_root(None)).load(
        Selection(probe("cpu"), DEFAULT_WEIGHTS)
    )
    nbytes, read = token_bytes(model, 512, OUTPUT_TOKENS), read_burst(options)
    with llamita(options.threads) as server:
        ours, ceilings = alternate(
            options.rounds,
            lambda number: stream(server, 512, number, ignore_eos=True).decode,
            lambda _: harmonic_mean(bursts(read)) / nbytes,
        )
    yield row("Decode after 512", "read bandwidth, sustained", ours, ceilings)


def read_burst(options: Namespace) -> Callable[[], float]:
    device = probe("cpu", options.threads)
    return partial(Native(device).pool.read_bandwidth, device.reserve(512 << 20).fill_(1))


def token_bytes(model: PackedModel, prompt_tokens: int, steps: int) -> float:
    """The least that a decode step reads, on average, of a model with a tied head. It leaves out settled tiles."""
    unread = model.weights["head"].nbytes if model.rough_head else 0
    kv = block_bytes(model.config, model.kv_format) / BLOCK * (prompt_tokens + steps / 2)
    return model.nbytes - unread + kv


def bursts(burst: Callable[[], float]) -> list[float]:
    rates, end = [], time.perf_counter() + 1
    while time.perf_counter() < end:
        rates.append(burst())
    return rates


def _weights(config: Config) -> int:
    """Those that every token is multiplied by."""
    layer = 2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.intermediate
    return config.hidden * (config.layers * layer + config.vocab)
