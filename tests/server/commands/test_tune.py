"""`llamita tune` and its table. Where a test needs a winner, it makes the other candidates slow."""

import json
import os
import random
import time

import pytest
import torch

from llamita.kernels.batch import Segment
from llamita.kernels.cpu.backend import Native
from llamita.kernels.dispatch.rules import Rule
from llamita.kernels.dispatch.selection import KernelChoice
from llamita.kernels.ops import Attention, Backend, Linear, StepShape
from llamita.server.commands.tune.rules import faster_rule
from llamita.server.commands.tune.trial import beyond_chance
from llamita.server.engine import Engine
from llamita.server.loading.tuning import TuningTable
from llamita.server.settings import Settings

KEY = "linear qkv rows=1"
SMALL = "tune", "--max-context", 2, "--rounds", 3


def load(**settings):
    return Engine.load(Settings(**vars(Settings.read(os.environ)) | settings)).runner


def logits(runner):
    return runner.logits([Segment([7], 0, [0], 1)])


@pytest.fixture
def table(llamita):
    """With one choice."""
    runner = load()
    table = TuningTable(os.environ["LLAMITA_CACHE_DIR"], runner.selection, runner.config)
    table.config = Native(runner.device).configs(runner.ops(StepShape(1, 1, 256))[1])[0]
    table.save({KEY: KernelChoice("native", table.config)})
    return table


@pytest.fixture
def rig(monkeypatch):
    """Calls `after(op, config, spend)` after each native launch, on a clock that ticks when read or when spent."""
    now, bind = [0.0], Native.bind

    def spend(seconds):
        now[0] += seconds

    def clock():
        spend(1)
        return now[0]

    def install(after):
        def rigged(self, op, config=None):
            program = bind(self, op, config)
            return lambda: (
                program(),
                isinstance(op, Linear | Attention) and after(op, config, spend),
            )[0]

        monkeypatch.setattr(Native, "bind", rigged)
        monkeypatch.setattr(Native, "compile", Backend.compile)
        monkeypatch.setattr(
            Native, "configs", lambda self, op, real=Native.configs: real(self, op)[:1]
        )
        monkeypatch.setattr(time, "perf_counter", clock)

    return install


def test_every_shape_and_candidate_is_measured_and_checked(llamita):
    document = llamita.json("tune", "--rounds", 1, "--max-batch", 4)
    rows = [1, 2, 4, 8, 16, 32, 64, 128, 256]
    keys = {
        f"linear {name} rows={count}"
        for name in ("qkv", "output", "gate_up", "down")
        for count in rows
    }
    keys |= {f"linear head rows={count}" for count in rows[2:7]}  # fewer read its rough copy
    assert set(document["measurements"]) == keys | {
        f"attention rows={count} context=256" for count in rows
    }
    listed = llamita.json("backends")
    for key, measured in document["measurements"].items():
        backends = [each["backend"] for each in measured["candidates"]]
        available = {
            each["name"] for each in listed["backends"][key.split()[0]] if each["available"]
        }
        assert set(backends) == available - {
            "triton",
            "scaled_mm",
            "gluon",
            "cublas",
        }  # interpreted
        assert backends.count("native") > 1 or "attention" in key
        for each in measured["candidates"]:
            assert each["error"] < 0.02 and min(each["seconds"]) > 0
            assert each["same_bits"] or each["backend"] != "native"
    assert (
        len(document["measurements"]["attention rows=4 context=256"]["candidates"][0]["seconds"])
        == 2
    )
    assert listed["tuning_table"] == document["table"]


def test_interpreted_kernels_are_not_timed_on_a_layout_that_they_read_either(llamita):
    measurements = llamita.json("tune", "--max-context", 2, "--rounds", 1, "--weights", "int4")[
        "measurements"
    ]
    timed = {
        each["backend"] for measured in measurements.values() for each in measured["candidates"]
    }
    assert timed == {"native", "reference", "naive", "sdpa"}


def test_a_faster_config_is_saved_and_a_faster_backend_only_printed(llamita, rig):
    def after(op, config, spend):
        if isinstance(op, Attention) or (config is None and op.name == "qkv"):
            spend(100)

    rig(after)
    printed = llamita.text(*SMALL)
    assert "Passed over, because it gives other bits: LLAMITA_ATTENTION=naive (" in printed
    tuned = llamita.json("backends")["selection"]["tuned"]
    assert set(tuned) == {KEY, "linear qkv rows=2"}
    assert tuned[KEY]["backend"] == "native" and tuned[KEY]["config"] in printed


@pytest.mark.parametrize(("factor", "warned"), [(1 + 2**-20, False), (2, True)])
def test_a_fast_config_with_other_bits_is_not_chosen(llamita, rig, caplog, factor, warned):
    rig(lambda op, config, spend: op.out.mul_(factor) if config else spend(100))
    assert llamita.json(*SMALL)["choices"] == {}
    assert ("off by 100% of the reference" in caplog.text) == warned


def test_a_wrong_default_stops_the_run_and_keeps_the_old_table(llamita, table, rig):
    before = table.path.read_bytes()
    rig(lambda op, config, spend: op.out.fill_(torch.nan))
    assert "Nothing was saved" in llamita.refusal(*SMALL)
    assert table.path.read_bytes() == before


def test_a_choice_that_slows_the_whole_step_is_dropped(llamita, rig):
    pending = []

    def after(op, config, spend):  # the config is fast itself, and the next op pays for it
        if isinstance(op, Attention):
            spend(1000 * len(pending))
            pending.clear()
        elif op.name == "qkv":
            pending.append(op) if config else spend(100)

    rig(after)
    document = llamita.json(*SMALL)
    assert document["choices"] == {} and document["measurements"][KEY]["step_time_over_default"] > 1


def test_winning_must_be_more_than_luck():
    assert beyond_chance([0.98] * 10) and beyond_chance([0.9] * 24 + [1.2] * 4)
    assert not beyond_chance([0.5] * 9 + [1.01]) and not beyond_chance([0.995] * 28)
    dice = random.Random(0)
    noise = ([dice.gauss(1, 0.05) for _ in range(10)] for _ in range(1000))
    assert sum(map(beyond_chance, noise)) <= 1


def test_a_rule_joins_the_lengths_that_another_backend_wins():
    times = {256: 0.5, 512: 0.8, 1024: 0.95, 2048: 3, 4096: 0.25}
    ratios = {length: {"native": 1, "sdpa": ratio} for length, ratio in times.items()}
    assert faster_rule(ratios, Rule(("native",))) == {
        "rule": "sdpa:512,native:2048,sdpa",
        "speedups": {256: 2, 512: 1.25, 4096: 4},
    }
    assert faster_rule({1024: ratios[1024]}, Rule(("native",))) is None
    assert faster_rule(ratios, Rule(("sdpa", "native"), (512,)))["speedups"] == {4096: 4}


def test_auto_binds_the_saved_config_to_the_same_bits(llamita, table, monkeypatch):
    configs, bind = [], Native.bind
    monkeypatch.setattr(
        Native, "bind", lambda self, op, config: (configs.append(config), bind(self, op, config))[1]
    )
    named = logits(load(linear="native"))
    assert set(configs) == {None}
    assert torch.equal(logits(load()), named)
    assert configs.count(table.config) == 2  # one a layer


def test_a_table_is_for_one_device_and_format(llamita, table, caplog):
    assert [load(**other).selection.tuned for other in ({"threads": 2}, {"weights": "int8"})] == [
        {},
        {},
    ]
    assert "WARNING" not in caplog.text


def test_version_1_is_read_as_it_was_first_written(llamita, table):
    saved = json.loads(table.path.read_text())
    device = {
        "kind": "cpu",
        "name": saved["device"]["name"],
        "isa": saved["device"]["isa"],
        "threads": 1,
    }
    shape = {
        "vocab": 400,
        "hidden": 72,
        "intermediate": 136,
        "layers": 2,
        "heads": 6,
        "kv_heads": 2,
        "head_dim": 12,
    }
    choices = {KEY: {"backend": "native", "config": table.config, "added_later": 1}}
    document = {
        "version": 1,
        "device": device,
        "shape": shape,
        "weights": "fp8",
        "kernels": saved["kernels"],
    }
    text = json.dumps(document | {"choices": choices, "added_later": 1}, indent=1)
    table.path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load().selection.tuned == {KEY: KernelChoice("native", table.config)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (b"", "damaged"),
        (b'{"version": 1, "kern', "damaged"),
        (b"\xff\xfe\xfd", "damaged"),
        (b"[" * 100_000, "damaged"),
        (b"[]", "damaged"),
        ({"version": 2}, "version 2, and this release reads up to 1"),
        ({"kernels": "0" * 16}, "stale"),
        ({"weights": "bf16", "shape": None}, "does not match this run's shape and weights"),
        ({"choices": []}, "damaged"),
        ({"choices": {KEY: "native"}}, "damaged"),
        ({"choices": {"": {"backend": "native", "config": None}}}, "damaged"),
        ({"choices": {KEY: {"backend": "flash", "config": None}}}, "no such backend"),
        (
            {"choices": {KEY: {"backend": "reference", "config": None}}},
            "bits would then depend on its batch",
        ),
        ({"choices": {KEY: {"backend": "native", "config": "gone"}}}, "no config 'gone'"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_table_gives_one_warning_and_the_defaults(llamita, table, caplog, change, cause):
    saved = json.loads(table.path.read_text())
    table.path.write_bytes(
        change if isinstance(change, bytes) else json.dumps(saved | change).encode()
    )
    runner = load()
    assert logits(runner).isfinite().all() and runner.selection.tuned == {}
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert cause in warning and "llamita tune" in warning


def test_a_table_in_the_default_folder_is_found_beside_another_cache(llamita, table, tmp_path):
    (default := tmp_path / "default" / "llamita").mkdir(parents=True)
    table.path.rename(default / table.path.name)
    assert load().selection.tuned == {KEY: KernelChoice("native", table.config)}


def test_a_folder_that_cannot_be_written_fails_before_measuring(llamita, tmp_path):
    (tmp_path / "file").touch()
    status, _, err = llamita.run("tune", "--cache-dir", tmp_path / "file" / "tables")
    assert status == 2 and "LLAMITA_CACHE_DIR" in err and "Tuning" not in err
