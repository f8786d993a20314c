"""Which backend runs each op at each length: the user's rule, or else the tuned table, or else the device's default."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from llamita.kernels import formats
from llamita.kernels.device import Device
from llamita.kernels.dispatch.plan import Bound, Plan
from llamita.kernels.dispatch.rules import Rule
from llamita.kernels.errors import LlamitaError
from llamita.kernels.gpu.graph import Recorder
from llamita.kernels.memory.weights import Layout
from llamita.kernels.ops import Attention, Linear, Op
from llamita.kernels.registry import BACKENDS, PREFERRED, Registry

log = logging.getLogger(__name__)


class KernelChoice(NamedTuple):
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
    def __init__(
        self,
        device: Device,
        format: str,
        attention: str = "auto",
        linear: str = "auto",
        kv_format: str = "auto",
    ) -> None:
        self.device = device
        self.format = format
        self._kv_is_automatic = kv_format == "auto" and format != "f32"
        # Until there is a model, the one that every backend reads.
        self.kv_format = "f32" if format == "f32" else kv_format.replace("auto", "bf16")
        self.registry = Registry(device)
        requested = {"attention": attention, "linear": linear}
        self.automatic = [
            kind for kind, text in requested.items() if text.strip().lower() == "auto"
        ]
        self.rules = {
            kind: self._default(kind) if kind in self.automatic else self._checked(kind, text)
            for kind, text in requested.items()
        }
        self.tuned: dict[str, KernelChoice] = {}

    @property
    def layouts(self) -> set[Layout]:
        """The weight layouts that the chosen backends read. Each costs a copy of the weights."""
        return self.needed_layouts or {"rows" if formats.get(self.format).plain else "rotated"}

    @property
    def needed_layouts(self) -> set[Layout]:
        """Empty if any will do."""
        backends = (self.registry.get("linear", name) for name in self.rules["linear"].names)
        return {layout for backend in backends if (layout := backend.layout(self.format))}

    @property
    def all_native(self) -> bool:
        return all(set(rule.names) == {"native"} for rule in self.rules.values())

    def kv_format_for(self, smallest_suitable: str) -> str:
        """`auto` takes the int8 KV only where it is also faster."""
        return smallest_suitable if self._kv_is_automatic and self.all_native else self.kv_format

    def unavailable(self, kind: str, name: str) -> str | None:
        return self.registry.unavailable(kind, name, self.format, self.kv_format)

    def use_tuned(self, choices: Mapping[str, KernelChoice]) -> None:
        """By `tuning_key`. A backend or rule that the user named is left as it is."""
        self.tuned = {
            key: choice for key, choice in choices.items() if key.split()[0] in self.automatic
        }

    def untunable(self, kind: str, name: str) -> str | None:
        """Why `auto` may not give single ops to this backend, or None if it may."""
        if name not in BACKENDS[kind]:
            return "there is no such backend"
        if kind not in self.automatic or name in self.rules[kind].names:
            return None
        if self.device.kind == "cpu":
            return "a request's bits would then depend on its batch"
        return self.unavailable(kind, name)

    def pick(self, rows: int, context: int) -> tuple[str, str]:
        """The attention and linear backends for a step with this many token rows and this longest context."""
        return self.rules["attention"].pick(context), self.rules["linear"].pick(rows)

    def bind(self, ops: Sequence[Op], attention: str, linear: str) -> list[Bound]:
        ruled = {"attention": KernelChoice(attention), "linear": KernelChoice(linear)}
        choices = [self._tuned(op) or ruled[kind_of(op)] for op in ops]
        steps: list[Bound] = []
        while (index := len(steps)) < len(ops):
            op, choice = ops[index], choices[index]
            shared = index + 1 < len(ops) and choices[index + 1].backend == choice.backend
            steps += (shared and self._bind_both(op, ops[index + 1], choice)) or [
                self.bind_one(op, choice)
            ]
        return steps

    def bind_one(self, op: Op, choice: KernelChoice) -> Bound:
        backend = self.registry.get(kind_of(op), choice.backend)
        return Bound(op, choice.backend, backend.bind(op, choice.config), backend.capturable)

    def plan(self, steps: Sequence[Bound]) -> Plan:
        return Plan(steps, self.device, self._recorder)

    @cached_property
    def _recorder(self) -> Recorder | None:
        return Recorder() if self.device.kind == "cuda" else None

    def describe(self) -> dict[str, object]:
        ranges = {
            kind: [
                {"backend": name, "up_to": limit}
                for name, limit in zip(rule.names, (*rule.limits, None), strict=True)
            ]
            for kind, rule in self.rules.items()
        }
        return {**ranges, "tuned": {key: choice._asdict() for key, choice in self.tuned.items()}}

    def _bind_both(self, op: Op, following: Op, choice: KernelChoice) -> list[Bound]:
        """Empty unless the backend runs them as one. The second op keeps its step, with nothing left to do."""
        backend = self.registry.get(kind_of(op), choice.backend)
        if not (launch := backend.bind_both(op, following, choice.config)):
            return []
        first = Bound(op, choice.backend, launch, backend.capturable)
        return [first, first._replace(op=following, launch=lambda: 0)]

    def _tuned(self, op: Op) -> KernelChoice | None:
        """Only an op can tell which configs exist for it, so a table's configs are checked here."""
        if not self.tuned or not isinstance(op, Attention | Linear):
            return None
        choice = self.tuned.get(tuning_key(op))
        if choice and choice.config not in (
            None,
            *self.registry.get(kind_of(op), choice.backend).configs(op),
        ):
            problem = f"{choice.backend} has no config {choice.config!r} for {tuning_key(op)}"
            log.warning(
                "Using the defaults, because the tuning table is damaged: %s. Run `llamita tune`",
                problem,
            )
            self.tuned = {}
            return None
        return choice

    def _default(self, kind: str) -> Rule:
        fast, *others = PREFERRED[self.device.kind][kind]
        plain = next((name for name in others if not self.unavailable(kind, name)), others[-1])
        if reason := self.unavailable(kind, fast):
            # It asks for native by name.
            if self.device.kind == "cpu" and self.device.isa != "auto":
                raise LlamitaError(
                    f"the native {self.device.isa} kernels cannot run: {reason}. Use `isa`=auto"
                )
            log.warning(
                "Using the slower %s %s backend, because %s cannot run: %s",
                plain,
                kind,
                fast,
                reason,
            )
        return Rule((plain if reason else fast,))

    def _checked(self, kind: str, text: str) -> Rule:
        rule = Rule.parse(kind, text)
        for name in rule.names:
            if reason := self.unavailable(kind, name):
                usable = [other for other in BACKENDS[kind] if not self.unavailable(kind, other)]
                raise LlamitaError(
                    f"`{kind}` asks for {name}, which cannot run here: {reason}. Use auto or one of {', '.join(usable)}"
                )
        return rule
