"""Texts a second over HTTP against the peers in process, each with its cosines to sentence-transformers."""

import argparse
import base64
import random
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from sentence_transformers import SentenceTransformer

from benchmarks.peers.client import Peer, running
from benchmarks.rounds import Row, alternate
from benchmarks.servers import Server, llamita
from llamita.kernels.device import probe
from llamita.model.sources.hub import locate
from llamita.server.commands.output import markdown, name_device
from llamita.server.commands.text_file import read_text

CONVERTER = "build/converter/convert_hf_to_gguf.py"
PEERS = (
    ("ONNX Runtime", "int8"),
    ("OpenVINO", "floats"),
    ("OpenVINO", "int8"),
    ("llama.cpp", "q8_0"),
)
TEXTS, SHORTEST, LONGEST = 512, 4, 160  # words
BATCH_SIZES = (1, 4, 16, 64)  # each peer runs with its best

Result = tuple[float, list]  # texts a second, and their vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="with mean pooling"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=probe("cpu").threads)
    parser.add_argument("--peer", type=Path, default="build/peer")
    parser.add_argument("--runtimes", type=Path, default="build/runtimes")
    options = parser.parse_args()

    folder, words = locate(options.model), read_text(options.text, 1 << 20).split()
    texts, calibration = (passages(words, seed) for seed in (0, 1))
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=8)
    with ExitStack() as stack:
        server = stack.enter_context(llamita(options.threads, model=options.model))
        sides: dict[str, Callable[[int], Result]] = {"llamita": partial(ours, server, texts)}
        for runtime, format in PEERS:
            peer = stack.enter_context(running(options, runtime))
            file = converted(
                options.runtimes, options.model, peer, runtime, format, calibration[:128]
            )
            run = partial(peer, "embed", file, folder)
            _, size = max((run(texts[:128], size)[0], size) for size in 2 * BATCH_SIZES)
            sides[f"{runtime} {format}, {size} at a time"] = partial(theirs, run, texts, size)
        results = dict(zip(sides, alternate(options.rounds, *sides.values()), strict=True))

    rows = []
    for name, runs in results.items():
        rates = [[rate for rate, _ in side] for side in (results["llamita"], runs)]
        cosines = (unit(np.array(runs[0][1])) * unit(expected)).sum(axis=1)
        figures = f"{cosines.mean():.4f}", f"{cosines.min():.4f}", f"{median(rates[1]):.0f}"
        rows.append([name, *figures, *Row("", "", "", *rates).cells()[-2:]])
    print(f"{name_device(probe('cpu', options.threads))}; {options.rounds} rounds")
    print(markdown(("Runtime", "Mean cosine", "Least", "Texts/s", "Our ratio", "Range"), rows))


def passages(words: list[str], seed: int) -> list[str]:
    """Their lengths are spread evenly on a logarithmic scale."""
    dice = random.Random(seed)
    lengths = [round(SHORTEST * (LONGEST / SHORTEST) ** dice.random()) for _ in range(TEXTS)]
    starts = [dice.randrange(len(words) - LONGEST) for _ in lengths]
    texts = (" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True))
    return [text.replace("<unk>", "thing") for text in texts]


def converted(
    folder: Path, model: str, peer: Peer, runtime: str, format: str, calibration: list
) -> Path:
    """Kept beside the peers."""
    file = folder / f"{Path(model).name}-{runtime.replace(' ', '-')}-{format}"
    checkpoint, part = locate(model), f"{file}.part"
    if not file.exists():
        if runtime == "llama.cpp":
            subprocess.run(["make", CONVERTER], check=True, stdout=sys.stderr)
            arguments = checkpoint, "--outtype", format, "--outfile", part
            subprocess.run([sys.executable, CONVERTER, *arguments], check=True)
        else:
            peer("convert_encoder", checkpoint, format, calibration, part)
        Path(part).rename(file)
    return file


def ours(server: Server, texts: list[str], _: int) -> Result:
    start = time.perf_counter()
    response = server.http.post(
        "/v1/embeddings", json={"input": texts, "encoding_format": "base64"}
    )
    items = response.raise_for_status().json()["data"]
    vectors = [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in items]
    return len(texts) / (time.perf_counter() - start), vectors


def theirs(run: Callable[..., Result], texts: list[str], size: int, _: int) -> Result:
    return run(texts, size)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
