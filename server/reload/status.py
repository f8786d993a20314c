"""What the reloads have done, as /stats shows it."""

from dataclasses import dataclass, field


@dataclass
class ReloadResult:
    error: str | None = None
    added: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    needs_restart: list[str] = field(default_factory=list)  # settings
    seconds: float = 0
    finished: float = 0


@dataclass(frozen=True)
class Reloads:
    completed: int = 0
    failed: int = 0
    loading: bool = False
    last: ReloadResult | None = None

    def after(self, result: ReloadResult) -> "Reloads":
        failed = result.error is not None
        return Reloads(self.completed + (not failed), self.failed + failed, False, result)
