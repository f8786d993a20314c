"""How many texts a model labels rightly under an enum. In process; LLAMITA_MODEL and the others apply."""

import argparse
import json
from collections import Counter

from benchmarks.classify import reviews, tickets
from llamita import LLM

SETS = {
    "Is this review positive or negative?": {
        "positive": reviews.POSITIVE,
        "negative": reviews.NEGATIVE,
    },
    "Is this ticket about billing, shipping or technical support?": {
        "billing": tickets.BILLING,
        "shipping": tickets.SHIPPING,
        "technical": tickets.TECHNICAL,
    },
}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    llm = LLM(progress=False)
    for question, texts in SETS.items():
        wanted = {f"{question} {text}": label for label in texts for text in texts[label]}
        replies = llm.chat(list(wanted), schema={"enum": list(texts)}, temperature=0)
        given = [json.loads(reply.text) for reply in replies]
        right = sum(one == other for one, other in zip(given, wanted.values(), strict=True))
        print(f"{question} {right} of {len(wanted)} right; labels given: {dict(Counter(given))}")
