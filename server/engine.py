"""The engine, usable without HTTP: `Engine.load().generate("Once upon a time").text`."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.server.core.engine import EngineCore
from llamita.server.core.params import RequestError, SamplingParams
from llamita.server.core.sequence import Sequence
from llamita.server.settings import Settings, errors_naming_variables

__all__ = ["Engine", "RequestError", "SamplingParams", "Sequence"]


class Engine(EngineCore):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._running = threading.Lock()

    @classmethod
    @errors_naming_variables()
    def load(cls, settings: Settings | None = None) -> "Engine":
        # Loading needs packages that a bare GPU box lacks.
        from llamita.server.loading.engines import load_models
        from llamita.server.settings.model_list import list_models

        if len(list_models(settings := settings or Settings())) > 1:
            raise LlamitaError("an Engine runs one model, and `model` names several: use LLM")
        engine = load_models(settings, cls)[0].engine
        if not isinstance(engine, cls):
            raise LlamitaError(f"{engine.name} does not generate text: use LLM")
        return engine

    def generate(self, prompt: str | list[int], params: SamplingParams | None = None) -> Sequence:
        return self.run([self.create(prompt, params or SamplingParams())])[0]

    def run(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Runs them together to their ends. Raises the first error, if any failed."""
        sequences, given_up = list(sequences), threading.Event()

        def run_until_idle() -> None:
            with self._running:
                if given_up.is_set():
                    return
                self.scheduler.waiting += sequences
                while self.busy:
                    self.step()

        # On a thread of its own, so that Ctrl-C cannot land in the middle of a step.
        with ThreadPoolExecutor(1, "llamita-engine") as thread:
            try:
                thread.submit(run_until_idle).result()
            finally:
                for sequence in sequences:
                    sequence.cancelled = not sequence.finish_reason
                # The executor does not wait for a thread that Ctrl-C caught as it started.
                given_up.set()
                with self._running:
                    pass
        for sequence in sequences:
            if sequence.error:
                raise sequence.error
        return sequences
