"""A model as the server holds it, and finding the one that a request names."""

import time
from collections.abc import Callable

from llamita.server.engine import Engine, RequestError
from llamita.server.engine.admission import served_context
from llamita.server.engine.worker import Worker
from llamita.server.http.stats import Stats
from llamita.server.requests.job_maker import JobMaker
from llamita.server.settings import Settings

ANY_NAME = "*"


class ServedModel:
    def __init__(self, engine: Engine, settings: Settings, preparing: Callable[[], int]) -> None:
        assert engine.text, "serving needs a tokenizer"
        self.engine = engine
        self.text = engine.text
        self.name = engine.name
        self.names = list(dict.fromkeys((engine.name, *settings.model_names)))
        self.context = served_context(engine.runner)
        self.maker = JobMaker(engine, engine.text, settings.reasoning)
        self.worker = Worker(engine, settings.max_queue, settings.stall_seconds)
        self.stats = Stats(self.worker, engine.name, preparing)
        self._created = int(time.time())

    def card(self, name: str) -> dict[str, object]:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "llamita"}
        return card | {"root": self.name, "max_model_len": self.context}

    def answers_to(self, name: str | None) -> bool:
        return not name or name in self.names or ANY_NAME in self.names


def find_model(models: list[ServedModel], name: str | None = None) -> ServedModel:
    for model in models:
        if model.answers_to(name):
            return model
    names = ", ".join(repr(each) for model in models for each in model.names)
    message = f"this server has {names}, not {name!r:.200}; LLAMITA_MODEL_NAMES adds names"
    raise RequestError(message, "model", "model_not_found")
