"""The metrics in replies, /stats, /metrics and the log."""

from collections import Counter

import psutil
import pytest

from api.calls import HELLO, complete, error_of, metrics, post, stats, stream
from llamita.kernels.cpu.isas import ISAS

METRICS = ("timings", "memory", "backends")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_accounts_for_its_time_and_memory(server, streamed):
    body = {
        "prompt": list(range(900, 960)),
        "max_tokens": 8,
        "ignore_eos": True,
        "cache_salt": f"metrics {streamed}",
    }
    *earlier, reply = stream(server, **body) if streamed else [complete(server, **body)]
    assert not any(name in event for event in earlier for name in METRICS)
    timings, memory, backends = (reply[name] for name in METRICS)
    assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (0, 60, 8)
    assert timings["queue_ms"] + timings["prompt_ms"] == pytest.approx(timings["ttft_ms"], abs=0.01)
    assert timings["ttft_ms"] + timings["predicted_ms"] <= timings["total_ms"]
    assert timings["prompt_per_second"] == pytest.approx(60_000 / timings["prompt_ms"], rel=0.01)
    assert timings["predicted_per_second"] == pytest.approx(
        7000 / timings["predicted_ms"], rel=0.01
    )

    now = stats(server)
    assert memory["kv_bytes"] == 3 * 32 * (30 * 2 * 3 * (64 + 4))  # 3 blocks, in int8 with scales
    assert (
        141_000_000 < memory["weights_bytes"] < 147_000_000
    )  # a byte a weight, and the rough head
    assert 0 < memory["activation_peak_bytes"] <= now["memory"]["activation_peak_bytes"]
    chosen = {kind: [now["selection"][kind][0]["backend"]] for kind in ("attention", "linear")}
    if now["device"]["kind"] == "cpu":
        assert memory["process_bytes"] == pytest.approx(
            psutil.Process(server.process.pid).memory_info().rss, rel=0.1
        )
        assert now["device"]["isa"] in ISAS
        assert backends == {"prefill": chosen, "decode": chosen}
    filed = server.http.get(f"/stats/requests/{reply['id']}").json()
    assert [filed[name] for name in METRICS] == [timings, memory, backends]


def test_metrics_count_what_happened(tiny):
    before = metrics(tiny)
    for _ in range(2):
        complete(tiny, prompt=list(range(40)), max_tokens=5, ignore_eos=True, cache_salt="metrics")
    error_of(post(tiny, prompt=5))
    after = metrics(tiny)
    grown = {
        ("llamita_requests_total", "completed"): 2,
        ("llamita_refusals_total", "400"): 1,
        ("llamita_served_tokens_total", "prompt"): 48,
        ("llamita_served_tokens_total", "cached"): 32,
        ("llamita_served_tokens_total", "generated"): 10,
        ("llamita_queue_seconds_count",): 2,
        ("llamita_time_to_first_token_seconds_count",): 2,
        ("llamita_request_latency_seconds_count",): 2,
        ("llamita_inter_token_seconds_count",): 8,
    }
    assert {key: after[key] - before.get(key, 0) for key in grown} == grown
    assert after["llamita_kv_pool_blocks", "in_use"] == 0
    totals = Counter()
    for (name, *_), value in after.items():
        totals[name] += value
    assert totals["llamita_kv_pool_blocks"] == 128
    assert after["llamita_kv_pool_blocks", "reusable"] == stats(tiny)["kv"]["blocks_cached"] > 0
    assert totals["llamita_draft_tokens_total"] == stats(tiny)["tokens"]["drafted"]
    assert after["llamita_memory_bytes", "kv_pool"] == 1.125 * 2**20
    assert any(
        key[0] == "llamita_steps_total" and count > before.get(key, 0)
        for key, count in after.items()
    )


def test_each_request_logs_one_line_and_no_text_is_kept(tiny):
    start = len(tiny.log.read_text())
    reply = complete(tiny, prompt="a secret", max_tokens=2, echo=True)
    refusal = post(tiny, messages=[*HELLO, {"role": "a secret", "content": "a secret"}])
    served, refused = tiny.log.read_text()[start:].splitlines()
    assert all(words in served for words in (reply["id"], "completed", "ttft_ms="))
    assert all(words in refused for words in (refusal.headers["x-request-id"], "status=400"))
    assert "secret" not in served + refused + tiny.http.get("/stats/requests").text


def test_the_history_is_bounded_and_newest_first(tiny):
    ids = [complete(tiny, prompt=[5], max_tokens=1)["id"] for _ in range(257)]
    assert [each["id"] for each in tiny.http.get("/stats/requests").json()["data"]] == ids[:0:-1]
    error_of(tiny.http.get(f"/stats/requests/{ids[0]}"), 404)
