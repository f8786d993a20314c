"""The engine from Python, with no HTTP."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from small_model import SMALL, small_runner
from torch.profiler import profile

from llamita.kernels.batch import Segment
from llamita.kernels.cpu.library import NativeProgram
from llamita.kernels.layouts.paged import BLOCK
from llamita.kernels.ops import StepShape
from llamita.kernels.sampling import RowParams
from llamita.model.capacity import Capacity
from llamita.server.core.params import RequestError
from llamita.server.engine import Engine, SamplingParams
from llamita.server.requests.metrics import report

GREEDY = SamplingParams(temperature=0, max_tokens=12)
COUNTING = "one, two, three, four, five, six,"


def tokens(count):
    return [index * index % SMALL.vocab for index in range(count)]


def test_the_real_model_makes_sense(real_engine):
    assert "Paris" in real_engine.generate("Q: What is the capital of France?\nA:", GREEDY).text


def test_a_stop_string_ends_the_text_before_it(real_engine):
    sequence = real_engine.generate(COUNTING, replace(GREEDY, stop=["ht, ni"]))
    assert (sequence.text, sequence.finish_reason) == (" seven, eig", "stop")


def test_the_end_token_stops_unless_it_is_ignored(real_engine):
    ending = replace(GREEDY, logit_bias={next(iter(real_engine.text.end_tokens)): 100})
    stopped, ignored = (
        real_engine.generate(COUNTING, replace(ending, ignore_eos=flag)) for flag in (False, True)
    )
    assert (len(stopped.outputs), stopped.finish_reason) == (1, "stop")
    assert (len(ignored.outputs), ignored.finish_reason) == (12, "length")


def test_drafts_cut_the_steps_of_a_copy(real_engine):
    engine = Engine(real_engine.runner, real_engine.text)
    line = (
        "Order 4471 leaves Gdansk on Tuesday with nineteen crates of pickled walnuts and a tuba.\n"
    )
    sequence = engine.generate(line * 3, replace(GREEDY, max_tokens=48))
    assert sequence.text.startswith(line)
    assert engine.steps["linear", "native"] == 48 - sequence.costs.accepted < 16


@pytest.mark.parametrize("filters", [{}, {"top_k": 4}, {"top_p": 0.5}, {"min_p": 0.3}])
def test_seeds_draw_from_the_filtered_distribution(filters):
    engine = Engine(small_runner())
    chances = (engine.runner.logits([Segment([3], 0, [0], 1)])[0] / 0.6).softmax(0)
    ranked = chances.sort(descending=True).values
    nucleus = ranked[(ranked.cumsum(0) < filters.get("top_p", 1) - 1e-6).sum()]
    chances *= chances >= max(
        ranked[filters.get("top_k", 0) - 1], nucleus, ranked[0] * filters.get("min_p", 0)
    )
    expected = 2000 * chances / chances.sum()

    requests = (
        engine.create([3], SamplingParams(1, temperature=0.6, seed=seed, **filters))
        for seed in range(2000)
    )
    counts = Counter(sequence.output_tokens[0] for sequence in engine.run(requests))
    drawn = torch.tensor([counts[token] for token in range(SMALL.vocab)])
    assert not drawn[expected == 0].any()
    assert ((drawn - expected).abs() <= 4 * expected.sqrt() + 1).all()


def test_a_sequence_that_grows_past_a_boundary_switches_backend():
    runner = small_runner(attention="naive:40,sdpa:45,native", linear="native:4,reference")
    engine = Engine(runner, speculate=False)
    prompt = [
        *tokens(36),
        4,
        41,
    ]  # after which no two tokens come close enough for rounding to choose
    sequence = engine.generate(prompt, GREEDY)
    assert report([sequence], runner)["backends"] == {
        "prefill": {"attention": ["naive"], "linear": ["reference"]},
        "decode": {"attention": ["naive", "sdpa", "native"], "linear": ["native"]},
    }
    assert [engine.steps["attention", name] for name in ("naive", "sdpa", "native")] == [3, 5, 4]
    assert sequence.output_tokens == Engine(small_runner()).generate(prompt, GREEDY).output_tokens


def test_a_long_prompt_does_not_stall_a_stream():
    engine = Engine(small_runner(), speculate=False)
    stream, long = (
        engine.create([1], replace(GREEDY, max_tokens=50)),
        engine.create(tokens(1000), GREEDY),
    )
    engine.add(stream)
    engine.step()
    engine.add(long)
    engine.step()  # which had begun
    for step in range(1, 6):
        engine.step()
        assert (len(stream.outputs), long.computed) == (
            2 + step,
            step * Capacity.rows_beside_decodes,
        )


def test_whole_blocks_of_a_prefix_are_reused_under_the_same_salt():
    engine = Engine(small_runner())
    requests = [(100, ""), (100, ""), (96, ""), (100, "other"), (70, "other")]
    runs = [
        engine.generate(tokens(length), replace(GREEDY, cache_salt=salt))
        for length, salt in requests
    ]
    assert [run.costs.cached_tokens for run in runs] == [0, 96, 64, 0, 64]
    assert report([runs[1]], engine.runner)["timings"]["prompt_n"] == 4


def test_prompts_that_arrive_together_compute_their_shared_prefix_once():
    engine = Engine(small_runner())
    runs = engine.run(engine.create([*tokens(100), ending], GREEDY) for ending in range(4))
    assert [run.costs.cached_tokens for run in runs] == [0, 96, 96, 96]


def test_a_request_that_ends_before_its_first_token_has_no_time_to_it():
    engine = Engine(small_runner())
    engine.add(sequence := engine.create(tokens(1000), GREEDY))
    engine.step()
    timings = report([sequence], engine.runner)["timings"]
    assert (timings["ttft_ms"], timings["prompt_n"], timings["predicted_n"]) == (None, 512, 0)


def test_a_request_that_can_never_fit_is_refused():
    engine = Engine(small_runner(blocks=2))
    assert len(engine.generate(tokens(2 * BLOCK - 12), GREEDY).outputs) == 12
    with pytest.raises(RequestError, match="LLAMITA_KV_CACHE_MB"):
        engine.create(tokens(2 * BLOCK - 11), GREEDY)


def allocator_peak(action):
    """The most that torch's allocator held at once during `action`, and its result."""
    with profile(profile_memory=True) as recorded:
        result = action()
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(
        accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0)
    ), result


def test_a_decode_step_is_one_native_call_that_allocates_nothing():
    runner = small_runner()
    segments = [Segment([5], 300, range(10), 1), Segment([6], 3, [10], 1)]
    draws = [RowParams(0.8, 0, 0.95, 0, 0.5)] * 2
    assert isinstance(runner.prepare(segments).whole.program, NativeProgram)
    runner.run_segments(segments, draws)
    runner.selection.registry = None  # so that a look-up would fail
    assert allocator_peak(lambda: runner.run_segments(segments, draws))[0] == 0


@pytest.mark.parametrize("linear", ["native", "reference"])
@pytest.mark.parametrize("attention", ["native", "naive", "sdpa"])
def test_the_activation_figure_agrees_with_the_allocator(attention, linear, monkeypatch):
    """Buffers are mapped outside the allocator, so here they come from it, sized to just this step."""
    runner = small_runner(attention=attention, linear=linear, logit_rows=1)
    monkeypatch.setattr(
        type(runner.device), "reserve", lambda _, nbytes: torch.zeros(nbytes, dtype=torch.uint8)
    )

    rotations = runner.network.rotations

    def step():
        runner.network = type(runner.network)(
            runner.model, runner.batch, runner.device, torch.float32, StepShape(512, 1, 512)
        )
        runner.network.rotations = rotations
        return runner.run_segments([Segment(tokens(512), 0, range(16), 1)], [RowParams()])

    peak, result = allocator_peak(step)
    assert result.activation_bytes == pytest.approx(peak, rel=0.03)
