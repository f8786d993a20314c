"""Checks and times the candidates for one case's ops, and decides.

Candidates take turns, and each counts by its ratio to the default in the same round, so that other load cancels out.
Linear ops are timed inside whole steps: all the other weights are read between two uses of one, as when serving.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

import torch

from llamita.kernels.cpu.head import runs_rough
from llamita.kernels.dispatch.plan import Plan, kind_of
from llamita.kernels.dispatch.selection import KernelChoice, tuning_key
from llamita.kernels.errors import LlamitaError
from llamita.kernels.ops import Attention, Linear, Op
from llamita.kernels.registry import BACKENDS
from llamita.model.runner import Runner
from llamita.server.commands.models import Step
from llamita.server.commands.tune.cases import Case

log = logging.getLogger(__name__)

# A row's error over its size. Rounding activations to bf16 leaves about 0.003, and rounding them to FP8 about 0.04.
CLOSE, WRONG = 0.02, 0.1
WINS = 0.97  # of the default's time
STEP_WINS = 0.99  # where two plans lie in memory can part them by less, in every round
LEAST_TURNS = 10  # fewer could not pass the sign test
HOPELESS = 2  # times the default's, after which a candidate is not timed again
SHORT_SECONDS = 0.05  # shorter steps are noisy and cheap, so they get more rounds than longer ones
ATTENTION_SCORES = 1 << 18  # query rows times keys in a round; as many layers are timed as it takes


class Check(NamedTuple):
    """Of a candidate's output, in the step that suits it least."""

    error: float  # against the reference
    same_bits: bool  # as the default


@dataclass
class Finding:
    """About the ops that share a tuning key."""

    case: Case
    checks: dict[KernelChoice, Check]  # the default first
    # In each of the case's steps.
    seconds: dict[KernelChoice, list[float]] = field(default_factory=lambda: defaultdict(list))
    chosen: KernelChoice | None = None
    # A whole step with the case's winners, over one with the defaults.
    step_ratio: float | None = None

    @property
    def default(self) -> KernelChoice:
        return next(iter(self.checks))

    def ratio(self, choice: KernelChoice) -> float:
        """In the step that suits it least."""
        return max(
            own / default
            for own, default in zip(self.seconds[choice], self.seconds[self.default], strict=True)
        )


class Trial:
    def __init__(self, runner: Runner, case: Case, rounds: int, settled: Collection[str]) -> None:
        self.runner, self.selection, self.case, self.rounds = runner, runner.selection, case, rounds
        self.findings: dict[str, Finding] = {}
        for step in case.steps:
            firsts: dict[str, Linear | Attention] = {}
            for op in self._load(step):
                if isinstance(op, Linear | Attention) and kind_of(op) == case.kind:
                    firsts.setdefault(tuning_key(op), op)
            for key, op in firsts.items():
                if key not in settled:
                    self._check(op, self.findings.setdefault(key, Finding(case, {})).checks)

    def run(self) -> dict[str, Finding]:
        for key, finding in self.findings.items():
            for choice, (error, _) in finding.checks.items():
                if error <= WRONG:
                    continue
                problem = f"{name_of(choice)} is off by {error:.0%} of the reference for {key}"
                if choice == finding.default:
                    raise LlamitaError(f"{problem}, which is a fault in llamita. Nothing was saved")
                log.warning("%s, and is left out", problem)
        for step in self.case.steps if self.findings else ():
            self._time(step)
        winners = {
            key: best for key, finding in self.findings.items() if (best := self._winner(finding))
        }
        # The best of many noisy timings flatters itself, so it must win again, on new ones.
        if winners:
            ratios = [self._step_ratios(step, winners) for step in self.case.steps]
            for key, choice in winners.items():
                self.findings[key].step_ratio = max(map(median, ratios))
                self.findings[key].chosen = choice if all(map(beyond_chance, ratios)) else None
        return self.findings

    def _load(self, step: Step) -> list[Op]:
        ops = self.runner.prepare(step).forward.ops
        return [op for op in ops if not (isinstance(op, Linear) and runs_rough(op))]

    def _candidates(self, op: Linear | Attention) -> list[KernelChoice]:
        """The default, and then every backend that is worth timing, with each of its configs."""
        selection, kind = self.selection, self.case.kind
        found = [KernelChoice(selection.rules[kind].pick(self.case.length))]
        for name in filter(self._is_worth_timing, BACKENDS[kind]):
            configs = selection.registry.get(kind, name).configs(op)
            found += [KernelChoice(name, config) for config in (None, *configs)]
        return list(dict.fromkeys(found))

    def _is_worth_timing(self, name: str) -> bool:
        """Beside those in use: what runs here without an interpreter, and without another copy of the weights."""
        selection, kind = self.selection, self.case.kind
        if name in selection.rules[kind].names:
            return True
        interpreted = selection.device.kind == "cpu" and name in ("triton", "scaled_mm", "gluon")
        if interpreted or name == "cublas" or selection.unavailable(kind, name):
            return False
        return kind == "attention" or selection.registry.get(kind, name).layout(
            selection.format
        ) in (None, *selection.layouts)

    def _check(self, op: Linear | Attention, checks: dict[KernelChoice, Check]) -> None:
        """On the rows that are live in the batch now."""
        exact: Linear | Attention
        if isinstance(op, Linear):
            op.x.normal_()
            rows, exact, reference = int(op.live.host[0]), op, KernelChoice("reference")
        else:
            op.query.normal_()
            rows, reference = int(op.batch.rows.host[0]), KernelChoice("naive")
            exact = replace(op, query=op.query.float())
        before = torch.randn_like(op.out) / 4

        def output(op: Linear | Attention, choice: KernelChoice) -> torch.Tensor:
            op.out.copy_(before)
            Plan([self.selection.assign(op, choice)], self.selection.device).program.run()
            return op.out[:rows].to(torch.float32, copy=True)

        expected, default = output(exact, reference), None
        for choice in self._candidates(op):
            actual = expected if choice == reference and exact is op else output(op, choice)
            default = actual if default is None else default
            errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
            new = Check(float(errors.nan_to_num(1, 1).max()), torch.equal(actual, default))
            old = checks.get(choice, new)
            checks[choice] = Check(max(old.error, new.error), old.same_bits and new.same_bits)

    def _plan(self, ops: Sequence[Op], choices: Mapping[str, KernelChoice]) -> Plan:
        selection = copy(self.selection)
        selection.use_tuned(choices)
        return selection.plan(ops, *selection.pick(self.case.rows, self.case.context))

    def _time(self, step: Step) -> None:
        ops, scale = self._load(step), 1.0
        # Attention has no weights, and at long contexts is too slow to run whole.
        if self.case.kind == "attention":
            layers = [op for op in ops if isinstance(op, Attention)]
            layers[0].query.normal_()
            scores = (self.case.rows + 16 * len(step)) * self.case.context
            ops = [*layers[: max(1, ATTENTION_SCORES // scores)]]
            scale = len(layers) / len(ops)
        offers: dict[KernelChoice, dict[str, KernelChoice]] = defaultdict(dict)
        for key, finding in self.findings.items():
            for choice, (error, _) in finding.checks.items():
                if error <= WRONG:
                    offers[choice][key] = choice
        plans = {choice: self._plan(ops, choices) for choice, choices in offers.items()}
        default = next(iter(plans))
        plans[default].program.run()

        rounds: dict[KernelChoice, list[dict[str, float]]] = defaultdict(list)
        for turn in range(self.rounds):
            for choice in list(plans)[:: -1 if turn % 2 else 1]:
                rounds[choice].append(_seconds_by_key(plans[choice]))
            for choice in list(plans):
                if all(
                    each[key] > HOPELESS * rounds[default][index][key]
                    for index, each in enumerate(rounds[choice])
                    for key in offers[choice]
                ):
                    del plans[choice]
            is_long = sum(rounds[default][0].values()) > SHORT_SECONDS
            if len(plans) == 1 or (is_long and turn + 1 >= self.rounds // 2):
                break
        for choice, keys in offers.items():
            for key in keys:
                ratios = [
                    own[key] / base[key]
                    for own, base in zip(rounds[choice], rounds[default], strict=False)
                ]
                typical = median(base[key] for base in rounds[default])
                self.findings[key].seconds[choice].append(median(ratios) * typical * scale)

    def _winner(self, finding: Finding) -> KernelChoice | None:
        exact = self.runner.device.kind == "cpu"
        allowed = [
            choice
            for choice, result in finding.checks.items()
            if result.error <= CLOSE and (result.same_bits or not exact)
            if not self.selection.untunable(self.case.kind, choice.backend)
        ]
        winners = (choice for choice in allowed if finding.ratio(choice) < WINS)
        return min(winners, key=finding.ratio, default=None)

    def _step_ratios(self, step: Step, winners: Mapping[str, KernelChoice]) -> list[float]:
        """Whole plans, as the server runs them: on a GPU, one op that cannot be captured costs the step its graph."""
        ops, device = self._load(step), self.runner.device
        default, tuned = self._plan(ops, {}), self._plan(ops, winners)

        def seconds(plan: Plan) -> float:
            start = time.perf_counter()
            plan.program.run()
            device.synchronize()
            return time.perf_counter() - start

        if device.kind == "cuda":  # where the first run compiles and records
            seconds(default)
            seconds(tuned)
        turns = max(LEAST_TURNS, self.rounds * (1 if seconds(default) > SHORT_SECONDS else 4))
        ratios: list[float] = []
        for turn in range(turns):
            spent = {plan: seconds(plan) for plan in (default, tuned)[:: -1 if turn % 2 else 1]}
            ratios.append(spent[tuned] / spent[default])
            # Even if it won all the rest.
            if not beyond_chance(ratios + [0.0] * (turns - len(ratios))):
                break
        return ratios


def beyond_chance(ratios: Sequence[float]) -> bool:
    """A sign test. A run makes dozens, so two plans that are equally fast may pass only one in a thousand."""
    wins, count = sum(ratio < STEP_WINS for ratio in ratios), len(ratios)
    return bool(2 * wins - count >= 3.09 * count**0.5)


def name_of(choice: KernelChoice) -> str:
    return " ".join(filter(None, choice))


def _seconds_by_key(plan: Plan) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for op, _, seconds, _ in plan.profile():
        sums[tuning_key(op) if isinstance(op, Linear | Attention) else ""] += max(seconds, 1e-9)
    return sums
