"""What the server has done and is doing: /stats, the history of recent requests, and the log."""

import hashlib
import logging
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import asdict
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import Scope

from llamita.kernels.cpu.backend import Native
from llamita.kernels.layouts.paged import BLOCK
from llamita.server.core.blocks import BlockPool
from llamita.server.core.recurrent import RecurrentScheduler
from llamita.server.http.metrics import Metrics
from llamita.server.http.protocols.responses import ResponsesFormatter
from llamita.server.logs import log_request
from llamita.server.reload.live_models import LiveModels
from llamita.server.reload.status import Reloads
from llamita.server.requests.figures import adapter_bytes, model_bytes
from llamita.server.requests.models import GenerativeModel, Model

log = logging.getLogger(__name__)

HISTORY = 256
CALLER_IDS = {
    "x-request-id": "caller_id",
    "traceparent": "traceparent",
}  # to their names in the log
MAX_ID_LENGTH = 128
TOKEN_COUNTS = {
    "prompt": "prompt_n",
    "cached": "cache_n",
    "generated": "predicted_n",
    "drafted": "draft_n",
    "accepted": "draft_n_accepted",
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
        field: quote(headers[name][:MAX_ID_LENGTH], safe=":/")
        for name, field in CALLER_IDS.items()
        if name in headers
    }


def _state_figures(slots: BlockPool, slot_bytes: int) -> tuple[dict[str, Any], dict[str, int]]:
    """The `state` of /stats, and its part of `memory`."""
    counts = {"slots_total": slots.total, "slots_in_use": slots.in_use, "snapshots": slots.cached}
    return {"state": counts | {"slot_bytes": slot_bytes}}, {
        "state_bytes": slots.in_use * slot_bytes,
        "snapshot_bytes": slots.cached * slot_bytes,
        "state_pool_bytes": slots.total * slot_bytes,
    }


class Totals:
    """Of one model's finished requests."""

    def __init__(self) -> None:
        self.outcomes = Counter(dict.fromkeys(("completed", "cancelled", "error"), 0))
        self.tokens = Counter(dict.fromkeys(TOKEN_COUNTS, 0))
        self.by_name: Counter[str] = Counter()


class Stats:
    def __init__(self, models: LiveModels, preparing: Callable[[], int]) -> None:
        self.created = int(time.time())
        self._preparing = preparing
        self._models = models
        self._totals: dict[str, Totals] = defaultdict(Totals)  # by name, so they outlast a reload
        self.reloads = Reloads()
        device = models.find(None).engine.runner.device
        self._device = asdict(device) | {"isa": Native(device).isa}
        self._started = time.monotonic()
        self._refusals: Counter[str] = Counter()  # by HTTP status
        # Oldest first; it holds no text.
        self.history: OrderedDict[str, dict[str, Any]] = OrderedDict()
        self.metrics = Metrics(models, self.snapshot, self._refusals, lambda: self.reloads)

    def record(
        self, id: str, model: Model, name: str, outcome: str, figures: dict[str, Any], scope: Scope
    ) -> None:
        """`name` is the model's, or its adapter's."""
        id, timings, totals = shown_id(id), figures["timings"], self._totals[model.name]
        self.history[id] = {
            "id": id,
            "model": name,
            "finished": time.time(),
            "outcome": outcome,
            **figures,
        }
        if len(self.history) > HISTORY:
            self.history.popitem(last=False)
        totals.outcomes[outcome] += 1
        totals.by_name[name] += 1
        totals.tokens.update({kind: timings[field] for kind, field in TOKEN_COUNTS.items()})
        histograms = self.metrics.histograms[model.name]
        if timings["ttft_ms"] is not None:
            histograms.queue.observe(timings["queue_ms"] / 1000)
            histograms.first_token.observe(timings["ttft_ms"] / 1000)
        if outcome == "completed":
            histograms.latency.observe(timings["total_ms"] / 1000)
        rounded = {field: value and round(value, 1) for field, value in timings.items()}
        log_request(log, id, outcome, rounded | _caller_ids(scope) | {"model": name})

    def record_refusal(self, scope: Scope, status: int, error: dict[str, Any]) -> None:
        """The error's message is left out, since it may quote the request."""
        self._refusals[str(status)] += 1
        cause = {"status": status, "param": error["param"], "code": error["code"]}
        log_request(log, scope["llamita.id"], "refused", cause | _caller_ids(scope))

    def report(self, chosen: Model) -> dict[str, Any]:
        """/stats, with this model's figures at the top."""
        reloads = asdict(self.reloads)  # first, so that the rest is no older
        snapshots = {each: self.snapshot(each) for each in self._models}
        return (snapshots.get(chosen) or self.snapshot(chosen)) | {
            "models": list(snapshots.values()),
            "reloads": reloads | {"draining": [each.name for each in self._models.draining]},
        }

    def snapshot(self, model: Model) -> dict[str, Any]:
        engine, totals = model.engine, self._totals[model.name]
        runner, pool = engine.runner, engine.scheduler.pool
        draft, preemptions = None, 0
        states: dict[str, Any] = {}
        state_memory: dict[str, int] = {}
        if isinstance(model, GenerativeModel):
            draft, preemptions = model.engine.draft_runner, model.engine.scheduler.preemptions
        if isinstance(engine.scheduler, RecurrentScheduler):
            states, state_memory = _state_figures(engine.scheduler.state_pool, runner.kv.slot_bytes)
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
                "refused": self._refusals.total(),
            },
            "tokens": dict(totals.tokens),
            "kv": {
                "format": runner.kv.format,
                "blocks_total": pool.total,
                "blocks_in_use": pool.in_use,
                "blocks_recent_peak": pool.recent_peak,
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
