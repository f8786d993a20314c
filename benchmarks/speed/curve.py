"""The race with the peers: each side's speed in each of its formats, and with a text, its quality."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.peers.client import Peer, add_peer_arguments, running, venv_of
from benchmarks.rounds import Row, alternate, row
from benchmarks.servers import llamita
from benchmarks.speed.contenders import PEERS, Contenders, Rates, contenders, time_peer, time_server
from benchmarks.speed.curve_plot import Point, draw
from benchmarks.speed.random_checkpoints import FAMILIES
from benchmarks.texts import prompt
from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.model.convert.cache import cache_root
from llamita.model.convert.loader import ModelLoader
from llamita.model.runner import Runner
from llamita.server.commands import quality
from llamita.server.commands.files import read_text
from llamita.server.commands.models import capacity_for
from llamita.server.commands.output import markdown, name_device
from llamita.server.settings import Settings

OURS, OTHER_BUILD = "llamita", "that build"
WINDOWS, WINDOW = 4, 512
WARM_UP = 64, 8  # tokens of prompt and of reply
LARGE_HIDDEN_SIZE = 2048  # from which a reply is shorter


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("for curve").add_argument
    add(
        "--models",
        nargs="+",
        default=["135M", "1.7B"],
        help=f"SmolLM2's sizes, published models, GGUF files or shapes: {', '.join(FAMILIES)}",
    )
    add("--prompts", nargs="+", type=int, default=[512], metavar="TOKENS")
    add("--formats", nargs="+", help="llamita's")
    add(
        "--against",
        nargs="*",
        default=list(map(str, PEERS)),
        metavar="PEER",
        help="for a published model: parts of the peers' names, such as OpenVINO or Q8_0",
    )
    add("--build", type=Path, help="also race another checkout, with its kernels built")
    add("--text", type=Path, help="also measure mean KL, on the start of this text")
    add("--original", default=Settings.model, help="the model that the GGUF files were made from")
    add("--plot", type=Path, help="draw the first prompt's speed against mean KL")
    add_peer_arguments(parser)


def race(options: Namespace) -> Iterator[Row]:
    if options.plot and not options.text:
        sys.exit("--plot needs --text")
    points: dict[str, list[Point]] = {}
    for given in options.models:
        field = contenders(options, given)
        mean_kl = _score(options, field) if options.text and field.original else {}
        for length, runs in _time(options, field):
            medians = {
                side: Rates(*map(median, zip(*each, strict=True))) for side, each in runs.items()
            }
            yield from _ratios(field, length, runs, medians)
            cells = [
                (
                    str(side),
                    f"{mean_kl[side]:.4f}" if side in mean_kl else "",
                    f"{prefill:,.0f}",
                    f"{decode:.1f}",
                )
                for side, (prefill, decode) in medians.items()
            ]
            columns = f"{field.name}, {length:,} tokens", "mean KL", "prefill", "decode"
            print(markdown(columns, cells), file=sys.stderr)
            if scored := [Point(*side, kl, *medians[side]) for side, kl in mean_kl.items()]:
                points.setdefault(field.name, scored)
    if options.plot:
        draw(options.plot, name_device(probe("cpu", options.threads)), points)


def _ratios(
    field: Contenders, length: int, runs: dict[Peer, list[Rates]], medians: dict[Peer, Rates]
) -> Iterator[Row]:
    """Our 8-bit formats race the fastest 8-bit peer, and the narrower ones the fastest of all."""
    for format in field.formats:
        as_wide = [peer for peer in field.files if "8" in format and "8" in peer.format]
        peers = as_wide or list(field.files)
        for phase, work in enumerate(("Prefill of", "Decode after")):
            fastest = sorted(peers, key=lambda peer: medians[peer][phase])[-1:]
            for rival in filter(runs.get, (*fastest, Peer(OTHER_BUILD, format))):
                sides = ([run[phase] for run in runs[side]] for side in (Peer(OURS, format), rival))
                yield row(f"{work} {length:,}, {field.name} in {format}", str(rival), *sides)


def _score(options: Namespace, field: Contenders) -> dict[Peer, float]:
    """Mean KL. Float32's and the peers' logits are slow to get, so they are kept beside llama.cpp."""
    device = probe("cpu", options.threads)
    original, raced = (
        ModelLoader(each, cache_root(None)) for each in (field.original, field.model)
    )
    text = read_text(options.text, 1 << 17)
    if raced.text.tokenizer.encode(text) != original.text.tokenizer.encode(text):
        sys.exit(f"{field.model} gives other tokens than {field.original}: name its --original")
    windows = quality.cut_windows(original.text.tokenizer, text, WINDOWS, WINDOW)
    targets = torch.tensor([token for window in windows for token in window[1:]])
    capacity = capacity_for(original.config, WINDOW, quality.STEP_ROWS, quality.STEP_ROWS)

    def kept(name: str) -> Path:
        return venv_of(options, "llama.cpp") / f"{name}-{hash(tuple(targets.tolist())):x}.npy"

    def ours(loader: ModelLoader, selection: Selection) -> torch.Tensor:
        model = loader.load(selection, keep=selection.format in field.formats)
        return torch.cat(list(quality.logprobs(Runner(model, selection, capacity), windows)))

    if not (exact := kept(f"{Path(original.name).name}-f32")).exists():
        np.save(exact, ours(original, Selection(device, "f32", "sdpa", "reference")).numpy())
    expected = torch.from_numpy(np.load(exact))

    def mean_kl(logprobs: torch.Tensor) -> float:
        return quality.compare([expected], iter([logprobs]), targets)["mean_kl"]

    scores = {
        Peer(OURS, format): mean_kl(ours(raced, Selection(device, format)))
        for format in field.formats
    }
    for peer, file in field.files.items():
        if not (logits := kept(f"{file.name}-{file.stat().st_mtime_ns}")).exists():
            with running(options, peer.runtime) as ask:
                ask("save_logits", file, windows, logits)
        scores[peer] = mean_kl(torch.from_numpy(np.load(logits)).log_softmax(dim=1))
    return scores


def _time(options: Namespace, field: Contenders) -> Iterator[tuple[int, dict[Peer, list[Rates]]]]:
    """For each length of prompt, each side's rates by round."""
    steps = 128 if ModelLoader(field.model, None).config.hidden < LARGE_HIDDEN_SIZE else 32
    builds = {OURS: {}}
    if options.build:  # with a cache of its own, since each would replace the other's conversions
        builds[OTHER_BUILD] = {
            "source": options.build / "src",
            "cache_dir": cache_root(None) / "other-build",
        }

    def run(side: Callable[..., Rates], length: int, number: int) -> Rates:
        tokens, reply = (length, steps) if number else WARM_UP
        return side(prompt(tokens, number, field.model), reply)

    sides: dict[Peer, Callable[..., Rates]] = {}
    with ExitStack() as stack:
        for format, peer in zip_longest(field.formats, field.files):
            for name, build in builds.items() if format else ():
                server = llamita(options.threads, model=field.model, weights=format, **build)
                is_random = not field.original
                sides[Peer(name, format)] = partial(
                    time_server, stack.enter_context(server), is_random
                )
            if peer:
                driver = running(options, peer.runtime, max(options.prompts) + 256)
                sides[peer] = partial(time_peer, stack.enter_context(driver), field.files[peer])
        for length in options.prompts:
            runs = alternate(
                options.rounds, *(partial(run, side, length) for side in sides.values())
            )
            yield length, dict(zip(sides, runs, strict=True))
