"""Whole steps on the Triton backends: on the GPU if there is one, and otherwise in the interpreter."""

import gc
import warnings
from dataclasses import replace

import pytest
import torch
from small_chain import names_of

from llamita.kernels.batch import Batch, Segment
from llamita.kernels.cuda_graph import Graph, Recorder
from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.gpu.backend import Triton
from llamita.kernels.layouts.paged import BLOCK, layer_caches
from llamita.kernels.ops import Attention, Linear, RopeStore
from llamita.kernels.packing.weight_store import WeightStore
from llamita.kernels.program import Program
from llamita.kernels.sampling import RowParams
from llamita.model.capacity import Capacity
from llamita.model.config import Config
from llamita.model.convert.quantize import uncalibrated
from llamita.model.runner import Runner
from llamita.model.sources.random_weights import RandomWeights
from llamita.server.core.params import SamplingParams
from llamita.server.engine import Engine

DEVICE = probe(threads=1)
CONFIG = Config(200, 96, 160, 2, 3, 1, 32, 1024)
GREEDY = RowParams()
needs_gpu = pytest.mark.skipif(DEVICE.kind != "cuda", reason="needs a GPU")


def make_runner(
    attention="triton",
    linear="triton",
    format="fp8",
    kv_format="bf16",
    config=CONFIG,
    device=DEVICE,
):
    selection = Selection(device, format, attention, linear, kv_format)
    return Runner(
        uncalibrated(RandomWeights(config), selection), selection, Capacity(kv_megabytes=1)
    )


def decode(runner, position, params=GREEDY):
    return runner.run_segments([Segment([position + 1], position, [0], 1)], [params])


@pytest.mark.parametrize(("format", "kv_format"), [("fp8", "bf16"), ("int4", "int8")])
def test_steps_of_every_kind_give_the_references_logits(format, kv_format):
    """On a GPU, a plan's first step is run launch by launch and its later ones are replays of a graph."""
    steps = [
        [Segment(range(20), 0, [2], 0)],
        [Segment(range(50, 70), 20, [2, 0], 1), Segment([3, 4, 5], 0, [1], 3)],
        [
            Segment([9], 40, [2, 0], 1),
            Segment([8], 3, [1], 1),
            Segment([7], 0, [3], 1),
            Segment([6], 0, [4], 1),
        ],
        [Segment([1], 4, [1], 1), Segment([2, 3], 41, [2, 0], 2)],
    ]
    triton, reference = (
        make_runner(*each, format, kv_format)
        for each in (("triton", "triton"), ("sdpa", "reference"))
    )
    for segments in steps:
        # Where the two round a value of the int8 KV apart, it moves by a whole step.
        tolerance = 0.1 if DEVICE.kind == "cuda" else 0.03 if kv_format == "int8" else 0.01
        torch.testing.assert_close(
            triton.logits(segments), reference.logits(segments), rtol=0, atol=tolerance
        )


@pytest.mark.parametrize(
    ("changes", "kv_format", "fused"),
    [
        ({"head_dim": 64, "qkv_bias": True}, "bf16", True),
        ({"head_dim": 128, "head_norms": True, "hidden": 512}, "bf16", True),
        ({"head_dim": 16, "head_norms": True}, "int8", True),
        ({"head_dim": 80}, "bf16", False),
    ],
)
def test_rope_is_the_products_epilogue_where_a_tile_holds_whole_heads(changes, kv_format, fused):
    config, segments = (
        replace(CONFIG, layers=1, **changes),
        [Segment([3, 4, 5], 0, [1], 1), Segment([6, 7], 0, [0], 2)],
    )
    runner, stored = make_runner(kv_format=kv_format, config=config), []
    embed, product, rope, *_ = runner.prepare(segments).forward.ops
    for linear in ("triton", "reference"):
        plan = runner.selection.plan([embed, product, rope], "triton", linear)
        if linear == "triton":
            assert ("rope_store" in names_of(plan)) != fused
        plan.program.run()
        keys, values = runner.kv.layers[0].read(
            torch.tensor([1], device=DEVICE.kind), 3, torch.float32
        )
        stored.append((runner.network.qkv[:5, : config.heads].float().clone(), keys, values))
    torch.testing.assert_close(*stored, rtol=0.02, atol=0.04)


@pytest.mark.parametrize(
    "changes",
    [
        {"qkv_bias": True, "tied": True},
        {"head_norms": True, "head_dim": 128, "attention_bias": True},
        {"unrotated_layers": (1,), "mlp_bias": True},
        {"embedding_scale": 12.0, "score_scale": 0.5, "logit_scale": 0.125},
    ],
    ids=["qwen2", "qwen3", "smollm3", "granite"],
)
def test_what_sets_each_family_apart(changes):
    """tests/model/test_families.py holds these to transformers, with packages that a GPU's box may lack."""
    config = replace(CONFIG, **changes)
    runners = make_runner(config=config), make_runner("sdpa", "reference", config=config)
    for segment in (Segment(range(5), 0, [0], 2), Segment([9], 5, [0], 1)):
        logits, expected = (runner.logits([segment]) for runner in runners)
        assert (logits - expected).norm() < 0.03 * expected.norm()


def generate(runner, prompts, params):
    engine = Engine(runner)
    return [sequence.tokens for sequence in engine.run(map(engine.create, prompts, params))]


@pytest.mark.skipif(DEVICE.kind == "cuda", reason="bf16 activations can turn a near tie")
def test_the_engine_generates_the_references_tokens():
    prompts = [list(range(3, 40)), [5, 6, 7, 5, 6], [9]]
    params = [
        SamplingParams(6, temperature=0),
        SamplingParams(4, temperature=0),
        SamplingParams(5, top_k=9, seed=1),
    ]
    assert generate(make_runner(), prompts, params) == generate(
        make_runner("naive", "reference"), prompts, params
    )


def test_each_greedy_token_is_the_references_best_within_rounding():
    prompts, count = [[5, 6, 7], [9]], 60 if DEVICE.kind == "cuda" else 2
    reference = make_runner("sdpa", "reference")
    for tokens in generate(make_runner(), prompts, [SamplingParams(count, temperature=0)] * 2):
        logits = reference.logits([Segment(tokens[:-1], 0, [0, 1], count)])
        assert (logits.amax(1) - logits[range(count), tokens[-count:]]).max() < 0.1


def test_a_draft_model_in_another_format_is_heard_and_changes_no_token():
    config, count = replace(CONFIG, layers=1), 40 if DEVICE.kind == "cuda" else 5
    target, draft = make_runner(config=config), make_runner(format="int5", config=config)
    # As when serving, so that they share their scratch.
    draft.selection.registry = target.selection.registry
    engine = Engine(target, draft=draft)
    engine.speculator._guessers[-1].lengths.choose = lambda rates, rows: {
        each: min(2, most) for each, (_, most) in rates.items()
    }
    sequence = engine.generate([5, 6, 7], SamplingParams(count, temperature=0))
    assert sequence.costs.model_accepted > 0
    logits = make_runner("sdpa", "reference", config=config).logits(
        [Segment(sequence.tokens[:-1], 0, [0, 1], count)]
    )
    assert (logits.amax(1) - logits[range(count), sequence.tokens[-count:]]).max() < (
        0.1 if DEVICE.kind == "cuda" else 0.01
    )


def test_a_step_asks_nothing_about_the_device(monkeypatch):
    """Neither a replay, nor a step that binds a new plan to kernels that are already compiled."""
    runner, fresh, queries = make_runner(), make_runner(), []
    decode(runner, 0)
    for name in (
        "get_device_properties",
        "get_device_capability",
        "get_device_name",
        "mem_get_info",
    ):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: queries.append(name))
    assert (
        decode(runner, 1).backends
        == decode(fresh, 0).backends
        == {"attention": ["triton"], "linear": ["triton"]}
    )
    assert queries == []


def test_blocks_past_two_billion_values_into_the_pool():
    """Their offsets overflow 32 bits. On a CPU only the touched pages become real."""
    block_values = 2 * BLOCK * 32
    last = 2**31 // block_values + 5
    memory = DEVICE.reserve(2 * (last + 1) * block_values).view(torch.bfloat16)
    (cache,) = layer_caches(memory, 1, 1, 32, "cuda")
    batch = Batch(DEVICE, 1, 1, 1, BLOCK)
    batch.fill([Segment([0], 0, [last], 0)])
    batch.upload()
    dtype = torch.bfloat16 if DEVICE.kind == "cuda" else torch.float32
    qkv, rotation = (
        torch.randn(1, 3, 32).bfloat16().to(DEVICE.kind, dtype),
        torch.ones(1, 2, 16, device=DEVICE.kind),
    )
    out, backend = torch.empty_like(qkv[:, 0]), Triton(DEVICE)
    backend.bind(RopeStore(qkv, rotation, cache, batch))()
    backend.bind(Attention(qkv[:, :1], cache, out, batch, 256))()
    assert torch.equal(cache.values[last, 0, 0, :, 0].to(dtype), qkv[0, 2])
    assert torch.equal(out[0], qkv[0, 2])


@needs_gpu
@pytest.mark.parametrize("linear", ["triton", "scaled_mm", "cublas"])
def test_a_graph_gives_the_bits_of_its_launches_and_allocates_nothing(linear):
    if reason := Selection(DEVICE, "fp8").registry.unavailable("linear", linear, "fp8"):
        pytest.skip(reason)
    runner, segments = make_runner(linear=linear), [Segment([1, 2, 3], 0, [0], 1)]
    launched = runner.logits(segments)
    assert isinstance(runner.prepare(segments).forward.program, Graph)
    runner.network.logits.zero_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert torch.equal(runner.logits(segments), launched)
    timings = runner.prepare(segments).forward.profile()
    assert torch.cuda.max_memory_allocated() == before
    assert [timing.op for timing in timings] == runner.prepare(segments).forward.ops
    assert torch.equal(runner.network.logits[:1].cpu(), launched)


@needs_gpu
def test_a_graph_outlives_the_one_that_first_took_the_cublas_workspace():
    # A long sum, which cuBLAS splits through its workspace.
    x = torch.randn(16, 8192, device="cuda").bfloat16()
    out = torch.empty(16, 16, dtype=torch.bfloat16, device="cuda")

    def multiply():
        torch.mm(x, x.T, out=out)
        return 0

    recorder = Recorder()
    first, second = (Graph([Program([multiply])], recorder) for _ in range(2))
    first.run()
    second.run()
    expected = out.clone()
    del first
    gc.collect()
    torch.cuda.empty_cache()
    out.zero_()
    second.run()
    torch.testing.assert_close(out, expected)


@needs_gpu
@pytest.mark.parametrize(
    "params",
    [
        GREEDY,
        RowParams(0.8, 20, 0.9, 0.01, 0.5, penalized=True),
        RowParams(scored=True, top_logprobs=3),
    ],
)
def test_a_step_waits_for_the_gpu_once(monkeypatch, params):
    """For an event, which torch's debug mode does not report."""
    runner, wait, events = make_runner(), torch.cuda.Event.synchronize, []
    decode(runner, 0, params)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: events.append(wait(event)))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            decode(runner, 1, params)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(events) + sum("synchronizing" in str(warning.message) for warning in caught) == 1


@needs_gpu
def test_a_split_sum_has_the_same_bits_whichever_program_is_last():
    """The inputs alternate, so a part that was read before its store became visible is a wrong one."""
    weight = WeightStore(DEVICE, ["rows"]).matrix(torch.randn(2048, 4096), "fp8")
    batch = Batch(DEVICE, 16, 1, 1, BLOCK)
    batch.fill([Segment([0] * 16, 0, [0], 0)])
    batch.upload()
    backend, inputs = Triton(DEVICE), torch.randn(2, 16, 4096, device="cuda").bfloat16()
    outs = torch.zeros(500, 2, 16, 2048, device="cuda")
    for pair in outs:
        for x, out in zip(inputs, pair, strict=True):
            backend.bind(Linear("test", x, weight, out, batch.rows), "16x64x128/8")()
    assert outs[0].any() and (outs == outs[0]).all()


@needs_gpu
@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize("rows", [16, 512])
def test_a_long_sum_is_exact_in_every_tile(format, rows):
    """A register that is reused under a running wgmma spoils only a few terms, so these are small whole numbers,
    whose sum float32 holds exactly."""
    values = torch.randint(-7, 8, (2048, 16384)).float()
    values[:, 0] = {"fp8": 448, "int8": 127}[format]  # which makes every scale 1
    weight = WeightStore(DEVICE, ["rows"]).matrix(values, format)
    batch = Batch(DEVICE, rows, 1, 1, rows)
    batch.fill([Segment([0] * rows, 0, [0] * -(-rows // BLOCK), 0)])
    batch.upload()
    x, out = (
        torch.randint(-7, 8, (rows, 16384), device="cuda").bfloat16(),
        torch.empty(rows, 2048, device="cuda"),
    )
    backend, op, expected = (
        Triton(DEVICE),
        Linear("test", x, weight, out, batch.rows),
        x.double() @ values.cuda().double().T,
    )
    for config in backend.configs(op):
        out.zero_()
        backend.bind(op, config)()
        assert torch.equal(out.double(), expected), config
