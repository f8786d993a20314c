"""llamita against llama.cpp on the same GGUF files: mean KL against the original in float32, or decode speed.

llama.cpp quantizes the F16 file, and the results are kept beside it.
"""

import argparse
import os
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.peers.client import QUANTS, Peer, llama_cpp, quantize
from benchmarks.rounds import alternate
from llamita.kernels.batch import Segment
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.layouts.paged import blocks_for
from llamita.kernels.sampling import RowParams
from llamita.model.convert.loader import ModelLoader
from llamita.model.runner import Runner
from llamita.server.commands.models import capacity_for
from llamita.server.commands.output import markdown
from llamita.server.commands.quality import STEP_ROWS, compare, cut_windows, logprobs
from llamita.server.engine import Engine
from llamita.server.loading.engines import select
from llamita.server.logs import start_logging
from llamita.server.settings import Settings

WINDOWS, LENGTH = 4, 512
PROMPT, DECODED = 128, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("quality", "speed"))
    parser.add_argument("f16", type=Path, help="the original, written as GGUF in F16")
    parser.add_argument("--original", default=Settings.model)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument(
        "--peer", type=Path, default=Path("build/peer"), help="a venv with llama-cpp-python"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    start_logging()
    files = {quant: options.f16.with_suffix(f".{quant}.gguf") for quant in QUANTS}
    quantize(options, options.f16, files)
    with llama_cpp(options) as peer:
        if options.measure == "quality":
            header = ("file", "MB", "weights", "MB", "mean KL", "llama.cpp's")
            rows = list(quality({"F16": options.f16} | files, peer, options))
        else:
            header = ("file", "weights", "tok/s", "llama.cpp's", "ratio", "range")
            rows = [speed(quant, file, peer, options) for quant, file in files.items()]
    print(markdown(header, rows))


def settings_for(model: object, options: argparse.Namespace) -> Settings:
    return Settings(
        str(model), "cpu", threads=options.threads, cache_dir=os.environ.get("LLAMITA_CACHE_DIR")
    )


def quality(
    files: dict[str, Path], peer: Peer, options: argparse.Namespace
) -> Iterator[tuple[str, ...]]:
    original, text = ModelLoader(options.original, None), options.text.read_text(encoding="utf-8")
    windows = cut_windows(original.text.tokenizer, text, WINDOWS, LENGTH)
    targets = torch.tensor([token for window in windows for token in window[1:]])
    capacity = capacity_for(original.config, LENGTH, STEP_ROWS, STEP_ROWS)
    exact = Selection(
        select(settings_for(options.original, options), "fp8").device, "f32", "sdpa", "reference"
    )
    expected = list(logprobs(Runner(original.load(exact), exact, capacity), windows))

    def ours(runner: Runner) -> tuple[str, str, str]:
        scores = logprobs(Runner(runner.parameters, runner.selection, capacity), windows)
        kl = compare(expected, scores, targets)["mean_kl"]
        return runner.selection.format, f"{runner.parameters.nbytes / 1e6:.0f}", f"{kl:.4f}"

    def theirs(file: Path) -> Iterator[torch.Tensor]:
        with TemporaryDirectory() as folder:
            peer("save_logits", file, windows, out := Path(folder, "logits.npy"))
            for window in torch.from_numpy(np.load(out)).split(LENGTH - 1):
                yield from window.log_softmax(dim=1).split(STEP_ROWS)

    yield "the original", "", *ours(Engine.load(settings_for(options.original, options)).runner), ""
    for quant, file in files.items():
        engine = Engine.load(settings_for(file, options))
        runner, own_text = engine.runner, engine.text
        if own_text.tokenizer.encode(text) != original.text.tokenizer.encode(text):
            raise SystemExit(f"{file} gives other tokens than {options.original}")
        kl = compare(expected, theirs(file), targets)["mean_kl"]
        yield quant, f"{file.stat().st_size / 1e6:.0f}", *ours(runner), f"{kl:.4f}"


def speed(quant: str, file: Path, peer: Peer, options: argparse.Namespace) -> tuple[str, ...]:
    """Ours draws greedily, and llama.cpp does not draw. The first round only warms up."""
    engine = Engine.load(settings_for(file, options))
    runner, text = engine.runner, engine.text
    (tokens,) = cut_windows(
        text.tokenizer, options.text.read_text(encoding="utf-8"), 1, PROMPT + DECODED
    )
    blocks = range(blocks_for(len(tokens)))

    def ours(_: int) -> float:
        runner.step([Segment(tokens[:PROMPT], 0, blocks, 1)], [RowParams()])
        start = time.perf_counter()
        for position in range(PROMPT, len(tokens)):
            runner.step([Segment([tokens[position]], position, blocks, 1)], [RowParams()])
        return DECODED / (time.perf_counter() - start)

    sides = alternate(
        options.rounds, ours, lambda _: peer("rates", file, tokens[:PROMPT], DECODED)[1]
    )
    ratios = [mine / other for mine, other in zip(*sides, strict=True)]
    rates = (f"{median(side):.0f}" for side in sides)
    return (
        quant,
        runner.selection.format,
        *rates,
        f"{median(ratios):.2f}",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
    )
