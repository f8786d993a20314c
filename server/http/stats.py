"""What the server has done and is doing: /stats, the history of recent requests, and the log."""

import hashlib
import logging
import time
from bisect import bisect_left
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import Scope

from llamita.kernels.cpu.backend import Native
from llamita.kernels.layouts.paged import BLOCK
from llamita.server.core.recurrent import RecurrentScheduler
from llamita.server.http.protocols.responses import ResponsesFormatter
from llamita.server.logs import log_request
from llamita.server.reload.live_models import LiveModels
from llamita.server.requests.metrics import adapter_bytes, model_bytes
from llamita.server.requests.models import GenerativeModel, Model

log = logging.getLogger(__name__)

HISTORY = 256
# Headers, to their names in the log.
CALLER_IDS = {"x-request-id": "caller_id", "traceparent": "traceparent"}
MAX_ID_LENGTH = 128
TOKEN_COUNTS = {
    "prompt": "prompt_n",
    "cached": "cache_n",
    "generated": "predicted_n",
    "drafted": "draft_n",
    "accepted": "draft_n_accepted",
}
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


def shown_id(id: str) -> str:
    """A response's id unlocks its conversation, so only a digest of it is listed or logged."""
    if id.startswith(ResponsesFormatter.ID_PREFIX):
        return f"digest-{hashlib.sha256(id.encode()).hexdigest()[:16]}"
    return id


def _caller_ids(scope: Scope) -> dict[str, str]:
    """Escaped, so that a header cannot pass for another field."""
    headers = Headers(scope=scope)
    return {
        key: quote(headers[name][:MAX_ID_LENGTH], safe=":/")
        for name, key in CALLER_IDS.items()
        if name in headers
    }


@dataclass
class ReloadResult:
    error: str | None = None
    added: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    needs_restart: list[str] = field(default_factory=list)  # settings
    seconds: float = 0
    finished: float = 0


@dataclass(frozen=True)
class Reloads:
    completed: int = 0
    failed: int = 0
    loading: bool = False
    last: ReloadResult | None = None

    def after(self, result: ReloadResult) -> "Reloads":
        failed = result.error is not None
        return Reloads(self.completed + (not failed), self.failed + failed, False, result)


class Histogram:
    """prometheus_client's takes two locks for each value, and has labels that no reload could change."""

    def __init__(self) -> None:
        self.counts, self.seconds = [0] * (len(SECONDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(SECONDS, seconds)] += 1
        self.seconds += seconds

    def observe_gaps(self, times: list[float]) -> None:
        for earlier, later in pairwise(times):
            self.counts[bisect_left(SECONDS, later - earlier)] += 1
        self.seconds += times[-1] - times[0] if times else 0


class Totals:
    """Of one model's finished requests."""

    def __init__(self) -> None:
        self.outcomes = Counter(dict.fromkeys(("completed", "cancelled", "error"), 0))
        self.tokens = Counter(dict.fromkeys(TOKEN_COUNTS, 0))
        self.by_name: Counter[str] = Counter()
        self.histograms = {name: Histogram() for name in HISTOGRAMS}


class Stats:
    def __init__(self, models: LiveModels, preparing: Callable[[], int]) -> None:
        self.created = int(time.time())
        self._preparing = preparing
        self.models = models
        self.totals: dict[str, Totals] = defaultdict(Totals)  # by name, so they outlast a reload
        self.reloads = Reloads()
        device = models.find(None).engine.runner.device
        self._device = asdict(device) | {"isa": Native(device).isa}
        self._started = time.monotonic()
        self.refusals: Counter[str] = Counter()  # by HTTP status
        # Oldest first; it holds no text.
        self.history: OrderedDict[str, dict[str, Any]] = OrderedDict()

    def record(
        self, id: str, model: Model, name: str, outcome: str, metrics: dict[str, Any], scope: Scope
    ) -> None:
        """`name` is the model's, or its adapter's."""
        id, timings, totals = shown_id(id), metrics["timings"], self.totals[model.name]
        self.history[id] = {
            "id": id,
            "model": name,
            "finished": time.time(),
            "outcome": outcome,
            **metrics,
        }
        if len(self.history) > HISTORY:
            self.history.popitem(last=False)
        totals.outcomes[outcome] += 1
        totals.by_name[name] += 1
        totals.tokens.update({kind: timings[key] for kind, key in TOKEN_COUNTS.items()})
        histograms = totals.histograms
        if timings["ttft_ms"] is not None:
            histograms["queue"].observe(timings["queue_ms"] / 1000)
            histograms["time_to_first_token"].observe(timings["ttft_ms"] / 1000)
        if outcome == "completed":
            histograms["request_latency"].observe(timings["total_ms"] / 1000)
        rounded = {key: value and round(value, 1) for key, value in timings.items()}
        log_request(log, id, outcome, rounded | _caller_ids(scope) | {"model": name})

    def record_refusal(self, scope: Scope, status: int, error: dict[str, Any]) -> None:
        """The error's message is left out, since it may quote the request."""
        self.refusals[str(status)] += 1
        cause = {"status": status, "param": error["param"], "code": error["code"]}
        log_request(log, scope["llamita.id"], "refused", cause | _caller_ids(scope))

    def report(self, chosen: Model) -> dict[str, Any]:
        """/stats, with this model's metrics at the top."""
        reloads = asdict(self.reloads)  # first, so that the rest is no older
        snapshots = {each: self.snapshot(each) for each in self.models}
        return (snapshots.get(chosen) or self.snapshot(chosen)) | {
            "models": list(snapshots.values()),
            "reloads": reloads | {"draining": [each.name for each in self.models.draining]},
        }

    def snapshot(self, model: Model) -> dict[str, Any]:
        engine, totals = model.engine, self.totals[model.name]
        runner, pool = engine.runner, engine.scheduler.pool
        draft, preemptions = None, 0
        states: dict[str, Any] = {}
        state_memory: dict[str, int] = {}
        if isinstance(model, GenerativeModel):
            draft, preemptions = model.engine.draft_runner, model.engine.scheduler.preemptions
        if isinstance(engine.scheduler, RecurrentScheduler):
            slots, size = engine.scheduler.state_pool, runner.kv.slot_bytes
            states["state"] = {
                "slots_total": slots.total,
                "slots_in_use": slots.in_use,
                "snapshots": slots.cached,
                "slot_bytes": size,
            }
            state_memory = {
                "state_bytes": slots.in_use * size,
                "snapshot_bytes": slots.cached * size,
                "state_pool_bytes": slots.total * size,
            }
        sizes = adapter_bytes(runner)
        return {
            "model": model.name,
            "task": model.task,
            "weights": runner.selection.format,
            "adapters": [
                {
                    "name": name,
                    "merged": model.merged,
                    "bytes": sizes.get(name, 0),
                    "requests": totals.by_name[name],
                }
                for name in model.adapters
            ],
            "uptime_seconds": round(time.monotonic() - self._started, 1),
            "requests": {
                "running": model.worker.running,
                "waiting": model.worker.waiting,
                "preparing": self._preparing(),
                **totals.outcomes,
                "refused": self.refusals.total(),
            },
            "tokens": dict(totals.tokens),
            "kv": {
                "format": runner.kv.format,
                "blocks_total": pool.total,
                "blocks_in_use": pool.in_use,
                "blocks_recent_peak": pool.peak.read(pool.in_use),
                "blocks_cached": pool.cached,
                "block_tokens": BLOCK,
                "block_bytes": runner.kv.block_bytes,
                "preemptions": preemptions,
            },
            **states,
            "memory": {
                **model_bytes(runner, draft, pool.in_use),
                "kv_pool_bytes": model_bytes(runner, draft, pool.total)["kv_bytes"],
                **state_memory,
                "activation_peak_bytes": engine.activation_peak_bytes,
                "process_bytes": runner.device.process_bytes(),
            },
            "device": self._device,
            "selection": runner.selection.describe(),
        }
