"""Speed against quality: each of our formats over HTTP, and the peers in process, in their own."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from pathlib import Path
from statistics import harmonic_mean, median
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.peers.client import QUANTS, converted, running
from benchmarks.rounds import Row, alternate, row
from benchmarks.servers import Server, Timed, llamita, prompt, stream
from benchmarks.speed.against_ceilings import bursts, read_burst, token_bytes
from benchmarks.speed.curve_plot import Point, draw
from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.model.convert.cache import cache_root
from llamita.model.convert.loader import ModelLoader
from llamita.model.runner import Runner
from llamita.server.commands import quality
from llamita.server.commands.models import capacity_for
from llamita.server.commands.output import markdown, name_device
from llamita.server.commands.text_file import read_text


class Peer(NamedTuple):
    runtime: str
    format: str

    def __str__(self) -> str:
        return f"{self.runtime} {self.format}"


FORMATS = ("int8", "fp8", "int5", "int4")
PEERS = (
    *(Peer("llama.cpp", quant) for quant in QUANTS),
    Peer("OpenVINO", "int8"),
    Peer("OpenVINO", "int4"),
    Peer("ONNX Runtime", "int4"),
)
DECODE_STEPS = {"135M": 128, "1.7B": 32}
PROMPT, WINDOWS = 512, 4

Side = str | Peer  # one of our formats, or a peer


def curve(options: Namespace) -> Iterator[Row]:
    """Our 8-bit formats race the fastest 8-bit peer, and the narrower ones the fastest of all."""
    if not options.text:
        sys.exit("curve needs --text")
    points: dict[str, list[Point]] = {}
    for size in options.sizes:
        loader = ModelLoader(f"HuggingFaceTB/SmolLM2-{size}-Instruct", cache_root(None))
        files = {peer: converted(options, loader, size, *peer) for peer in PEERS}
        divergence = _score(options, loader, files)
        rates, bandwidth = _time(options, loader, files, DECODE_STEPS[size])
        medians = {
            side: Timed(*map(median, zip(*runs, strict=True))) for side, runs in rates.items()
        }
        for ours in FORMATS:
            rivals = [peer for peer in PEERS if "8" in peer.format or "8" not in ours]
            for phase, work in enumerate(("Prefill of", "Decode after")):
                _, best = max((medians[peer][phase], peer) for peer in rivals)
                sides = ([run[phase] for run in rates[side]] for side in (ours, best))
                yield row(f"{work} {PROMPT}, {size} in {ours}", str(best), *sides)
            model = loader.load(Selection(probe("cpu"), ours))
            ceiling = (rate / token_bytes(model, PROMPT, DECODE_STEPS[size]) for rate in bandwidth)
            decode = (run.decode for run in rates[ours])
            yield row(
                f"Decode after {PROMPT}, {size} in {ours}",
                "read bandwidth, sustained",
                decode,
                ceiling,
            )
        points[f"SmolLM2-{size}"] = [
            Point(*(side if isinstance(side, Peer) else ("llamita", side)), divergence[side], *each)
            for side, each in medians.items()
        ]
        cells = [
            (str(side), f"{divergence[side]:.4f}", f"{each.prefill:,.0f}", f"{each.decode:.1f}")
            for side, each in medians.items()
        ]
        print(markdown((size, "mean KL", "prefill", "decode"), cells), file=sys.stderr)
    if options.plot:
        draw(options.plot, name_device(probe("cpu", options.threads)), points)


def _score(options: Namespace, loader: ModelLoader, files: dict[Peer, Path]) -> dict[Side, float]:
    """Mean KL. Float32's and the peers' logits are slow to get, so they are kept beside llama.cpp."""
    device = probe("cpu", options.threads)
    text = read_text(options.text, 1 << 17)
    windows = quality.cut_windows(loader.text.tokenizer, text, WINDOWS, PROMPT)
    targets = torch.tensor([token for window in windows for token in window[1:]])
    capacity = capacity_for(loader.config, PROMPT, quality.STEP_ROWS, quality.STEP_ROWS)
    stamp = f"{loader.path.name[:8]}-{hash(tuple(targets.tolist())):x}"

    def ours(selection: Selection) -> torch.Tensor:
        model = loader.load(selection, keep=selection.format in FORMATS)
        return torch.cat(list(quality.logprobs(Runner(model, selection, capacity), windows)))

    if not (exact := options.peer / f"{stamp}-f32.npy").exists():
        np.save(exact, ours(Selection(device, "f32", "sdpa", "reference")).numpy())
    expected = torch.from_numpy(np.load(exact))

    def mean_kl(logprobs: torch.Tensor) -> float:
        return quality.compare([expected], iter([logprobs]), targets)["mean_kl"]

    divergence: dict[Side, float] = {
        each: mean_kl(ours(Selection(device, each))) for each in FORMATS
    }
    for peer, file in files.items():
        if not (logits := options.peer / f"{stamp}-{peer}.npy").exists():
            with running(options, peer.runtime) as ask:
                ask("save_logits", file, windows, logits)
        divergence[peer] = mean_kl(torch.from_numpy(np.load(logits)).log_softmax(dim=1))
    return divergence


def _time(
    options: Namespace, loader: ModelLoader, files: dict[Peer, Path], steps: int
) -> tuple[dict[Side, list[Timed]], list[float]]:
    """Each side's rates, and the bytes a second that the machine reads, by round. Round 0 only warms up."""

    def ours(server: Server, number: int) -> Timed:
        return stream(server, PROMPT if number else 64, number, steps, ignore_eos=True)

    def theirs(ask: Callable[..., list[float]], file: Path, number: int) -> Timed:
        tokens = loader.text.tokenizer.encode(prompt(PROMPT if number else 64, number))
        return Timed(*ask("rates", file, tokens, steps))

    read = read_burst(options)
    sides: dict[Side, Callable[[int], Timed]] = {}
    with ExitStack() as stack:
        for format, peer in zip_longest(FORMATS, PEERS):
            if format:
                server = stack.enter_context(
                    llamita(options.threads, model=loader.name, weights=format)
                )
                sides[format] = partial(ours, server)
            sides[peer] = partial(
                theirs, stack.enter_context(running(options, peer.runtime)), files[peer]
            )
        *rates, bandwidth = alternate(
            options.rounds, *sides.values(), lambda _: harmonic_mean(bursts(read))
        )
    return dict(zip(sides, rates, strict=True)), bandwidth
