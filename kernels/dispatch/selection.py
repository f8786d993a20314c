"""Which backend runs each op at each length: the user's rule, or else the tuned table, or else the device's default."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from llamita.kernels import formats
from llamita.kernels.device import Device
from llamita.kernels.dispatch.plan import Assignment, Plan, kind_of
from llamita.kernels.dispatch.rules import Rule
from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.weights import Layout
from llamita.kernels.ops import Attention, Linear, Op, ProcessLogits, TopLogprobs
from llamita.kernels.registry import BACKENDS, PREFERRED, Registry

log = logging.getLogger(__name__)

# On sm_90, `gluon` multiplies steps of up to so many rows faster than cuBLAS does.
GLUON_ROWS, GLUON_ROWS_IF_WIDE, WIDEST_NARROW_MODEL = 64, 32, 1024


class KernelChoice(NamedTuple):
    backend: str
    config: str | None = None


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

    def plan(self, ops: Sequence[Op], attention: str, linear: str) -> Plan:
        ruled = {"attention": KernelChoice(attention), "linear": KernelChoice(linear)}
        choices = [self._tuned(op) or ruled[kind_of(op)] for op in ops]
        return Plan(list(map(self.assign, ops, choices)), self.device)

    def assign(self, op: Op, choice: KernelChoice) -> Assignment:
        backend = self.registry.get(kind_of(op), choice.backend)
        if isinstance(op, ProcessLogits | TopLogprobs) and not backend.processes_logits:
            return self.assign(op, KernelChoice("reference"))
        return Assignment(op, choice.backend, backend, choice.config)

    def fit_width(self, hidden: int) -> None:
        """`auto` gives `gluon` fewer rows of a wide model."""
        names = self.rules["linear"].names
        if "linear" in self.automatic and names[0] == "gluon" and hidden > WIDEST_NARROW_MODEL:
            self.rules["linear"] = Rule(names, (GLUON_ROWS_IF_WIDE,))

    def copy_weights(self, ops: Sequence[Op]) -> int:
        """Has the linear backends make the copies that they need, and returns their bytes."""
        names = set(self.rules["linear"].names)
        return sum(self.registry.get("linear", name).copy_weights(ops) for name in names)

    def avoid(self, kind: str, names: Collection[str]) -> bool:
        """Puts `triton` in the place of these backends, if it was `auto` that chose any of them."""
        rule = self.rules[kind]
        replaced = tuple("triton" if name in names else name for name in rule.names)
        if kind not in self.automatic or replaced == rule.names or self.unavailable(kind, "triton"):
            return False
        self.rules[kind] = (
            Rule(replaced, rule.limits) if len({*replaced}) > 1 else Rule(("triton",))
        )
        self.tuned = {key: each for key, each in self.tuned.items() if each.backend not in names}
        return True

    def describe(self) -> dict[str, object]:
        ranges = {
            kind: [
                {"backend": name, "up_to": limit}
                for name, limit in zip(rule.names, (*rule.limits, None), strict=True)
            ]
            for kind, rule in self.rules.items()
        }
        return {**ranges, "tuned": {key: choice._asdict() for key, choice in self.tuned.items()}}

    def _tuned(self, op: Op) -> KernelChoice | None:
        """Only an op can tell which configs exist for it, so a table's configs are checked here."""
        if not self.tuned or not isinstance(op, Attention | Linear):
            return None
        choice = self.tuned.get(tuning_key(op))
        if not choice or choice.config is None:
            return choice
        if choice.config in self.registry.get(kind_of(op), choice.backend).configs(op):
            return choice
        problem = f"{choice.backend} has no config {choice.config!r} for {tuning_key(op)}"
        log.warning(
            "Using the defaults, because the tuning table is damaged: %s. Run `llamita tune`",
            problem,
        )
        self.tuned = {}
        return None

    def _default(self, kind: str) -> Rule:
        if self.device.kind == "cuda" and not self.unavailable(kind, "gluon"):
            return (
                Rule(("gluon", "cublas"), (GLUON_ROWS,)) if kind == "linear" else Rule(("gluon",))
            )
        fast, *others = PREFERRED[self.device.kind][kind]
        if not (reason := self.unavailable(kind, fast)):
            return Rule((fast,))
        # It asks for native by name.
        if self.device.kind == "cpu" and self.device.isa != "auto":
            raise LlamitaError(
                f"the native {self.device.isa} kernels cannot run: {reason}. Use `isa`=auto"
            )
        plain = next((name for name in others if not self.unavailable(kind, name)), others[-1])
        log.warning(
            "Using the slower %s %s backend, because %s cannot run: %s", plain, kind, fast, reason
        )
        return Rule((plain,))

    def _checked(self, kind: str, text: str) -> Rule:
        rule = Rule.parse(kind, text)
        for name in rule.names:
            if reason := self.unavailable(kind, name):
                usable = [other for other in BACKENDS[kind] if not self.unavailable(kind, other)]
                raise LlamitaError(
                    f"`{kind}` asks for {name}, which cannot run here: {reason}. Use auto or one of {', '.join(usable)}"
                )
        return rule
