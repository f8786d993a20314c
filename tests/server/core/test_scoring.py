"""Scored prompts share their prefixes, and get the scores that they would get alone."""

from dataclasses import replace

import pytest
from small_model import SMALL, small_runner

from llamita.server.engine import Engine, SamplingParams

SCORE = SamplingParams(max_tokens=0, score_prompt=True, logprobs=2)


def tokens(count, first=0):
    return [(first + index * index) % SMALL.vocab for index in range(count)]


def scored_alone(prompt, params=SCORE):
    return Engine(small_runner(), prefix_cache=False).generate(prompt, params).prompt_logprobs


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(("shared", "cached"), [(31, 0), (96, 64), (97, 96), (200, 192)])
def test_choices_compute_their_shared_prompt_once(shared, cached, together):
    engine = Engine(small_runner())
    prompts = [tokens(shared) + [choice] * 3 for choice in range(4)]
    sequences = [engine.create(prompt, SCORE) for prompt in prompts]
    for group in [sequences] if together else zip(sequences):
        engine.run(group)
    assert [sequence.costs.cached_tokens for sequence in sequences] == [0, cached, cached, cached]
    assert [sequence.prompt_logprobs for sequence in sequences] == list(map(scored_alone, prompts))


@pytest.mark.parametrize(
    "other", [{"cache_salt": "other"}, {"logprobs": 5}, {"score_prompt": False}]
)
def test_scores_serve_only_the_same_salt_and_number_of_alternatives(other):
    engine = Engine(small_runner())
    engine.generate(tokens(100), replace(SCORE, **other))
    first, second = (engine.generate(tokens(100), SCORE) for _ in range(2))
    assert (first.costs.cached_tokens, second.costs.cached_tokens) == (0, 96)
    assert first.prompt_logprobs == second.prompt_logprobs == scored_alone(tokens(100))


def test_nothing_is_kept_without_the_prefix_cache():
    engine = Engine(small_runner(), prefix_cache=False)
    assert [engine.generate(tokens(100), SCORE).costs.cached_tokens for _ in range(2)] == [0, 0]
    assert len(engine.scheduler.cache.logprobs.blocks) == 0


def test_no_more_blocks_of_scores_are_kept_than_the_pool_has():
    engine = Engine(small_runner(blocks=5))
    for first in range(4):
        engine.generate(tokens(100, first), SCORE)
    assert len(engine.scheduler.cache.logprobs.blocks) == 5
    assert engine.generate(tokens(100, 3), SCORE).costs.cached_tokens == 96


def test_scores_that_outlive_their_kv_are_still_right():
    engine = Engine(small_runner(blocks=4))
    engine.generate(tokens(100), SCORE)
    engine.generate(tokens(120, 1), SamplingParams(max_tokens=1))
    again = engine.generate(tokens(110), SCORE)
    assert (again.costs.cached_tokens, again.prompt_logprobs) == (0, scored_alone(tokens(110)))
