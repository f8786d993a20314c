"""Reloads of a real server on SIGHUP."""

import json
import shutil
import signal
import sys
import threading
from itertools import cycle
from types import SimpleNamespace

import psutil
import pytest
from filelock import FileLock
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save
from servers import serving, wait_until

from api import calls, faults
from api.calls import complete, post, stats
from api.faults import fault
from llamita import LLM
from llamita.model.convert.cache import cache_root, list_entries

PROMPT = "Each reply is that of the model that it began on. " * 3
REQUEST = {"prompt": PROMPT, "max_tokens": 48, "temperature": 0, "ignore_eos": True, "logprobs": 0}
FORMATS = ("fp8", "int4", "bf16")
TOP = "threads = 1\nkv_cache_mb = 4\n"


def table(name, **settings):
    lines = (
        f"{key} = {json.dumps(value)}\n" for key, value in {"model": "./tiny", **settings}.items()
    )
    return f"[models.{name}]\n{''.join(lines)}"


def config(top="", **settings):
    return TOP + top + table("steady") + table("chat", **settings)


def alone(folder, **settings):
    """A model's answer with no server. Its conversion stays in the cache."""
    options = {name: value for name, value in REQUEST.items() if name != "prompt"}
    reply = LLM(folder, threads=1, kv_cache_mb=2, **settings).generate(PROMPT, **options)
    return [each.logprob for each in reply.logprobs]


def answer(server, model):
    return complete(server, model=model, **REQUEST)["choices"][0]["logprobs"]["token_logprobs"]


def reload(server, text):
    before = stats(server)["reloads"]["last"]
    server.config.write_text(text)
    server.process.send_signal(signal.SIGHUP)
    return wait_until(lambda: (last := stats(server)["reloads"]["last"]) != before and last, 300)


def changes(outcome):
    return {key: outcome[key] for key in ("error", "added", "replaced", "removed") if outcome[key]}


def settle(server):
    wait_until(lambda: not stats(server)["reloads"]["draining"])
    reload(server, server.config.read_text())  # which comes after the memory has been freed


def cached_tokens(server, model):
    return complete(server, model=model, **REQUEST)["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


@pytest.fixture(scope="module")
def _server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reload")
    shutil.copytree(tiny_model, folder / "tiny")
    answers = {each: alone(folder / "tiny", weights=each) for each in FORMATS}
    assert len({tuple(each) for each in answers.values()}) == len(FORMATS)
    (file := folder / "llamita.toml").write_text(config())
    with serving((sys.executable, "-P", faults.__file__, folder), config=file) as server:
        server.orders, server.folder, server.config, server.answers = folder, folder, file, answers
        yield server


@pytest.fixture
def server(_server):
    assert not reload(_server, config())["error"]
    return _server


def test_twenty_reloads_under_sixteen_streams(server, background):
    def stream(model):
        chunks = calls.stream(server, model=model, **REQUEST)
        (whole,) = calls.join(choice for chunk in chunks for choice in chunk["choices"])
        return whole["logprobs"]["token_logprobs"]

    def client(model):
        while not done.is_set():
            first, reply = len(served) - 1 - now.reloading, stream(model)
            possible = served[max(first, 0) :] if model == "chat" else ["fp8"]
            assert reply in [server.answers[each] for each in possible]

    def memory():
        for each in [background(stream, model) for model in models]:
            each.result()
        settle(server)
        return psutil.Process(server.process.pid).memory_info().rss

    done, served, now = threading.Event(), ["fp8"], SimpleNamespace(reloading=False)
    models = ["steady", *["chat"] * 3] * 4
    before = memory()
    clients = [background(client, model) for model in models]
    good, bad = (
        cycle(FORMATS[1:] + FORMATS[:1]),
        cycle(["[", config(weights="int3"), config(model="./absent"), ""]),
    )
    try:
        for number in range(20):
            if number % 5 in (1, 3):
                assert reload(server, next(bad))["error"]
                continue
            now.reloading = True
            served.append(next(good))
            assert changes(reload(server, config(weights=served[-1]))) == {"replaced": ["chat"]}
            now.reloading = False
            assert stream("chat") == server.answers[served[-1]]
    finally:
        done.set()
    for each in clients:
        each.result()
    assert memory() < 1.05 * before
    assert sum(each["requests"]["error"] for each in stats(server)["models"]) == 0


def test_a_running_request_ends_on_the_old_weights(server, background):
    settle(server)
    for model in ("steady", "chat"):
        answer(server, model)
    assert cached_tokens(server, "chat") > 0
    with fault(server, "hold") as struck:
        old = background(answer, server, "chat")
        wait_until(struck)
        assert changes(reload(server, config(weights="int4"))) == {"replaced": ["chat"]}
        assert stats(server)["reloads"]["draining"] == ["chat"]
    assert old.result() == server.answers["fp8"]
    assert cached_tokens(server, "chat") == 0 < cached_tokens(server, "steady")
    assert answer(server, "chat") == server.answers["int4"]


def test_models_come_and_go_and_their_counts_and_stored_responses_stay(server):
    def completed():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples]
        return {
            each.labels.get("model"): each.value
            for each in samples
            if each.name == "llamita_request_latency_seconds_count"
        }

    def names():
        return [each["id"] for each in server.http.get("/v1/models").json()["data"]]

    request = {"model": "chat", "input": "a", "max_output_tokens": 16}
    first, counts = server.http.post("/v1/responses", json=request).json(), completed()
    assert changes(reload(server, TOP + table("chat", max_batch=3))) == {
        "replaced": ["chat"],
        "removed": ["steady"],
    }
    assert (names(), completed()) == (["chat"], {None: counts["chat"]})
    assert post(server, model="steady", prompt="a").status_code == 404
    assert server.http.post(
        "/v1/responses", json=request | {"previous_response_id": first["id"]}
    ).is_success

    assert changes(reload(server, TOP + table("chat", max_batch=3) + table("new"))) == {
        "added": ["new"]
    }
    assert (names(), completed()) == (["chat", "new"], {"chat": counts["chat"] + 1, "new": 0})
    assert "The KV pools have 6 MiB together and not 4" in server.log.read_text()


def test_a_setting_that_needs_a_restart_is_named_and_the_rest_is_done(server):
    outcome = reload(server, config('api_key = "new"\nstall_seconds = 5\n', weights="int4"))
    assert (outcome["needs_restart"], changes(outcome)) == (
        ["api_key", "stall_seconds"],
        {"replaced": ["chat"]},
    )
    assert "Only a restart changes api_key, stall_seconds" in server.log.read_text()
    assert changes(reload(server, config(weights="int4"))) == {}


def test_weights_that_are_overwritten_in_place(server):
    folder = shutil.copytree(server.folder / "tiny", server.folder / "tuned")
    first, file, text = alone(folder), folder / "model.safetensors", config(model="./tuned")
    reload(server, text)
    tuned = save({name: 1.5 * each for name, each in load_file(file).items()})

    file.write_bytes(tuned[: len(tuned) // 2])
    error = reload(server, text)["error"]
    assert "model.safetensors" in error and error in server.log.read_text()
    assert answer(server, "chat") == first

    file.write_bytes(tuned)
    assert changes(reload(server, text)) == {"replaced": ["chat"]}
    assert answer(server, "chat") == alone(folder, cache_dir="off") != first


def test_signals_during_a_reload(server):
    """It comes last, since it ends the server."""

    def begin(weights):
        server.config.write_text(config(weights=weights))
        server.process.send_signal(signal.SIGHUP)
        return wait_until(psutil.Process(server.process.pid).children)[0]

    entry = next(
        each
        for each in list_entries(cache_root(None))
        if each.source == str(server.folder / "tiny")
    )
    before = stats(server)["reloads"]
    with FileLock(entry.folder.parent / "lock"):  # which holds up any conversion
        conversion = begin("int5")
        assert (
            stats(server)["reloads"]["loading"] and answer(server, "chat") == server.answers["fp8"]
        )
        server.config.write_text(config(weights="int4"))
        server.process.send_signal(signal.SIGHUP)
        conversion.kill()
        wait_until(lambda: stats(server)["reloads"]["completed"] > before["completed"])
        assert stats(server)["reloads"]["failed"] == before["failed"] + 1
        assert answer(server, "chat") == server.answers["int4"]

        conversion = begin("int5")
        server.process.terminate()
        assert server.process.wait(60) == 0
        wait_until(
            lambda: not conversion.is_running() or conversion.status() == psutil.STATUS_ZOMBIE
        )
