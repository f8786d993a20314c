"""The next step begins before the last one's tokens are read, and leaves no trace if it is not wanted."""

import gc
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from small_model import small_runner
from texts import engine_grammar

from llamita.kernels.batch import Batch
from llamita.kernels.layouts.paged import BLOCK
from llamita.model import runner as runners
from llamita.server.engine import Engine, SamplingParams
from llamita.server.requests.metrics import report

SEEDED = SamplingParams(max_tokens=60, temperature=1, seed=5, logprobs=1, presence_penalty=0.5)


def plain(**settings):
    return Engine(small_runner(**settings), speculate=False)


def in_turn(engine):
    engine.scheduler.schedule_ahead = lambda is_ready: None
    return engine


def steps_begun_early(engine, *sequences):
    count = 0
    for sequence in sequences:
        engine.add(sequence)
    while engine.busy:
        engine.step()
        count += engine.in_flight is not None
    return count


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_every_step_but_the_first_is_begun_early(threads):
    engine = plain(threads=threads)
    sequence = engine.create([1, 2, 3], SEEDED)
    assert steps_begun_early(engine, sequence) == 60 - 1
    expected = in_turn(plain()).generate([1, 2, 3], SEEDED)
    assert [(each.token, each.logprobs) for each in sequence.outputs] == [
        (each.token, each.logprobs) for each in expected.outputs
    ]


def test_streams_stay_overlapped_as_others_open_blocks_end_or_wait():
    """Some stream is at a block's edge in most steps, and four wait for a place."""
    requests = [
        ([1 + place] * (1 + 2 * place), replace(SEEDED, max_tokens=70 + place // 6, seed=-place))
        for place in range(16)
    ]
    requests[3] = requests[3][0], SamplingParams(40, temperature=1, seed=2**64 - 1)
    engine = plain(sequences=12)
    sequences = [engine.create(*each) for each in requests]
    early = steps_begun_early(engine, *sequences)
    assert early > 0.9 * engine.steps["linear", "native"]
    alone = in_turn(plain())
    for sequence, request in zip(sequences, requests, strict=True):
        expected = alone.generate(*request)
        assert sequence.tokens == expected.tokens
        assert sequence.costs.peak_blocks == expected.costs.peak_blocks


def test_prompts_that_keep_arriving_are_overlapped_too():
    engine, alone = plain(sequences=6, rows=40), in_turn(plain())
    requests = [
        ([1 + place] * 7 * (1 + place), replace(SEEDED, max_tokens=9)) for place in range(20)
    ]
    sequences = [engine.create(*each) for each in requests]
    assert steps_begun_early(engine, *sequences) == engine.steps["linear", "native"] - 1
    for sequence, request in zip(sequences, requests, strict=True):
        expected = alone.generate(*request)
        assert (sequence.tokens, sequence.logprobs) == (expected.tokens, expected.logprobs)
        assert sequence.costs.peak_blocks == expected.costs.peak_blocks
        assert {phase for phase, _ in sequence.costs.backends} == {"prefill", "decode"}


def test_a_device_with_its_own_memory_gets_every_input_and_returns_every_result(monkeypatch):
    """As on a GPU, the batch that the kernels read is not the one that the host writes."""

    def apart_from_the_host(*sizes):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "to", lambda tensor, _: tensor.clone())
            return Batch(*sizes)

    engine = plain(sequences=5)
    monkeypatch.setattr(runners, "Batch", apart_from_the_host)
    runner = small_runner(sequences=5)
    assert runner.batch.tokens.device.data_ptr() != runner.batch.tokens.host.ctypes.data
    requests = [
        ([1 + place] * (3 + 40 * place % 170), replace(SEEDED, max_tokens=3 + 11 * place % 50))
        for place in range(14)
    ]
    apart = Engine(runner, speculate=False)
    sequences = [apart.create(*each) for each in requests]
    assert steps_begun_early(apart, *sequences) > 50
    for sequence, expected in zip(
        sequences, engine.run(engine.create(*each) for each in requests), strict=True
    ):
        assert (sequence.tokens, sequence.logprobs) == (expected.tokens, expected.logprobs)


def test_a_rule_takes_effect_in_the_midst_of_steps_that_repeat():
    engine = plain(attention="native:20,sdpa")
    sequence = engine.generate([1, 2, 3], replace(SEEDED, max_tokens=25))
    assert (engine.steps["attention", "native"], engine.steps["attention", "sdpa"]) == (18, 7)
    assert [used["attention"] for _, used in sequence.costs.backends][1:] == [["native"], ["sdpa"]]


def test_a_backend_that_needs_python_is_not_run_early():
    engine = plain(attention="sdpa")
    assert steps_begun_early(engine, engine.create([1, 2, 3], replace(SEEDED, max_tokens=5))) == 0


def test_a_step_past_a_stop_leaves_no_trace():
    def traces(engine, stop):
        engine.generate([7] * 2 * BLOCK, replace(SEEDED, max_tokens=1))  # fills the cache
        sequence = engine.generate([1, 2, 3], replace(SEEDED, stop_token_ids=(stop,)))
        metrics, pool = report([sequence], engine.runner), engine.scheduler.pool
        assert engine.in_flight is None and sequence.finish_reason == "stop"
        counts = metrics["timings"]["predicted_n"], metrics["memory"]["kv_bytes"], engine.steps
        return sequence.tokens, counts, pool.in_use, pool._block_of

    for stop in set(plain().generate([1, 2, 3], SEEDED).output_tokens):
        assert traces(plain(blocks=3), stop) == traces(in_turn(plain(blocks=3)), stop)


def test_a_newcomer_waits_for_no_more_than_the_step_that_has_begun():
    engine = plain()
    engine.add(engine.create([1], SEEDED))
    while not engine.in_flight:
        engine.step()
    engine.add(newcomer := engine.create([2], SEEDED))
    engine.step()
    engine.step()
    assert len(newcomer.outputs) == 1


def test_masks_are_made_beside_the_step_when_nothing_is_drafted(real_engine):
    grammar = engine_grammar(real_engine, {"type": "string"})
    early, late = (Engine(real_engine.runner, real_engine.text, speculate=False) for _ in range(2))
    params = replace(SEEDED, max_tokens=12, min_tokens=12)
    sequence = early.create("Say hello:", params, grammar)
    assert steps_begun_early(early, sequence) > 0
    assert (
        sequence.tokens == in_turn(late).run([late.create("Say hello:", params, grammar)])[0].tokens
    )


def test_an_engine_may_be_dropped_in_mid_step():
    for _ in range(20):
        engine = plain(threads=3)
        engine.add(engine.create([1] * 5, SEEDED))
        engine.step()
        engine.step()
        assert engine.in_flight
        del engine
        gc.collect(0)


def test_a_program_may_end_in_mid_step():
    program = """
from small_model import small_runner
from llamita.server.engine import Engine, SamplingParams
engine = Engine(small_runner(), speculate=False)
engine.add(engine.create([1], SamplingParams(9)))
engine.step(), engine.step()
assert engine.in_flight
"""
    ended = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[2] / "support",
        capture_output=True,
    )
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.parametrize("attention", ["native", "sdpa"])
def test_a_prompt_leaves_the_queue_when_its_own_step_starts(monkeypatch, attention):
    engine, times = plain(attention=attention, rows=8), []
    launch, sample = engine.runner.launch, engine.runner.sample

    def noting(call):
        return lambda *args: times.append(time.perf_counter()) or call(*args)

    monkeypatch.setattr(engine.runner, "launch", noting(launch))
    monkeypatch.setattr(engine.runner, "sample", noting(sample))
    params = SamplingParams(max_tokens=1)
    first, second = engine.run([engine.create([token] * 8, params) for token in (3, 4)])
    assert first.costs.started <= times[0] <= times[1] <= second.costs.started <= times[2]
