"""The default backends of sm_90: on the GPU if there is one, and otherwise in the interpreter, with a GPU's types."""

import logging
import random
from dataclasses import replace

import pytest
import torch
from small_chain import FAMILIES, LLAMA, make_runner, names_of, reference_for

from llamita.kernels.batch import Segment
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.gpu.gluon.backend import Gluon
from llamita.kernels.layouts.paged import blocks_for
from llamita.kernels.ops import AddNorm, Attention, Gather, Linear, LowRank, StepShape
from llamita.model import self_check
from llamita.model.capacity import Capacity
from llamita.model.config import Pooling
from llamita.model.convert.quantize import uncalibrated
from llamita.model.encoder_runner import EncoderRunner
from llamita.model.sources.random_weights import SHAPES, RandomWeights
from llamita.server.core.params import SamplingParams
from llamita.server.engine import Engine

ON_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
ONE_LAYER = replace(LLAMA, layers=1)
DECODE, PROMPT = Segment([5], 0, [0], 1), Segment([7, 9] * 33, 0, [1, 2, 3], 1)


def error(logits, expected):
    """Of the worst row."""
    return float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(9).max())


def assert_agrees(runner, *steps):
    reference = reference_for(runner)
    for segments in steps:
        assert error(runner.logits(segments), reference.logits(segments)) < 0.03


def test_a_decode_takes_five_launches_a_layer_and_no_norm(hopper):
    plan = make_runner(hopper).prepare([DECODE]).forward
    layer = ["few_rows", "decodes", "few_rows", "few_rows", "few_rows"]
    assert names_of(plan) == ["embed_with_norm", *layer, *layer, "few_rows"]
    assert plan.backends == {"attention": ["gluon"], "linear": ["gluon"]}


def test_a_mixed_step_runs_both_attentions_between_cublas_products(hopper):
    plan = make_runner(hopper).prepare([DECODE, PROMPT]).forward
    mixing = ["add_and_norm", "library", "rope_heads", "decodes", "prompts"]
    rest = ["library", "add_and_norm", "library", "swiglu", "library"]
    last = ["gather", "gather", *["few_rows"] * 4]
    assert names_of(plan) == ["embed", *mixing, *rest, *mixing, *last]
    assert plan.backends == {"attention": ["gluon"], "linear": ["cublas", "gluon"]}
    assert plan.program.asynchronous


@pytest.mark.parametrize("step", [[DECODE], [PROMPT._replace(logits=20)]], ids=["gluon", "cublas"])
def test_an_adapter_takes_one_more_launch_for_each_product(hopper, step):
    runner = make_runner(hopper, ranks=[16])
    base, adapted = (
        names_of(runner.prepare([each._replace(adapter=adapter) for each in step]).forward)
        for adapter in (0, 1)
    )
    assert adapted.count("low_rank") == 4 * LLAMA.layers
    assert [name for name in adapted if name != "low_rank"] == base


@pytest.mark.parametrize(
    ("changes", "options", "kind", "cause"),
    [
        ({"sliding_layers": (0,), "window": 2}, {}, "attention", "a window"),
        ({"head_dim": 256}, {}, "attention", "a head of 256"),
        ({"heads": 9}, {}, "attention", "over 8 query heads for each KV head"),
        ({}, {"kv_format": "int8"}, "attention", "the int8 KV"),
        ({"rotary_dim": 16}, {}, "linear", "partial RoPE"),
        ({"vocab": 70}, {}, "linear", "sizes that are no whole number of tiles"),
        ({"architecture": FAMILIES["gemma"].architecture}, {}, "linear", "GELU"),
        ({}, {"format": "int4"}, "linear", "rotated weights"),
        ({}, {"format": "fp6"}, "linear", "fp6 weights"),
    ],
)
def test_what_gluon_does_not_support_runs_on_triton_and_says_so(
    hopper, changes, options, kind, cause
):
    runner, step = (
        make_runner(hopper, replace(ONE_LAYER, **changes), **options),
        [Segment([3, 4, 5], 0, [0], 3)],
    )
    plan = runner.prepare(step).forward
    assert cause in map(runner.selection.registry.get(kind, "gluon").declines, plan.ops)
    assert "triton" in plan.backends[kind]
    assert_agrees(runner, step)


def random_steps(runner, count, length, steps, sizes):
    """Sequences grow by segments of mixed sizes, in shuffled blocks. Returns the worst error, and what ran."""
    chance, span, vocab = random.Random(0), blocks_for(length), runner.config.vocab
    pool = chance.sample(range(runner.kv.blocks), runner.kv.blocks)
    adapters = 1 + len(runner.adapters.sizes) if runner.adapters else 1
    whole = [
        Segment(
            chance.choices(range(vocab), k=length),
            0,
            pool[at * span :][:span],
            length,
            at % adapters,
        )
        for at in range(count)
    ]
    reference = reference_for(runner, rows=length, logit_rows=length)
    expected = [reference.logits([each]) for each in whole]
    done, worst, ran = [0] * count, 0.0, set()
    for step in range(steps):
        chosen = chance.sample(range(count), min(chance.choice([1, 3, 13, count, count]), count))
        picked = {
            at: min(chance.choice(sizes[step % len(sizes)]), length - done[at]) for at in chosen
        }
        picked = sorted((size, at) for at, size in picked.items() if size)
        while sum(size for size, _ in picked) > runner.capacity.rows:
            picked.pop()
        segments, wanted = [], []
        for size, at in picked:
            start, logits, done[at] = done[at], size if size <= 2 else 1, done[at] + size
            tokens = whole[at].tokens[start : done[at]]
            segments.append(whole[at]._replace(tokens=tokens, start=start, logits=logits))
            wanted.append(expected[at][done[at] - logits : done[at]])
        if segments:
            worst = max(worst, error(runner.logits(segments), torch.cat(wanted)))
            ran.update(names_of(runner.plans(segments).forward))
    return worst, ran


@pytest.mark.parametrize("format", ["fp8", "int8", "bf16"])
def test_random_steps_give_the_references_logits(hopper, format):
    """The width leaves padding in the stored norm's sums."""
    runner = make_runner(hopper, replace(ONE_LAYER, hidden=192), format, blocks=20)
    worst, ran = random_steps(runner, 4, 130, 60 if ON_GPU else 4, [[1, 2, 66], [1, 2, 5]])
    assert worst < 0.03 and ran >= {"few_rows", "library", "decodes", "prompts"}


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "format", "ranks"),
    [
        ("smollm2-135m", "fp8", ()),
        ("smollm2-135m", "bf16", (16, 40)),
        ("qwen2.5-0.5b", "int8", ()),
        ("qwen3-0.6b", "fp8", ()),
        ("llama-3.2-1b", "fp8", (8,)),
    ],
)
def test_real_shapes_give_the_references_logits_over_many_replays(hopper, shape, format, ranks):
    """Each replay has new inputs, so a kernel that read too early would see the last step's."""
    config = replace(SHAPES[shape], layers=3, vocab=8448, max_context=8192)
    for count, length, steps in ((100, 200, 60), (3, 4200, 120)):
        sizes = {"rows": 4096, "logit_rows": 256, "sequences": 256}
        runner = make_runner(hopper, config, format, blocks=700, ranks=ranks, **sizes)
        mixes = [[1], [1, 2, 5], [1, 1, 1, 4, 11, 40, length // 3]]
        worst, ran = random_steps(runner, count, length, steps, mixes)
        assert worst < 0.04 and ran >= {"few_rows", "library", "decodes", "prompts"}
        assert "linear" not in ran and "attention" not in ran


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_generates_the_references_tokens(hopper, family):
    """A decode with drafts and an adapter meets a long prompt, in a pool too small for both to finish."""
    runner = make_runner(hopper, FAMILIES[family], blocks=5, ranks=[4], rows_beside_decodes=128)
    engine, ran, launch = Engine(runner), set(), runner.launch

    def noting(step):
        ran.add(frozenset(names_of(runner.plans(step.segments, step.decodes).forward)))
        return launch(step)

    def guess(prefixes, room):
        return {each: [3] for each in prefixes if room.limit(each) > 0}

    runner.launch, engine.speculator._guessers[0].propose = noting, guess
    engine.speculator._guessers[0].observe = lambda *_: None
    engine.speculator._guessers[0].expects_to_propose = lambda _: True
    adapted = engine.create(list(range(29)), SamplingParams(6, temperature=0, adapter="rank4"))
    long = engine.create([*range(1, 64), *range(32)], SamplingParams(4, temperature=0))
    engine.add(adapted)
    engine.step()
    engine.run([long])

    assert engine.scheduler.preemptions and adapted.costs.drafted
    assert any(each >= {"library", "decodes", "prompts", "low_rank"} for each in ran)
    assert any("few_rows" in each and "library" not in each for each in ran)
    assert ("attention" in frozenset.union(*ran)) == (family == "gemma")
    assert (("linear", "triton") in engine.steps) == (family in ("gemma", "lfm2", "qwen3.5"))
    reference = reference_for(runner)
    for sequence in (adapted, long):
        tokens, count = sequence.tokens, sequence.max_tokens
        logits = reference.logits([Segment(tokens[:-1], 0, range(4), count, sequence.adapter)])
        # The very token, unless rounding to bf16 can turn a tie.
        assert (logits.amax(1) - logits[range(count), tokens[-count:]]).max() < 0.03


def test_a_split_context_is_merged(hopper):
    runner = make_runner(hopper, ONE_LAYER, blocks=20)
    reference, tokens = reference_for(runner), random.Random(0).choices(range(64), k=512)
    reference.kv.caches = runner.kv.caches
    reference.logits([Segment(tokens, 0, range(17), 1)])
    step = [Segment([1, 2], 511, range(17), 2)]
    assert error(runner.logits(step), reference.logits(step)) < 0.03


def hidden_states(runner, segments, linear, ops):
    runner.prepare(segments)
    runner.selection.plan(ops, "sdpa", linear).program.run()
    return ops[-1].out[: len(segments[0].tokens)].float().cpu().clone()


@pytest.mark.parametrize("linear", ["gluon", "cublas"])
@pytest.mark.parametrize("between", ["add_norm", "low_rank", "gather", "nothing"])
def test_whatever_follows_a_product_sees_its_add_and_is_seen_by_the_next_norm(
    hopper, linear, between
):
    runner, segments = make_runner(hopper, ONE_LAYER, ranks=[4]), [Segment([3, 4, 5], 0, [0], 3, 1)]
    embed, qkv, _, _, output, gate_up, *_ = runner.ops(StepShape(4, 4, 256, needs_gather=False))
    residual, batch = embed.out, runner.batch
    other = torch.empty_like(residual).normal_()
    output.x.normal_()
    factors = runner.adapters.factors[output.weight]
    ops = {
        "add_norm": [AddNorm(other, qkv.norm, residual, batch.rows), gate_up],
        "low_rank": [LowRank(other, factors, batch.adapters, residual, batch.rows), gate_up],
        "gather": [Gather(residual, other, batch)],
        "nothing": [],
    }[between]
    ours, expected = (
        hidden_states(runner, segments, each, [embed, output, *ops])
        for each in (linear, "reference")
    )
    assert error(ours, expected) < 0.02


def test_models_of_two_widths_share_the_backend(hopper):
    """As a draft model does. Their sums of squares are padded to the same size."""
    wide, narrow = (make_runner(hopper, replace(ONE_LAYER, hidden=each)) for each in (256, 192))
    narrow.selection.registry = wide.selection.registry
    for runner in (wide, narrow):
        assert_agrees(runner, [DECODE])


def test_gathers_are_skipped_only_if_every_row_needs_logits(hopper):
    runner = make_runner(hopper, ONE_LAYER)
    every, last = ([Segment([3, 4, 5], 0, [0], logits)] for logits in (3, 1))
    assert "gather" not in names_of(runner.prepare(every).forward)
    assert_agrees(runner, every, last)


def test_an_embedder_reads_the_last_add(hopper):
    config = replace(ONE_LAYER, tied=False, pooling=Pooling("embed", ("lasttoken",), (), 64))
    selections = Selection(hopper, "fp8"), Selection(hopper, "fp8", "sdpa", "reference")
    model = uncalibrated(RandomWeights(config), selections[0])
    ours, expected = (
        EncoderRunner(model, each, Capacity(kv_megabytes=1)).run(
            [PROMPT._replace(logits=0)], [0] * 66
        )
        for each in selections
    )
    assert ours.backends["linear"] == ["cublas"]
    assert error(*(torch.from_numpy(each.states) for each in (ours, expected))) < 0.02


@pytest.mark.parametrize(("format", "copied"), [("fp8", True), ("bf16", False), ("int4", False)])
def test_the_copy_for_cublas_counts_among_the_weights(hopper, format, copied):
    runner = make_runner(hopper, format=format)
    values = sum(each.outputs * each.inputs for each in runner.model.weights.values())
    assert runner.weights_bytes == runner.model.nbytes + 2 * values * copied


@pytest.mark.parametrize(
    ("linear", "rows", "bucket"),
    [("auto", 65, 128), ("auto", 129, 160), ("auto", 385, 448), ("triton", 385, 512)],
)
def test_large_buckets_are_finer_for_cublas(hopper, linear, rows, bucket):
    runner = make_runner(hopper, backends=("auto", linear))
    assert len(runner.plans([Segment([0] * rows, 0, range(16), 1)]).forward.ops[0].out) == bucket


def test_the_self_check_covers_each_kind_of_step_and_passes(hopper, monkeypatch):
    runner, steps = make_runner(hopper, ONE_LAYER, blocks=32, logit_rows=256), []
    for step in self_check._steps(runner):
        plan = runner.plans(step).forward
        kernels = {"few_rows", "library", "decodes", "prompts", "gather"} & set(names_of(plan))
        steps.append((plan, " ".join(sorted(kernels))))
    assert {kernels for _, kernels in steps} >= {
        "decodes few_rows",
        "decodes few_rows gather",
        "decodes library",
        "few_rows gather library prompts",
        "decodes few_rows gather library prompts",
    }
    replayed = {
        kernels for index, (plan, kernels) in enumerate(steps) if (plan, kernels) in steps[:index]
    }
    assert replayed >= {"decodes few_rows", "decodes few_rows gather library prompts"}
    self_check.check_or_fall_back(runner)
    assert str(runner.selection.rules["linear"]) == "gluon:64,cublas"


@pytest.fixture
def spoil(monkeypatch):
    """Makes `gluon` leave out the ops of one type. The self-check is cut short, for the interpreter's sake."""

    def install(kind):
        compile = Gluon.compile

        def spoiled(self, ops, configs=()):
            program = compile(self, ops, configs)
            for op, launch in zip(ops, program.launches, strict=True):
                launch.calls = [] if isinstance(op, kind) else launch.calls
            return program

        monkeypatch.setattr(Gluon, "compile", spoiled)
        monkeypatch.setattr(self_check, "STEPS", [(3,)])
        monkeypatch.setattr(self_check, "SAMPLINGS", [])

    return install


@pytest.mark.parametrize(
    ("op", "kind", "rules"),
    [
        (Attention, "attention", ["triton", "gluon:64,cublas"]),
        (Linear, "linear", ["gluon", "triton"]),
    ],
)
def test_auto_takes_triton_when_its_choice_fails_the_self_check(
    hopper, spoil, caplog, op, kind, rules
):
    spoil(op)
    runner, draft = make_runner(hopper, ONE_LAYER), make_runner(hopper, ONE_LAYER)
    with caplog.at_level(logging.WARNING):
        self_check.check_or_fall_back(runner, draft)
    assert (
        "Using the slower triton kernels" in caplog.text and f"{kind} backend failed" in caplog.text
    )
    for each in (runner, draft):
        assert [str(rule) for rule in each.selection.rules.values()] == rules
    assert_agrees(runner, [DECODE])


def test_a_backend_that_the_user_named_is_refused_and_not_replaced(hopper, spoil):
    spoil(Linear)
    with pytest.raises(LlamitaError, match=r"gluon linear backend failed .* Use `linear`=triton$"):
        self_check.check_or_fall_back(make_runner(hopper, ONE_LAYER, backends=("auto", "gluon")))


def test_after_a_fault_it_stops_and_names_the_settings(hopper, monkeypatch):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    runner = make_runner(hopper, ONE_LAYER)
    monkeypatch.setattr(Gluon, "compile", fault)
    monkeypatch.setattr(type(hopper), "fault", lambda self: "an illegal memory access")
    with pytest.raises(LlamitaError, match=r"Use `attention`=triton with `linear`=triton$"):
        self_check.check_or_fall_back(runner)
