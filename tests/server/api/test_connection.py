"""What the HTTP parser does with requests that are unusual or broken."""

import json
import socket
from http.client import HTTPResponse

import httpx
import pytest

from api.calls import TEXT

BODY = json.dumps({"prompt": "A", "max_tokens": 3, "ignore_eos": True, "stream": True}).encode()
UPGRADE = b"Connection: Upgrade\r\nUpgrade: h2c\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: llamita\r\n"


@pytest.fixture
def connection(tiny):
    url = httpx.URL(tiny.url)
    with socket.create_connection((url.host, url.port), 60) as opened:
        yield opened


def head(server, version="1.1"):
    key = server.http.headers.get("authorization")
    return f"POST {TEXT} HTTP/{version}\r\nHost: llamita\r\nAuthorization: {key}\r\n".encode()


def sized(body):
    return b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


def reply(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def test_a_stream_over_http_1_0_has_no_chunks(tiny, connection):
    connection.sendall(head(tiny, "1.0") + sized(BODY))
    headers, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert b"chunked" not in headers
    assert body.startswith(b"data: {") and body.endswith(b"data: [DONE]\n\n")


def test_a_connection_goes_on_after_offers_of_http2(tiny, connection):
    chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)
    for body in (sized(BODY), chunked):
        connection.sendall(head(tiny) + UPGRADE + body)
        status, text = reply(connection)
        assert status == 200 and b'"predicted_n":3' in text


def test_a_body_is_asked_for_or_else_the_connection_closes(tiny, connection):
    expecting = head(tiny) + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    connection.sendall(expecting % len(BODY))
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(BODY)
    assert reply(connection)[0] == 200
    connection.sendall(expecting % 5_000_000)
    assert reply(connection)[0] == 413
    assert connection.recv(1) == b""


def test_a_trailer_is_not_a_header(tiny, connection):
    chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n" % (len(BODY), BODY)
    connection.sendall(head(tiny) + chunked + b"Content-Encoding: gzip\r\n\r\n")
    assert reply(connection)[0] == 200


@pytest.mark.parametrize(
    "request_",
    [b"hello\r\n\r\n", b"CONNECT llamita:80 HTTP/1.1\r\n\r\n", HEALTH + b"A: " + b"a" * 65536],
    ids=["no HTTP", "a tunnel", "endless headers"],
)
def test_what_is_no_request_is_refused(connection, request_):
    connection.sendall(request_)
    assert reply(connection)[0] == 400


def test_a_reply_is_finished_before_a_broken_request_closes_the_connection(tiny, connection):
    connection.sendall(head(tiny) + sized(BODY) + b"hello\r\n\r\n")
    status, text = reply(connection)
    assert status == 200 and text.endswith(b"[DONE]\n\n")
    assert connection.recv(1) == b""


@pytest.mark.parametrize("count, answered", [(100, 101), (300, 1)])
def test_only_so_many_requests_wait_behind_one(connection, count, answered):
    connection.sendall((HEALTH + UPGRADE + b"\r\n") * count + HEALTH + b"Connection: close\r\n\r\n")
    assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == answered
