"""Each way to install, into a new environment outside the checkout. `make package-check` runs it."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from servers import serving

ROOT = Path(__file__).parents[2]
QUESTION = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
}
ASK_IN_PYTHON = (
    f"from llamita import LLM; print(LLM(device='cpu').chat(**{QUESTION}, max_tokens=10).text)"
)


def run(*command, **options):
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree without what git ignores: old build products would hide a missing file."""
    folder = tmp_path_factory.mktemp("source")
    git = (
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=false",
    )
    run(*git, "init", cwd=folder)
    run(*git, f"--git-dir={folder / '.git'}", f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
    run(*git, "commit", "--message=The working tree", cwd=folder)
    run(*git, "checkout", ".", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def built(source, tmp_path_factory):
    """The sdist, the wheel that `build` makes from it, and the log."""
    folder = tmp_path_factory.mktemp("dist")
    log = run(sys.executable, "-m", "build", "--outdir", folder, source)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl")), log


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.fixture
def install(venv, model_folder, tmp_path, monkeypatch):
    """Only the dependencies are kept from one install to the next."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    pip = (venv / "pip", "install", "--no-cache-dir", "--constraint", ROOT / "constraints.txt")
    yield lambda target, **variables: run(*pip, target, env=os.environ | variables)
    run(venv / "pip", "uninstall", "--yes", "llamita")


def backends_that_answer(server):
    reply = server.http.post("/v1/chat/completions", json=QUESTION | {"max_tokens": 10}).json()
    assert "Paris" in reply["choices"][0]["message"]["content"]
    return reply["backends"]["decode"]


def test_the_wheel_has_every_module_and_only_the_name_llamita(source, built):
    names = set(zipfile.ZipFile(built[1]).namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"llamita"}
    files = [
        file for folder in ("kernels", "model", "server") for file in (source / folder).rglob("*")
    ]
    wanted = [
        str(file.relative_to(source)) for file in files if file.suffix in (".py", ".html", ".txt")
    ]
    assert {f"llamita/{name}" for name in (*wanted, "__init__.py", "py.typed")} <= names
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_the_kernels_are_not_built_for_one_cpu(built):
    compiles = [
        line
        for line in built[2].splitlines()
        if re.search(r" -c src/llamita/kernels/cpu/csrc/\S+\.cpp", line)
    ]
    assert len(compiles) == len(list((ROOT / "kernels/cpu/csrc").glob("*/*.cpp")))
    assert not [line for line in compiles if re.search(r"-m(arch=native|cpu=native|avx|fma)", line)]


def test_an_install_serves_on_the_native_kernels(install, venv, source, built):
    install(built[1])
    installed = run(
        venv / "python", "-c", "import importlib.metadata as m; print(*m.files('llamita'))"
    ).split()
    assert not {name.split("/")[0] for name in installed} & {"server", "model", "kernels"}
    with serving([venv / "llamita", "serve"], device="cpu") as server:
        assert backends_that_answer(server) == {"attention": ["native"], "linear": ["native"]}
        assert server.http.get("/").content == (source / "server/http/page.html").read_bytes()
    for command in (
        "backends",
        "load",
        "bench",
        "tune",
        "quality",
    ):  # none may need a package of an extra to start
        assert f"usage: llamita {command}" in run(venv / "llamita", command, "--help")
    assert "Paris" in run(venv / "python", "-c", ASK_IN_PYTHON)


def test_a_git_install_without_a_compiler_serves_and_says_why_it_is_slow(install, venv, source):
    install(f"git+{source.as_uri()}", CC="no-such-cc", CXX="no-such-c++")
    with serving([venv / "llamita", "serve"], device="cpu") as server:
        assert backends_that_answer(server) == {"attention": ["sdpa"], "linear": ["reference"]}
        assert (
            "native cannot run: its extension was not built; install a C++20 compiler"
            in server.log.read_text()
        )
    asked = subprocess.run(
        [venv / "llamita", "serve", "--linear=native", "--port=0"], capture_output=True, text=True
    )
    assert asked.returncode == 2 and "its extension was not built" in asked.stderr
