"""Prometheus metrics. With several models, those that belong to one have the label `model`."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from llamita.server.reload.status import Reloads
from llamita.server.requests.models import Model, Models

SECONDS = (
    *(0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 30, 60, 120, 300),
)
HISTOGRAMS = {
    "queue": "From a request's arrival to its first step",
    "time_to_first_token": "From a request's arrival to its first token",
    "request_latency": "From a completed request's arrival to its end",
    "inter_token": "Between the tokens of a finished request's sequence",
}
# Each has its meaning, and then its labels.
COUNTERS = {
    "requests": ("Finished requests", "outcome"),
    "served_tokens": ("Tokens of finished requests, each once", "kind"),
    "draft_tokens": ("Speculated tokens of finished requests", "outcome"),
    "preemptions": ("Sequences that gave up their KV",),
    "steps": ("Steps by the backends that ran", "op", "backend"),
}
GAUGES = {
    "kv_pool_blocks": ("KV blocks, each once", "state"),
    "sequences": ("Unfinished sequences", "state"),
    "memory_bytes": ("Memory", "kind"),
}


class Histogram:
    """The library's takes two locks for each value, and has labels that no reload could change."""

    def __init__(self) -> None:
        self.counts, self.seconds = [0] * (len(SECONDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(SECONDS, seconds)] += 1
        self.seconds += seconds

    def observe_gaps(self, times: list[float]) -> None:
        for earlier, later in pairwise(times):
            self.counts[bisect_left(SECONDS, later - earlier)] += 1
        self.seconds += times[-1] - times[0] if times else 0

    def buckets(self) -> list[tuple[str, float]]:
        bounds = map(floatToGoString, (*SECONDS, math.inf))
        return list(zip(bounds, accumulate(self.counts.copy()), strict=True))


class Histograms(NamedTuple):
    """In the order of HISTOGRAMS."""

    queue: Histogram
    first_token: Histogram
    latency: Histogram
    gaps: Histogram


class Metrics:
    def __init__(
        self,
        models: Models,
        snapshot: Callable[[Model], dict[str, Any]],
        refusals: Mapping[str, int],
        reloads: Callable[[], Reloads],
    ) -> None:
        self._models = models
        self._snapshot = snapshot
        self._refusals = refusals
        self._reloads = reloads
        # By the model's name.
        self.histograms: dict[str, Histograms] = defaultdict(
            lambda: Histograms(Histogram(), Histogram(), Histogram(), Histogram())
        )
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """Called by Prometheus at each scrape."""
        values = {model.name: _values(model, self._snapshot(model)) for model in self._models}
        label = ["model"] if len(values) > 1 else []
        for kind, families in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
            for name, (meaning, *labels) in families.items():
                family = kind(f"llamita_{name}", meaning, labels=labels + label)
                for model, own in values.items():
                    for key, value in own[name].items():
                        family.add_metric([*key, model] if label else key, value)
                if name == "memory_bytes":  # with no model
                    process = self._models.find(None).engine.runner.device.process_bytes()
                    family.add_metric(["process"], process)
                yield family
        for index, (name, meaning) in enumerate(HISTOGRAMS.items()):
            times = HistogramMetricFamily(f"llamita_{name}_seconds", meaning, labels=label)
            for model in values:
                each = self.histograms[model][index]
                times.add_metric([model] if label else [], each.buckets(), each.seconds)
            yield times
        yield _counter("refusals", "Requests that were not accepted", "status", self._refusals)
        reloads = self._reloads()
        outcomes = {"completed": reloads.completed, "failed": reloads.failed}
        yield _counter("reloads", "Reloads on SIGHUP", "outcome", outcomes)


def _counter(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"llamita_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _values(model: Model, now: dict[str, Any]) -> dict[str, dict[tuple[str, ...], float]]:
    """Of each family, by the values of its labels."""
    requests, tokens, pool = now["requests"], now["tokens"], model.engine.scheduler.pool
    places = {"in_use": pool.in_use, "reusable": min(pool.evictable, pool.total - pool.in_use)}
    memory = {kind.removesuffix("_bytes"): size for kind, size in now["memory"].items()}
    del memory["process"]
    by_one_label = {
        "requests": {each: requests[each] for each in ("completed", "cancelled", "error")},
        "served_tokens": {each: tokens[each] for each in ("prompt", "cached", "generated")},
        "draft_tokens": {
            "accepted": tokens["accepted"],
            "rejected": tokens["drafted"] - tokens["accepted"],
        },
        "kv_pool_blocks": places | {"empty": pool.total - sum(places.values())},
        "sequences": {each: requests[each] for each in ("running", "waiting")},
        "memory_bytes": memory,
    }
    values: dict[str, dict[tuple[str, ...], float]] = {
        name: {(label,): value for label, value in each.items()}
        for name, each in by_one_label.items()
    }
    steps = {tuple(key): float(count) for key, count in dict(model.engine.steps).items()}
    return values | {"preemptions": {(): now["kv"]["preemptions"]}, "steps": steps}
