"""Snapshots in the hub's cache that another program fetched, or adds to."""

import os
import shutil
import subprocess
import sys

import pytest
from hub import COMMIT, serving_hub

from llamita.model.sources.hub import fingerprint

LOCATE = "import llamita.model.sources.hub as hub; print(hub.locate('tiny/embedder'))"


@pytest.fixture
def partial(pristine, tmp_path):
    """As transformers leaves it, with no list of the repository's files."""
    repository = shutil.copytree(pristine, tmp_path / "repository")
    cached = tmp_path / "cache/hub/models--tiny--embedder"
    snapshot = shutil.copytree(pristine, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    (repository / "modules.json").write_text("[]")
    with serving_hub({"tiny/embedder": repository}) as hub:
        variables = {name: each for name, each in os.environ.items() if not name.startswith("HF_")}
        variables |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "NO_PROXY": "127.0.0.1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
        }
        hub.locate = lambda **more: subprocess.run(
            [sys.executable, "-c", LOCATE], env=variables | more, capture_output=True, text=True
        )
        yield hub, snapshot


def test_what_transformers_left_out_is_fetched_once(partial):
    hub, snapshot = partial
    assert hub.locate().stdout == f"{snapshot}\n" and not hub.requests  # it was fetched to generate
    (snapshot / "generation_config.json").unlink()
    assert hub.locate().stdout == f"{snapshot}\n" and (snapshot / "modules.json").exists()
    assert not any("/main" in path for path in hub.requests)  # so the model is not updated
    hub.requests.clear()
    assert hub.locate().stdout == f"{snapshot}\n" and not hub.requests


def test_without_the_hub_a_snapshot_serves_if_it_can(partial):
    hub, snapshot = partial
    (snapshot / "generation_config.json").unlink()
    result = hub.locate(HF_HUB_OFFLINE="1")
    assert result.stdout == f"{snapshot}\n" and "may lack files" in result.stderr
    (snapshot / "config.json").write_text('{"model_type": "bert"}')
    assert "the download failed" in hub.locate(HF_HUB_OFFLINE="1").stderr


def test_only_files_that_are_read_are_in_the_fingerprint(pristine, tmp_path):
    folder = shutil.copytree(pristine, tmp_path / "model")
    before = fingerprint(folder)
    for name in (
        "vocab.txt",
        "merges.txt",
        "consolidated.safetensors",
        "model.safetensors.index.json",
        "README.md",
    ):
        (folder / name).write_text("never read")
        assert fingerprint(folder) == before, name
    (folder / "modules.json").write_text("[]")
    assert fingerprint(folder) != before
