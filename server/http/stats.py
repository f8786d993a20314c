"""What the server has done and is doing: /stats, the history of recent requests, Prometheus metrics and the log."""

import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from llamita.kernels.cpu.backend import Native
from llamita.kernels.memory.paged import BLOCK
from llamita.server.engine.sequence import Output
from llamita.server.engine.worker import Worker
from llamita.server.requests.figures import model_bytes

log = logging.getLogger(__name__)

HISTORY = 256
SECONDS = (
    0.001,
    0.002,
    0.003,
    0.005,
    0.0075,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    120,
    300,
)
TOKEN_COUNTS = {
    "prompt": "prompt_n",
    "cached": "cache_n",
    "generated": "predicted_n",
    "drafted": "draft_n",
    "accepted": "draft_n_accepted",
}


class Stats:
    def __init__(self, worker: Worker, model: str, preparing: Callable[[], int]) -> None:
        self._preparing = preparing
        self._worker = worker
        self._model = model
        device = worker.engine.runner.device
        self._device = asdict(device) | {"isa": Native(device).isa}
        self._started = time.monotonic()
        self._outcomes = Counter(dict.fromkeys(("completed", "cancelled", "error"), 0))
        self._refusals: Counter[str] = Counter()  # by HTTP status
        self._tokens = Counter(dict.fromkeys(TOKEN_COUNTS, 0))
        # Oldest first; it holds no text.
        self.history: OrderedDict[str, dict[str, Any]] = OrderedDict()
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(self)
        self._queue, self._first_token, self._between_tokens, self._latency = (
            prometheus.Histogram(
                f"llamita_{name}_seconds", meaning, buckets=SECONDS, registry=self.registry
            )
            for name, meaning in (
                ("queue", "From a request's arrival to its first step"),
                ("time_to_first_token", "From a request's arrival to its first token"),
                ("inter_token", "Between one sequence's tokens"),
                ("request_latency", "From a completed request's arrival to its end"),
            )
        )

    def record(self, id: str, outcome: str, figures: dict[str, Any]) -> None:
        timings = figures["timings"]
        self.history[id] = {"id": id, "finished": time.time(), "outcome": outcome, **figures}
        if len(self.history) > HISTORY:
            self.history.popitem(last=False)
        self._outcomes[outcome] += 1
        self._tokens.update({kind: timings[name] for kind, name in TOKEN_COUNTS.items()})
        if timings["ttft_ms"] is not None:
            self._queue.observe(timings["queue_ms"] / 1000)
            self._first_token.observe(timings["ttft_ms"] / 1000)
        if outcome == "completed":
            self._latency.observe(timings["total_ms"] / 1000)
        known = (
            f"{name}={round(value, 1)}" for name, value in timings.items() if value is not None
        )
        log.info("%s %s %s", id, outcome, " ".join(known))

    def record_gaps(self, outputs: list[Output], start: int) -> None:
        """The waits for the outputs from `start` on. Done as they come, since a whole request's would be a pause."""
        for index in range(max(start, 1), len(outputs)):
            self._between_tokens.observe(outputs[index].time - outputs[index - 1].time)

    def record_refusal(self, id: str, status: int, param: str | None) -> None:
        """The error's message is left out, since it may quote the request."""
        self._refusals[str(status)] += 1
        log.info("%s refused status=%d%s", id, status, f" param={param}" if param else "")

    def snapshot(self) -> dict[str, Any]:
        engine = self._worker.engine
        runner, pool = engine.runner, engine.scheduler.pool
        return {
            "model": self._model,
            "weights": runner.selection.format,
            "uptime_seconds": round(time.monotonic() - self._started, 1),
            "requests": {
                "running": self._worker.running,
                "waiting": self._worker.waiting,
                "preparing": self._preparing(),
                **self._outcomes,
                "refused": self._refusals.total(),
            },
            "tokens": dict(self._tokens),
            "kv": {
                "format": runner.kv.format,
                "blocks_total": pool.total,
                "blocks_in_use": pool.in_use,
                "blocks_recent_peak": pool.recent_peak,
                "blocks_cached": pool.cached,
                "block_tokens": BLOCK,
                "block_bytes": runner.kv.block_bytes,
                "preemptions": engine.scheduler.preemptions,
            },
            "memory": {
                **model_bytes(runner, engine.draft_runner, pool.in_use),
                "kv_pool_bytes": model_bytes(runner, engine.draft_runner, pool.total)["kv_bytes"],
                "activation_peak_bytes": engine.activation_peak_bytes,
                "process_bytes": runner.device.process_bytes(),
            },
            "device": self._device,
            "selection": runner.selection.describe(),
        }

    def collect(self) -> Iterator[Metric]:
        """Called by Prometheus at each scrape."""
        now = self.snapshot()
        sequences = {state: now["requests"][state] for state in ("running", "waiting")}
        memory = {kind.removesuffix("_bytes"): size for kind, size in now["memory"].items()}
        pool = self._worker.engine.scheduler.pool
        places = {"in_use": pool.in_use, "reusable": min(pool.idle, pool.total - pool.in_use)}
        places["empty"] = pool.total - sum(places.values())
        served = {kind: self._tokens[kind] for kind in ("prompt", "cached", "generated")}
        drafts = {
            "accepted": self._tokens["accepted"],
            "rejected": self._tokens["drafted"] - self._tokens["accepted"],
        }
        for family_type, name, meaning, label, values in (
            (CounterMetricFamily, "requests", "Finished requests", "outcome", self._outcomes),
            (
                CounterMetricFamily,
                "refusals",
                "Requests that were not accepted",
                "status",
                self._refusals,
            ),
            (
                CounterMetricFamily,
                "served_tokens",
                "Tokens of finished requests, each once",
                "kind",
                served,
            ),
            (
                CounterMetricFamily,
                "draft_tokens",
                "Speculated tokens of finished requests",
                "outcome",
                drafts,
            ),
            (GaugeMetricFamily, "kv_pool_blocks", "KV blocks, each once", "state", places),
            (GaugeMetricFamily, "sequences", "Unfinished sequences", "state", sequences),
            (GaugeMetricFamily, "memory_bytes", "Memory", "kind", memory),
        ):
            family = family_type(f"llamita_{name}", meaning, labels=[label])
            for key, value in values.items():
                family.add_metric([key], value)
            yield family
        yield CounterMetricFamily(
            "llamita_preemptions", "Sequences that gave up their KV", now["kv"]["preemptions"]
        )
        steps = CounterMetricFamily(
            "llamita_steps", "Steps by the backends that ran", labels=["op", "backend"]
        )
        for labels, count in dict(self._worker.engine.steps).items():
            steps.add_metric(labels, count)
        yield steps
