"""Speed against quality: each of our formats over HTTP, and llama.cpp's forward pass in each of its own."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import harmonic_mean, median

import numpy as np
import torch

from benchmarks.llama_cpp_peer.client import llama_cpp, peer_files
from benchmarks.rounds import Row, alternate, row
from benchmarks.servers import Timed, llamita, prompt, stream
from benchmarks.speed.against_ceilings import bursts, read_burst, token_bytes
from benchmarks.speed.curve_plot import Point, draw
from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.model.convert.cache import cache_root
from llamita.model.convert.origin import Origin
from llamita.model.runner import Runner
from llamita.server.tools import quality
from llamita.server.tools.models import capacity_for
from llamita.server.tools.output import markdown, name_device
from llamita.server.tools.text_file import read_text

PEER_OF = {"int8": "Q8_0", "fp8": "Q8_0", "fp6": "Q4_K_M", "int5": "Q4_K_M", "int4": "Q4_0"}
DECODE_STEPS = {"135M": 128, "1.7B": 32}
PROMPT, WINDOWS = 512, 4


def curve(options: Namespace) -> Iterator[Row]:
    if not options.text:
        sys.exit("curve needs --text")
    points: dict[str, list[Point]] = {}
    for size in options.sizes:
        origin = Origin(f"HuggingFaceTB/SmolLM2-{size}-Instruct", cache_root(None))
        files = peer_files(options, origin, size)
        divergence, nbytes = _score(options, origin, files)
        rates, bandwidth = _time(options, origin, files, DECODE_STEPS[size])
        for phase, work in (("prefill", "Prefill of"), ("decode", "Decode after")):
            for ours, theirs in PEER_OF.items():
                sides = ([getattr(run, phase) for run in rates[name]] for name in (ours, theirs))
                yield row(f"{work} {PROMPT}, {size} in {ours}", f"llama.cpp in {theirs}", *sides)
        for ours in PEER_OF:
            ceiling = (
                rate / token_bytes(origin.config, nbytes[ours], PROMPT, DECODE_STEPS[size])
                for rate in bandwidth
            )
            decode = (run.decode for run in rates[ours])
            yield row(
                f"Decode after {PROMPT}, {size} in {ours}",
                "read bandwidth, sustained",
                decode,
                ceiling,
            )
        points[f"SmolLM2-{size}"] = [
            Point(name, name in PEER_OF, divergence[name], *map(median, zip(*runs, strict=True)))
            for name, runs in rates.items()
        ]
        cells = [
            (name, f"{nbytes[name] / 1e6:,.0f}", f"{divergence[name]:.4f}") for name in divergence
        ]
        print(markdown((size, "MB", "mean KL"), cells), file=sys.stderr)
    if options.plot:
        draw(options.plot, name_device(probe("cpu", options.threads)), points)


def _score(
    options: Namespace, origin: Origin, files: dict[str, Path]
) -> tuple[dict[str, float], dict[str, int]]:
    """Mean KL and bytes. Float32's and the peer's logits are slow to get, so they are kept beside the peer too."""
    device = probe("cpu", options.threads)
    windows = quality.cut_windows(
        origin.text.tokenizer, read_text(options.text, 1 << 17), WINDOWS, PROMPT
    )
    targets = torch.tensor([token for window in windows for token in window[1:]])
    capacity = capacity_for(origin.config, PROMPT, quality.STEP_ROWS, quality.STEP_ROWS)
    stamp = f"{origin.path.name[:8]}-{hash(tuple(targets.tolist())):x}"
    nbytes = {format: file.stat().st_size for format, file in files.items()}

    def ours(name: str, selection: Selection) -> torch.Tensor:
        model = origin.load(selection, keep=name in PEER_OF)
        nbytes[name] = model.nbytes
        return torch.cat(list(quality.logprobs(Runner(model, selection, capacity), windows)))

    if not (exact := options.peer / f"{stamp}-f32.npy").exists():
        np.save(exact, ours("f32", Selection(device, "f32", "sdpa", "reference")).numpy())
    expected = torch.from_numpy(np.load(exact))

    def mean_kl(logprobs: torch.Tensor) -> float:
        return quality.compare([expected], iter([logprobs]), targets)["mean_kl"]

    divergence = {format: mean_kl(ours(format, Selection(device, format))) for format in PEER_OF}
    divergence["int8, int8 KV"] = mean_kl(
        ours("int8, int8 KV", Selection(device, "int8", kv_format="int8"))
    )
    for format, file in files.items():
        if not (logits := options.peer / f"{stamp}-{format}.npy").exists():
            with llama_cpp(options) as peer:
                peer("save_logits", file, windows, logits)
        divergence[format] = mean_kl(torch.from_numpy(np.load(logits)).log_softmax(dim=1))
    return divergence, nbytes


def _time(
    options: Namespace, origin: Origin, files: dict[str, Path], steps: int
) -> tuple[dict[str, list[Timed]], list[float]]:
    """Each format's rates, and the bytes a second that the machine reads, by round."""

    def request(server: object, number: int) -> Timed:
        return stream(server, PROMPT, number, steps, ignore_eos=True)

    read = read_burst(options)
    sides: dict[str, Callable[[int], Timed]] = {}
    with ExitStack() as running:
        for peer, file in files.items():  # each of ours runs next to its peer
            for format in (format for format, its_peer in PEER_OF.items() if its_peer == peer):
                server = running.enter_context(
                    llamita(options.threads, model=origin.name, weights=format)
                )
                sides[format] = partial(request, server)
            sides[peer] = running.enter_context(_timed_peer(options, origin, file, steps))
        *rates, bandwidth = alternate(
            options.rounds, *sides.values(), lambda _: harmonic_mean(bursts(read))
        )
    return dict(zip(sides, rates, strict=True)), bandwidth


@contextmanager
def _timed_peer(
    options: Namespace, origin: Origin, file: Path, steps: int
) -> Iterator[Callable[[int], Timed]]:
    with llama_cpp(options) as peer:

        def request(number: int) -> Timed:
            # Round 0 only warms up.
            tokens = origin.text.tokenizer.encode(prompt(PROMPT if number else 64, number))
            return Timed(*peer("rates", file, tokens, steps))

        yield request
