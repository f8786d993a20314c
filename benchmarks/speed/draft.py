"""SmolLM2-1.7B in int8 with a draft model, against no speculation. Every pair of answers must be the same."""

import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file

from benchmarks.rounds import Row, alternate, row
from benchmarks.servers import SAMPLING, Server, llamita
from benchmarks.speed.against_itself import LARGEST, PROSE
from llamita.model.sources.hub import locate
from llamita.server.settings import Settings

CODE = (
    "Write a Python function that merges two sorted lists.",
    "Write a Python class for a stack with push, pop and peek.",
    "Write a JavaScript function that counts the words in a text.",
)
OUTPUT_TOKENS = 96


def draft(options: Namespace) -> Iterator[Row]:
    big = partial(llamita, options.threads, model=LARGEST, weights="int8")

    def compare(
        work: str, on: Server, questions: Sequence[str], temperature: float, streams: int = 1
    ) -> Row:
        sides = alternate(
            options.rounds,
            *(partial(_ask, each, questions, temperature, streams) for each in (on, off)),
        )
        (ours, answers, counts), (theirs, plain_answers, _) = (
            zip(*side, strict=True) for side in sides
        )
        if answers != plain_answers:
            sys.exit(f"{work}: the draft model changed an answer")
        guessed, accepted = map(sum, zip(*counts, strict=True))
        return row(
            f"{work}; {accepted} of {guessed} guesses accepted", "no speculation", ours, theirs
        )

    with big() as off:
        with big(speculate="auto", draft_model=Settings.model) as on:
            for temperature in (0, 0.7):
                yield compare(f"Free prose at temperature {temperature}", on, PROSE, temperature)
                yield compare(f"Code at temperature {temperature}", on, CODE, temperature)
            yield compare("16 streams", on, PROSE, 0.7, streams=16)
        with (
            TemporaryDirectory() as folder,
            big(speculate="auto", draft_model=_useless(Path(folder))) as on,
        ):
            yield compare("A draft that always misses", on, PROSE, 0)


def _ask(
    server: Server, questions: Sequence[str], temperature: float, streams: int, number: int
) -> tuple[float, list[str], tuple[int, int]]:
    """The rate from the first token to the last, which counts the draft model's reading of the prompt."""

    def ask(index: int) -> dict:
        messages = [{"role": "user", "content": questions[(number + index) % len(questions)]}]
        body = SAMPLING | {
            "messages": messages,
            "seed": 100 * number + index,
            "temperature": temperature,
        }
        # Round 0 only warms up.
        body |= {"max_tokens": (OUTPUT_TOKENS if streams == 1 else 48) if number else 8}
        return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()

    with ThreadPoolExecutor(streams) as clients:
        replies = list(clients.map(ask, range(streams)))
    tokens, guessed, accepted = (
        sum(reply["timings"].get(name, 0) for reply in replies)
        for name in ("predicted_n", "draft_model_n", "draft_model_n_accepted")
    )
    rate = 1000 * (tokens - streams) / max(reply["timings"]["predicted_ms"] for reply in replies)
    return (
        rate,
        [reply["choices"][0]["message"]["content"] for reply in replies],
        (guessed, accepted),
    )


def _useless(folder: Path) -> Path:
    """The default model with its tokens' embeddings shuffled: it costs as much, and knows nothing."""
    shutil.copytree(locate(Settings.model), folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    tensors["model.embed_tokens.weight"] = table[
        torch.randperm(len(table), generator=torch.Generator().manual_seed(0))
    ]
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    return folder
