"""Runs the GPU tests, times each backend against its peers, and writes a JSON report and a table."""

import argparse
import json
import multiprocessing
import sys
import tempfile
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch
import triton

from benchmarks.gpu_check import attention, engine, jobs, serving, steps, tables
from llamita.kernels import formats
from llamita.kernels.device import probe
from llamita.kernels.registry import Registry

SHARED, STEPS = "tests/kernels/test_backends.py", "tests/kernels/gpu/test_steps.py"
CHAIN = "tests/kernels/gpu/test_chain.py"
KV = "(test_attention or test_rope_store)"
# Each in a process of its own: they compile side by side, and a fault on the GPU spoils only its own process.
TESTS = {
    **{
        f"the chain, {name}": [CHAIN, "-k", f"real_shapes and {name}"]
        for name in ("smollm2", "qwen", "llama")
    },
    "the chain, families": [CHAIN, "-k", "famil or random_steps"],
    "the chain, the rest": [CHAIN, "-k", "not (real_shapes or famil or random_steps)"],
    "model, graphs and large pools": [STEPS, "-k", "not (famil or draft)"],
    "families and drafts": [STEPS, "-k", "famil or draft"],
    "sampling and the self-check": [
        "tests/kernels/gpu/test_sample.py",
        "tests/kernels/gpu/test_start.py",
    ],
    **{
        f"triton linear, {name}": [SHARED, "-k", f"triton and {name} and not {KV}"]
        for name in formats.NAMES
    },
    "triton, attention and KV": [SHARED, "-k", f"triton and {KV}"],
    "triton, other ops": [SHARED, "-k", f"triton and not ({' or '.join([*formats.NAMES, KV])})"],
    "scaled_mm": [SHARED, "-k", "scaled_mm"],
    "gluon": [SHARED, "-k", "gluon"],
    "cublas and cublaslt": [SHARED, "-k", "cublas"],
    "sdpa and naive": [SHARED, "-k", "sdpa or naive"],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("build/gpu-check.json"))
    parser.add_argument(
        "--seconds", type=float, default=440, help="stop whatever has not finished by then"
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="try this script on toy shapes, with no tests or GPU",
    )
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} sees none")

    device = probe(threads=2)
    groups = {} if options.rehearse else dict(TESTS)
    # No fault: this GPU is too old for it.
    if reason := Registry(device).unavailable("linear", "scaled_mm", "fp8"):
        groups.pop("scaled_mm", None)
    multiprocessing.set_forkserver_preload(["torch", "triton"])
    work = [
        job
        for section in (steps, attention, engine)
        for job in section.jobs(device, options.rehearse)
    ]
    missing = serving.missing_package()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        work += [] if missing else serving.jobs(device, options.rehearse, Path(folder))
        tests, results = jobs.run(groups, work, options.seconds, options.seconds / 8)
    if reason:
        tests.append({"group": "scaled_mm", "summary": f"skipped: {reason}"})
    report = {
        "rehearsal": options.rehearse,
        "device": asdict(device),
        "versions": {
            "torch": torch.__version__,
            "triton": triton.__version__,
            "transformers": version("transformers"),
        },
        "tests": tests,
        "results": results,
        "http_skipped": missing and f"the server needs {missing}, which is not installed",
    }
    options.report.parent.mkdir(parents=True, exist_ok=True)
    options.report.write_text(json.dumps(report, indent=1))
    print(tables.render(report), f"The report is in {options.report}.", sep="\n\n")
    return int(any("error" in entry for entry in (*tests, *results)))
