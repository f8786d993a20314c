"""Which backend runs each op at each length: the user's rule, or else the tuned table, or else the device's default."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llamita.kernels.device import Device
from llamita.kernels.dispatch.plan import Bound
from llamita.kernels.errors import LlamitaError
from llamita.kernels.memory.weights import Layout
from llamita.kernels.ops import Attention, Linear, Op
from llamita.kernels.registry import BACKENDS, PREFERRED, Registry

log = logging.getLogger(__name__)

UNITS = {"attention": "tokens of context", "linear": "rows"}  # of the length that a rule goes by


@dataclass(frozen=True)
class Rule:
    """`naive:128,native` is names ("naive", "native") with limits (128,)."""

    names: tuple[str, ...]
    limits: tuple[int, ...] = ()

    @classmethod
    def parse(cls, kind: str, text: str) -> "Rule":
        parts = [[word.strip() for word in part.split(":")] for part in text.lower().split(",")]
        names = tuple(part[0] for part in parts)
        limits = tuple(int(part[1]) for part in parts if len(part) == 2 and re.fullmatch(r"\d{1,18}", part[1]))
        if unknown := [name for name in names if name not in BACKENDS[kind]]:
            problem = f"there is no backend {unknown[0]!r}"
        elif len(parts[-1]) > 1:
            problem = "the last backend takes all longer lengths, so it has no limit"
        elif len(limits) != len(names) - 1:
            problem = "each backend but the last needs a whole number as its limit"
        elif any(low >= high for low, high in zip((0, *limits), limits, strict=False)):
            problem = "the limits must be positive and rise"
        else:
            return cls(names, limits)
        first, *_ = BACKENDS[kind]
        raise LlamitaError(
            f"LLAMITA_{kind.upper()} is {text!r}: {problem}. "
            f"Use auto, one of {', '.join(BACKENDS[kind])}, or a rule such as {first}:128,native"
        )

    def pick(self, length: int) -> str:
        for name, limit in zip(self.names, self.limits, strict=False):
            if length <= limit:
                return name
        return self.names[-1]


class Choice(NamedTuple):
    backend: str
    config: str | None = None


def kind_of(op: Op) -> str:
    return "attention" if isinstance(op, Attention) else "linear"


def tuning_key(op: Linear | Attention) -> str:
    """Ops that share a key share their best backend and config."""
    if isinstance(op, Attention):
        return f"attention rows={len(op.query)} context={op.max_context}"
    return f"linear {op.name} rows={len(op.x)}"


class Selection:
    def __init__(self, device: Device, format: str, attention: str = "auto", linear: str = "auto") -> None:
        self.device = device
        self.format = format
        self.registry = Registry(device)
        requested = {"attention": attention, "linear": linear}
        self.automatic = [kind for kind, text in requested.items() if text.strip().lower() == "auto"]
        self.rules = {
            kind: self._default(kind) if kind in self.automatic else self._checked(kind, text)
            for kind, text in requested.items()
        }
        self.tuned: dict[str, Choice] = {}

    @property
    def layouts(self) -> set[Layout]:
        """The weight layouts that the chosen backends read. Each costs a copy of the weights."""
        layouts = {self.registry.get("linear", name).layout for name in self.rules["linear"].names}
        return {layout for layout in layouts if layout} or {"rows"}

    def use_tuned(self, choices: Mapping[str, Choice]) -> None:
        """By `tuning_key`. A backend or rule that the user named is left as it is."""
        self.tuned = {key: choice for key, choice in choices.items() if key.split()[0] in self.automatic}

    def untunable(self, kind: str, name: str) -> str | None:
        """Why `auto` may not give single ops to this backend, or None if it may."""
        if name not in BACKENDS[kind]:
            return "there is no such backend"
        if kind not in self.automatic or name in self.rules[kind].names:
            return None
        if self.device.kind == "cpu":
            return "a request's bits would then depend on its batch"
        return self.registry.unavailable(kind, name, self.format)

    def pick(self, rows: int, context: int) -> tuple[str, str]:
        """The attention and linear backends for a step with this many token rows and this longest context."""
        return self.rules["attention"].pick(context), self.rules["linear"].pick(rows)

    def bind(self, ops: Sequence[Op], attention: str, linear: str) -> list[Bound]:
        ruled = {"attention": Choice(attention), "linear": Choice(linear)}
        return [self.bind_one(op, self._tuned(op) or ruled[kind_of(op)]) for op in ops]

    def bind_one(self, op: Op, choice: Choice) -> Bound:
        backend = self.registry.get(kind_of(op), choice.backend)
        return Bound(op, choice.backend, backend.bind(op, choice.config), backend.capturable)

    def describe(self) -> dict[str, object]:
        ranges = {
            kind: [
                {"backend": name, "up_to": limit} for name, limit in zip(rule.names, (*rule.limits, None), strict=True)
            ]
            for kind, rule in self.rules.items()
        }
        return {**ranges, "tuned": {key: choice._asdict() for key, choice in self.tuned.items()}}

    def _tuned(self, op: Op) -> Choice | None:
        """Only an op can tell which configs exist for it, so a table's configs are checked here."""
        if not self.tuned or not isinstance(op, Attention | Linear):
            return None
        choice = self.tuned.get(tuning_key(op))
        if choice and choice.config not in (None, *self.registry.get(kind_of(op), choice.backend).configs(op)):
            problem = f"{choice.backend} has no config {choice.config!r} for {tuning_key(op)}"
            log.warning("Using the defaults, because the tuning table is damaged: %s. Run `llamita tune`", problem)
            self.tuned = {}
            return None
        return choice

    def _default(self, kind: str) -> Rule:
        fast, plain = PREFERRED[self.device.kind][kind]
        if reason := self.registry.unavailable(kind, fast, self.format):
            if self.device.kind == "cpu" and self.device.isa != "auto":  # which asks for native by name
                raise LlamitaError(f"the native {self.device.isa} kernels cannot run: {reason}. Use LLAMITA_ISA=auto")
            log.warning("Using the slower %s %s backend, because %s cannot run: %s", plain, kind, fast, reason)
        return Rule((plain if reason else fast,))

    def _checked(self, kind: str, text: str) -> Rule:
        rule = Rule.parse(kind, text)
        for name in rule.names:
            if reason := self.registry.unavailable(kind, name, self.format):
                usable = [other for other in BACKENDS[kind] if not self.registry.unavailable(kind, other, self.format)]
                raise LlamitaError(
                    f"LLAMITA_{kind.upper()} asks for {name}, which cannot run here: {reason}. "
                    f"Use auto or one of {', '.join(usable)}"
                )
        return rule
