"""Random submits, steps, cancels and failures against a pool that is too small, with the KV's contents simulated."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from small_model import small_runner

from llamita.kernels.layouts.paged import BLOCK
from llamita.model.capacity import Capacity
from llamita.server.core.blocks import BlockPool
from llamita.server.core.detokenizer import Detokenizer
from llamita.server.core.params import SamplingParams
from llamita.server.core.scheduler import Scheduler
from llamita.server.core.sequence import Sequence
from llamita.server.core.step import ScheduledSegment
from llamita.server.engine import Engine

SEEDED = settings(
    phases=["generate"], derandomize=True, deadline=None, database=None, max_examples=25
)


def together(sequences):
    """As one request's."""
    sequences = list(sequences)
    for sequence in sequences:
        sequence.group = sequences[0].group
    return sequences


class Traffic(RuleBasedStateMachine):
    @initialize(
        blocks=st.integers(4, 9), rows=st.sampled_from([4, 40, 200]), prefix_cache=st.booleans()
    )
    def start(self, blocks, rows, prefix_cache):
        self.pool = BlockPool(blocks)
        self.capacity = Capacity(rows=rows, logit_rows=4, sequences=4)
        self.scheduler = Scheduler(self.pool, self.capacity, blocks * BLOCK, prefix_cache)
        self.kv = {}  # for each slot, everything that its keys and values depend on

    def live(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    @rule(
        runs=st.lists(
            st.tuples(st.integers(0, 1), st.sampled_from([1, 30, 32])), min_size=1, max_size=2
        ),
        max_tokens=st.sampled_from([1, 3, 35, 64]),
        salt=st.sampled_from(["", "private"]),
        n=st.sampled_from([1, 1, 2, 5]),
    )
    def submit(self, runs, max_tokens, salt, n):
        prompt = [token for token, count in runs for _ in range(count)]
        params = SamplingParams(cache_salt=salt)
        self.scheduler.waiting += together(
            Sequence(prompt, params, max_tokens, (), Detokenizer(params)) for _ in range(n)
        )

    @precondition(live)
    @rule(
        tokens=st.lists(st.integers(0, 1), min_size=1, max_size=3), steps=st.sampled_from([1, 10])
    )
    def run(self, tokens, steps):
        for step in range(steps):
            self.step(tokens[step % len(tokens)])

    @precondition(live)
    @rule(choice=st.integers(0, 9), failed=st.booleans())
    def cancel(self, choice, failed):
        self.scheduler.remove(self.live()[choice % len(self.live())], trust_kv=not failed)

    def step(self, token):
        streams, prefills, spare_rows = self.scheduler.schedule(lambda sequence: True)
        batch = []
        for each in self.scheduler.table.at(streams):
            drafts = [each.tokens[-1]] * min(spare_rows, each.tokens_left - 1, 3)
            fits = self.scheduler.allocate(each, len(each.tokens) + len(drafts))
            batch.append(ScheduledSegment.with_drafts(each, drafts if fits else []))
        batch += prefills
        assert batch or not self.live(), "there is work, but none was scheduled"
        assert sum(len(work.segment.tokens) for work in batch) <= self.capacity.rows
        assert sum(work.segment.logits for work in batch) <= self.capacity.logit_rows
        assert all(
            any(work.sequence is each for work in batch)
            for each in self.scheduler.running
            if each.decoding
        )
        for work in batch:
            sequence, segment, drafts = work.sequence, work.segment, list(work.drafts)
            tokens = sequence.tokens[: segment.start] + list(segment.tokens)
            for position in range(len(tokens)):
                slot = segment.blocks[position // BLOCK], position % BLOCK
                content = sequence.params.cache_salt, bytes(tokens[: position + 1])
                if position >= segment.start:
                    self.kv[slot] = content
                assert self.kv[slot] == content
            computed, finished = len(tokens) - len(drafts), None
            if segment.logits:
                finished = sequence.append_and_check(token, None, 1)
                while drafts and drafts.pop(0) == token and not finished:
                    computed, finished = computed + 1, sequence.append_and_check(token, None, 1)
            self.scheduler.advance(sequence, computed)
            self.scheduler.table.positions[sequence.index] = computed
            if finished:
                self.scheduler.remove(sequence)

    @invariant()
    def the_pool_balances(self):
        held = Counter(block for sequence in self.scheduler.running for block in sequence.blocks)
        assert self.pool.in_use == len(held)
        assert not any(sequence.blocks for sequence in self.scheduler.waiting)
        for sequence in self.scheduler.running:
            assert all(held[block] == 1 for block in sequence.blocks[sequence.computed // BLOCK :])

    def teardown(self):
        if not hasattr(self, "pool"):
            return
        while self.live():
            self.step(0)
        assert sorted(self.pool.allocate((), self.pool.total)) == list(range(self.pool.total))


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(SEEDED, max_examples=60, stateful_step_count=30)


@SEEDED
@given(
    sizes=st.lists(st.integers(1, 12), min_size=1, max_size=3),
    blocks=st.sampled_from([12, 20, 256]),
    arrival=st.integers(0, 60),
    prefix_cache=st.booleans(),
)
def test_a_small_request_starts_within_four_steps_and_nobodys_answer_changes(
    sizes, blocks, arrival, prefix_cache
):
    def create(engine, seed, max_tokens):
        return engine.create([seed % 7, 8, 9], SamplingParams(max_tokens, seed=seed, logprobs=0))

    def answers(sequences):
        return [[(output.token, output.logprobs) for output in each.outputs] for each in sequences]

    engine = Engine(small_runner(threads=1, blocks=blocks, sequences=8), prefix_cache=prefix_cache)
    seeds = iter(range(100))
    large = [
        each
        for size in sizes
        for each in together(create(engine, next(seeds), 70) for _ in range(size))
    ]
    engine.scheduler.waiting += large
    for _ in range(arrival):
        engine.step()
    engine.add(small := create(engine, 99, 1))
    for _ in range(4):
        engine.step()
    assert small.finish_reason == "length"
    engine.run([])
    assert engine.scheduler.pool.in_use == 0
    roomy = Engine(small_runner(threads=1))
    expected = roomy.run(
        [*(create(roomy, seed, 70) for seed in range(len(large))), create(roomy, 99, 1)]
    )
    assert answers([*large, small]) == answers(expected)


@SEEDED
@given(sizes=st.lists(st.integers(1, 20), min_size=2, max_size=5), gap=st.integers(0, 3))
def test_requests_come_to_hold_even_shares_of_the_batch(sizes, gap):
    engine, requests = Engine(small_runner(threads=1, sequences=12)), []
    for size in sizes:
        requests.append(
            together(engine.create([1], SamplingParams(900, seed=seed)) for seed in range(size))
        )
        engine.scheduler.waiting += requests[-1]
        for _ in range(gap):
            engine.step()
    for _ in range(12):
        engine.step()
    shares = [sum(each in engine.scheduler.running for each in request) for request in requests]
    assert sum(shares) == min(sum(sizes), 12)
    assert all(
        share == size or share >= max(shares) - 1 for share, size in zip(shares, sizes, strict=True)
    )
    preemptions = engine.scheduler.preemptions
    engine.step()
    assert engine.scheduler.preemptions == preemptions
