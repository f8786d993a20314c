import json
import os

import pytest
import torch
from checkpoints import random_llama, save_sentencepiece

from llamita.server.cli import main


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """Two layers of width 72, with 6 heads of 12, 2 KV heads, an MLP of 136, 400 tokens and a context of 256."""
    folder = tmp_path_factory.mktemp("tiny")
    random_llama(attention_bias=True, mlp_bias=True).save_pretrained(folder)
    save_sentencepiece(folder)
    return folder


class Cli:
    """`llamita` in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *arguments):
        self.capsys.readouterr()
        try:
            status = main([str(each) for each in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *self.capsys.readouterr()

    def text(self, *arguments):
        status, out, err = self.run(*arguments)
        assert status == 0, err
        return out

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def refusal(self, *arguments):
        status, _, err = self.run(*arguments)
        assert status == 2
        return err.splitlines()[-1]


@pytest.fixture
def llamita(tiny, tmp_path, monkeypatch, capsys):
    """On the tiny model and one CPU thread, and never on the user's own tuning tables."""
    for name in [name for name in os.environ if name.startswith("LLAMITA_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "MODEL": tiny,
        "CACHE_DIR": tmp_path / "tables",
        "DEVICE": "cpu",
        "THREADS": 1,
    }.items():
        monkeypatch.setenv(f"LLAMITA_{name}", str(value))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "default"))
    monkeypatch.setenv("COLUMNS", "200")
    # Tests hold the bandwidth probe to no figure.
    monkeypatch.setattr("llamita.server.commands.bench.ceilings.READ_BYTES", {"cpu": 8 << 20})
    threads = torch.get_num_threads()
    yield Cli(capsys)
    torch.set_num_threads(threads)
