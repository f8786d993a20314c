"""What a server chooses for itself on a GPU, and what `llamita backends` says of it."""

from dataclasses import replace

import pytest
import torch
from small_chain import LLAMA, make_runner

from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.model import warm_up
from llamita.model.config import Pooling
from llamita.model.convert.quantize import uncalibrated
from llamita.model.sources.random_weights import SHAPES, RandomWeights
from llamita.server.commands.outline import left_to_triton
from llamita.server.core.params import SamplingParams
from llamita.server.engine import Engine
from llamita.server.loading import kv_budget
from llamita.server.loading.engines import serving_capacity
from llamita.server.loading.loaded import ResidentModels
from llamita.server.settings import Settings

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it sets the GPU's memory")
MIB = 2**20


def test_a_gpu_gets_larger_steps_and_more_sequences(hopper):
    sizes = [
        (each.sequences, each.rows)
        for settings in (Settings(), Settings(max_batch=8))
        for each in (serving_capacity(settings, device) for device in (probe("cpu"), hopper))
    ]
    assert sizes == [(64, 512), (256, 4096), (8, 512), (8, 4096)]


@pytest.mark.parametrize(
    ("free", "usable", "linear", "rule", "megabytes"),
    [
        (80000, 10**6, "auto", "gluon:64,cublas", 19500),
        (80000, 3000, "auto", "gluon:64,cublas", 3000),
        (80000, 10, "auto", "gluon:64,cublas", 1024),
        (3000, 10**6, "auto", "gluon:64,triton", 1024),
        (3000, 10**6, "cublas", "cublas", 500),
    ],
)
def test_the_pool_and_the_copy_for_cublas_fit_the_free_memory(
    hopper, monkeypatch, caplog, free, usable, linear, rule, megabytes
):
    monkeypatch.setattr(type(hopper), "memory_budget", lambda _: (free * MIB, 0))
    monkeypatch.setattr(kv_budget, "copy_bytes", lambda _: 2000 * MIB)
    selection, budget = (
        Selection(hopper, "fp8", linear=linear),
        kv_budget.KvBudget(None, hopper, ResidentModels(), []),
    )
    budget.add(uncalibrated(RandomWeights(LLAMA), selection), selection, None)
    budget.measure_room()
    assert (str(selection.rules["linear"]), budget.share(usable, MIB)) == (rule, megabytes)
    assert ("does not fit" in caplog.text) == ("triton" in rule)


@pytest.mark.parametrize("format", ["fp8", "bf16", "int4"])
def test_the_memory_that_is_set_aside_is_the_copys(hopper, format):
    runner = make_runner(hopper, replace(LLAMA, tied=False), format)
    assert kv_budget.copy_bytes(runner.model) == runner.weights_bytes - runner.model.nbytes


@pytest.mark.parametrize(
    ("fixed", "each", "rows"), [(800, 1, 1024), (800, 9, 256), (9000, 200, 128)]
)
def test_prompts_beside_decodes_keep_a_step_short(hopper, monkeypatch, fixed, each, rows):
    """The times are in microseconds."""
    runner = make_runner(hopper, blocks=32, rows=4096)
    monkeypatch.setattr(warm_up, "_run", lambda _, step: (fixed + each * len(step[0].tokens)) / 1e6)
    assert warm_up.measure_rows_beside_decodes(runner) == rows


def test_after_the_warm_up_no_step_needs_another_kernel(hopper, monkeypatch):
    runner, variants = (
        make_runner(hopper, blocks=400, rows=1024, sequences=128, logit_rows=128),
        set(),
    )

    def note(kernel):
        types = (getattr(each, "dtype", type(each)) for each in kernel.args)
        variants.add((kernel.function.__name__, *types, *kernel.constants.items()))

    monkeypatch.setattr("llamita.kernels.gpu.launch.Kernel.__call__", note)
    warm_up.warm_up(runner)
    warmed, engine = set(variants), Engine(runner, prefix_cache=False)
    engine.scheduler.rows_beside_decodes = 512
    for length in (700, 3, 290, *range(1, 100)):
        engine.add(engine.create([1] * length, SamplingParams(150 - length % 100)))
        engine.step()
    engine.run([])
    assert variants == warmed


@pytest.mark.parametrize(
    ("shape", "format", "kv_format", "causes"),
    [
        ("llama-3.2-1b", "fp8", "auto", set()),
        ("qwen3-0.6b", "bf16", "auto", set()),
        ("smollm2-135m", "int4", "int8", {"rotated weights", "the int8 KV"}),
        ("gemma-3-270m", "fp8", "auto", {"a window", "a head of 256", "GELU", "the AddNorm op"}),
        ("lfm2-1.2b", "int8", "auto", {"the Conv op"}),
    ],
)
def test_backends_names_what_a_model_leaves_to_triton(hopper, shape, format, kv_format, causes):
    selection = Selection(hopper, format, kv_format=kv_format)
    assert set(left_to_triton(selection, SHAPES[shape]).get("gluon", ())) == causes


def test_backends_names_them_for_qwen3_5_and_an_encoder(hopper):
    selection = Selection(hopper, "int8")
    assert "partial RoPE" in left_to_triton(selection, SHAPES["qwen3.5-0.8b"])["cublas"]
    encoder = replace(LLAMA, architecture="BertModel", causal=False, positions=64, token_types=2)
    encoder = replace(encoder, tied=False, pooling=Pooling("embed", ("mean",), (), 64))
    causes = left_to_triton(selection, encoder)["gluon"]
    assert {"float32 inputs", "attention that is not causal", "GELU"} <= set(causes)
