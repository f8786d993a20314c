"""Prometheus metrics. With several models, those that belong to one have the label `model`."""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from llamita.server.http.stats import HISTOGRAMS, SECONDS, Stats
from llamita.server.requests.models import Model


class StatsCollector(Collector):
    def __init__(self, stats: Stats) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats, models = self._stats, list(self._stats.models)
        for of_each in zip(*map(self._families, models), strict=True):
            family = of_each[0]
            if len(models) > 1:
                family.samples = [
                    sample._replace(labels=sample.labels | {"model": model.name})
                    for model, own in zip(models, of_each, strict=True)
                    for sample in own.samples
                ]
            if family.name == "llamita_memory_bytes":  # with no model
                process = models[0].engine.runner.device.process_bytes()
                family.add_sample(family.name, {"kind": "process"}, process)
            yield family
        yield _by("status", Counter, "refusals", "Requests that were not accepted", stats.refusals)
        reloads = {"completed": stats.reloads.completed, "failed": stats.reloads.failed}
        yield _by("outcome", Counter, "reloads", "Reloads on SIGHUP", reloads)

    def _families(self, model: Model) -> Iterator[Metric]:
        now, totals = self._stats.snapshot(model), self._stats.totals[model.name]
        tokens, pool = totals.tokens, model.engine.scheduler.pool
        yield _by("outcome", Counter, "requests", "Finished requests", totals.outcomes)
        served = {each: tokens[each] for each in ("prompt", "cached", "generated")}
        yield _by(
            "kind", Counter, "served_tokens", "Tokens of finished requests, each once", served
        )
        drafts = {
            "accepted": tokens["accepted"],
            "rejected": tokens["drafted"] - tokens["accepted"],
        }
        yield _by(
            "outcome", Counter, "draft_tokens", "Speculated tokens of finished requests", drafts
        )
        preemptions = now["kv"]["preemptions"]
        yield Counter("llamita_preemptions", "Sequences that gave up their KV", preemptions)
        steps = Counter("llamita_steps", "Steps by the backends that ran", labels=["op", "backend"])
        for labels, count in dict(model.engine.steps).items():
            steps.add_metric(labels, count)
        yield steps

        blocks = {"in_use": pool.in_use, "reusable": min(pool.evictable, pool.total - pool.in_use)}
        blocks["empty"] = pool.total - sum(blocks.values())
        yield _by("state", Gauge, "kv_pool_blocks", "KV blocks, each once", blocks)
        sequences = {each: now["requests"][each] for each in ("running", "waiting")}
        yield _by("state", Gauge, "sequences", "Unfinished sequences", sequences)
        memory = {kind.removesuffix("_bytes"): size for kind, size in now["memory"].items()}
        del memory["process"]
        yield _by("kind", Gauge, "memory_bytes", "Memory", memory)

        bounds = list(map(floatToGoString, (*SECONDS, math.inf)))
        for name, times in totals.histograms.items():
            buckets = list(zip(bounds, accumulate(times.counts), strict=True))
            yield HistogramMetricFamily(
                f"llamita_{name}_seconds", HISTOGRAMS[name], buckets, times.seconds
            )


def _by(
    label: str, kind: type[Counter | Gauge], name: str, meaning: str, values: Mapping[str, int]
) -> Metric:
    family = kind(f"llamita_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
