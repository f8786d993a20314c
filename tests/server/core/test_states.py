"""What a model with recurrent layers computes again, and what its states cost."""

import random
from dataclasses import replace

import pytest
from small_model import FAMILIES, SMALL, guessing_at_random, small_runner
from test_same_answer import answer

from llamita.kernels.batch import Segment
from llamita.kernels.device import probe
from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.paged import BLOCK
from llamita.kernels.recurrent import StateSlots
from llamita.model.kv import block_bytes, pool_size, slot_bytes
from llamita.model.sources.random_weights import SHAPES
from llamita.server.engine import Engine, SamplingParams

PARAMS = SamplingParams(max_tokens=100, seed=1, logprobs=0)


@pytest.fixture(params=["lfm2", "qwen"])
def config(request):
    return FAMILIES[request.param]


def engine_of(config, slots=40, **options):
    return Engine(small_runner("int8", config=config, slots=slots), **options)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(SMALL.vocab), k=count)


@pytest.mark.parametrize("length", [200, 224])
def test_a_prompt_that_extends_another_or_parts_from_its_reply_reuses_all_but_a_block(
    config, length
):
    engine, plain = engine_of(config), engine_of(config, prefix_cache=False, speculate=False)
    first = engine.generate(tokens(length), PARAMS)
    for shared in (length + 99, length + 50, length, length - 9):
        prompt = [*first.tokens[:shared], (first.tokens[shared] + 1) % SMALL.vocab, 5]
        sequence = engine.generate(prompt, short := replace(PARAMS, max_tokens=3))
        assert sequence.costs.cached_tokens == shared // BLOCK * BLOCK
        assert answer(sequence) == answer(plain.generate(prompt, short))
    assert plain.scheduler.state_pool.cached == 0


def test_a_large_state_gets_a_snapshot_where_prompts_were_seen_to_part():
    engine, stem = engine_of(FAMILIES["qwen"]), tokens(200)
    runs = [engine.generate(stem + tokens(150, seed), PARAMS) for seed in range(1, 4)]
    assert [each.costs.cached_tokens for each in runs] == [0, 0, 192]


def test_a_long_reply_does_not_push_out_the_snapshots_of_prompts():
    engine = engine_of(FAMILIES["qwen"], slots=9)
    engine.generate(tokens(200), replace(PARAMS, max_tokens=1))
    long = engine.generate(tokens(70, 1), replace(PARAMS, max_tokens=700))
    for prompt, cached in ((tokens(200), 192), (long.tokens, 768), (long.prompt, 64)):
        assert engine.generate(prompt, replace(PARAMS, max_tokens=1)).costs.cached_tokens == cached


def test_chats_that_take_turns_each_keep_a_snapshot_after_many_that_are_over():
    """With the published model's slots, of which each turn fills four."""
    engine = engine_of(FAMILIES["qwen"], slots=26)
    params = replace(PARAMS, max_tokens=40)
    engine.scheduler._end_tokens = frozenset([0])
    for seed in range(100, 130):
        engine.generate(tokens(170, seed), params)
    chats = [tokens(150 + seed, seed) for seed in range(12)]
    for turn in range(3):
        for chat in chats:
            cached = engine.generate(list(chat), params).costs.cached_tokens
            assert cached >= len(chat) - 30 - 8 - BLOCK or not turn
            chat += tokens(30, turn)


def test_the_choices_of_one_prompt_compute_it_once(config):
    engine = engine_of(config)
    choices = engine.run(engine.create(tokens(300), replace(PARAMS, seed=n)) for n in range(4))
    assert [each.costs.cached_tokens for each in choices] == [0, 288, 288, 288]


def test_a_draft_model_with_states_guesses_as_if_it_had_read_everything(config):
    """It is the model itself, so any guess that is rejected came from a wrong state."""
    draft = small_runner("int8", config=config, slots=4)
    engine = guessing_at_random(engine_of(config, draft=draft), random.Random(0))
    for sequence in engine.run(engine.create(tokens(40, seed), PARAMS) for seed in range(3)):
        assert sequence.costs.model_accepted == sequence.costs.model_drafted
        assert sequence.costs.model_drafted or sequence.prompt == tokens(40, 2)


def test_a_failed_step_leaves_no_snapshot(config):
    engine = engine_of(config)
    engine.add(sequence := engine.create(tokens(100), PARAMS))
    engine.step()
    assert engine.scheduler.state_pool.cached
    engine._committer.finish(sequence, "error", FloatingPointError())
    assert engine.scheduler.state_pool.cached == engine.scheduler.state_pool.in_use == 0


@pytest.mark.parametrize("slots", [StateSlots(3, {}), StateSlots(0, {1: 3}), StateSlots(0, {2: 0})])
def test_a_state_outside_the_pool_never_reaches_a_kernel(config, slots):
    with pytest.raises(ValueError, match="a state is outside"):
        small_runner(config=config, slots=3).logits([Segment([0], 0, [0], 1, state=slots)])


@pytest.mark.parametrize(("shape", "slots"), [("lfm2-1.2b", 2880), ("qwen3.5-0.8b", 26)])
def test_states_come_out_of_the_pools_memory(shape, slots):
    config, cpu = SHAPES[shape], probe("cpu")
    size, block = pool_size(config, cpu, "int8", 1024), block_bytes(config, "int8")
    assert size.slots == slots
    assert 2**30 - block < size.blocks * block + size.slots * slot_bytes(config) <= 2**30
    with pytest.raises(LlamitaError, match="one block and two states"):
        pool_size(config, cpu, "int8", 0.5)
