"""The examples of docs/clients.md, whose assertions are the checks. `make clients-check` runs this."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from published import EMBEDDER, MODEL, RERANKER
from servers import serving

ROOT = Path(__file__).parents[2]
# The frameworks pin many packages, so they have an environment of their own.
PYTHON = ROOT / "build/clients/bin/python"
SECTIONS = (
    "The openai SDK",
    "The anthropic SDK",
    "instructor",
    "pydantic-ai",
    "The OpenAI Agents SDK",
    "LangChain",
    "Retrieval",
)
PAGE = (ROOT / "docs/clients.md").read_text()
SHARED, *EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(scope="module")
def server():
    with serving(model=f"{MODEL},embedder={EMBEDDER},reranker={RERANKER}") as running:
        yield running


@pytest.mark.parametrize(
    "example", [pytest.param(code, id=name) for code, name in zip(EXAMPLES, SECTIONS, strict=True)]
)
def test_an_example_of_the_manual(server, example, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(SHARED.replace("http://127.0.0.1:8000", server.url) + example)
    run(server, PYTHON, script)


def test_the_javascript_example(server, tmp_path):
    (example,) = re.findall(r"```js\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "node_modules").symlink_to(ROOT / "build/node/node_modules")
    script = tmp_path / "example.mjs"
    script.write_text(example.replace("http://127.0.0.1:8000", server.url))
    run(server, shutil.which("node"), script)


def run(server, *command):
    before = server.http.get("/stats").json()["requests"]
    # With no other variables, no framework finds a key, a proxy or an order to trace.
    result = subprocess.run(
        command, env={"PATH": os.defpath}, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    after = server.http.get("/stats").json()["requests"]
    assert after["completed"] > before["completed"] and after["refused"] == before["refused"]
