"""The loaded models under their names, each with the thread that runs it, and finding the one that a request means."""

import math
import sys
from collections.abc import Iterator

from xxhash import xxh3_64_hexdigest

from llamita.model.config import Task
from llamita.server.core.admission import served_context
from llamita.server.core.encoder_engine import EncoderEngine
from llamita.server.core.engine import EngineCore
from llamita.server.core.engine_thread import EngineThread
from llamita.server.core.params import RequestError
from llamita.server.core.turns import Turns
from llamita.server.loading.loaded import LoadedModel
from llamita.server.requests.job_maker import JobMaker
from llamita.server.requests.pooling_maker import PoolingMaker
from llamita.server.requests.request import Chat, Completion
from llamita.server.settings.model_list import ANY_NAME

DOES = {"generate": "generate text", "embed": "embed", "rerank": "rerank", "classify": "classify"}
NO_LIMITS = sys.maxsize, math.inf
ASKED_BY = {
    "generate": "POST /v1/chat/completions or LLM.chat",
    "embed": "POST /v1/embeddings or LLM.embed",
    "rerank": "POST /v1/rerank or LLM.rerank",
    "classify": "POST /v1/classify or LLM.classify",
}
# Beside a model's files and formats. Like `truncate`, a generator's `max_context` only limits an answer.
DECIDE_ANSWERS = (
    *("attention", "linear", "reasoning"),
    *("default_prompt", "default_prompt_name", "truncation_side"),
)


class _ServedModel:
    def __init__(self, loaded: LoadedModel) -> None:
        engine, spec = loaded.engine, loaded.spec
        assert engine.text, "serving needs a tokenizer"
        self.loaded = loaded
        self.name = engine.name
        self.text = engine.text
        self.task = engine.runner.config.task
        self.context = served_context(engine.runner)
        self.settings = settings = spec.settings
        self.adapters = list(spec.adapters)
        self.merged = spec.merged
        self.names = list(dict.fromkeys((self.name, *settings.model_names, *self.adapters)))
        self.fingerprints = _fingerprints(loaded, self.names)

    def name_for(self, asked: str | None) -> str:
        """What a reply calls it."""
        return asked if asked in self.adapters and asked else self.name


class GenerativeModel(_ServedModel):
    def __init__(self, loaded: LoadedModel, limits: tuple[int, float], turns: Turns) -> None:
        super().__init__(loaded)
        assert isinstance(loaded.engine, EngineCore)
        self.engine = engine = loaded.engine
        self.maker = JobMaker(engine, self.text, self.settings.reasoning)
        self.worker = EngineThread(engine, *limits, turns)

    def adapter_for(self, asked: str | None) -> str | None:
        """The one to apply at run time."""
        return asked if asked in self.adapters and not self.merged else None


class PoolingModel(_ServedModel):
    def __init__(self, loaded: LoadedModel, limits: tuple[int, float], turns: Turns) -> None:
        super().__init__(loaded)
        assert isinstance(loaded.engine, EncoderEngine)
        self.engine = engine = loaded.engine
        self.maker = PoolingMaker(engine, self.settings)
        self.worker = EngineThread(engine, *limits, turns)


Model = GenerativeModel | PoolingModel


def _fingerprints(loaded: LoadedModel, names: list[str]) -> dict[str, str]:
    """Of what decides the answers under each name. Another model or adapter beside it changes none."""
    spec, files, runner = loaded.spec, loaded.key.files, loaded.engine.runner
    settings = [getattr(spec.settings, name) for name in DECIDE_ANSWERS]
    cut_at = runner.max_context if runner.config.pooling else None
    base = files[0], runner.selection.format, runner.selection.kv_format, settings, cut_at
    unmerged = [] if spec.merged else list(spec.adapters)
    adapters = dict(zip(reversed(unmerged), reversed(files), strict=False))  # theirs come last
    return {
        name: "fp_" + xxh3_64_hexdigest(ascii((base, adapters.get(name))).encode())
        for name in names
    }


class Models:
    def __init__(self, loaded: list[LoadedModel], bounded: bool = True) -> None:
        """Unless `bounded`, a queue may be of any length, and a step take any time."""
        self.turns, self._bounded = Turns(), bounded
        self._models: list[Model] = []
        self._models = self._start(loaded)

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models)

    def find(self, name: str | None, task: Task = "generate") -> Model:
        """Of the models that answer to the name, the first that can do the task, or else the first."""
        named = [each for each in self if not name or name in each.names]
        if not named and (open_to_any := [each for each in self if ANY_NAME in each.names]):
            named = [*open_to_any, *self]
        if not named:
            names = ", ".join(repr(each) for model in self for each in model.names)
            message = f"this server has {names}, not {name!r:.200}; LLAMITA_MODEL_NAMES adds names"
            raise RequestError(message, "model", "model_not_found")
        return next((each for each in named if each.task == task), named[0])

    def generator(self, name: str | None) -> GenerativeModel:
        if not isinstance(model := self.find(name), GenerativeModel):
            raise self._unable(name, "generate")
        return model

    def generator_for(self, name: str | None, request: Chat | Completion) -> GenerativeModel:
        if not name and isinstance(request, Completion) and request.fills_in:
            able = (
                each.name
                for each in self
                if isinstance(each, GenerativeModel) and each.maker.infill
            )
            name = next(able, None)
        return self.generator(name)

    def encoder(self, name: str | None, task: Task) -> PoolingModel:
        """A reranker is also a classifier, with one label."""
        model = self.find(name, task)
        if task == "classify" and model.task != task:
            model = self.find(name, "rerank")
        able = (task, "rerank") if task == "classify" else (task,)
        if not isinstance(model, PoolingModel) or model.task not in able:
            raise self._unable(name, task)
        return model

    def problem(self) -> str | None:
        """They share a device, so if one cannot serve, none is trusted to."""
        # One that a reload replaced and stopped meanwhile is no problem.
        found = (problem for each in self if (problem := each.worker.problem()) and each in self)
        return next(found, None)

    def stop(self) -> None:
        for each in self:
            each.worker.stop()

    def _start(self, loaded: list[LoadedModel]) -> list[Model]:
        """An engine that already runs keeps its model."""
        running, models = {each.engine: each for each in self}, []
        try:
            for each in loaded:
                models.append(running.get(each.engine) or self._new(each))
        except BaseException:
            for model in set(models) - set(self):
                model.worker.stop()
            raise
        return models

    def _new(self, loaded: LoadedModel) -> Model:
        settings = loaded.spec.settings
        limits = (settings.max_queue, settings.stall_seconds) if self._bounded else NO_LIMITS
        kind = GenerativeModel if isinstance(loaded.engine, EngineCore) else PoolingModel
        return kind(loaded, limits, self.turns)

    def _unable(self, name: str | None, task: Task) -> RequestError:
        able = ", ".join(repr(each.name) for each in self if each.task == task)
        problem = f"no model here can {DOES[task]}"
        if name:
            advice = f": use {able}" if able else ", and no other model here can"
            problem = f"{name!r:.200} cannot {DOES[task]}{advice}"
        model = self.find(name, task)
        message = f"{problem}. For {model.name!r}, use {ASKED_BY[model.task]}"
        return RequestError(message, "model", "unsupported_task")
