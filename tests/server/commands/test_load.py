"""`llamita load` against llamita, and against a scripted server for what llamita never does."""

import json
import socket
import statistics
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import pytest
from servers import LLAMITA, environment

from llamita.kernels.errors import LlamitaError
from llamita.server.cli import main
from llamita.server.commands.load import traffic
from llamita.server.commands.load.plot import latency_panels
from llamita.server.commands.load.prompt_file import read_prompts
from llamita.server.commands.load.report import Measurement, caveats, spread, summarize
from llamita.server.commands.load.stream import EventReader, TimedReply
from llamita.server.commands.load.workload import Run


@pytest.fixture
def load(capsys, monkeypatch):
    """Runs the command, and returns its exit status with its JSON, or else with its message."""
    monkeypatch.delenv("LLAMITA_API_KEY", raising=False)

    def run(url, flags="", *more):
        try:
            status = main(["load", "--json", "--url", url, *flags.split(), *map(str, more)])
        except SystemExit as refusal:
            status = refusal.code
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else err

    return run


# Against llamita


def test_embeddings(load, rag, tmp_path, capsys):
    flags = "--embeddings --requests 3 --texts 1,4 --prompt-tokens 20"
    status, report = load(rag.url, flags, "--plot", tmp_path / "load.png")
    assert (status, report["model"], report["llamita"]["weights"]) == (0, "embedder", "int8")
    assert [(run["prompt_tokens"], run["notes"]) for run in report["runs"]] == [(60, []), (240, [])]
    run = report["runs"][1]
    assert run["texts_per_second"] == pytest.approx(4 * run["requests_per_second"], rel=0.01)
    (tmp_path / "texts.txt").write_text("one\ntwo\nthree\nfour\n")
    flags = ["--texts=2", f"--prompts={tmp_path / 'texts.txt'}"]
    assert main(["load", f"--url={rag.url}/v1/embeddings", *flags]) == 0
    assert "texts/s" in (table := capsys.readouterr().out) and "first token" not in table
    assert load(rag.url, "--requests 1 --output-tokens 1")[1]["model"] == "chat"
    assert "--texts is for --embeddings" in load(rag.url, "--texts 2")[1]


def test_report_agrees_with_the_server(load, server):
    before = server.http.get("/stats").json()["tokens"]
    status, report = load(
        server.url, "--requests 5 --concurrency 3 --prompt-tokens 20 --output-tokens 6 --warmup 1"
    )
    stats = server.http.get("/stats").json()

    assert (status, report["completed"], report["failed"], report["errors"]) == (0, 5, 0, {})
    assert (report["prompt_tokens"], report["output_tokens"], report["runs"][0]["notes"]) == (
        100,
        30,
        [],
    )
    # The warm-up ran, and was not counted.
    assert stats["tokens"]["generated"] - before["generated"] == 36
    assert report["output_tokens_per_second"] == pytest.approx(30 / report["seconds"], rel=0.05)
    for name in ("ttft_ms", "itl_ms", "latency_ms"):
        assert (
            0
            <= report[name]["p50"]
            <= report[name]["p90"]
            <= report[name]["p99"]
            <= report[name]["max"]
        )

    records = server.http.get("/stats/requests").json()["data"][:5]
    for ours, theirs in (
        ("queue_ms", "queue_ms"),
        ("prefill_ms", "prompt_ms"),
        ("decode_ms", "predicted_ms"),
    ):
        assert report["server"][ours]["p50"] == statistics.median(
            each["timings"][theirs] for each in records
        )
    assert report["ttft_ms"]["p50"] > statistics.median(
        each["timings"]["ttft_ms"] for each in records
    )
    assert report["server"]["memory"]["kv_bytes"] == max(
        each["memory"]["kv_bytes"] for each in records
    )
    assert report["server"]["backends"] == records[0]["backends"]


def fields(value, path=""):
    """Each place in a document that holds a value, with the value's type."""
    if not isinstance(value, dict | list):
        return {(path, type(value))}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {field for key, item in items for field in fields(item, f"{path}/{key}")}


def test_saved_reports_side_by_side(tmp_path, capsys):
    stored = Path(__file__).with_name("load_report_v1.json")
    report = json.loads(stored.read_text())
    report["runs"][0]["output_tokens_per_second"] *= 2
    (faster := tmp_path / "faster.json").write_text(json.dumps(report))
    assert main(["load", "--compare", str(stored), str(faster)]) == 0
    rows = capsys.readouterr().out.splitlines()
    assert [" tokens/s " in row for row in rows if "(2.00x)" in row] == [True]
    faster.write_text("[]")
    assert main(["load", "--compare", str(faster)]) == 2
    assert "is not a report" in capsys.readouterr().err


def test_a_report_still_has_every_field_of_version_1(load, server):
    stored = json.loads(Path(__file__).with_name("load_report_v1.json").read_text())
    _, report = load(server.url, "--requests 2 --prompt-tokens 8 --output-tokens 4")
    assert report["format_version"] == stored["format_version"]
    assert fields(stored) <= fields(report)


@pytest.mark.parametrize("route", ["", "--chat"])
def test_synthetic_prompts_have_their_length_and_miss_the_cache(load, server, route):
    for _ in range(2):  # with the same seed
        _, report = load(server.url, f"--requests 2 --prompt-tokens 70 --output-tokens 1 {route}")
        assert (report["prompt_tokens"], report["cached_tokens"]) == (140, 0)


def test_a_file_shares_prefixes_only_within_one_pass(load, server, tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_text("".join(f"{[*range(100, 164), last]}\n" for last in (7, 8)))
    _, report = load(server.url, "--requests 4 --output-tokens 1 --prompts", file)
    assert (report["prompt_tokens"], report["cached_tokens"]) == (4 * 65, 2 * 64)


def test_refused_requests_fail_the_command(load, server):
    status, report = load(server.url, "--requests 2 --prompt-tokens 9000")
    assert (status, report["completed"], report["failed"], report["errors"]) == (
        1,
        0,
        2,
        {"http_400": 2},
    )
    assert "maximum context length" in report["error_examples"]["http_400"]
    assert report["ttft_ms"]["p50"] is None


def test_sweep_prints_markdown_saves_and_plots_without_torch(server, tmp_path):
    flags = "--requests 2 --concurrency 1,2 --prompt-tokens 4,8 --output-tokens 2 --save a.json --plot a.svg"
    command = [
        sys.executable,
        "-X",
        "importtime",
        *LLAMITA[1:],
        "load",
        "--url",
        server.url,
        *flags.split(),
    ]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True, check=True
    )

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "aiohttp" in imported and "torch" not in imported
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in done.stdout.splitlines()
        if line[:1] == "|"
    ]
    assert rows[0][:6] == ["run", "done", "failed", "prompt", "cached", "output"]
    assert rows[5][:6] == ["2 streams, 8 in, 2 out", "2", "0", "8", "0", "2"]
    report = json.loads((tmp_path / "a.json").read_text())
    assert [run["prompt_tokens"] for run in report["runs"]] == [8, 8, 16, 16]
    assert (report["completed"], report["output_tokens"]) == (8, 16)
    assert "Time to first token" in (tmp_path / "a.svg").read_text()


# Against a scripted server


def event(value):
    return f"data: {json.dumps(value, ensure_ascii=False)}\n\n".encode()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


TOKEN = event({"choices": [{"text": "a"}]})
USAGE = event({"choices": [], "usage": {"prompt_tokens": 128, "completion_tokens": 2}})
END = event({"choices": [{"text": "", "finish_reason": "length"}]}) + USAGE + b"data: [DONE]\n\n"
CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, json.dumps({"data": [self.server.card]}).encode())

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.server.script(self)

    def answer(self, status=200, body=TOKEN * 2 + END):
        self.server.calls.append((self.path, self.headers["authorization"]))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def other():
    """A server that is not llamita. It answers each completion with `script(handler)`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.bodies, server.calls = f"http://127.0.0.1:{server.server_port}", [], []
        server.script, server.card = Handler.answer, {"id": "other"}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("script", "kind", "message"),
    [
        (
            lambda http: http.answer(429, b'{"error": {"message": "queue full"}}'),
            "http_429",
            "queue full",
        ),
        (lambda http: http.answer(502, b"Bad\r\n\x1b[2Jgateway"), "http_502", "Bad [2Jgateway"),
        (
            lambda http: http.wfile.write(b"HTTP/1.0 307 Moved\r\nLocation: /\r\n\r\n"),
            "http_307",
            "Moved",
        ),
        (lambda http: http.answer(200, TOKEN), "disconnect", "neither a finish reason"),
        (lambda http: None, "disconnect", "without a reply"),
        (
            lambda http: http.wfile.write(CHUNKED_HEAD + chunk(TOKEN + END)),
            "disconnect",
            "in the middle",
        ),
        (lambda http: http.wfile.write(b"+OK ready\r\n"), "bad_response", "not HTTP/1.1"),
        (
            lambda http: http.answer(200, TOKEN + event({"error": {"message": "oom"}}) + END),
            "stream_error",
            "oom",
        ),
        (
            lambda http: http.answer(200, event({"choices": [{"finish_reason": "abort"}]})),
            "stream_error",
            "abort",
        ),
        (
            lambda http: http.answer(200, b'{"choices": [{"text": "whole"}]}'),
            "bad_response",
            "not a stream",
        ),
        (
            lambda http: http.answer(200, b"data: [1, 2]\n\n"),
            "bad_response",
            "not a completion chunk",
        ),
    ],
)
def test_a_failure_is_counted_by_kind_and_adds_no_tokens(load, other, script, kind, message):
    other.script = lambda http: script(http) if len(other.bodies) == 2 else http.answer()
    status, report = load(other.url, "--requests 3")
    assert (status, report["completed"], report["errors"], report["output_tokens"]) == (
        1,
        2,
        {kind: 1},
        4,
    )
    assert message in report["error_examples"][kind]


def test_a_silent_server_times_out(load, other):
    other.script = lambda http: http.rfile.read(1)  # until the client hangs up
    status, report = load(other.url, "--requests 1 --timeout 1")
    assert (status, report["errors"]) == (1, {"timeout": 1})


def test_a_connection_is_kept_between_requests(load, other):
    ports = set()

    def script(http):
        ports.add(http.client_address[1])
        http.close_connection = False
        early_hints = b"HTTP/1.1 103 Early Hints\r\n\r\n"
        http.wfile.write(
            early_hints + CHUNKED_HEAD + b"".join(map(chunk, (TOKEN, TOKEN, END, b"")))
        )

    other.script = script
    assert (load(other.url, "--requests 3")[1]["output_tokens"], len(ports)) == (6, 1)


def test_a_kept_connection_that_closes_unanswered_is_no_failure(load, other):
    def script(http):  # as llama-server does after a stream
        http.wfile.write(CHUNKED_HEAD + chunk(TOKEN + END) + chunk(b""))
        http.rfile.read(1)

    other.script = script
    status, report = load(other.url, "--requests 3")
    assert (status, report["completed"], report["client"]["resent"], len(other.bodies)) == (
        0,
        3,
        2,
        3,
    )


def test_a_closed_port_is_named(load):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert load(url) == (2, f"llamita: no answer from {url}/v1: Connection refused\n")


def test_closed_loop_keeps_exactly_its_streams_open(load, other):
    together, arrived, left, peaks = threading.Barrier(3), count(1), [], []

    def script(http):
        peaks.append(next(arrived) - len(left))
        together.wait(30)
        left.append(http)
        http.answer()

    other.script = script
    assert load(other.url, "--requests 9 --concurrency 3")[1]["completed"] == 9
    assert max(peaks) == 3


def test_open_loop_waits_for_no_reply(load, other):
    together = threading.Barrier(5)
    other.script = lambda http: (together.wait(30), http.answer())
    assert load(other.url, "--requests 5 --rate 200")[1]["completed"] == 5


def test_open_loop_counts_from_the_planned_send(load, other, monkeypatch):
    send = traffic.send

    async def late(*arguments):
        time.sleep(0.2)
        return await send(*arguments)

    monkeypatch.setattr(traffic, "send", late)
    _, report = load(other.url, "--requests 1 --rate 10")
    assert report["ttft_ms"]["p50"] > report["client"]["send_lag_ms"]["p50"] >= 200


def test_arrivals_are_poisson_and_follow_the_seed():
    offsets = traffic.poisson_offsets(20_000, 50, seed=1)
    gaps = [late - early for early, late in pairwise(offsets)]
    assert (np.mean(gaps), np.std(gaps)) == pytest.approx((0.02, 0.02), rel=0.03)
    assert (
        offsets[:9]
        == traffic.poisson_offsets(9, 50, seed=1)
        != traffic.poisson_offsets(9, 50, seed=2)
    )


def test_a_seed_repeats_all_but_the_start_of_another_servers_prompts(load, other):
    for seed in (1, 1, 2):
        load(other.url, f"--requests 1 --prompt-tokens 30 --seed {seed}")
    first, again, different = (body["prompt"].split() for body in other.bodies)
    assert len(first) == 30 and first[:6] != again[:6] and first[6:] == again[6:] != different[6:]
    assert other.bodies[0]["seed"] == other.bodies[1]["seed"] != other.bodies[2]["seed"]


@pytest.mark.parametrize(
    ("path", "route"),
    [
        ("/", "/v1/completions"),
        ("/v1/", "/v1/completions"),
        ("/v1/chat/completions", "/v1/chat/completions"),
        ("/team/llm", "/team/llm/v1/completions"),
        ("/openai/v1?version=2", "/openai/v1/completions?version=2"),
    ],
)
def test_url_forms_and_the_key(load, other, path, route):
    _, report = load(
        other.url + path, "--requests 1 --api-key sesame --extra-body", '{"seed": null, "top_k": 3}'
    )
    assert other.calls[-1] == (route, "Bearer sesame")
    assert "sesame" not in json.dumps(report)
    [body] = other.bodies
    assert (body["model"], body["top_k"], "seed" in body, "cache_salt" in body) == (
        "other",
        3,
        False,
        False,
    )


def test_a_login_in_the_url_is_sent_and_not_reported(load, other):
    _, report = load(other.url.replace("//", "//ada:sesame@"), "--requests 1 --api-key unused")
    assert (other.calls[-1][1], report["url"]) == ("Basic YWRhOnNlc2FtZQ==", f"{other.url}/v1")


@pytest.mark.parametrize(
    "url", ["ftp://127.0.0.1", "http://", "127.0.0.1:99999", "127.0.0.1:port", "http://[::1"]
)
def test_a_bad_url_is_named(load, url):
    status, said = load(url)
    assert status == 2 and said.startswith("llamita: --url ")


def test_https_to_a_plain_server_is_named(load, other):
    status, said = load(other.url.replace("http", "https"))
    assert status == 2 and "SSL" in said


def test_llamita_behind_a_proxy_that_passes_only_v1(load, other, caplog):
    other.card["owned_by"] = "llamita"
    status, report = load(other.url, "--requests 1")
    assert (status, report["llamita"]) == (0, None) and "/stats is out of reach" in caplog.text


def test_a_run_that_differs_from_the_one_asked_for_says_so(load, other):
    other.script = lambda http: http.answer(200, TOKEN + END)
    _, report = load(
        other.url, "--requests 1 --concurrency 2 --prompt-tokens 100 --output-tokens 5"
    )
    phrases = (
        "128 tokens, not 100",
        "fewer than 5 tokens",
        "several tokens",
        "cannot fill 2 streams",
    )
    assert all(
        phrase in note for phrase, note in zip(phrases, report["runs"][0]["notes"], strict=True)
    )


def test_tokens_are_timed_wherever_the_bytes_are_cut():
    role, word = (
        event({"choices": [{"delta": delta}]})
        for delta in ({"role": "assistant"}, {"content": "é\u2028"})
    )
    head = (b": ping\n\n" + role + word).replace(b"\n", b"\r\n")
    reply = TimedReply(0, 0)
    reader = EventReader(reply, every_chunk_is_a_token=False)
    for now, byte in enumerate(head + END, 1):
        reader.feed(bytes([byte]), now)
    reader.close("text/event-stream")
    assert reply.token_times == [len(head) - 2]
    assert reply.metrics["usage"]["completion_tokens"] == 2


def read(*writes, llamita=True):
    reply = TimedReply(0, 0)
    reader = EventReader(reply, every_chunk_is_a_token=llamita)
    for now, data in enumerate(writes, 1):
        reader.feed(data, now)
    reader.close("text/event-stream")
    return reply


@pytest.mark.parametrize("llamita", [True, False])
def test_tokens_that_share_a_write_are_each_counted_and_share_its_time(llamita):
    end = END.replace(b'"completion_tokens": 2', b'"completion_tokens": 9')
    reply = read(TOKEN, TOKEN * 4 + TOKEN[:9], TOKEN[9:] + TOKEN * 3 + end, llamita=llamita)
    assert reply.token_times == [1, 2, 2, 2, 2, 3, 3, 3, 3]
    measurement = Measurement(Run(1, 1, None, 128, 9), [reply], 3, 0.0009)
    figures = summarize(measurement)
    assert (figures["output_tokens"], figures["tpot_ms"]["p50"]) == (9, 250)
    assert [figures["itl_ms"][each] for each in ("p50", "mean", "max")] == [0, 250, 1000]
    assert [figures["client"][each] for each in ("tokens_per_read", "cpu_us_per_token")] == [3, 100]
    [note] = caveats(measurement, ignore_eos=True)
    assert "several at a time" in note
    assert "tpot_ms" in latency_panels([figures | {"asked": {}}])


def test_a_replys_digest_follows_its_output_and_not_its_chunks():
    def digest(*choices):
        return read(*(event({"choices": [each]}) for each in choices), b"data: [DONE]").digest

    def call(id, name):
        return {"delta": {"tool_calls": [{"id": id, "function": {"name": name}}]}}

    a, b, second = {"text": "a"}, {"text": "b"}, {"text": "c", "index": 1}
    assert digest(a, b) == digest({"text": "ab"}) != digest(b, a)
    assert digest(a, second, b) == digest(second, a, b) != digest(a, b)
    assert digest(call("1", "f")) == digest(call("2", "f")) != digest(call("1", "g"))
    assert len({digest({"delta": {"reasoning_content": text}}) for text in "ab"}) == 2


@pytest.mark.parametrize("half", [rb"\ud83d", b"\xf0\x9f"])
def test_half_a_character_is_still_a_token(half):
    assert read(TOKEN.replace(b'"a"', b'"%s"' % half), END, llamita=False).token_times == [1]


@pytest.mark.parametrize("size", [1, 2, 101])
def test_percentiles_are_numpys(size):
    values = np.random.default_rng(0).exponential(100, size)
    figures = spread(values.tolist())
    assert [figures[f"p{each}"] for each in (50, 90, 99)] == pytest.approx(
        np.percentile(values, (50, 90, 99)), abs=1e-3
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--concurrency 1,0", "'0' is not a whole number from 1 up"),
        ("--rate nan", "'nan' is not a number"),
        ("--rate 1 --concurrency 1", "not allowed with"),
        ("--extra-body [1]", "not a JSON object"),
        ("--plot a.gif", "must end in one of"),
        ("--save missing/a.json", "a folder that exists"),
        ("--prompts missing.txt", "No such file"),
        ("--prompts a.txt --save a.txt", "would overwrite the prompts"),
        ("--api-key a\x07b", "control character"),
    ],
)
def test_bad_flags_stop_before_any_request(load, other, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("Hello")
    status, said = load(other.url, flags)
    assert status == 2 and message in said and not other.calls


# Prompt files

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.txt", "\ufeffcafé\r\n\r\n  two \rthree\u2028four", ["café", "two", "three\u2028four"]),
        ("a.txt", '"Quoted" words\n[Note] {braces}', ['"Quoted" words', "[Note] {braces}"]),
        ("a.txt", '{"prompt": "a"}\n{"prompt": "b"}', ["a", "b"]),
        (
            "a.JSONL",
            '\ufeff{"Prompt": " a\\n", "id": 1},\r\n\r\n\ufeff{"text": "b", "prompt": null}',
            [" a\n", "b"],
        ),
        ("a.jsonl", '"a"\n[1, 2]\n{"question": "b"}', ["a", [1, 2], "b"]),
        ("a.json", json.dumps([{"prompt": "a"}, "b"], indent=2), ["a", "b"]),
        (
            "a.jsonl",
            json.dumps({"messages": [*HI, {"role": "assistant", "content": "Hello"}]}),
            [HI],
        ),
        ("a.jsonl", json.dumps({"custom_id": "1", "body": {"messages": HI}}), [HI]),
        (
            "a.json",
            json.dumps([{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt"}]}]),
            [HI],
        ),
        (
            "a.jsonl",
            '{"instruction": "Add", "input": "1, 2"}\n{"instruction": "Hi", "input": ""}',
            ["Add\n\n1, 2", "Hi"],
        ),
    ],
)
def test_prompt_files(tmp_path, name, text, prompts):
    (tmp_path / name).write_bytes(text.encode())
    assert read_prompts(tmp_path / name) == prompts


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b" \n\n", "holds no prompts"),
        ("a.txt", "café".encode("cp1252"), "save it as UTF-8"),
        ("a.txt", "Hi".encode("utf-16-le"), "save it as UTF-8"),
        ("a.csv", b"id,prompt\n1,Hi", "is a table"),
        (
            "a.jsonl",
            b'"a"\n\n{"prompt": "b',
            "not valid JSON: Unterminated string starting at: line 3",
        ),
        (
            "a.jsonl",
            b'"a"\n{"id": 2, "prompt": null}',
            r"line 2: no prompt among the keys with a value, \['id'\]",
        ),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: a message has no content"),
        ("a.jsonl", b'{"prompt": ""}', 'line 1: "" is not a prompt'),
        ("a.json", b'["a", 7]', "item 2 of the list at line 1: 7 is not a prompt"),
    ],
)
def test_bad_prompt_files_name_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(LlamitaError, match=message):
        read_prompts(tmp_path / name)
