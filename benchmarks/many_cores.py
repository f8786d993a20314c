"""Simulated steps on many cores: each task's time is recorded on one, and replayed as the pool would deal them out.

A stage takes the longer of its slowest thread and its bytes over the bandwidth, and then the cost of synchronizing.
Left out: activations that move between caches, clocks that fall under load, and the server's Python.
"""

import argparse
import heapq
import random
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from llamita.kernels.batch import Segment
from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.ops import Linear
from llamita.model.capacity import Capacity
from llamita.model.convert.cache import cache_root
from llamita.model.convert.loader import ModelLoader
from llamita.model.runner import Runner
from llamita.server.commands.bench.work import op_name, work_of
from llamita.server.commands.output import markdown, name_device
from llamita.server.settings import Settings

PROMPT, STREAMS, TRACES = 512, 16, 5


class Stage(NamedTuple):
    op: str
    tasks: list[float]  # seconds
    setup: float  # that each thread spends before its first task
    nbytes: int


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Settings.model)
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 16, 64])
    parser.add_argument("--bandwidth", type=float, default=150, help="GB/s of all cores together")
    parser.add_argument("--sync", type=float, default=0.5, help="microseconds for each stage")
    parser.add_argument("--sync-each", type=float, default=0.05, help="and for each thread")
    parser.add_argument("--ops", action="store_true", help="also show where the time goes")
    options = parser.parse_args()

    loader = ModelLoader(options.model, cache_root(None))
    model = loader.load(Selection(probe("cpu"), options.weights), share=False)
    text = loader.text.tokenizer.encode(__doc__ * 20)
    blocks = [range(17 * each, 17 * (each + 1)) for each in range(STREAMS)]
    steps = {
        f"Prefill of {PROMPT}": [Segment(text[:PROMPT], 0, blocks[0], 1)],
        f"Decode after {PROMPT}": [Segment([text[PROMPT]], PROMPT, blocks[0], 1)],
        f"{STREAMS} streams after 64": [Segment([text[64]], 64, each, 1) for each in blocks],
    }
    runners = {
        threads: Runner(model, Selection(probe("cpu", threads), options.weights), Capacity())
        for threads in (1, *options.threads)
    }
    for runner in runners.values():
        runner.kv = runners[1].kv
    for each in reversed(blocks):
        runners[1].logits([Segment(text[:64], 0, each, 1)])

    rows = []
    for name, segments in steps.items():
        cells = []
        for threads, stages in record(runners, segments).items():
            by_op = replay(stages, threads, options)
            # Against the same tasks on one thread, so that the machine's noise cancels.
            alone = sum(stage.setup + sum(stage.tasks) for stage in stages)
            cells.append(f"{by_op.total() * 1e3:.2f} ms, {alone / by_op.total():.1f}x")
            if options.ops:
                print(
                    name,
                    threads,
                    *(f"{op} {ms * 1e3:.2f}" for op, ms in by_op.most_common()),
                    sep=" | ",
                )
        rows.append((name, *cells))
    print(f"Simulated, from {name_device(probe('cpu', 1))}")
    print(markdown(("Threads", *map(str, runners)), rows))


def record(runners: dict[int, Runner], segments: Sequence[Segment]) -> dict[int, list[Stage]]:
    """Each task's median time, in alternating traces."""
    traces, draw = defaultdict(list), random.Random(0)
    settings = [(0.8, 0, 0.95, 0, draw.random()) for _ in segments]
    for _ in range(TRACES):
        for threads, runner in runners.items():
            runner.batch.sampling.host[: len(settings)] = settings
            traces[threads].append(runner.prepare(segments).whole.program.trace())
    recorded = {}
    for threads, runner in runners.items():
        ops, times = runner.prepare(segments).whole.ops, defaultdict(list)
        for task in zip(*traces[threads], strict=True):
            times[task[0].op, task[0].round].append(median(each.seconds for each in task))
        last_round = dict(times.keys())
        recorded[threads] = [
            stage_of(ops[op], tasks, round == last_round[op])
            for (op, round), tasks in times.items()
        ]
    return recorded


def stage_of(op: object, tasks: list[float], reads: bool) -> Stage:
    """A thread's first task of a product also stages its few rows and starts its fetches."""
    setup = max(0, tasks[0] - median(tasks)) if isinstance(op, Linear) and reads else 0
    tasks[0] -= setup
    nbytes = work_of(op).bytes if reads else 0
    return Stage(op_name(op), tasks, setup, nbytes)


def replay(stages: list[Stage], threads: int, options: argparse.Namespace) -> Counter[str]:
    seconds: Counter[str] = Counter()
    for stage in stages:
        busy = min(threads, len(stage.tasks))
        sync = (options.sync + options.sync_each * busy) * 1e-6 if busy > 1 else 0
        reading = stage.nbytes / options.bandwidth / 1e9
        seconds[stage.op] += max(stage.setup + deal(stage.tasks, threads), reading) + sync
    return seconds


def deal(tasks: list[float], threads: int) -> float:
    """When the last ends, if each thread takes its own from the front, and then its neighbours' from the back."""
    cuts = [len(tasks) * lane // threads for lane in range(threads + 1)]
    lanes = [deque(tasks[start:end]) for start, end in pairwise(cuts)]
    # At a tie, those with tasks of their own come first.
    clocks = sorted((0.0, not lane, thread) for thread, lane in enumerate(lanes))
    for _ in tasks:
        clock, _, thread = heapq.heappop(clocks)
        others = (lanes[(thread + offset) % threads] for offset in range(threads))
        seconds = lanes[thread].popleft() if lanes[thread] else next(filter(None, others)).pop()
        heapq.heappush(clocks, (clock + seconds, False, thread))
    return max(clocks)[0]
