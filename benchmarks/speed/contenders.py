"""Who races on a model, and how each side is timed: llamita over HTTP, and the peers in process."""

import json
import time
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.client import Driver, Peer, converted, venv_of
from benchmarks.servers import SAMPLING, Server
from benchmarks.speed.random_checkpoints import FAMILIES, save_checkpoint
from llamita.model.convert.loader import ModelLoader
from llamita.model.sources.hub import locate
from llamita.server.loading.engines import chosen_format
from llamita.server.settings import Settings

SHORT_NAMES = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
FORMATS = ("int8", "fp8", "int5", "int4")
PEERS = (
    Peer("llama.cpp", "Q8_0"),
    Peer("llama.cpp", "Q4_K_M"),
    Peer("llama.cpp", "Q4_0"),
    Peer("OpenVINO", "int8"),
    Peer("OpenVINO", "int4"),
    Peer("ONNX Runtime", "int4"),
)


class Contenders(NamedTuple):
    name: str
    model: str  # as the server takes it
    original: str | None  # what quality is measured against; random weights have nothing
    formats: list[str]
    files: dict[Peer, Path]


class Rates(NamedTuple):
    prefill: float  # tokens a second
    decode: float


def contenders(options: Namespace, given: str) -> Contenders:
    """A GGUF file races llama.cpp on that file, and a shape races its Q8_0."""
    if given.endswith(".gguf"):
        format = chosen_format(Settings(given), ModelLoader(given, None), False)
        files = {Peer("llama.cpp", "on the file"): Path(given)}
        formats = options.formats or [format]
        return Contenders(Path(given).stem, given, options.original, formats, files)
    if given in FAMILIES:
        if not (folder := venv_of(options, "llama.cpp") / given).exists():
            save_checkpoint(given, part := Path(f"{folder}.part"))
            part.rename(folder)
        files = {PEERS[0]: converted(options, given, folder, PEERS[0])}
        return Contenders(given, str(folder), None, options.formats or ["int8"], files)
    model = SHORT_NAMES.get(given, given)
    name = Path(model).name.removesuffix("-Instruct")
    peers = [peer for peer in PEERS if any(part in str(peer) for part in options.against)]
    files = {peer: converted(options, name, locate(model), peer) for peer in peers}
    return Contenders(name, model, model, options.formats or list(FORMATS), files)


def time_server(server: Server, is_random: bool, prompt: list[int], steps: int) -> Rates:
    """Prefill runs to the first chunk, and decode from there to the last.

    Random weights are greedy, since their logits are flat. Most of their tokens have no text and so no chunk, and the
    server's own clock is read.
    """
    body = SAMPLING | {"prompt": prompt, "max_tokens": steps, "ignore_eos": True, "stream": True}
    body |= {"temperature": 0} if is_random else {"seed": prompt[0]}
    start = time.perf_counter()
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.raise_for_status().iter_lines()
        chunks = [(time.perf_counter(), line) for line in lines if line.startswith("data: {")]
    (first, _), (last, summary) = chunks[0], chunks[-1]
    if is_random:
        timings = json.loads(summary.removeprefix("data: "))["timings"]
        first = last - timings["predicted_ms"] / 1000
    return Rates(len(prompt) / (first - start), (steps - 1) / (last - first))


def time_peer(ask: Driver, file: Path, prompt: list[int], steps: int) -> Rates:
    return Rates(*ask("rates", file, prompt, steps))
