"""The self-check and the warm-up: on the GPU if there is one, and otherwise on the CPU."""

import re

import pytest
import torch

from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.ops import Attention, Linear, Sample
from llamita.kernels.program import Program
from llamita.model import self_check
from llamita.model.capacity import Capacity
from llamita.model.config import Config
from llamita.model.convert.quantize import uncalibrated
from llamita.model.runner import Runner
from llamita.model.sources.random_weights import RandomWeights
from llamita.model.warm_up import warm_up
from llamita.server.core.params import SamplingParams
from llamita.server.engine import Engine

DEVICE = probe(threads=1)
CONFIG = Config(200, 64, 64, 1, 2, 1, 32, 600)
FAST, SPARE = "triton" if DEVICE.kind == "cuda" else "native", "reference"


def make_runner(attention=FAST, linear=FAST, **capacity):
    selection = Selection(DEVICE, "fp8", attention, linear)
    return Runner(
        uncalibrated(RandomWeights(CONFIG), selection),
        selection,
        Capacity(**{"kv_megabytes": 1} | capacity),
    )


def spoil(monkeypatch, runner, afterwards):
    """Has every op of the fast backend followed by a call, in any runner."""
    backend = type(runner.selection.registry.get("linear", FAST))
    compile = backend.compile

    def launch(self, op):
        [plain] = compile(self, [op]).launches
        return lambda: (plain(), afterwards(op))[0]

    def spoiled(self, ops, configs=()):
        return Program([launch(self, op) for op in ops], self.capturable)

    monkeypatch.setattr(backend, "compile", spoiled)


def test_the_triton_kernels_pass_in_every_class_of_tiles():
    runner = make_runner("triton", "triton", sequences=1)
    self_check.check(runner)
    assert {shape.rows for shape, *_ in runner._buckets._plans} == {256, 32, 1}


@pytest.mark.parametrize("context", [1, 2, 20])
def test_the_check_and_the_warm_up_fit_a_short_context(context):
    runner = make_runner(context=context, kv_megabytes=0.005, sequences=1)
    self_check.check(runner)
    warm_up(runner)
    assert max(shape.rows for shape, *_ in runner._buckets._plans) == {1: 1, 2: 2, 20: 32}[context]


def wrong_in_prefill(op):
    if isinstance(op, Linear) and op.name == "gate_up" and len(op.x) > 1:
        op.out[:, ::4] = 0


def wrong_in_decode(op):
    if isinstance(op, Attention) and len(op.query) == 1:
        op.out.fill_(torch.nan)


def wrong_token(op):
    if isinstance(op, Sample):
        op.batch.sampled.device.fill_(3)


def no_compiler(op):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            wrong_in_prefill,
            f"^the {FAST} linear backend failed .* off by \\d+% .* Use `linear`={SPARE}$",
        ),
        (wrong_in_decode, f"^the {FAST} attention backend failed .* Use `attention`=sdpa$"),
        (
            wrong_token,
            f"^the {FAST} linear backend failed .* draws other tokens .* Use `linear`={SPARE}$",
        ),
        (no_compiler, f"Failed to find C compiler. Use `attention`=sdpa with `linear`={SPARE}$"),
    ],
)
def test_a_wrong_backend_is_refused_with_a_setting_that_avoids_it(monkeypatch, fault, message):
    spoil(monkeypatch, runner := make_runner(), fault)
    with pytest.raises(LlamitaError, match=message) as refusal:
        self_check.check(runner)
    self_check.check(make_runner(**dict(re.findall(r"`(\w+)`=(\w+)", str(refusal.value)))))


def test_a_model_that_is_not_finite_is_not_blamed_on_a_backend():
    runner = make_runner()
    runner.model.vectors["final_norm"].fill_(torch.nan)
    with pytest.raises(LlamitaError, match="`model` gives logits that are not finite"):
        self_check.check(runner)


def test_after_the_warm_up_the_usual_traffic_binds_nothing(monkeypatch):
    runner = make_runner()
    warm_up(runner)
    monkeypatch.setattr(runner, "ops", lambda shape: pytest.fail(f"{shape} was not warmed up"))
    engine = Engine(runner, prefix_cache=False, speculate=False)
    decodes = [engine.create([1] * length, SamplingParams(40)) for length in (550, 64, 64, 64, 64)]
    for sequence in decodes:
        engine.add(sequence)
        while not sequence.outputs:
            engine.step()
    engine.run([])
    assert [len(sequence.outputs) for sequence in decodes] == [40] * 5
