"""On the native backends, nothing but the request decides its tokens and logprobs, down to the last bit."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
from small_model import FAMILIES, SMALL, guessing_at_random, small_runner

from llamita.kernels import formats
from llamita.kernels.cpu import library
from llamita.server.engine import Engine, SamplingParams
from llamita.server.settings import Settings

ISAS = library.supported_isas(library.load())
EVENTS = ("cached", "preempted", "accepted", "rejected", "modelled", "ahead", "discarded")


def answer(sequence):
    return [
        (output.token, output.logprobs) for output in sequence.outputs
    ], sequence.prompt_logprobs


def alone(engine, requests):
    engine.scheduler.schedule_ahead = lambda is_ready: None
    return [answer(engine.generate(*request)) for request in requests]


def in_a_crowd(engine, requests, chance):
    """The requests arrive in any order, some steps apart."""
    sequences = [engine.create(*request) for request in requests]
    for sequence in chance.sample(sequences, len(sequences)):
        engine.add(sequence)
        for _ in range(chance.choice([0, 0, 1, 5])):
            engine.step()
    engine.run([])
    assert engine.scheduler.pool.in_use == 0
    assert not engine.runner.kv.slots or engine.scheduler.state_pool.in_use == 0
    return sequences


def count_overlap(engine, seen):
    resume = engine._take_in_flight

    def counting():
        step, resumed = engine.in_flight, resume()
        if step:
            seen.update(ahead=len(step.kept), discarded=len(step.dropped))
        return resumed

    engine._take_in_flight = counting


def random_requests(chance):
    stem = [chance.randrange(SMALL.vocab) for _ in range(560)]  # past two of attention's spans
    for _ in range(7):
        shared = stem[: chance.choice([0, 31, 64, 250, 500, 560])]
        params = SamplingParams(
            max_tokens=chance.randint(1, 70),
            temperature=chance.choice([0, 0, 0.2, 1]),
            top_k=chance.choice([0, 5]),
            top_p=chance.choice([1, 0.9]),
            seed=chance.getrandbits(63),
            presence_penalty=chance.choice([0, 0, 0, 0.5]),
            stop_token_ids=chance.choice([(), (chance.randrange(SMALL.vocab),)]),
            logprobs=chance.choice([None, 0, 3]),
            score_prompt=len(shared) < 100 and chance.random() < 0.4,
        )
        yield shared + [chance.randrange(SMALL.vocab) for _ in range(chance.randint(1, 12))], params


@pytest.mark.parametrize(
    ("format", "kv_format"),
    [*((name, "bf16") for name in formats.NAMES), ("int4", "int8"), ("fp8", "int8")],
)
@pytest.mark.parametrize("isa", ISAS)
def test_any_load_gives_the_plain_answer(isa, format, kv_format):
    assert_plain_under_any_load(SMALL, isa, format, kv_format)


@pytest.mark.parametrize(
    ("family", "isa", "kv_format"),
    [
        *(("gemma", isa, "int8") for isa in ISAS),
        ("gemma", ISAS[0], "bf16"),
        # The ops with state are in the float layers, which neighbouring instruction sets share.
        *((family, isa, "int8") for family in ("lfm2", "qwen") for isa in ISAS[::2]),
    ],
)
def test_any_load_gives_the_plain_answer_with_windows_and_states(family, isa, kv_format):
    assert_plain_under_any_load(FAMILIES[family], isa, "int8", kv_format)


def assert_plain_under_any_load(config, isa, format, kv_format):
    chance = random.Random(f"{isa} {format}")
    make_runner = partial(
        small_runner,
        format,
        isa,
        kv_format=kv_format,
        two_stages=kv_format == "int8",
        config=config,
    )
    plain = Engine(make_runner(threads=1, rows=1024, slots=2), prefix_cache=False, speculate=False)
    seen = Counter()
    for rounds in range(40):
        if rounds >= 2 and all(seen[event] for event in EVENTS):
            return
        requests = list(random_requests(chance))
        expected = alone(plain, requests)
        rows = chance.choice([9, 33, 150, 512])
        sizes = {
            "blocks": chance.choice([21, 22, 256]),
            "rows": rows,
            "logit_rows": 9,
            "sequences": 8,
        }
        if config.recurrent_layers:
            sizes["slots"] = chance.choice([2, 5, 12, 100])
        draft = small_runner("int4", isa, 1, config=config, **sizes) if rounds % 2 else None
        engine = Engine(make_runner(chance.randint(1, 4), **sizes), draft=draft)
        count_overlap(guessing_at_random(engine, chance) if draft else engine, seen)
        for _ in ("cold", "warm"):
            sequences = in_a_crowd(engine, requests, chance)
            assert list(map(answer, sequences)) == expected
            for costs in (sequence.costs for sequence in sequences):
                seen.update(
                    cached=costs.cached_tokens, preempted=costs.preemptions, accepted=costs.accepted
                )
                seen.update(rejected=costs.drafted - costs.accepted, modelled=costs.model_accepted)
    pytest.fail(f"some kind of load never occurred: {seen}")


def test_the_real_model_gives_the_plain_answer(real_engine):
    passage = (
        "The lighthouse keeper counted eleven ships before dawn, and wrote each name in a green book. "
        * 5
    )
    params = SamplingParams(
        max_tokens=40, temperature=0.8, top_p=0.95, seed=7, logprobs=2, ignore_eos=True
    )
    requests = [
        (passage, replace(params, temperature=0)),
        (passage + "Nobody knew why, until", params),
        ("Once upon a time", params),
        ("def fibonacci(n):", replace(params, score_prompt=True)),
    ]
    expected = alone(
        Engine(real_engine.runner, real_engine.text, prefix_cache=False, speculate=False), requests
    )
    tight = Engine.load(Settings(device="cpu", threads=3, kv_cache_mb=3.2))
    costs = []
    for seed in range(2):
        sequences = in_a_crowd(tight, requests, random.Random(seed))
        assert list(map(answer, sequences)) == expected
        costs += [sequence.costs for sequence in sequences]
    assert all(
        any(getattr(each, event) for each in costs)
        for event in ("cached_tokens", "preemptions", "accepted")
    )
