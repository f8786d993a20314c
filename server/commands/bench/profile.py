"""`bench --profile`: time, bytes and FLOPs for each op, and a trace in the JSON format that Perfetto opens."""

import json
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from llamita.kernels.layouts.paged import blocks_for
from llamita.kernels.sampling import SAMPLING_COLUMNS, RowParams
from llamita.model.utils.json_files import failing_as
from llamita.server.commands.bench.op_cost import cost_of, op_name
from llamita.server.commands.bench.timed_run import TimedRun
from llamita.server.commands.files import write_text
from llamita.server.commands.models import Step
from llamita.server.commands.output import Json

GAP_NS = 2  # between neighbours, which a viewer that rounds could otherwise see overlapping

Sums = dict[tuple[str, str], Counter[str]]  # by op and backend


class Profiler:
    """Each run is a process in the trace, and starts at time zero, so that runs line up."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._events: list[Json] = []
        self._process = 0
        # Before measuring, so that a run is not lost.
        with failing_as(f"--profile needs a folder to write in, and {folder} is not"):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()

    def record(self, run: TimedRun, title: str) -> dict[str, list[Json]]:
        """Repeats a warm run, and returns each phase's sums by op and backend, slowest first."""
        self._process += 1
        self._add("M", "process_name", 0, {"name": title})
        self._add("M", "thread_name", 0, {"name": "steps"})
        clock, tables = 0, {}
        for phase, steps in run.phases.items():
            sums: Sums = defaultdict(Counter)
            for step in steps:
                clock = self._step(run, phase, step, clock, sums)
            ranked = sorted(sums.items(), key=lambda item: item[1]["nanoseconds"], reverse=True)
            tables[phase] = [
                {"op": op, "backend": backend, **figures} for (op, backend), figures in ranked
            ]
        return tables

    def save(self, tables: str) -> None:
        trace = json.dumps({"traceEvents": self._events, "displayTimeUnit": "ms"})
        write_text(self.folder / "ops.md", tables)
        write_text(self.folder / "trace.json", trace)

    def _step(self, run: TimedRun, phase: str, step: Step, start: int, sums: Sums) -> int:
        """Ops are laid end to end, after the time that filling the batch took. Returns the step's end."""
        runner, began = run.runner, time.perf_counter_ns()
        rows = sum(len(segment.tokens) for segment in step)
        logit_rows = sum(segment.logits for segment in step)
        runner.batch.sampling.host[:] = RowParams()[:SAMPLING_COLUMNS]
        plan = runner.prepare(step).whole
        clock = start + time.perf_counter_ns() - began
        timings = plan.profile()

        context = step[0].start + len(step[0].tokens)
        kv = len(step) * blocks_for(context) * runner.kv.block_bytes
        buffers = rows * runner.network.row_bytes + logit_rows * runner.network.logit_row_bytes
        held = {
            "weights": runner.weights_bytes,
            "kv": kv,
            "process": runner.device.process_bytes(),
        }
        for name, nbytes in held.items():
            self._add("C", name, start, {"bytes": nbytes})
        durations = [round(timing.seconds * 1e9) for timing in timings]
        sizes = {"rows": rows, "sequences": len(step), "context": context}
        self._add("X", phase, start, sizes, dur=(clock - start + sum(durations) + GAP_NS) / 1000)
        for (op, backend, _, temporaries), nanoseconds in zip(timings, durations, strict=True):
            name, cost = op_name(op), cost_of(op)._asdict()
            sums[name, backend].update(calls=1, nanoseconds=nanoseconds, **cost)
            details = {"backend": backend, "temporary_bytes": temporaries, **cost}
            self._add("X", name, clock, details, dur=max(0, nanoseconds - GAP_NS) / 1000)
            self._add("C", "activations", clock, {"bytes": buffers + temporaries})
            clock += nanoseconds
        return clock + 2 * GAP_NS

    def _add(self, kind: str, name: str, nanoseconds: int, args: Json, **fields: float) -> None:
        where = {"pid": self._process, "tid": self._process, "ts": nanoseconds / 1000}
        self._events.append({"ph": kind, "name": name, **where, "args": args, **fields})
