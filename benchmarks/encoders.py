"""Embedders and classifiers: their agreement with transformers, and their speed beside the peers."""

import argparse
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer, pipeline

from benchmarks.classify import reviews, tickets
from benchmarks.peers.client import Peer, add_peer_arguments, converted, running
from benchmarks.rounds import Row, alternate
from benchmarks.texts import WORDS, passages
from llamita import LLM
from llamita.kernels.device import probe
from llamita.model.convert import calibrate
from llamita.model.sources.hub import locate
from llamita.server.commands.output import markdown, name_device
from tests.support.varied_texts import varied_texts

Text = str | tuple[str, str]
Result = tuple[float, list]  # texts a second, and their vectors
SENTENCES = [*reviews.POSITIVE, *reviews.NEGATIVE, *tickets.BILLING, *tickets.SHIPPING]
TEXTS, LONG_TOKENS = 500, 2000
MARGIN, MOST_ERROR, LEAST_COSINE = 0.05, 0.02, 0.999
RACE_TEXTS = 64
BATCH_SIZES = (1, 4, 16)  # each peer runs with its best
INT8_PEERS = Peer("OpenVINO", "int8"), Peer("ONNX Runtime", "int8")


class Model(NamedTuple):
    name: str
    classifies: bool = True
    pairs: bool = False
    peers: tuple[Peer, ...] = INT8_PEERS
    long_texts: int = 0

    def inputs(self, texts: list[str]) -> list[Text]:
        """Every third pair is a text and its own start, which it tends to entail."""
        if not self.pairs:
            return list(texts)
        dice = random.Random(0)
        return [
            (text, dice.choice(SENTENCES) if index % 3 else text[:40].strip() or "Nothing.")
            for index, text in enumerate(texts)
        ]

    def ours(self, llm: LLM, texts: list[Text]) -> np.ndarray:
        if self.classifies:
            return np.array([each.probs for each in llm.classify(texts, truncate=True)])
        return llm.embed(texts, truncate=True)

    def expected(self, texts: list[Text]) -> np.ndarray:
        """In float32."""
        folder = str(locate(self.name))
        if not self.classifies:
            model = SentenceTransformer(folder, device="cpu", model_kwargs={"dtype": "float32"})
            return model.encode(texts, batch_size=1)
        classify = pipeline("text-classification", folder, device="cpu", dtype="float32")
        if self.pairs:
            texts = [{"text": first, "text_pair": second} for first, second in texts]
        order = classify.model.config.label2id
        return np.array(
            [
                [each["score"] for each in sorted(found, key=lambda each: order[each["label"]])]
                for found in classify(texts, top_k=None, truncation=True)
            ]
        )

    def errors(self, found: np.ndarray, expected: np.ndarray) -> tuple[str, bool]:
        """In words, and whether they are within the limits."""
        if not self.classifies:
            cosines = (unit(found) * unit(expected)).sum(axis=1)
            words = f"cosine {cosines.mean():.5f}, least {cosines.min():.5f}"
            return words, cosines.min() >= LEAST_COSINE
        errors, ranked = np.abs(found - expected).max(axis=1), np.sort(expected)
        is_clear = ranked[:, -1] - ranked[:, -2] > MARGIN
        changed = (is_clear & (found.argmax(axis=1) != expected.argmax(axis=1))).sum()
        words = f"mean {errors.mean():.4f}, most {errors.max():.4f}, {changed} labels changed"
        return words, errors.max() <= MOST_ERROR and not changed


MODELS = {
    "minilm": Model(
        "sentence-transformers/all-MiniLM-L6-v2",
        classifies=False,
        peers=(*INT8_PEERS, Peer("OpenVINO", "floats"), Peer("llama.cpp", "Q8_0")),
    ),
    "distilbert": Model("distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "nli": Model("cross-encoder/nli-MiniLM2-L6-H768", pairs=True),
    "granite": Model(
        "ibm-granite/granite-embedding-small-english-r2", classifies=False, long_texts=8
    ),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("agreement", "speed"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, default=probe("cpu").threads)
    parser.add_argument("--weights", help="llamita's format, if not each model's default")
    parser.add_argument("--texts", type=int, help=f"{TEXTS} for agreement, {RACE_TEXTS} for speed")
    parser.add_argument("--rounds", type=int, default=5)
    add_peer_arguments(parser)
    options = parser.parse_args()

    job, rows = agreement if options.job == "agreement" else speed, []
    for model in map(MODELS.get, options.models):
        settings = {"device": "cpu", "threads": options.threads, "weights": options.weights}
        llm = LLM(model.name, progress=False, **settings)
        rows += [[Path(model.name).name, *row] for row in job(options, model, llm)]
    print(name_device(probe("cpu", options.threads)))
    if job is speed:
        print(markdown(("Model", "Runtime", "Errors", "Texts/s", "Our ratio", "Range"), rows))
        return 0
    print(markdown(("Model", "Errors", "Within the limits", "The same bits alone"), rows))
    return any("no" in row for row in rows)


def agreement_texts(model: Model) -> list[Text]:
    """Odd ones, prose and code of 1 to 700 words, and reviews. Any long ones come last."""
    sentences = SENTENCES[::2]
    texts = sentences + varied_texts(TEXTS - len(sentences))
    if model.long_texts:
        tokenizer = AutoTokenizer.from_pretrained(locate(model.name))
        tokens = tokenizer.encode("\n".join(texts[::-3]), add_special_tokens=False, verbose=False)
        for index in range(model.long_texts):
            texts[-1 - index] = tokenizer.decode(tokens[index * LONG_TOKENS :][:LONG_TOKENS])
    return model.inputs(texts)


def agreement(options: argparse.Namespace, model: Model, llm: LLM) -> list[list[str]]:
    texts = agreement_texts(model)[-(options.texts or TEXTS) :]
    together = model.ours(llm, texts)
    alone = np.concatenate([model.ours(llm, [text]) for text in texts])
    words, is_within = model.errors(together, model.expected(texts))
    return [[words, *("yes" if each else "no" for each in (is_within, (alone == together).all()))]]


def speed(options: argparse.Namespace, model: Model, llm: LLM) -> list[list[str]]:
    """On passages of 4 to 160 words. The peers are calibrated on the same text as llamita."""
    texts, calibration = (
        model.inputs(passages(words, 0)[:count])
        for words, count in (
            (
                [*WORDS, *" ".join(SENTENCES).split()],
                options.texts or RACE_TEXTS,
            ),
            (calibrate.TEXT.read_text(encoding="utf-8").split(), 32),
        )
    )
    expected = model.expected(texts)

    def ours(_: int) -> Result:
        start = time.perf_counter()
        found = model.ours(llm, texts)
        return len(texts) / (time.perf_counter() - start), found

    def theirs(run: Callable[..., Result], size: int, _: int) -> Result:
        return run(texts, size)

    sides: dict[str, Callable[[int], Result]] = {"llamita": ours}
    with ExitStack() as stack:
        for peer in model.peers:
            checkpoint = locate(model.name)
            file = converted(options, Path(model.name).name, checkpoint, peer, calibration)
            ask = stack.enter_context(running(options, peer.runtime))
            run = partial(ask, "embed", file, checkpoint)
            run(texts[:1], 1)  # which loads it
            _, size = max((run(texts[:RACE_TEXTS], size)[0], size) for size in BATCH_SIZES)
            sides[f"{peer}, {size} at a time"] = partial(theirs, run, size)
        results = dict(zip(sides, alternate(options.rounds, *sides.values()), strict=True))

    rows = []
    for name, runs in results.items():
        rates = [[rate for rate, _ in side] for side in (results["llamita"], runs)]
        words, _ = model.errors(np.array(runs[0][1]), expected)
        rows.append([name, words, f"{median(rates[1]):.1f}", *Row("", "", "", *rates).cells()[-2:]])
    return rows


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
