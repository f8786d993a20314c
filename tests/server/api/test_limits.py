"""Bad input, limits and guards."""

import gzip
import http.client
import json
import socket
import subprocess
from contextlib import suppress

import httpx
import pytest
from servers import LLAMITA, environment, serving

from api.calls import CHAT, HELLO, TEXT, complete, error_of, post, raw_request, say

MAX_BODY = 4 << 20
BAD_FIELDS = {
    "logit_bias": [
        {"49152": 1},
        {"x": 1},
        {"-1": 1},
        {"²": 1},
        {"9" * 5000: 1},
        {"5": 101},
        {"5": "1"},
        [[5, 1]],
    ],
    "stop_token_ids": [[49152], [-1], [2**70], [1.5], 5, [1] * 257],
    "temperature": [-0.1, 1e39, 10**400, float("nan"), float("inf"), "0.5", True],
    "top_p": [-0.1, 1.1, float("nan")],
    "top_k": [-2, 2**31 + 1, 1.5],
    "min_p": [-0.1, 2],
    "seed": [2**64, -(2**63) - 1, "a"],
    "n": [0, -1, 257, 10**30],
    "n_predict": [-2, "5"],
    "repeat_penalty": [0, 101],
    "max_tokens": [-2, 2**63, 1.5, "5"],
    "max_completion_tokens": [-1, 2**63],
    "min_tokens": [-1, 3],
    "presence_penalty": [2.1, -2.1],
    "frequency_penalty": [2.1, float("-inf")],
    "repetition_penalty": [0, -1, 1e-300],
    "stop": [5, [5], ["a"] * 257, "a" * 1025],
    "cache_salt": [5, "a" * 1025],
    "stream_options": [True, {"include_usage": "yes"}],
    "response_format": ["json", {}, {"type": "xml"}],
    "tools": [[{"type": "function"}]],
    "tool_choice": ["required"],
    "best_of": [2],
    "suffix": ["end"],
    "guided_regex": ["a+"],
    "model": [5],
}
BAD_TEXT = {
    "prompt": [
        "",
        [],
        [[]],
        [""],
        ["a", ""],
        [49152],
        [-1],
        [[5], [2**64]],
        [5, "a"],
        [True],
        {},
        5,
        None,
    ],
    "logprobs": [21, -1],
    "tools": [[{"type": "function", "function": {"name": "look"}}]],
    "n": [0],
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
BAD_CHAT = {
    "messages": [
        [],
        "Hello",
        [None],
        [{"role": "user"}],
        [{"role": "king", "content": "a"}],
        [{"role": "user", "content": 5}],
        [{"role": "user", "content": [IMAGE]}],
        [{"role": "tool", "content": "a", "tool_call_id": "1"}],
        HELLO * 4097,
    ],
    "top_logprobs": [21, -1, 2],  # the last lacks `logprobs`
}


@pytest.mark.parametrize(
    ("given", "name", "values"),
    [
        pytest.param(given, name, values, id=f"{next(iter(given))}-{name}")
        for given, own in (({"prompt": "A"}, BAD_TEXT), ({"messages": HELLO}, BAD_CHAT))
        for name, values in (BAD_FIELDS | own).items()
    ],
)
def test_a_bad_value_gets_a_400_that_names_its_field(server, given, name, values):
    for value in values:
        for stream in (False, True):
            error = error_of(
                post(server, **given | {"max_tokens": 2, "stream": stream, name: value})
            )
            assert error["param"] == name, error
            assert name in error["message"] or name == "messages"


@pytest.mark.parametrize("prompt", [["a", 1], [1, "a"], [[1], "a"]])
def test_a_mixed_list_is_blamed_on_the_item_that_differs(server, prompt):
    assert error_of(post(server, prompt=prompt))["message"].startswith("prompt.1:")


def test_the_list_of_models_may_end_in_a_slash(server):
    assert server.http.get("/v1/models/").json() == server.http.get("/v1/models").json()


@pytest.mark.parametrize("path", [TEXT, CHAT, "/v1/responses", "/tokenize", "/detokenize"])
def test_a_body_that_is_not_a_request_gets_a_400(server, path):
    nested = b'{"prompt": "A", "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    broken = (
        b"",
        b"{",
        b"null",
        b"[]",
        b"{}",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        "{}".encode("utf-16"),
    )
    for content in (*broken, nested, b'{"n": ' + b"9" * 100_000 + b"}"):
        error_of(server.http.post(path, content=content))


def test_bad_tokens_cannot_be_detokenized(server):
    for token in (-1, 49152, 2**64):
        assert (
            error_of(server.http.post("/detokenize", json={"tokens": [token]}))["param"] == "tokens"
        )


def test_wrong_paths_and_methods_get_error_objects(server):
    for path in (
        "/v1/images",
        "/v1/models/other",
        "/stats/requests/absent",
        "/v1/models/%ff%00",
    ):
        error_of(server.http.get(path), 404)
    assert error_of(server.http.get(CHAT), 405)["message"] == f"'{CHAT}' takes POST, not GET"
    message = error_of(server.http.post("/api/chat"), 404)["message"]
    assert all(words in message for words in ("/api/chat", f"POST {CHAT}", "GET /v1/models"))


def test_a_model_answers_to_its_other_names(thinker):
    loaded, *others = (card["id"] for card in thinker.http.get("/v1/models").json()["data"])
    assert others == ["small", "gpt-4o"]
    assert complete(thinker, model="gpt-4o", prompt="A", max_tokens=1)["model"] == loaded
    assert thinker.http.get("/v1/models/small").json()["root"] == loaded
    assert (
        "LLAMITA_MODEL_NAMES" in error_of(post(thinker, model="large", prompt="A"), 404)["message"]
    )


def test_a_star_accepts_any_name_and_is_not_listed(tiny_model):
    with serving(model=tiny_model, threads=1, model_names="*") as server:
        assert complete(server, model="anything", prompt="A", max_tokens=1)["model"] == str(
            tiny_model
        )
        assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == [
            str(tiny_model)
        ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "sizes"),
    [
        ({"prompt": " cat" * 9000}, ["9000"]),
        ({"prompt": [[5], [5] * 9000]}, ["9000"]),
        ({"prompt": [5] * 8000, "max_tokens": 193}, ["8000", "193"]),
        ({"messages": [{"role": "user", "content": " cat" * 9000}]}, ["9030"]),
        ({"prompt": "cat " * 1_000_000}, ["4000000"]),
    ],
)
def test_an_overflow_is_refused_with_both_sizes(server, body, sizes, stream):
    error = error_of(post(server, stream=stream, **body))
    assert error["code"] == "context_length_exceeded"
    assert all(words in error["message"] for words in ("maximum context length is 8192", *sizes)), (
        error
    )


def test_the_context_that_is_advertised_is_the_one_that_the_pool_holds(tiny):
    assert tiny.http.get("/v1/models").json()["data"][0]["max_model_len"] == 4096
    assert tiny.http.post("/tokenize", json={"prompt": "A"}).json()["max_model_len"] == 4096
    assert any(
        "4096" in line and "LLAMITA_KV_CACHE_MB" in line
        for line in tiny.log.read_text().splitlines()
    )


def test_what_could_never_run_is_refused_and_not_left_waiting(tiny):
    assert "LLAMITA_KV_CACHE_MB" in error_of(post(tiny, prompt=[5] * 4090, max_tokens=7))["message"]
    assert "LLAMITA_MAX_QUEUE" in error_of(post(tiny, prompt="A", n=5))["message"]


def test_a_reply_that_would_be_too_large_is_refused(server):
    assert "258" in error_of(post(server, prompt=["A", "B"], n=129))["message"]
    assert (
        error_of(post(server, messages=HELLO, n=100, logprobs=True, top_logprobs=20))["param"]
        == "logprobs"
    )
    assert (
        "4096"
        in error_of(post(server, prompt="A", logit_bias=dict.fromkeys(range(4097), 1)))["message"]
    )


def test_requests_at_the_limits_are_served(server):
    stops = [f"{number:03}" + "a" * 1021 for number in range(256)]
    bias = dict.fromkeys(range(4096), -100) | {2644: 100}
    assert (
        say(server, prompt="A", max_tokens=1, stop=stops, logit_bias=bias, cache_salt="a" * 1024)
        == " cat"
    )
    assert len(complete(server, prompt="A", n=256, max_tokens=1)["choices"]) == 256
    padded = json.dumps({"prompt": "A", "max_tokens": 1}).ljust(MAX_BODY)
    assert server.http.post(TEXT, content=padded).status_code == 200


def test_a_large_body_is_refused_before_it_is_read(tiny):
    with raw_request(tiny, {"prompt": "A"}, declared_length=1 << 40) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    undeclared = iter([b" " * MAX_BODY, b"{}"])
    assert str(MAX_BODY) in error_of(tiny.http.post(TEXT, content=undeclared), 413)["message"]


def test_endless_headers_are_cut_off(tiny):
    url, status = httpx.URL(tiny.url), None
    connection = http.client.HTTPConnection(url.host, url.port, timeout=60)
    with suppress(ConnectionError):
        connection.request("GET", "/health", headers={"padding": "a" * MAX_BODY})
        status = connection.getresponse().status
    connection.close()
    assert status in (None, 400, 431)
    assert tiny.http.get("/health").status_code == 200


def test_the_api_key_guards_all_but_health_and_the_page(tiny):
    paths = {
        *tiny.http.get("/openapi.json").json()["paths"],
        "/openapi.json",
        "/absent",
        "/health/../stats",
    }
    with httpx.Client(base_url=tiny.url, trust_env=False) as stranger:
        assert stranger.get("/health").status_code == stranger.get("/").status_code == 200
        for path in paths - {"/health"}:
            for method in ("GET", "POST"):
                assert error_of(stranger.request(method, path), 401)["code"] == "invalid_api_key"
        for wrong in (
            "Bearer sesam",
            "Bearer sesame2",
            "Bearer",
            "sesame",
            "Basic sesame",
            "Bearer sésame",
        ):
            error_of(stranger.get("/stats", headers={"authorization": wrong.encode()}), 401)
        assert stranger.get("/stats", headers={"authorization": "bearer sesame"}).status_code == 200


def test_cors_is_only_for_the_origins_that_are_set(server, tiny):
    def allowed(running, origin):
        asks = {"origin": origin, "access-control-request-method": "POST"}
        return httpx.options(running.url + CHAT, headers=asks, trust_env=False).headers.get(
            "access-control-allow-origin"
        )

    assert allowed(tiny, "http://localhost:3000") == "http://localhost:3000"
    assert allowed(tiny, "http://localhost:3001") is None
    assert allowed(server, "http://localhost:3000") is None


def status_for(server, host, origin):
    headers = {"host": host} | ({"origin": origin} if origin else {})
    response = server.http.post("/tokenize", json={"prompt": "A"}, headers=headers)
    assert response.is_success or "LLAMITA_ALLOWED_HOSTS" in error_of(response, 403)["message"]
    return response.status_code


def test_a_page_cannot_reach_a_keyless_server_by_a_foreign_name(server, tiny):
    for host in ("page.example:8000", "localhost.example", "127.0.0.1.example"):
        assert status_for(server, host, f"http://{host}") == status_for(server, host, "null") == 403
        assert status_for(server, host, None) == status_for(tiny, host, f"http://{host}") == 200
    for host in (
        "localhost:8000",
        "LOCALHOST",
        "app.localhost",
        "127.0.0.1:1",
        "[::1]:8000",
        "[::1]",
    ):
        assert status_for(server, host, f"http://{host}") == 200


def test_a_rebound_page_reads_nothing_but_health(server, tiny):
    rebound = {"host": "page.example:8000"}
    for path in ("/stats", "/stats/requests", "/metrics", "/v1/models", "/"):
        assert (
            "LLAMITA_ALLOWED_HOSTS"
            in error_of(server.http.get(path, headers=rebound), 403)["message"]
        )
    assert (
        server.http.get("/health", headers=rebound).is_success
        and tiny.http.get("/stats", headers=rebound).is_success
    )


def test_a_foreign_page_cannot_post_blind(server, tiny):
    def send(running, origin, **headers):
        headers |= {"origin": origin, "content-type": "text/plain"}
        return running.http.post("/tokenize", content='{"prompt": "A"}', headers=headers)

    for origin in ("https://page.example", "null", "http://127.0.0.1:1", "http://localhost:3000"):
        assert "LLAMITA_CORS_ORIGINS" in error_of(send(server, origin), 403)["message"]
    assert send(server, server.url).is_success and send(tiny, "http://localhost:3000").is_success
    assert send(server, "https://proxy.example", **{"sec-fetch-site": "same-origin"}).is_success


def test_a_compressed_body_is_refused_by_its_encoding(server):
    response = server.http.post(
        TEXT, content=gzip.compress(b'{"prompt": "A"}'), headers={"content-encoding": "gzip"}
    )
    assert "gzip" in error_of(response, 415)["message"]


def test_users_share_no_prefix_unless_they_send_one_salt(tiny):
    def cached(**who):
        return complete(tiny, prompt=[77] * 40, max_tokens=1, **who)["usage"][
            "prompt_tokens_details"
        ]["cached_tokens"]

    senders = [
        {},
        {"user": "a"},
        {"user": "b"},
        {"safety_identifier": "c"},
        {"user": "a", "safety_identifier": "d"},
    ]
    assert [cached(**each) for each in senders * 2] == [0] * 5 + [32] * 5
    assert [cached(user=user, cache_salt="ours") for user in "ab"] == [0, 32]


def test_allowed_hosts_and_cors_origins_let_a_page_in(tiny_model):
    with serving(
        model=tiny_model, threads=1, allowed_hosts="Mine.example", cors_origins="http://ui.example"
    ) as server:
        assert status_for(server, "mine.example:443", "https://mine.example") == 200
        assert status_for(server, "other.example", "http://ui.example") == 200
        assert status_for(server, "other.example", "http://other.example") == 403


def test_it_listens_on_loopback_and_a_busy_port_gives_one_message(server):
    assert httpx.URL(server.url).host == "127.0.0.1"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = environment(port=taken.getsockname()[1])
        result = subprocess.run(
            [*LLAMITA, "serve"], env=settings, capture_output=True, text=True, timeout=120
        )
    (message,) = result.stderr.splitlines()
    assert result.returncode != 0
    assert "LLAMITA_PORT" in message
