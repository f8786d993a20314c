"""Two replicas on a real Ray cluster, deployed from the shipped config. `make ray-check` runs it in namespaces."""

import json
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from servers import environment, wait_until

BIN = Path(sys.executable).parent
CONFIG = Path(__file__).parents[2] / "server" / "replicas.yaml"
CATS = {"prompt": "Hello", "logit_bias": {"2644": 100}, "max_tokens": 8}
ENDLESS = CATS | {"max_tokens": 8000}


@pytest.fixture(scope="module")
def http(model_folder, tmp_path_factory):
    # Ray probes outside addresses, and leaves processes behind unless their namespace ends with this one.
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"], (
        "use `make ray-check`"
    )
    config = yaml.safe_load(CONFIG.read_text())
    # A drafter would guess the cats, and end the long requests too soon.
    config["applications"][0]["runtime_env"]["env_vars"] |= {
        "LLAMITA_API_KEY": "secret",
        "LLAMITA_SPECULATE": "off",
    }
    file = tmp_path_factory.mktemp("ray") / CONFIG.name
    file.write_text(yaml.safe_dump(config))
    head = ["--head", "--num-cpus=3", "--include-dashboard=false", "--disable-usage-stats"]
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    options = {"env": environment() | variables, "cwd": file.parent, "check": True}
    subprocess.run(
        [BIN / "ray", "start", *head, f"--object-store-memory={100 << 20}"], timeout=300, **options
    )
    subprocess.run(
        [BIN / "serve", "run", "--address=auto", "--non-blocking", file], timeout=300, **options
    )
    headers = {"authorization": "Bearer secret"}
    with httpx.Client(
        base_url="http://127.0.0.1:8000", headers=headers, timeout=300, trust_env=False
    ) as client:
        replica_stats(client)
        yield client


def replica_stats(http):
    """Each call reaches one replica, so it takes several. Ray prefers an idle one, so ask only when both are."""
    seen = {}

    def ask():
        if (reply := http.get("/stats")).status_code == 200:
            seen[reply.headers["x-replica-id"]] = reply.json()
        else:
            time.sleep(0.5)  # Ray is still deploying, and needs the CPU
        return len(seen) == 2

    wait_until(ask, 300)
    return seen


def total(http, group, name):
    return sum(stats[group][name] for stats in replica_stats(http).values())


def replica_processes():
    ours = psutil.process_iter(["cmdline"])  # the namespace holds no others
    return [each for each in ours if "ServeReplica" in " ".join(each.info["cmdline"] or [])]


def test_each_replica_has_the_native_kernels_and_the_threads_of_its_cpus(http):
    for stats in replica_stats(http).values():
        assert stats["device"]["threads"] == 1
        assert stats["selection"]["linear"] == [{"backend": "native", "up_to": None}]


def test_it_is_the_same_app(http):
    assert "<title>" in http.get("/").text
    assert http.get("/v1/models", headers={"authorization": "Bearer wrong"}).status_code == 401
    refusal = http.post("/v1/completions", json={"prompt": ""})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "prompt")


def test_both_replicas_stream_and_count_their_own_requests(http):
    def stream(_):
        with http.stream("POST", "/v1/completions", json=CATS | {"stream": True}) as reply:
            *events, done = [line.removeprefix("data: ") for line in reply.iter_lines() if line]
        events = [json.loads(event) for event in events]
        assert ("".join(event["choices"][0]["text"] for event in events), done) == (
            " cat" * 8,
            "[DONE]",
        )
        assert events[-1]["timings"]["predicted_n"] == 8
        # Ray's proxy adds a second.
        assert reply.headers.get_list("x-request-id")[0] == events[0]["id"]
        return reply.headers["x-replica-id"]

    before = replica_stats(http)
    with ThreadPoolExecutor(8) as pool:
        served = list(pool.map(stream, range(32)))
    for replica, stats in replica_stats(http).items():
        assert (
            stats["requests"]["completed"] - before[replica]["requests"]["completed"]
            == served.count(replica)
            > 0
        )


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_reaches_the_engine(http, stream):
    cancelled, generated = total(http, "requests", "cancelled"), total(http, "tokens", "generated")
    if stream:
        with http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as reply:
            assert " cat" in next(reply.iter_lines())
    else:
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/completions", json=ENDLESS, timeout=3)
    wait_until(lambda: total(http, "requests", "cancelled") == cancelled + 1)
    wait_until(
        lambda: total(http, "requests", "running") == total(http, "kv", "blocks_in_use") == 0, 10
    )
    # A proxy that held tokens back would have let the engine run on before the first one came.
    assert 0 < total(http, "tokens", "generated") - generated < ENDLESS["max_tokens"] / 4


def test_service_goes_on_when_a_replica_is_killed_and_ray_replaces_it(http):
    before = replica_stats(http)
    victim, _ = replica_processes()
    victim.kill()
    victim.wait(60)
    replies = [http.post("/v1/completions", json=CATS) for _ in range(20)]
    assert [reply.status_code for reply in replies] == [200] * 20
    assert {reply.json()["choices"][0]["text"] for reply in replies} == {" cat" * 8}
    assert len(replica_stats(http).keys() & before.keys()) == 1


def test_load_adds_a_replica(http):
    before = replica_stats(http)
    with ExitStack() as streams:
        for _ in range(24):  # three times the config's target for one replica
            streams.enter_context(
                http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True})
            )
        wait_until(lambda: http.get("/health").headers["x-replica-id"] not in before, 300)
        assert len(replica_processes()) == 3
