"""`llamita bench`. Its rates are held only to each other; its counts and its memory are held to known values."""

import json
import subprocess
import sys
from itertools import pairwise, product

import pytest
import torch
from servers import environment

from llamita.kernels.batch import Segment
from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.model.capacity import Capacity
from llamita.model.convert.quantize import uncalibrated
from llamita.model.runner import Runner
from llamita.model.sources.checkpoint import Checkpoint
from llamita.server.commands.bench.ceilings import measure_ceilings
from llamita.server.commands.bench.eager import Eager

QUICK = "bench", "--rounds", 1, "--output-tokens", 2
LAYER_WEIGHTS = 72 * (120 + 72 + 3 * 136)
PNG = b"\x89PNG"


def test_every_combination_is_measured(llamita, tmp_path):
    sweep = (
        "--lengths",
        "8,300",
        "--batch",
        1,
        3,
        "--weights",
        "FP8,fp6",
        "--attention",
        "naive:8,sdpa,auto",
    )
    document = llamita.json(*QUICK, *sweep, "--plot", tmp_path / "sweep.png")
    results = {
        (r["length"], r["batch"], r["weights"], r["attention"]): r for r in document["results"]
    }
    assert list(results) == list(
        product((8, 300), (1, 3), ("fp8", "fp6"), ("naive:8,sdpa", "auto"))
    )
    backends = results[8, 1, "fp8", "naive:8,sdpa"]["backends"]
    assert (backends["prefill"]["attention"], backends["decode"]["attention"]) == (
        ["naive"],
        ["sdpa"],
    )
    assert results[300, 3, "fp8", "auto"]["memory"]["kv_bytes"] == 3 * 320 * 2 * 2 * 2 * (32 + 4)

    decode, ceilings = results[8, 3, "fp8", "auto"]["decode"], document["ceilings"]
    flops_per_token = 2 * (2 * LAYER_WEIGHTS + 72 * 400) + 2 * 4 * 72 * 9.5
    assert decode["flops_per_second"] / decode["tokens_per_second"] == pytest.approx(
        flops_per_token, rel=0.04
    )
    assert decode["compute_share"] == decode["flops_per_second"] / ceilings["flops_per_second"]
    assert decode["bandwidth_share"] == decode["bytes_per_second"] / ceilings["bytes_per_second"]
    assert (tmp_path / "sweep.png").read_bytes().startswith(PNG)


def test_the_profile_counts_each_op_and_its_trace_nests(llamita, tmp_path):
    (result,) = llamita.json(*QUICK, "--lengths", 40, "--chunk", 32, "--profile", tmp_path / "new")[
        "results"
    ]
    prefill, decode = (
        {op["op"]: op for op in result["ops"][phase]} for phase in ("prefill", "decode")
    )
    assert set(decode) == {
        "embed",
        "qkv",
        "rope_store",
        "attention",
        "gather",
        "output",
        "gate_up",
        "down",
        "rough_head",
        "sample",
    }
    assert prefill["qkv"]["flops"] == 2 * 2 * 40 * 72 * 120
    # The last layer needs only the last row.
    assert prefill["down"]["flops"] == 2 * (40 + 1) * 136 * 72
    assert prefill["rough_head"]["flops"] == 2 * 72 * 400
    assert prefill["attention"]["flops"] == 2 * 4 * 72 * sum(range(41))
    assert decode["attention"]["bytes"] == 2 * ((41 + 42) * 2 * 24 + 2 * 2 * 72 * 4)
    assert "| gate_up " in (tmp_path / "new" / "ops.md").read_text()

    events = json.loads((tmp_path / "new" / "trace.json").read_text())["traceEvents"]
    assert {event["name"] for event in events if event["ph"] == "C"} == {
        "weights",
        "kv",
        "activations",
        "process",
    }
    spans = [
        (event["name"], event["ts"], event["ts"] + event["dur"])
        for event in events
        if event["ph"] == "X"
    ]
    steps, ops = (
        [span for span in spans if (span[0] in result["ops"]) == is_step]
        for is_step in (True, False)
    )
    assert [name for name, *_ in steps] == ["prefill", "prefill", "decode", "decode"]
    assert len(ops) == sum(op["calls"] for op in (*prefill.values(), *decode.values()))
    assert all(first[2] <= second[1] for level in (steps, ops) for first, second in pairwise(level))
    assert all(any(step[1] <= op[1] and op[2] <= step[2] for step in steps) for op in ops)


@pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux has a high-water mark that can be reset"
)
def test_measured_memory_is_quadratic_only_for_naive(llamita, tmp_path):
    document = llamita.json(
        "bench", "--memory", "--lengths", "2048,1024", "--plot", tmp_path / "memory.png"
    )
    grown = {
        (r["attention"], r["length"]): r["memory"]["working_bytes"] for r in document["results"]
    }
    # Before and after the softmax.
    scores = {length: 2 * 6 * length**2 * 4 for length in (1024, 2048)}
    assert scores[2048] < grown["naive", 2048] < 2 * scores[2048]
    # The larger point before it left nothing behind.
    assert scores[1024] < grown["naive", 1024] < scores[2048]
    assert 0 < grown["sdpa", 2048] < scores[1024] and 0 < grown["auto", 2048] < scores[1024]
    assert (tmp_path / "memory.png").read_bytes().startswith(PNG)


def test_a_point_that_cannot_fit_is_skipped_and_the_rest_kept(llamita):
    printed = llamita.text("bench", "--memory", "--attention", "naive", "--lengths", "16,2000000")
    small, huge = [line for line in printed.splitlines() if "naive" in line]
    assert "needs over" in huge and "needs over" not in small


def test_fusion_compares_both_baselines_with_the_plan(llamita, tmp_path):
    printed = llamita.text(*QUICK, "--fusion", "--lengths", 16, "--plot", tmp_path / "fusion.svg")
    rows = [
        [cell.strip() for cell in line.split("|")] for line in printed.splitlines() if "x)" in line
    ]
    assert [row[2:4] for row in rows] == [
        ["naive", "unfused"],
        ["sdpa", "fused"],
        *[["native", "native"]] * 2,
    ]
    assert rows[0][6].endswith("(1.00x)") and "<svg" in (tmp_path / "fusion.svg").read_text()


@pytest.mark.parametrize(("name", "products"), [("unfused", 2 * 7 + 1), ("fused", 2 * 4 + 1)])
def test_the_baselines_compute_the_same_model(tiny, monkeypatch, name, products):
    source, device, segments = (
        Checkpoint(tiny),
        probe("cpu", torch.get_num_threads()),
        [Segment(range(20), 0, [0], 20)],
    )
    plain = Selection(device, "f32", "naive", "reference")
    expected = Runner(model := uncalibrated(source, plain), plain, Capacity()).logits(segments)
    runner = Runner(model, Eager(device, "f32", "sdpa", name, source.config), Capacity())
    calls, linear = [], torch.nn.functional.linear
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda *operands: (calls.append(1), linear(*operands))[1]
    )
    torch.testing.assert_close(runner.logits(segments), expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == products


def test_ceilings_are_measured_without_the_extension_too(llamita, monkeypatch):
    native = measure_ceilings(probe("cpu", 1), rounds=1)
    monkeypatch.setattr("llamita.kernels.cpu.library.load", lambda: None)
    plain = measure_ceilings(probe("cpu", 1), rounds=1)
    assert native.method.startswith("native") and plain.method.startswith("torch")
    assert all(1e5 < rate < 1e13 for rate in (*native[:2], *plain[:2]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--lengths 128,0", "'0' is not a whole number from 1 up"),
        ("--weights fp4", "one of fp8, bf16, int8, fp6"),
        ("--shape gpt2", "one of smollm2-135m"),
        ("--shape smollm2-135m --model x", "give one of them"),
        ("--layers 2", "needs --shape"),
        ("--linear unfused", "no backend 'unfused'"),
        ("--attention sdpa,cublaslt", "it needs a GPU"),
        ("--plot plot.txt", "must end in one of"),
        (f"--profile {sys.executable}", "needs a folder"),
    ],
)
def test_a_bad_option_fails_before_anything_is_loaded(llamita, arguments, cause):
    status, out, err = llamita.run("bench", *arguments.split())
    assert (status, out) == (2, "") and cause in err and "Loading" not in err


def test_a_named_shape_needs_no_hub_and_no_web_framework(tmp_path):
    absent = "sys.modules.update(dict.fromkeys(['fastapi', 'huggingface_hub', 'matplotlib', 'tokenizers']))"
    command = [
        sys.executable,
        "-c",
        f"import sys; {absent}; from llamita.server.cli import main; sys.exit(main())",
    ]
    arguments = [
        *map(str, QUICK),
        "--shape",
        "smollm2-135m",
        "--layers",
        "1",
        "--lengths",
        "8",
        "--json",
    ]
    done = subprocess.run(
        [*command, *arguments], env=environment(cache_dir=tmp_path, threads=1), capture_output=True
    )
    assert done.returncode == 0, done.stderr
    weights = 49152 * 576 + 576 * (960 + 576 + 3 * 1536)
    assert json.loads(done.stdout)["results"][0]["memory"]["weights_bytes"] == pytest.approx(
        weights, rel=0.02
    )
