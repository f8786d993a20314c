"""Holds the draws of the head in two stages to those of the whole head, on published models and real text."""

import argparse
import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from llamita.kernels.batch import Segment
from llamita.kernels.ops import Op, Sample, StepShape
from llamita.kernels.program import Program
from llamita.kernels.sampling import RowParams
from llamita.model.grammar.compiler import GrammarCompiler
from llamita.model.grammar.spec import GrammarSpec
from llamita.model.runner import Runner
from llamita.server.commands.output import markdown
from llamita.server.engine import Engine
from llamita.server.settings import Settings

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
    """Each position of the text is drawn from at every temperature, with a random filter, penalty and mask."""
    runner, chance = engine.runner, random.Random(0)
    tokens, tables = engine.text.tokenizer.encode(text), runner.sampler.tables
    compiler = GrammarCompiler(engine.text, runner.config.vocab)
    masks = [
        compiler.compile({"main": GrammarSpec("regex", each)}).grammar.mask() for each in GRAMMARS
    ]
    for first in range(0, len(tokens) - ROWS, ROWS):
        segment = Segment(tokens[first : first + ROWS], first % WINDOW, range(WINDOW // 32), ROWS)
        exact = runner.logits([segment])
        tables.start(0, segment.tokens, ROWS - 9, (), {})
        *_, head, _ = runner.ops(StepShape(ROWS, ROWS, WINDOW))
        states = head.x.clone()
        runner.batch.fill([Segment([0], 0, [0], 1)])
        *_, head, draw = runner.ops(StepShape(1, 1, WINDOW, only_sampled=True))
        two_stages = program_of(runner, [head, *runner.sampler.ops(draw, True, False)])
        plain = program_of(runner, runner.sampler.ops(Sample(head.out, runner.batch), True, False))
        for row, temperature in itertools.product(range(ROWS), TEMPERATURES * 2):
            penalized, masked = chance.random() < 0.25, chance.random() < 0.25
            settings = temperature, *chance.choice(FILTERS), chance.random(), penalized, masked
            draws = [RowParams(*settings, repetition_penalty=1.1, presence_penalty=0.5)]
            runner.batch.set_params(np.array(draws, np.float32))
            tables.set_masks({0: chance.choice(masks)})
            head.x[0], head.out[0] = states[row], exact[row]
            plain.run()
            expected = runner.batch.sampled.host[0]
            two_stages.run()
            yield bool(runner.batch.sampled.host[0] == expected)


def program_of(runner: Runner, ops: list[Op]) -> Program:
    return runner.selection.plan(ops, "native", "native").program
