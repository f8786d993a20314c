"""Decode with n-gram guesses or a draft model, against the same server with no speculation."""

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
from llamita.model.sources.hub import locate
from llamita.server.settings import Settings

LARGEST = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LETTER = (
    "Dear Ms Okafor, thank you for you're letter of 3 March. The replacement pump left our warehouse in Leeds on "
    "Monday and should reach the site by Friday. Our engineer will call ahead to arrange a time for the fitting, which "
    "takes about two hours. Please keep the old pump, since we would like to find out why it's bearing failed so early."
)
CODE = """def load_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            number, customer, quantity, price = line.strip().split(",")
            orders.append({"number": int(number), "customer": customer, "total": int(quantity) * float(price)})
    return sorted(orders, key=lambda order: order["total"], reverse=True)
"""
COPYING = {
    "Editing a letter": f"Fix the spelling in this letter, and give the whole letter back:\n\n{LETTER}",
    "Editing code": f"Rename the function to read_orders, and show the code:\n\n{CODE}",
    "Quoting": f"{LETTER}\n\nQuote the sentence about the engineer word for word.",
}
PROSE = (
    "Write a short story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "What should I see on a weekend in Lisbon?",
)
CODING = (
    "Write a Python function that merges two sorted lists.",
    "Write a Python class for a stack with push, pop and peek.",
    "Write a JavaScript function that counts the words in a text.",
)
OUTPUT_TOKENS = 96


def ngrams(options: Namespace) -> Iterator[Row]:
    def chat(server: Server, questions: Sequence[str], temperature: float, number: int) -> float:
        tokens = milliseconds = 0
        for question in questions:
            body = {"messages": [{"role": "user", "content": question}], "seed": number, **SAMPLING}
            timings = server.http.post(
                "/v1/chat/completions", json=body | {"temperature": temperature}
            ).json()["timings"]
            tokens, milliseconds = (
                tokens + timings["predicted_n"] - 1,
                milliseconds + timings["predicted_ms"],
            )
        return 1000 * tokens / milliseconds

    copying = [(f"{name}, greedy", [question], 0) for name, question in COPYING.items()]
    with llamita(options.threads, speculate="auto") as on, llamita(options.threads) as off:
        for work, questions, temperature in (*copying, ("Free prose", PROSE, 0.8)):
            rates = alternate(
                options.rounds, *(partial(chat, side, questions, temperature) for side in (on, off))
            )
            yield row(f"{work}, with speculation", "itself without", *rates)


def draft(options: Namespace) -> Iterator[Row]:
    """SmolLM2-1.7B in int8. Every pair of answers must be the same."""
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
                yield compare(f"Code at temperature {temperature}", on, CODING, temperature)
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
