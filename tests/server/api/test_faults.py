"""Hang-ups, overload, failed steps, a hung or dead engine, and shutdown."""

import http.client
import json
import signal
import time
from contextlib import ExitStack
from itertools import islice

import psutil
import pytest
from servers import serving, wait_until

from api.calls import (
    TEXT,
    complete,
    error_of,
    events_of,
    metrics,
    post,
    raw_request,
    say,
    stats,
    wait_until_idle,
)
from api.faults import fault, serving_with_faults

SHORT = {"prompt": [5, 6, 7], "max_tokens": 20, "ignore_eos": True, "seed": 1}
LONG = SHORT | {"max_tokens": 4000}
STREAMED = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def steps(server):
    counts = metrics(server).items()
    return sum(
        count
        for (name, *labels), count in counts
        if name == "llamita_steps_total" and "attention" in labels
    )


def requests(server, state):
    return stats(server)["requests"][state]


def failure_of(response, stream, status):
    """A stream that has begun can only end with an error event."""
    return events_of(response)[-1]["error"] if stream else error_of(response, status)


@STREAMED
@pytest.mark.parametrize(("prompt", "position"), [(3000, 600), (3, 50)], ids=["prefill", "decode"])
def test_a_hang_up_stops_the_work_within_two_steps(tiny, prompt, position, stream):
    cancelled = requests(tiny, "cancelled")
    body = LONG | {
        "prompt": [9] * prompt,
        "max_tokens": 1000,
        "n": 2,
        "stream": stream,
        "cache_salt": str(stream),
    }
    with fault(tiny, "hold", position) as struck:
        with raw_request(tiny, body):
            wait_until(struck)
            assert stats(tiny)["kv"]["blocks_in_use"] > 0
        wait_until(lambda: requests(tiny, "cancelled") == cancelled + 1)
        before = steps(tiny)
    wait_until_idle(tiny)
    assert 1 <= steps(tiny) - before <= 2


@STREAMED
def test_a_hang_up_in_the_queue_costs_no_step(tiny, background, stream):
    cancelled, before = requests(tiny, "cancelled"), steps(tiny)
    with fault(tiny, "hold") as struck:
        ahead = background(complete, tiny, **SHORT | {"max_tokens": 1})
        wait_until(struck)
        with raw_request(tiny, LONG | {"stream": stream}):
            wait_until(lambda: requests(tiny, "waiting") == 1)
        wait_until(lambda: requests(tiny, "cancelled") == cancelled + 1)
    ahead.result()
    wait_until_idle(tiny)
    assert steps(tiny) == before + 1


@pytest.mark.parametrize(
    "extra",
    [b"\r\n", b"GET /health HTTP/1.1\r\n", b"GET /health HTTP/1.1\r\n\r\n", b"a" * 500_000],
    ids=["line", "part of a request", "request", "flood"],
)
def test_a_hang_up_is_seen_after_more_bytes(tiny, extra):
    cancelled = requests(tiny, "cancelled")
    with fault(tiny, "hold") as struck:
        with raw_request(tiny, LONG) as connection:
            wait_until(struck)
            connection.sendall(extra)
        wait_until(lambda: requests(tiny, "cancelled") == cancelled + 1)


def test_a_request_may_follow_an_empty_line_before_the_last_is_answered(tiny):
    with fault(tiny, "hold") as struck, raw_request(tiny, SHORT) as connection:
        wait_until(struck)
        connection.sendall(
            b"\r\nGET /health HTTP/1.1\r\nHost: llamita\r\nConnection: close\r\n\r\n"
        )
        with fault(tiny, "hold", 10**6):
            assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 2


def test_tokens_that_wait_to_share_a_write_do_not_wait_for_the_next_step(tiny):
    body = LONG | {"stream": True, "presence_penalty": 1}  # a penalty keeps n-grams from repeating
    with fault(tiny, "hold", 33), tiny.http.stream("POST", TEXT, json=body) as response:
        chunks = (line for line in response.iter_lines() if line)
        assert len(list(islice(chunks, 30))) == 30


def test_a_hang_up_in_the_middle_of_the_body_is_no_fault(tiny):
    refused, logged = requests(tiny, "refused"), len(tiny.log.read_text())
    with raw_request(tiny, SHORT, declared_length=1000):
        pass
    wait_until(lambda: requests(tiny, "refused") == refused + 1)
    assert "Traceback" not in tiny.log.read_text()[logged:]


def test_a_full_queue_gives_429_and_those_in_it_are_served(tiny, background):
    expected = say(tiny, **SHORT)
    with fault(tiny, "hold", 10) as struck:
        accepted = [background(complete, tiny, n=2, **SHORT)]
        wait_until(struck)
        accepted += [background(complete, tiny, **SHORT) for _ in range(2)]
        wait_until(lambda: requests(tiny, "waiting") == 2)
        for stream in (False, True):
            response = post(tiny, stream=stream, **SHORT)
            assert error_of(response, 429)["type"] == "rate_limit_error"
            assert int(response.headers["retry-after"]) > 0
        assert tiny.http.get("/health").status_code == 200
    assert [each.result()["choices"][0]["text"] for each in accepted] == [expected] * 3


@STREAMED
def test_an_exception_fails_its_step_and_no_other_request(tiny, background, stream):
    expected = say(tiny, **SHORT)
    with fault(tiny, "hold", 5) as struck:
        doomed = background(post, tiny, n=2, stream=stream, **LONG)  # it fills the batch
        wait_until(struck)
        bystander = background(say, tiny, **SHORT)
        wait_until(lambda: requests(tiny, "waiting") == 1)
        with fault(tiny, "raise", 40):
            error = failure_of(doomed.result(), stream, 500)
    assert (error["type"], "an injected fault" in error["message"]) == ("server_error", True)
    assert bystander.result() == expected
    assert tiny.http.get("/health").status_code == 200


def test_a_stream_that_fails_before_its_first_token_gets_a_status(tiny):
    with fault(tiny, "raise"):
        error_of(post(tiny, stream=True, **SHORT), 500)


@STREAMED
@pytest.mark.parametrize(
    "options", [{}, {"logprobs": 2, "top_k": 0, "top_p": 0.5}], ids=["plain", "scored"]
)
def test_nan_fails_one_request_and_poisons_neither_cache_nor_pool(
    tiny, background, options, stream
):
    body = SHORT | options | {"prompt": list(range(100, 200))}
    expected = say(tiny, **SHORT), say(tiny, **body)
    with fault(tiny, "hold", 103) as struck:
        doomed = background(post, tiny, stream=stream, **body)
        wait_until(struck)
        neighbour = background(say, tiny, **SHORT)
        wait_until(lambda: requests(tiny, "waiting") == 1)
        with fault(tiny, "nan", 112):
            assert "NaN" in failure_of(doomed.result(), stream, 500)["message"]
    assert (neighbour.result(), say(tiny, **body)) == expected


def test_health_answers_while_a_huge_prompt_and_32_streams_are_in_progress(server):
    with ExitStack() as connections:
        for _ in range(32):
            connections.enter_context(raw_request(server, LONG | {"stream": True}))
        connections.enter_context(raw_request(server, {"prompt": "a cat " * 4000}))
        wait_until(lambda: requests(server, "running") == 33)
        assert server.http.get("/health").status_code == 200
        assert requests(server, "running") == 33
    wait_until_idle(server)


@pytest.fixture(scope="module")
def impatient(tiny_model, tmp_path_factory):
    with serving_with_faults(
        tmp_path_factory.mktemp("orders"), model=tiny_model, threads=1, stall_seconds=2
    ) as server:
        yield server


def test_stalled_clients_hold_up_nobody_and_are_dropped(impatient):
    cancelled = requests(impatient, "cancelled")
    flood = LONG | {
        "stream": True,
        "n": 8,
        "max_tokens": 8000,
        "logprobs": 20,
    }  # far more than sockets hold
    with (
        raw_request(impatient, flood),
        raw_request(impatient, SHORT, declared_length=1000) as slow_writer,
    ):
        wait_until(lambda: requests(impatient, "running") == 8)
        assert complete(impatient, **SHORT)["usage"]["completion_tokens"] == 20
        wait_until(lambda: requests(impatient, "cancelled") == cancelled + 1)
        wait_until_idle(impatient)
        assert slow_writer.recv(12) == b"HTTP/1.1 408"


def test_a_hung_engine_gives_503_until_it_recovers(impatient):
    expected = say(impatient, **SHORT)
    with fault(impatient, "hold", 10):
        assert "one step" in error_of(post(impatient, **SHORT), 503)["message"]
        error_of(impatient.http.get("/health"), 503)
        error_of(post(impatient, **SHORT), 503)
    wait_until_idle(impatient)
    wait_until(lambda: impatient.http.get("/health").status_code == 200)
    assert say(impatient, **SHORT) == expected


def test_a_silent_stream_gets_comments_and_then_its_events_or_its_error(tiny_model, tmp_path):
    def after_two_comments(path, body, then):
        with (
            fault(server, "hold"),
            server.http.stream("POST", path, json=body | {"stream": True}) as response,
        ):
            lines = filter(None, response.iter_lines())
            assert response.status_code == 200
            assert (
                list(islice((line for line in lines if line.startswith(":")), 2))
                == [": keep-alive"] * 2
            )
            with fault(server, then, 40):
                return [line for line in lines if not line.startswith(":")]

    with serving_with_faults(
        tmp_path, model=tiny_model, threads=1, keepalive_seconds=0.1
    ) as server:
        *chunks, done = after_two_comments(TEXT, SHORT, "raise")  # which ends before that fault
        assert "".join(json.loads(line[6:])["choices"][0]["text"] for line in chunks) == say(
            server, **SHORT
        )
        assert done == "data: [DONE]"
        assert "an injected fault" in after_two_comments(TEXT, LONG, "raise")[-2]
        assert (
            "response.failed"
            in after_two_comments("/v1/responses", {"input": "A", "ignore_eos": True}, "raise")[-1]
        )


def test_silence_counts_from_a_requests_arrival(tiny_model, tmp_path):
    body = SHORT | {"stream": True}
    with (
        serving_with_faults(tmp_path, model=tiny_model, threads=1, keepalive_seconds=1) as server,
        raw_request(server, body, len(json.dumps(body)) + 1) as upload,
    ):
        stats(server)  # by now it has arrived
        time.sleep(1)
        with fault(server, "hold") as struck:
            upload.sendall(b" ")
            wait_until(struck)
            stats(server)  # and by now the stream has had its turn
        response = http.client.HTTPResponse(upload)
        response.begin()
        assert response.readline() == b": keep-alive\n"


def test_a_dead_engine_fails_its_requests_and_ends_the_process(tiny_model, tmp_path):
    with serving_with_faults(tmp_path, model=tiny_model, threads=1) as server:
        with fault(server, "die", 200):
            assert "died" in events_of(post(server, stream=True, **LONG))[-1]["error"]["message"]
        assert server.process.wait(60) == 1
        assert server.log.read_text().endswith(
            "llamita: the engine died: SystemExit('an injected death')\n"
        )


def test_a_lost_device_fails_its_requests_and_ends_the_process(tiny_model, tmp_path):
    with serving_with_faults(tmp_path, model=tiny_model, threads=1) as server:
        with fault(server, "lose", 200):
            assert (
                "illegal memory access"
                in events_of(post(server, stream=True, **LONG))[-1]["error"]["message"]
            )
        assert server.process.wait(60) == 1
        assert server.log.read_text().endswith(
            "again: CUDA error: an illegal memory access was encountered\n"
        )


def test_sigterm_during_an_upload_gives_the_error_object(tiny_model):
    with (
        serving(model=tiny_model, threads=1, shutdown_seconds=0) as server,
        raw_request(server, SHORT, 1000) as upload,
    ):
        stats(server)  # by now it has read what was sent before
        server.process.send_signal(signal.SIGTERM)
        response = http.client.HTTPResponse(upload)
        response.begin()
        assert (response.status, json.load(response)["error"]["code"]) == (
            503,
            "engine_unavailable",
        )
        assert server.process.wait(60) == 0


def test_sigterm_lets_requests_finish_but_only_for_so_long(tiny_model, tmp_path, background):
    def listening():
        sockets = psutil.Process(server.process.pid).net_connections()
        return any(each.status == psutil.CONN_LISTEN for each in sockets)

    with serving_with_faults(tmp_path, model=tiny_model, threads=1, shutdown_seconds=3) as server:
        with fault(server, "hold", 5) as struck:
            endless = background(post, server, stream=True, **LONG)
            wait_until(struck)
            brief = background(complete, server, **SHORT)
            wait_until(lambda: requests(server, "waiting") == 1)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not listening())
            with fault(server, "hold", 100):  # for good
                assert brief.result()["usage"]["completion_tokens"] == 20
                assert "shutting down" in events_of(endless.result())[-1]["error"]["message"]
                assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()
