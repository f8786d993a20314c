"""SIGHUP ends a server whose terminal has gone, and reloads any other."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from servers import LLAMITA, serving, wait_until

from api import faults
from api.calls import complete
from api.faults import fault

# Runs a command in a session of its own, with this terminal, and with SIGHUP as it usually is.
IN_TERMINAL = """
import os, signal, sys
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.setsid()
terminal = os.open(sys.argv[1], os.O_RDWR)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.execvp(sys.argv[2], sys.argv[2:])
"""


@pytest.fixture
def terminal():
    """The start of a command that runs in it, and its other end, which a test may close."""
    master, own = os.openpty()
    with open(master, "rb") as window, open(own, "rb"):
        yield (sys.executable, "-c", IN_TERMINAL, os.ttyname(own)), window


def reloads(server):
    return server.http.get("/stats").json()["reloads"]["completed"]


def test_it_reloads_until_the_terminal_goes_and_then_requests_finish(
    tiny_model, terminal, tmp_path, background
):
    def listening():
        sockets = psutil.Process(server.process.pid).net_connections()
        return any(each.status == psutil.CONN_LISTEN for each in sockets)

    start, window = terminal
    with serving(
        (*start, sys.executable, "-P", faults.__file__, tmp_path), model=tiny_model, threads=1
    ) as server:
        server.orders = tmp_path
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: reloads(server) == 1)
        with fault(server, "hold", 2) as struck:
            reply = background(complete, server, prompt="a", max_tokens=20, ignore_eos=True)
            wait_until(struck)
            window.close()
            wait_until(lambda: not listening())
        assert reply.result()["usage"]["completion_tokens"] == 20
        assert server.process.wait(60) == 0


def test_under_nohup_it_reloads_with_the_terminal_gone(tiny_model, terminal):
    start, window = terminal
    with serving((*start, "nohup", *LLAMITA, "serve"), model=tiny_model, threads=1) as server:
        window.close()
        wait_until(lambda: reloads(server) == 1)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: reloads(server) == 2)
        assert complete(server, prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_terminal_that_goes_just_after_the_signal_counts():
    """As when a shell exits. This one is only the standard input."""
    script = """
import os
from llamita.server.http import hangups
hangups.LATE_SECONDS = 600
master, own = os.openpty()
os.dup2(own, 0)
signals = hangups.Hangups()
before = signals.receive(), signals.lost_terminal()
os.close(master)
print(*before, signals.lost_terminal())
"""
    usual = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731
    output = subprocess.check_output([sys.executable, "-c", script], text=True, preexec_fn=usual)
    assert output.split() == ["False", "False", "True"]
