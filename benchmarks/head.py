"""Holds the draws of the head in two stages to those of the whole head, on published models and real text."""

import argparse
import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from llamita.kernels.dispatch.buckets import StepShape
from llamita.kernels.memory.batch import Chunk
from llamita.kernels.ops import Op, Sample
from llamita.kernels.program import Program
from llamita.model.runner import Runner
from llamita.model.sampling import Edits
from llamita.model.text.grammar.compiler import GrammarCompiler
from llamita.model.text.grammar.rules import Rules
from llamita.server.engine import Engine
from llamita.server.settings import Settings
from llamita.server.tools.output import markdown

MODELS = (Settings.model, "ibm-granite/granite-4.0-350m")
ROWS, WINDOW = 64, 512
TEMPERATURES = (0, 0.8, 1.5)
FILTERS = ((0, 1, 0), (0, 0.95, 0), (20, 0.8, 0), (0, 1, 0.05))  # top-k, top-p and min-p
GRAMMARS = (r"[A-Za-z ,.]{1,200}", r" ?[0-9]{1,9}", r" [a-z]{1,40}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=100_000)
    options = parser.parse_args()
    text, rows = options.text.read_text(encoding="utf-8"), []
    for model in MODELS:
        engine = Engine.load(Settings(model, "cpu"))
        results = list(itertools.islice(compare(engine, text), options.draws // len(MODELS)))
        rows.append((model, f"{len(results):,}", str(results.count(False))))
    print(markdown(("Model", "Draws", "That differ"), rows))
    return any(differing != "0" for *_, differing in rows)


def compare(engine: Engine, text: str) -> Iterator[bool]:
    """Each position of the text is drawn from at every temperature, with a filter and edits picked at random."""
    runner, chance = engine.runner, random.Random(0)
    tokens, logits, batch = engine.text.tokenizer.encode(text), runner.buffers.logits, runner.batch
    *_, head, sample = runner.ops(StepShape(ROWS, ROWS, WINDOW))
    second = sample.second_stage._replace(holds_bounds=True)
    bounds, settled, plain = (
        program_of(runner, op)
        for op in (second.bounds, replace(sample, second_stage=second), Sample(head.out, batch))
    )
    compiler = GrammarCompiler(engine.text, runner.config.vocab)
    grammars = [compiler.compile({"main": Rules("regex", each)}).grammar for each in GRAMMARS]
    masked = [Edits((), 1, {}, each.allowed()) for each in grammars]
    for first in range(0, len(tokens) - ROWS, ROWS):
        chunk = Chunk(tokens[first : first + ROWS], first % WINDOW, range(WINDOW // 32), ROWS)
        exact = runner.logits([chunk])
        bounds.run()
        rough = logits.clone()
        for temperature, _ in itertools.product(TEMPERATURES, range(2)):
            penalized = Edits(chunk.tokens, 1.1, dict.fromkeys(chunk.tokens[:9], -0.5), None)
            edits = chance.choices([None, penalized, *masked], [6, 3, 1, 1, 1], k=ROWS)
            batch.set_sampling(
                [(temperature, *chance.choice(FILTERS), chance.random()) for _ in edits]
            )
            logits.copy_(exact)
            for row, each in enumerate(edits):
                second.edited[row] = each is not None
                if each:
                    each.apply(logits[row])
                    each.spell_out(*second.edits[row].numpy())
            plain.run()
            expected = batch.sampled.host.copy()
            logits.copy_(rough)
            settled.run()
            yield from (batch.sampled.host == expected).tolist()


def program_of(runner: Runner, op: Op) -> Program:
    return runner.selection.plan([op], "native", "native").program
