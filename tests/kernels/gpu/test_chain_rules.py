"""Holds a graph's kernels to the rules in kernels/gpu/chain.py, by watching the interpreter's loads and stores."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import triton.language as tl
from small_chain import FAMILIES, LLAMA, calls_of, make_runner
from triton.runtime.interpreter import InterpreterBuilder

from llamita.kernels.batch import Segment
from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.sampling import RowParams

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it watches the interpreter")


class Watcher:
    def __init__(self, monkeypatch):
        self.waited = True
        self.watch("set_grid_idx", self.begin_program, monkeypatch)
        self.watch("create_masked_load", lambda at, mask, *_: self.read(at, mask), monkeypatch)
        self.watch(
            "create_masked_store", lambda at, _, mask, *__: self.write(at, mask), monkeypatch
        )
        self.watch(
            "create_atomic_rmw", lambda _, at, __, mask, *___: self.write(at, mask), monkeypatch
        )
        monkeypatch.setattr(tl.target_info, "cuda_capability_geq", lambda _: True)
        monkeypatch.setattr(tl.extra.cuda, "gdc_wait", lambda: setattr(self, "waited", True))
        monkeypatch.setattr(tl.extra.cuda, "gdc_launch_dependents", lambda: None)

    def watch(self, name, look, monkeypatch):
        method = getattr(InterpreterBuilder, name)

        def watched(builder, *arguments, **options):
            look(*arguments)
            return method(builder, *arguments, **options)

        monkeypatch.setattr(InterpreterBuilder, name, watched)

    def begin_program(self, *_):
        self.end_program()
        self.waited = False

    def end_program(self):
        if not self.waited:
            self.breaches.add(f"{self.name} has a program that does not wait")
        self.waited = True

    def read(self, pointers, mask):
        if not self.waited:
            self.early.setdefault(self.name, []).append(pointers.data[mask.data.astype(bool)])

    def write(self, pointers, mask):
        self.written.append(pointers.data[mask.data.astype(bool)])
        if not self.waited:
            self.breaches.add(f"{self.name} writes before its wait")

    def run(self, calls):
        """Returns the rules that one graph breaks."""
        self.breaches, self.early, self.written = set(), {}, []
        if calls[0].constants.get("launch_pdl"):
            self.breaches.add("the first kernel starts early")
        for call in calls:
            if isinstance(call, Kernel):
                self.name = call.function.__name__
            else:
                first = (out := call.keywords["out"]).data_ptr()
                self.written.append(np.arange(first, first + out.nbytes, out.itemsize, np.uint64))
            call()
            self.end_program()
        written = np.concatenate(self.written)
        return self.breaches | {
            f"{name} reads early what the graph writes"
            for name, reads in self.early.items()
            if np.isin(np.concatenate(reads), written).any()
        }


STEPS = {
    # The drafts cross into a new block, whose start is not a row's position.
    "decodes": [Segment([1, 2, 3], 63, [0, 1, 2], 3, 1)],
    "mixed": [Segment([1, 2], 63, [0, 1, 2], 2, 1), Segment([4] * 65, 0, [3, 4, 5], 17)],
}


def primed(hopper, config):
    runner = make_runner(hopper, config, ranks=[4])
    for cache in runner.kv.layers:
        cache.write(torch.arange(63), *torch.randn(2, 63, config.kv_heads, config.head_dim))
    return runner


@pytest.mark.parametrize(
    ("family", "step"), [("llama", "decodes"), ("qwen3", "mixed"), ("qwen3.5", "decodes")]
)
def test_every_kernel_keeps_the_rules(hopper, monkeypatch, family, step):
    runner, watcher = primed(hopper, FAMILIES[family]), Watcher(monkeypatch)
    plans = runner.prepare(STEPS[step])
    params = RowParams(1, 5, 0.5, 0, 0.3, penalized=True, scored=True, top_logprobs=2)
    runner.batch.set_params(np.array([params] * runner.capacity.logit_rows, np.float32))
    assert watcher.run(calls_of(plans.whole)) == set()
    assert {"few_rows_kernel" if step == "decodes" else "prompts_kernel", "decodes_kernel"} <= {
        *watcher.early
    }
    assert watcher.run(calls_of(plans.plan(runner.sampler.ops(plans.ops[-1], True, True)))) == set()
    # The pool's other slots are NaN.
    assert runner.network.logits[: sum(each.logits for each in STEPS[step])].isfinite().all()
    if family != "qwen3.5":
        _, *rest = (each for each in calls_of(plans.whole) if isinstance(each, Kernel))
        assert all(each.constants["launch_pdl"] for each in rest)


def test_a_block_that_the_step_writes_would_be_seen_if_it_were_read_early(hopper, monkeypatch):
    runner, watcher = primed(hopper, replace(LLAMA, layers=1)), Watcher(monkeypatch)
    plan = runner.prepare(STEPS["decodes"]).forward
    runner.batch.cached.host[0] = 65
    assert watcher.run(calls_of(plan)) == {"decodes_kernel reads early what the graph writes"}
