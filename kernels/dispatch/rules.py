"""A rule that chooses a backend by length."""

import re
from bisect import bisect_left
from dataclasses import dataclass

from llamita.kernels.errors import LlamitaError
from llamita.kernels.registry import BACKENDS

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
        limits = tuple(
            int(part[1]) for part in parts if len(part) == 2 and re.fullmatch(r"\d{1,18}", part[1])
        )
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
            f"`{kind}` is {text!r}: {problem}. "
            f"Use auto, one of {', '.join(BACKENDS[kind])}, or a rule such as {first}:128,native"
        )

    def __str__(self) -> str:
        limited = [f"{name}:{limit}" for name, limit in zip(self.names, self.limits, strict=False)]
        return ",".join([*limited, self.names[-1]])

    def pick(self, length: int) -> str:
        return self.names[bisect_left(self.limits, length)]
