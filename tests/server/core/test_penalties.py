"""Penalties, bias and min_tokens in a running engine, against the same rules applied to the model's raw logits."""

import random

import pytest
import torch
from small_model import guessing_at_random, small_runner

from llamita.kernels import ops, reference
from llamita.kernels.batch import Segment
from llamita.kernels.registry import BACKENDS
from llamita.server.engine import Engine, SamplingParams

PROMPT, STOP = [1, 2, 3, 1, 2, 3, 1, 2], 5
PARAMS = SamplingParams(
    max_tokens=45,
    min_tokens=40,
    temperature=0,
    stop_token_ids=[STOP],
    logit_bias={STOP: 100, 1: 4, 2: 4, 3: 4},
    repetition_penalty=1.2,
    presence_penalty=0.3,
    frequency_penalty=0.25,
    logprobs=2,
)


def assert_follows_the_rules(sequence, runner):
    tokens, output = sequence.tokens, sequence.output_tokens
    assert len(output) == PARAMS.min_tokens + 1 and max(map(output.count, output)) > 2
    rows = runner.logits([Segment(tokens[:-1], 0, [0, 1], len(output))])
    for index, (logits, found) in enumerate(zip(rows, sequence.outputs, strict=True)):
        logprob = logits.log_softmax(0)[found.token].item()
        assert found.logprobs.chosen == pytest.approx(logprob, abs=1e-3)
        for token in {*PROMPT, *output[:index]}:
            logits[token] *= 1 / 1.2 if logits[token] > 0 else 1.2
            logits[token] -= 0.3 * (token in output[:index]) + 0.25 * output[:index].count(token)
        for token, bias in PARAMS.logit_bias.items():
            logits[token] += bias
        if index < PARAMS.min_tokens:
            logits[STOP] = -torch.inf
        assert logits.argmax() == found.token


@pytest.mark.parametrize("two_stages", [False, True])
def test_counts_take_committed_tokens_and_a_draft_sees_those_before_it(two_stages):
    runner = small_runner("int8", blocks=3, two_stages=two_stages)
    engine = Engine(runner, draft=small_runner("int4", blocks=3), prefix_cache=False)
    guessing_at_random(engine, random.Random(0))
    sequences = engine.run(engine.create(PROMPT, PARAMS) for _ in range(3))
    costs = [each.costs for each in sequences]
    assert engine.scheduler.preemptions and all(
        each.tokens == sequences[0].tokens for each in sequences
    )
    assert 0 < sum(each.accepted for each in costs) < sum(each.drafted for each in costs)
    if not two_stages:  # whose bounds are made too low on purpose
        assert_follows_the_rules(sequences[0], runner)


class KnowsOnlyTheManualsOps(ops.Backend):
    def bind(self, op, config=None):
        kernels = {
            ops.Embed: reference.embed,
            ops.Linear: reference.linear,
            ops.RopeStore: reference.rope_store,
            ops.Gather: reference.gather,
            ops.Sample: reference.sample,
        }
        kernel = kernels[type(op)]
        return lambda: kernel(op)


def test_a_backend_without_these_ops_gets_them_applied(monkeypatch):
    monkeypatch.setattr(reference, "Own", KnowsOnlyTheManualsOps, raising=False)
    monkeypatch.setitem(BACKENDS["linear"], "own", "reference:Own")
    runner = small_runner("bf16", attention="sdpa", linear="own")
    assert_follows_the_rules(Engine(runner).generate(PROMPT, PARAMS), runner)
