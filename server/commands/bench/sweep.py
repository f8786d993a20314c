"""Measures setups at one point. They take turns, so that a change in the machine's load falls on all of them."""

import copy
import statistics
from dataclasses import replace
from typing import NamedTuple

import torch

from llamita.kernels.device import Device
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.layouts.weights import Layout
from llamita.kernels.registry import Registry
from llamita.model.convert.loader import ModelLoader
from llamita.model.packed import PackedModel
from llamita.model.runner import Runner
from llamita.server.commands.bench.ceilings import Ceilings
from llamita.server.commands.bench.eager import EAGER, Eager
from llamita.server.commands.bench.memory import PeakMemory
from llamita.server.commands.bench.profile import Profiler
from llamita.server.commands.bench.timed_run import Point, TimedRun
from llamita.server.commands.models import RandomModel
from llamita.server.commands.output import Json
from llamita.server.loading.tuning import TuningTable
from llamita.server.settings import Settings

HOLD_ALL_SCORES = ("naive", "cublaslt")


class Setup(NamedTuple):
    weights: str
    attention: str
    linear: str

    def selection(self, device: Device, kv_format: str) -> Selection:
        linear = "reference" if self.linear in EAGER else self.linear
        return Selection(device, self.weights, self.attention, linear, kv_format)


class Sweep:
    def __init__(
        self,
        model: ModelLoader | RandomModel,
        device: Device,
        settings: Settings,
        profiler: Profiler | None,
    ) -> None:
        # Speed does not depend on what it was trained for.
        self.config = replace(model.config, max_context=2**31)
        self.model, self.device, self.settings, self.profiler = model, device, settings, profiler
        self._weights: dict[tuple[str, frozenset[Layout]], PackedModel] = {}
        self._selections: dict[Setup, Selection] = {}

    def load(self, setup: Setup) -> None:
        """Runs a token too, so that what libraries set up on first use is not counted against the first point."""
        device, settings = self.device, self.settings
        eager = setup.linear in EAGER
        selection = (
            Eager(device, *setup, self.config)
            if eager
            else setup.selection(device, settings.kv_format)
        )
        TuningTable(settings.cache_dir, selection, self.config).apply()
        if (key := (setup.weights, frozenset(selection.layouts))) not in self._weights:
            self._weights[key] = replace(
                self.model.load(selection, settings.share_weights, keep=False), config=self.config
            )
        self._selections[setup] = selection
        self._new_run(setup, Point(16, 1, 1, 16)).run_whole()

    def measure(self, point: Point, rounds: int) -> list[Json]:
        results = {setup: setup._asdict() | point._asdict() for setup in self._selections}
        runs = {}
        for setup, result in results.items():
            if (needed := self._least_bytes(setup, point)) > 0.9 * self.device.memory_bytes:
                result["skipped"] = f"needs over {needed / 1e9:,.0f} GB"
                continue
            try:
                runs[setup], result["memory"] = self._first_run(setup, point)
            except torch.OutOfMemoryError:
                result["skipped"] = "out of memory"
                continue
            result |= {
                "backends": runs[setup].backends,
                "kv_format": runs[setup].runner.kv.format,
                "tuned_choices": len(runs[setup].runner.selection.tuned),
            }
        for phase, tokens in (
            ("prefill", point.length),
            ("decode", point.batch * point.output_tokens),
        ):
            turns = [[run.seconds(phase) for run in runs.values()] for _ in range(rounds)]
            for (setup, run), seconds in zip(runs.items(), zip(*turns, strict=True), strict=False):
                cost, typical = run.cost(phase), statistics.median(seconds)
                results[setup][phase] = {
                    "tokens_per_second": tokens / typical,
                    "bytes_per_second": cost.bytes / typical,
                    "flops_per_second": cost.flops / typical,
                    "rounds_tokens_per_second": [tokens / each for each in seconds],
                }
        if self.profiler:
            for setup, run in runs.items():
                title = f"{', '.join(setup)}: {point.batch} x {point.length} tokens"
                results[setup]["ops"] = self.profiler.record(run, title)
        return list(results.values())

    def _first_run(self, setup: Setup, point: Point) -> tuple[TimedRun, Json]:
        peak = PeakMemory(self.device)
        run = self._new_run(setup, point)
        run.run_whole()
        working, runner = peak.growth(), run.runner
        return run, {
            "peak_bytes": None if working is None else runner.model.nbytes + working,
            "working_bytes": working,
            "weights_bytes": runner.model.nbytes,
            "kv_bytes": runner.kv.blocks * runner.kv.block_bytes,
            "activation_peak_bytes": run.activation_bytes,
        }

    def _new_run(self, setup: Setup, point: Point) -> TimedRun:
        """On new KV, buffers and scratch, so that no page is left over from another point."""
        selection = copy.copy(self._selections[setup])
        selection.registry = Registry(self.device)
        weights = self._weights[setup.weights, frozenset(selection.layouts)]
        capacity = point.capacity(self.config, selection.kv_format_for(weights.kv_format))
        return TimedRun(Runner(weights, selection, capacity), point)

    def _least_bytes(self, setup: Setup, point: Point) -> float:
        """A CPU that runs out of memory kills the process, and every result with it, so the big parts are foreseen."""
        config, selection = self.config, self._selections[setup]
        capacity, rule = point.capacity(config, selection.kv_format), selection.rules["attention"]
        itemsize = 4 if self.device.kind == "cpu" else 2
        scores = (
            2 * config.heads * point.chunk * point.length
            if rule.pick(point.length) in HOLD_ALL_SCORES
            else 0
        )
        buffers = (
            capacity.rows * (3 * config.hidden + config.intermediate) + point.batch * config.vocab
        )
        weights = sum(each.nbytes for each in self._weights.values())
        return weights + capacity.kv_megabytes * 2**20 + (scores + buffers) * itemsize


def add_shares(result: Json, ceilings: Ceilings) -> None:
    for rates in (result[phase] for phase in ("prefill", "decode") if phase in result):
        rates["bandwidth_share"] = rates["bytes_per_second"] / ceilings.bytes_per_second
        rates["compute_share"] = rates["flops_per_second"] / ceilings.flops_per_second
