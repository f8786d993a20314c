"""Random submits, steps, cancels and failures against a pool that is too small, with the KV's contents simulated."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from llamita.kernels.memory.paged import BLOCK
from llamita.model.runner import Capacity
from llamita.server.engine.blocks import BlockPool
from llamita.server.engine.params import SamplingParams
from llamita.server.engine.scheduler import Scheduler
from llamita.server.engine.sequence import Sequence


class Traffic(RuleBasedStateMachine):
    @initialize(blocks=st.integers(4, 9), rows=st.sampled_from([4, 40, 200]), prefix_cache=st.booleans())
    def start(self, blocks, rows, prefix_cache):
        self.pool = BlockPool(blocks)
        self.capacity = Capacity(rows=rows, logit_rows=4, sequences=4)
        self.scheduler = Scheduler(self.pool, self.capacity, prefix_cache)
        self.kv = {}  # for each slot, everything that its keys and values depend on

    def live(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    @rule(
        runs=st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 30, 32])), min_size=1, max_size=2),
        max_tokens=st.sampled_from([1, 3, 35, 64]),
        salt=st.sampled_from(["", "private"]),
    )
    def submit(self, runs, max_tokens, salt):
        prompt = [token for token, count in runs for _ in range(count)]
        self.scheduler.waiting.append(Sequence(prompt, SamplingParams(cache_salt=salt), max_tokens))

    @precondition(live)
    @rule(tokens=st.lists(st.integers(0, 1), min_size=1, max_size=3), steps=st.sampled_from([1, 10]))
    def run(self, tokens, steps):
        for step in range(steps):
            self.step(tokens[step % len(tokens)])

    @precondition(live)
    @rule(choice=st.integers(0, 9), failed=st.booleans())
    def cancel(self, choice, failed):
        self.scheduler.remove(self.live()[choice % len(self.live())], trust_kv=not failed)

    def step(self, token):
        batch = self.scheduler.schedule()
        assert batch or not self.live(), "there is work, but none was scheduled"
        assert sum(len(work.chunk.tokens) for work in batch) <= self.capacity.rows
        assert sum(work.chunk.logits for work in batch) <= self.capacity.logit_rows
        assert all(any(work.sequence is each for work in batch) for each in self.scheduler.running if each.decoding)
        for sequence, chunk, drafts, _ in batch:
            tokens = sequence.tokens[: chunk.start] + list(chunk.tokens)
            for position in range(len(tokens)):
                slot = chunk.blocks[position // BLOCK], position % BLOCK
                content = sequence.params.cache_salt, bytes(tokens[: position + 1])
                if position >= chunk.start:
                    self.kv[slot] = content
                assert self.kv[slot] == content
            computed, finished = len(tokens) - len(drafts), None
            if chunk.logits:
                finished = sequence.append(token, None, 0)
                while drafts and drafts.pop(0) == token and not finished:
                    computed, finished = computed + 1, sequence.append(token, None, 0)
            self.scheduler.advance(sequence, computed)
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
        assert sorted(self.pool.claim((), self.pool.total)) == list(range(self.pool.total))


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=60, stateful_step_count=30, derandomize=True, deadline=None, database=None)
