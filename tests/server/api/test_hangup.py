"""SIGHUP, which a server gets when its terminal closes."""

import signal
import subprocess

import psutil
import pytest
from servers import LLAMITA, serving, wait_until

from api.calls import complete
from api.faults import fault, serving_with_faults


def test_running_requests_finish(tiny_model, tmp_path, background):
    def listening():
        sockets = psutil.Process(server.process.pid).net_connections()
        return any(each.status == psutil.CONN_LISTEN for each in sockets)

    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        with serving_with_faults(tmp_path, model=tiny_model, threads=1) as server:
            with fault(server, "hold", 2) as struck:
                reply = background(complete, server, prompt="a", max_tokens=20, ignore_eos=True)
                wait_until(struck)
                server.process.send_signal(signal.SIGHUP)
                wait_until(lambda: not listening())
            assert reply.result()["usage"]["completion_tokens"] == 20
            assert server.process.wait(60) == 0
    finally:
        signal.signal(signal.SIGHUP, usual)


def test_under_nohup_the_server_goes_on(tiny_model):
    with serving(("nohup", *LLAMITA, "serve"), model=tiny_model, threads=1) as server:
        server.process.send_signal(signal.SIGHUP)
        assert complete(server, prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2)
