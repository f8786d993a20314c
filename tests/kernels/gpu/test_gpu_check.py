"""`make gpu-check` gets few chances to run, so everything around its measurements is tried here."""

import json
import os
import subprocess
import sys
import time
from importlib import import_module
from importlib.metadata import distribution, packages_distributions
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from servers import wait_until

from llamita.kernels.device import probe

ROOT = Path(__file__).parents[3]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.chdir(ROOT)
    return lambda name: import_module(f"benchmarks.gpu_check.{name}")


def with_dependencies(names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needs = map(Requirement, distribution(name).requires or ())
            waiting += [
                need.name
                for need in needs
                if not need.marker or need.marker.evaluate({"extra": ""})
            ]
    return found


@pytest.fixture(scope="module")
def bare_box(tmp_path_factory):
    """An environment that can import only torch, Triton, transformers, pytest and what they depend on."""
    allowed = with_dependencies(["torch", "triton", "transformers", "pytest"]) | {"llamita"}
    owners = packages_distributions()
    hidden = [
        module
        for module, names in owners.items()
        if allowed.isdisjoint(map(canonicalize_name, names))
    ]
    assert "fastapi" in hidden
    folder = tmp_path_factory.mktemp("bare")
    (folder / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({hidden}))"
    )
    path = os.pathsep.join(
        [str(folder), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    ).rstrip(os.pathsep)
    return os.environ | {
        "PYTHONPATH": path,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
    }


def test_a_rehearsal_on_a_bare_box(bare_box, tmp_path):
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "benchmarks", "gpu-check", "--rehearse", "--report", report]
    done = subprocess.run(command, cwd=ROOT, env=bare_box, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads(report.read_text())["results"]
    assert {entry["section"] for entry in results} == {"steps", "attention", "engine"}
    assert "Skipped: the server needs" in done.stdout
    assert all(entry["contender"] in done.stdout for entry in results)


def test_a_rehearsal_of_http(script, tmp_path):
    (job,) = script("serving").jobs(probe("cpu"), True, tmp_path)
    _, entries = script("jobs").run({}, [job], seconds=600, turn_seconds=300)
    assert [each.get("tokens_per_second", 0) > 0 for each in entries] == [True] * 3, entries
    wait_until(
        lambda: (
            not any(
                str(tmp_path) in " ".join(each.info["cmdline"] or ())
                for each in psutil.process_iter(["cmdline"])
            )
        )
    )


def test_its_tests_load_on_a_bare_box(bare_box, script):
    files = {word for group in script("command").TESTS.values() for word in group if "/" in word}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--collect-only",
        "-q",
        "-p",
        "no:cacheprovider",
        *files,
    ]
    done = subprocess.run(command, cwd=ROOT, env=bare_box, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def measured():
    return {"us": 1}


def raises():
    yield "before", measured
    yield "measuring", lambda: 1 / 0
    raise RuntimeError("does not compile")


def dies():
    yield "before", measured
    yield "measuring", lambda: os._exit(1)


def hangs():
    yield "measuring", lambda: time.sleep(3600)


def works():
    yield "after", measured


def test_one_failing_job_does_not_hide_the_others(script):
    jobs = script("jobs")
    work = [jobs.Job("steps", cases.__name__, cases) for cases in (raises, dies, hangs, works)]
    (group,), entries = jobs.run(
        {"broken": ["--noconftest", "--unknown"]}, work, seconds=600, turn_seconds=5
    )
    assert "--unknown" in group["error"]
    assert [
        (each["contender"], each.get("case"), each.get("error", "").strip().split("\n")[-1])
        for each in entries
    ] == [
        ("raises", None, "RuntimeError: does not compile"),
        ("raises", "before", ""),
        ("raises", "measuring", "ZeroDivisionError: division by zero"),
        ("dies", "before", ""),
        ("dies", None, "the process died"),
        ("hangs", None, "out of time"),
        ("works", "after", ""),
    ]


def test_the_table_judges_the_targets_and_shows_failures(script):
    def entries(section, case, figure, values):
        common = {"section": section, "case": case}
        return [common | {"contender": name, figure: value} for name, value in values.items()]

    rate, ours, theirs = "tokens_per_second", "llamita fp8", "transformers bf16"
    results = [
        *entries("steps", "After 2,000", "us", {"smollm2-135m": 338, "llama-3.2-1b": 730}),
        *entries("steps", "1 stream with an adapter", "us", {"smollm2-135m": 9999}),
        *entries("engine", "streams=1", rate, {ours: 9, theirs: 3}),
        *entries("engine", "streams=8", rate, {ours: 9, theirs: 10}),
        *entries("http", "1 stream", rate, {"llama-3.2-1b": 1600, "smollm2-135m": 2000}),
        {"section": "attention", "contender": "cublaslt", "error": "out of time"},
    ]
    report = {"rehearsal": True, "versions": {}, "tests": [], "results": results}
    text = script("tables").render(report)
    for expected in (
        "730 (1.25)",
        "bare kernels': 0.80, missed",
        "llama-3.2-1b over HTTP: 1600.00, met",
        "smollm2-135m over HTTP: 2000.00, missed",
        "whole replies of smollm2-135m over HTTP: not measured",
        "batch size: 0.90, missed",
        "FAILED: attention cublaslt",
    ):
        assert expected in text
