"""What scoring several choices costs against scoring one, and a schema against free text. In process, on the CPU."""

import argparse
import time
from dataclasses import replace
from functools import partial

from benchmarks.rounds import alternate, row
from llamita.model.grammar.compiler import GrammarCompiler
from llamita.model.grammar.spec import GrammarSpec
from llamita.server.engine import Engine, SamplingParams
from llamita.server.settings import Settings

SHOT = "Question: Which planet is number {0} in the catalogue?\nAnswer: The one that was listed after {0} days.\n\n"
CHOICES = (
    " Mercury, the nearest",
    " Venus, the brightest",
    " Mars, the red one",
    " Jupiter, the largest",
)
SCORING = SamplingParams(max_tokens=0, score_prompt=True, logprobs=1)
QUESTION = "Book a table for Ada Lovelace and three friends at a quiet place in Lisbon. Tell me about the evening."


def record(**fields):
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }


WORDS = {"type": "string", "maxLength": 24}
GUESTS = {"type": "integer", "minimum": 1, "maximum": 20}
SCHEMAS = {
    "A call": record(
        name={"const": "book_table"},
        arguments=record(guest_name=WORDS, city=WORDS, party_size=GUESTS),
    ),
    "One long string": {
        "type": "string",
        "minLength": 2000,
    },  # nothing is forced, so this is the cost of the masks
}


def scoring(engine, rounds):
    encode = engine.text.tokenizer.encode
    shared = encode("".join(map(SHOT.format, range(100))))[:1000]
    prompts = [shared + encode(choice, add_special_tokens=False) for choice in CHOICES]

    def milliseconds(groups, salt, number):
        # A new salt, so that every run is cold.
        params, start = (
            replace(SCORING, cache_salt=f"{salt} {number}"),
            time.perf_counter(),
        )
        for group in groups:
            engine.run(engine.create(prompt, params) for prompt in group)
        return 1000 * (time.perf_counter() - start)

    sides = {
        "one": [prompts[:1]],
        "in one request": [prompts],
        "in turn": [[prompt] for prompt in prompts],
    }
    one, *four = alternate(
        rounds, *(partial(milliseconds, groups, name) for name, groups in sides.items())
    )
    for name, times in zip(list(sides)[1:], four, strict=True):
        yield row(f"Scoring 4 choices after 1,000 tokens, {name}", "one choice", times, one, "ms")


def schemas(engine, rounds):
    compiler = GrammarCompiler(engine.text, engine.runner.config.vocab)
    rendered = engine.text.chat_template.render([{"role": "user", "content": QUESTION}])
    prompt = engine.text.tokenizer.encode(rendered, add_special_tokens=False)

    speculator = engine.speculator

    def rate(grammar, speculate, number):
        engine.speculator = speculator if speculate else None
        params = SamplingParams(
            max_tokens=48, temperature=0.8, top_p=0.95, seed=number, ignore_eos=True
        )
        outputs = engine.run([engine.create(prompt, params, grammar)])[0].outputs
        return (len(outputs) - 1) / (outputs[-1].time - outputs[0].time)

    for name, schema in SCHEMAS.items():
        grammar = compiler.compile({"content": GrammarSpec("json", schema)}).grammar
        for speculate in (True, False):
            rates = alternate(
                rounds, partial(rate, grammar, speculate), partial(rate, None, speculate)
            )
            yield row(
                f"{name}, {'with' if speculate else 'without'} speculation", "free text", *rates
            )


def main() -> None:
    benchmarks = {"scoring": scoring, "schemas": schemas}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    rows = list(benchmarks[options.name](Engine.load(Settings(device="cpu")), options.rounds))
    print("| Work | Against | llamita | Other | Ratio | Range |\n|---|---|--:|--:|--:|--:|")
    for each in rows:
        print("|", " | ".join(each.cells()), "|")
