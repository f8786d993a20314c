"""A server whose model is still loading."""

import logging
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import pytest
from checkpoints import random_llama, save_sentencepiece
from filelock import FileLock
from logits import load, refusal
from servers import LLAMITA, environment, wait_until

from llamita.model.utils import progress
from llamita.server.engine import Engine
from llamita.server.settings import Settings


def heed_interrupts():
    """A shell starts background jobs with them ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def held_up(tmp_path):
    """A real server, which waits for a conversion that the test pretends to be doing."""
    random_llama().save_pretrained(tmp_path / "model")
    save_sentencepiece(tmp_path / "model")
    settings = {"model": str(tmp_path / "model"), "cache_dir": str(tmp_path), "device": "cpu"}
    Engine.load(Settings(**settings, weights="bf16"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log, variables = tmp_path / "log", environment(**settings, port=port)
    with (
        FileLock(next(tmp_path.glob("converted/*/")) / "lock") as lock,
        log.open("w") as file,
        subprocess.Popen(
            [*LLAMITA, "serve"], env=variables, stderr=file, preexec_fn=heed_interrupts
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as http,
    ):
        try:
            wait_until(lambda: "Waiting for another process" in log.read_text(), 120)
            yield http, lock, process
        finally:
            process.kill()


def test_health_says_so_and_other_requests_and_a_reload_wait(held_up):
    http, lock, process = held_up
    with ThreadPoolExecutor() as clients:
        early = clients.submit(
            http.post, "/v1/completions", json={"prompt": "The", "max_tokens": 1}
        )
        health = http.get("/health")
        assert (health.status_code, health.json()["error"]["message"]) == (
            503,
            "the model is loading",
        )
        process.send_signal(signal.SIGHUP)
        assert not wait([early], timeout=0.2).done
        lock.release()
        assert early.result().status_code == http.get("/health").status_code == 200
    wait_until(lambda: http.get("/stats").json()["reloads"]["completed"] == 1)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_a_signal_turns_away_those_who_wait(held_up, number, status):
    http, _, process = held_up
    with socket.create_connection((http.base_url.host, http.base_url.port), 60) as early:
        early.sendall(b"GET /v1/models HTTP/1.1\r\nhost: localhost\r\n\r\n")
        http.get("/health")  # by its answer, the earlier request has arrived
        process.send_signal(number)
        assert early.recv(100).startswith(b"HTTP/1.1 503") and process.wait(60) == status


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(terminal, monkeypatch, capsys, caplog):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    with (
        caplog.at_level(logging.INFO, "llamita"),
        progress.Progress(total=4, desc="Converting") as bar,
    ):
        bar.n = 1
        bar.refresh()
    assert ("25%|" in capsys.readouterr().err, caplog.messages) == (
        terminal,
        [] if terminal else ["Converting: 25%"],
    )


@pytest.mark.parametrize("value", ["auto", "true"])
def test_a_cpu_checks_itself_and_warms_up_only_when_asked(pristine, monkeypatch, value):
    called = []
    monkeypatch.setattr(
        "llamita.model.self_check.check", lambda runner, *_: called.append(("check", runner))
    )
    monkeypatch.setattr(
        "llamita.server.loading.engines.warm_up", lambda runner, *_: called.append(("warm", runner))
    )
    engine = load(pristine, draft_model=str(pristine), self_check=value, warm_up=value)
    everything = [("check", engine.runner), ("warm", engine.runner), ("warm", engine.draft_runner)]
    assert called == (everything if value == "true" else [])


def test_a_failed_self_check_stops_the_start_and_names_the_variable(pristine, monkeypatch):
    monkeypatch.setattr("llamita.model.self_check._samples_right", lambda *_: False)
    assert refusal(pristine, self_check="true").endswith("Use LLAMITA_LINEAR=reference")


def test_a_config_file_that_has_dependent_launch_still_opens(tmp_path, caplog):
    (file := tmp_path / "llamita.toml").write_text("dependent_launch = true\nmax_batch = 3\n")
    assert Settings(config=str(file)).max_batch == 3
    assert "dependent_launch is no setting any more" in caplog.text
