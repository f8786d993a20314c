"""From replies to the JSON document of one server's runs. Failed requests count only as errors."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from itertools import pairwise
from statistics import fmean, quantiles
from typing import NamedTuple

from llamita.server.commands.load.stream import TimedReply
from llamita.server.commands.load.target import Target
from llamita.server.commands.load.workload import Run
from llamita.server.commands.output import FORMAT_VERSION, Json, backends_used, value_at

PERCENTILES = (50, 90, 99)
# To the names in `timings`.
PHASES = {"queue_ms": "queue_ms", "prefill_ms": "prompt_ms", "decode_ms": "predicted_ms"}
MEMORY = ("weights_bytes", "kv_bytes", "activation_peak_bytes", "process_bytes")
BUSY_CLIENT = 0.5  # of a core
SHARED_READS = 1.25  # tokens in a read, past which the median gap misleads


class Measurement(NamedTuple):
    run: Run
    replies: list[TimedReply]
    seconds: float
    cpu_seconds: float  # the client's own


def pooled(parts: list[Measurement]) -> Measurement:
    return Measurement(
        parts[0].run,
        [reply for each in parts for reply in each.replies],
        sum(each.seconds for each in parts),
        sum(each.cpu_seconds for each in parts),
    )


def summarize(measurement: Measurement) -> Json:
    _, replies, seconds, cpu_seconds = measurement
    done = [reply for reply in replies if not reply.failure]
    failures = [reply.failure for reply in replies if reply.failure]
    answered = [reply for reply in done if reply.token_times]
    output_tokens = sum(map(_output_tokens, done))
    return {
        "completed": len(done),
        "failed": len(failures),
        "errors": dict(Counter(failure.kind for failure in failures).most_common()),
        "error_examples": {failure.kind: str(failure) for failure in reversed(failures)},
        "seconds": round(seconds, 3),
        "prompt_tokens": _total(done, "usage", "prompt_tokens"),
        "cached_tokens": _total(done, "usage", "prompt_tokens_details", "cached_tokens"),
        "output_tokens": output_tokens,
        "requests_per_second": round(len(done) / seconds, 3),
        "output_tokens_per_second": round(output_tokens / seconds, 2),
        "texts_per_second": round(sum(reply.texts for reply in done) / seconds, 2),
        "ttft_ms": spread(1000 * (reply.token_times[0] - reply.planned) for reply in answered),
        "itl_ms": spread(
            1000 * (late - early) for reply in done for early, late in pairwise(reply.token_times)
        ),
        "tpot_ms": spread(
            1000 * (reply.token_times[-1] - reply.token_times[0]) / (_output_tokens(reply) - 1)
            for reply in answered
            if _output_tokens(reply) > 1
        ),
        "latency_ms": spread(1000 * (reply.ended - reply.planned) for reply in done),
        "server": _server_metrics(done),
        "client": {
            "cpu_share": round(cpu_seconds / seconds, 4),
            "cpu_us_per_token": round(1e6 * cpu_seconds / output_tokens, 2)
            if output_tokens
            else None,
            "tokens_per_read": _tokens_per_read(done),
            "resent": sum(reply.resent for reply in replies),
            "send_lag_ms": spread(1000 * (reply.sent - reply.planned) for reply in replies),
        },
    }


def caveats(measurement: Measurement, ignore_eos: bool) -> list[str]:
    """The ways in which a run was not the one asked for."""
    run, replies, seconds, cpu_seconds = measurement
    notes = []
    done = [reply for reply in replies if not reply.failure]
    prompts = _numbers(done, "usage", "prompt_tokens")
    if not run.texts and len(_numbers(done, "usage", "completion_tokens")) < len(done):
        notes.append(
            "The server sent no usage, so output tokens are counted as chunks and prompt lengths are unknown."
        )
    if (asked := (run.prompt_tokens or 0) * (run.texts or 1)) and set(prompts) - {asked}:
        low, high = min(prompts), max(prompts)
        span = f"{low} to {high}" if low < high else low
        notes.append(f"By the server's count, prompts had {span} tokens, not {asked}.")
    if ignore_eos and any(_output_tokens(reply) < run.output_tokens for reply in done):
        notes.append(f"Some replies had fewer than {run.output_tokens} tokens, despite ignore_eos.")
    if sum(len(reply.token_times) for reply in done) < 0.9 * sum(map(_output_tokens, done)):
        notes.append(
            "Chunks held several tokens, so inter-token time is between chunks. tpot_ms is by token."
        )
    elif (_tokens_per_read(done) or 1) > SHARED_READS:
        notes.append(
            "Tokens came several at a time, so many inter-token times are 0. The time per token is their mean."
        )
    if run.concurrency and run.requests < run.concurrency:
        notes.append(f"{run.requests} requests cannot fill {run.concurrency} streams.")
    if seconds > 1 and cpu_seconds > BUSY_CLIENT * seconds:
        notes.append("This client used over half a core, so it may have been the limit.")
    return notes


def spread(values: Iterable[float]) -> dict[str, float | None]:
    """Percentiles interpolate between neighbours, as NumPy's do."""
    samples, names = list(values), (*(f"p{percent}" for percent in PERCENTILES), "mean", "max")
    if not samples:
        return dict.fromkeys(names)
    # It needs two.
    cuts = quantiles(samples * 2 if len(samples) == 1 else samples, n=100, method="inclusive")
    figures = (*(cuts[percent - 1] for percent in PERCENTILES), fmean(samples), max(samples))
    return {name: round(value, 3) for name, value in zip(names, figures, strict=True)}


def _server_metrics(done: list[TimedReply]) -> Json | None:
    """llama.cpp also sends `timings`, without the queue."""
    if not any("timings" in reply.metrics for reply in done):
        return None
    metrics: Json = {
        name: spread(_numbers(done, "timings", own_name)) for name, own_name in PHASES.items()
    }
    metrics["drafted_tokens"] = _total(done, "timings", "draft_n")
    metrics["accepted_tokens"] = _total(done, "timings", "draft_n_accepted")
    if all(len(_numbers(done, "memory", name)) == len(done) for name in MEMORY):  # llamita's
        used = [reply.metrics.get("backends", {}) for reply in done]
        metrics["memory"] = {name: max(_numbers(done, "memory", name)) for name in MEMORY}
        metrics["backends"] = {
            phase: backends_used([each[phase] for each in used]) for phase in used[0]
        }
    return metrics


def _tokens_per_read(done: list[TimedReply]) -> float | None:
    reads = sum(len(set(reply.token_times)) for reply in done)
    return round(sum(map(_output_tokens, done)) / reads, 2) if reads else None


def _output_tokens(reply: TimedReply) -> int:
    counted = _numbers([reply], "usage", "completion_tokens")
    return int(counted[0]) if counted else len(reply.token_times)


def _total(replies: list[TimedReply], *path: str) -> float | None:
    """None unless every reply has the metric."""
    numbers = _numbers(replies, *path)
    return sum(numbers) if len(numbers) == len(replies) > 0 else None


def _numbers(replies: list[TimedReply], *path: str) -> list[float]:
    values = (value_at(reply.metrics, *path) for reply in replies)
    return [each for each in values if isinstance(each, int | float) and math.isfinite(each)]


def report_of(target: Target, runs: list[Run], measurements: list[Measurement]) -> Json:
    args = target.args
    lengths_vary = len({each.lengths() for each in runs}) > 1
    return {
        "format_version": FORMAT_VERSION,
        "url": target.url,
        "model": target.model,
        "llamita": target.setup,
        "options": {
            name: getattr(args, name)
            for name in ("seed", "temperature", "allow_eos", "warmup", "extra_body")
        }
        | {"chat": target.chat, "embeddings": target.embeddings}
        | {"prompts": args.prompts and args.prompts.name},
        "runs_planned": len(runs),
        **summarize(pooled(measurements)),
        "runs": [
            {
                "name": str(each.run) if lengths_vary else each.run.load(),
                "asked": asdict(each.run),
                **summarize(each),
                "notes": caveats(each, ignore_eos=not args.allow_eos),
            }
            for each in measurements
        ],
    }
