"""Prompts and passages of a known length."""

import random
from functools import cache
from pathlib import Path

from llamita.model.convert.loader import ModelLoader
from llamita.server.settings import Settings

WORDS = (Path(__file__).parents[1] / "LICENSE").read_text().split()
PASSAGES, SHORTEST, LONGEST = 512, 4, 160  # the last two in words


@cache
def prompt(tokens: int, number: int, model: str = Settings.model) -> list[int]:
    """Prose of this many tokens. Each number starts differently, so that no cache helps."""
    words = (WORDS * (2 + tokens // len(WORDS)))[37 * number % 1000 :]
    text = f"{number % 10}. {' '.join(words)}"
    return ModelLoader(model, None).text.tokenizer.encode(text)[:tokens]


def passages(words: list[str], seed: int) -> list[str]:
    """Their lengths are spread evenly on a logarithmic scale."""
    dice = random.Random(seed)
    lengths = [round(SHORTEST * (LONGEST / SHORTEST) ** dice.random()) for _ in range(PASSAGES)]
    starts = [dice.randrange(len(words) - LONGEST) for _ in lengths]
    texts = (" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True))
    return [text.replace("<unk>", "thing") for text in texts]
