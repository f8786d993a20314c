"""Length rules, and `llamita backends`."""

import platform

import pytest

from llamita.kernels.device import probe
from llamita.kernels.dispatch.rules import Rule
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.registry import BACKENDS
from llamita.server.engine import Engine, SamplingParams
from llamita.server.settings import Settings


def test_a_limit_belongs_to_the_backend_before_it():
    rule = Rule.parse("attention", " Naive : 128 ,SDPA:1024, native ")
    picks = [rule.pick(length) for length in (1, 128, 129, 1024, 1025, 10**9)]
    assert picks == ["naive", "naive", "sdpa", "sdpa", "native", "native"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no backend ''"),
        ("flash", "no backend 'flash'"),
        ("reference", "no backend 'reference'"),
        ("naive:128,auto", "no backend 'auto'"),
        ("naive:128,", "no backend ''"),
        ("naive:128", "has no limit"),
        ("naive,native", "needs a whole number"),
        ("naive:1k,native", "needs a whole number"),
        ("naive:-5,native", "needs a whole number"),
        ("naive:1:2,native", "needs a whole number"),
        (f"naive:{'9' * 5000},native", "needs a whole number"),
        ("naive:0,native", "positive and rise"),
        ("naive:128,sdpa:128,native", "positive and rise"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_rule_names_the_setting_the_cause_and_the_backends(text, cause):
    with pytest.raises(
        LlamitaError, match=f"LLAMITA_ATTENTION .*{cause}.* {', '.join(BACKENDS['attention'])}"
    ):
        Engine.load(Settings(attention=text))


def test_what_was_asked_for_by_name_is_never_replaced():
    with pytest.raises(
        LlamitaError, match="asks for cublaslt, which cannot run here: it needs a GPU"
    ):
        Selection(probe("cpu"), "fp8", "native:4096,cublaslt")
    with pytest.raises(LlamitaError, match="this CPU has only"):
        Selection(probe("cpu", isa="avx2" if platform.machine() == "aarch64" else "neon"), "fp8")


def test_auto_says_why_it_is_slow_without_the_extension(monkeypatch, caplog):
    monkeypatch.setattr("llamita.kernels.cpu.library.load", lambda: None)
    assert Selection(probe("cpu"), "fp8").pick(1, 1) == ("sdpa", "reference")
    assert "its extension was not built" in caplog.text


def test_a_growing_sequence_switches_backend_at_the_limit(llamita, tiny):
    rules = {"attention": "naive:12,sdpa:14,native", "linear": "native:1,reference"}
    engine = Engine.load(
        Settings(model=str(tiny), device="cpu", threads=1, speculate="off", **rules)
    )
    # Contexts of 10 to 17.
    engine.generate(list(range(10)), SamplingParams(max_tokens=8, ignore_eos=True))
    attention = {("attention", "naive"): 3, ("attention", "sdpa"): 2, ("attention", "native"): 3}
    assert engine.steps == attention | {("linear", "reference"): 1, ("linear", "native"): 7}


def test_backends_shows_reasons_and_lengths(llamita):
    arguments = "backends", "--attention", "naive:128,sdpa:1024,native", "--weights", "INT8"
    lines = {tuple(line.split()[1:4:2]): line for line in llamita.text(*arguments).splitlines()}
    assert "1 to 128 tokens" in lines["attention", "naive"]
    assert "129 to 1024 tokens" in lines["attention", "sdpa"]
    assert "1025 or more tokens" in lines["attention", "native"]
    assert "no: it needs a GPU" in lines["attention", "cublaslt"]

    document = llamita.json(*arguments)
    assert [each["up_to"] for each in document["selection"]["attention"]] == [128, 1024, None]
    assert document["selection"]["linear"] == [{"backend": "native", "up_to": None}]
    assert {each["name"]: each["available"] for each in document["backends"]["linear"]}[
        "scaled_mm"
    ] is False


def test_backends_downloads_nothing(llamita):
    assert llamita.json("backends", "--model", "nobody/never-downloaded")["tuning_table"] is None
    assert "LLAMITA_MODEL is '/no/such/folder'" in llamita.refusal(
        "backends", "--model", "/no/such/folder"
    )
