"""Which key `load` and `chat` send to which address. No request leaves the process."""

import pytest

from llamita.kernels.errors import LlamitaError

OWN = ["127.0.0.1:8000", "http://LOCALHOST/v1", "http://[::1]:8000", "0.0.0.0:8000"]
OTHERS = ["https://a.invalid/v1", "192.0.2.1", "127.0.0.1.a.invalid", "http://localhost@a.invalid"]


@pytest.fixture
def key_sent(llamita, monkeypatch):
    def connect(url, api_key, *rest):
        raise LlamitaError(f"key={api_key or ''}")

    monkeypatch.setattr("llamita.server.commands.load.traffic.Target", connect)
    monkeypatch.setattr("llamita.server.commands.chat.command.HttpChatClient", connect)
    return lambda *arguments: llamita.refusal(*arguments).removeprefix("llamita: key=")


@pytest.mark.parametrize("command", ["load", "chat"])
def test_the_servers_own_key_stays_on_this_machine(key_sent, monkeypatch, command):
    monkeypatch.setenv("LLAMITA_API_KEY", "own")
    for url in (*OWN, *OTHERS):
        assert key_sent(command, "--url", url) == ("own" if url in OWN else "")
        assert key_sent(command, "--url", url, "--api-key=given") == "given"


def test_so_does_the_key_of_a_config_file(key_sent, tmp_path, monkeypatch):
    (file := tmp_path / "llamita.toml").write_text('api_key = "own"')
    monkeypatch.setenv("LLAMITA_CONFIG", str(file))
    assert [key_sent("chat", "--url", url) for url in (OWN[0], OTHERS[0])] == ["own", ""]
