"""Where a request's time and memory went: the `timings`, `memory` and `backends` of a reply."""

import time
from typing import Any

from llamita.model.encoder_runner import EncoderRunner
from llamita.model.runner import Runner
from llamita.server.core.costs import Costs
from llamita.server.core.sequence import Sequence


def report(
    sequences: list[Sequence], runner: Runner, draft: Runner | None = None
) -> dict[str, Any]:
    costs = [sequence.costs for sequence in sequences]
    last_token = max((each.times[-1] for each in sequences if each.times), default=None)
    prompt_n = sum(map(_computed_prompt_tokens, sequences))
    predicted_n = sum(sequence.generated for sequence in sequences)
    return metrics_of(costs, runner, prompt_n, draft, predicted_n, last_token)


def metrics_of(
    costs: list[Costs],
    runner: Runner | EncoderRunner,
    prompt_n: int,
    draft: Runner | None = None,
    predicted_n: int = 0,
    last_token: float | None = None,
) -> dict[str, Any]:
    """Over several sequences, counts add up and each time spans them all."""
    now = time.perf_counter()
    arrived = min(each.arrived for each in costs)
    started = min(each.started or now for each in costs)
    prefilled = [each.prefilled or now for each in costs]
    prompt_seconds = max(prefilled) - started
    predicted_seconds = last_token - min(prefilled) if last_token else 0
    blocks = min(sum(each.peak_blocks for each in costs), runner.kv.blocks)
    slots = min(sum(each.peak_slots for each in costs), runner.kv.slots)

    backends: dict[str, dict[str, list[str]]] = {
        phase: {"attention": [], "linear": []} for phase in ("prefill", "decode")
    }
    for phase, used in (entry for each in costs for entry in each.backends):
        for kind, names in used.items():
            backends[phase][kind] += [name for name in names if name not in backends[phase][kind]]
    by_model = {
        "draft_model_n": sum(each.model_drafted for each in costs),
        "draft_model_n_accepted": sum(each.model_accepted for each in costs),
    }
    return {
        "timings": {
            "queue_ms": _milliseconds(started - arrived),
            "ttft_ms": _milliseconds(min(prefilled) - arrived)
            if any(each.prefilled for each in costs)
            else None,
            "total_ms": _milliseconds(now - arrived),
            "cache_n": sum(each.cached_tokens for each in costs),
            "prompt_n": prompt_n,
            "prompt_ms": _milliseconds(prompt_seconds),
            "prompt_per_second": _rate(prompt_n, prompt_seconds),
            "predicted_n": predicted_n,
            "predicted_ms": _milliseconds(predicted_seconds),
            "predicted_per_second": _rate(predicted_n - 1, predicted_seconds),
            "draft_n": sum(each.drafted for each in costs),
            "draft_n_accepted": sum(each.accepted for each in costs),
            **(by_model if draft else {}),
        },
        "memory": {
            **model_bytes(runner, draft, blocks),
            **({"state_bytes": slots * runner.kv.slot_bytes} if runner.kv.slots else {}),
            "activation_peak_bytes": max(each.activation_bytes for each in costs),
            "process_bytes": runner.device.process_bytes(),
        },
        "backends": backends,
    }


def model_bytes(
    runner: Runner | EncoderRunner, draft: Runner | None, blocks: int
) -> dict[str, int]:
    """Of the weights, and of this many KV blocks. A draft model's count in both, and are also given alone."""
    weights, kv = (draft.weights_bytes, blocks * draft.kv.block_bytes) if draft else (0, 0)
    totals = {
        "weights_bytes": runner.weights_bytes + sum(adapter_bytes(runner).values()) + weights,
        "kv_bytes": blocks * runner.kv.block_bytes + kv,
    }
    return totals | ({"draft_weights_bytes": weights, "draft_kv_bytes": kv} if draft else {})


def adapter_bytes(runner: Runner | EncoderRunner) -> dict[str, int]:
    return runner.adapters.sizes if isinstance(runner, Runner) and runner.adapters else {}


def _computed_prompt_tokens(sequence: Sequence) -> int:
    """A request that was cancelled may not have reached the end of its prompt."""
    costs, length = sequence.costs, len(sequence.prompt)
    reached = length if costs.prefilled else min(sequence.computed, length)
    return max(reached - costs.cached_tokens, 0) if costs.started else 0


def _milliseconds(seconds: float) -> float:
    return round(max(seconds, 0) * 1000, 3)


def _rate(tokens: int, seconds: float) -> float:
    return round(tokens / seconds, 2) if seconds > 0 and tokens > 0 else 0.0
