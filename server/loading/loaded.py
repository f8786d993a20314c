"""A model that is ready to run, and what a later load can take over from those that are serving."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from llamita.kernels.dispatch.selection import KernelChoice, Selection
from llamita.model.convert.cache import cache_root
from llamita.model.convert.loader import ModelLoader, RunInChild
from llamita.model.packed import PackedModel
from llamita.model.warm_up import Turn
from llamita.server.core.encoder_engine import EncoderEngine
from llamita.server.core.engine import EngineCore
from llamita.server.settings import Settings
from llamita.server.settings.model_list import ModelSpec


class ReloadKey(NamedTuple):
    """All that decides a model. If it is the same after a reload, the engine stays."""

    name: str
    settings: Settings
    files: tuple[str, ...]  # fingerprints: the model's, its draft model's and its adapters'
    own_megabytes: float | None  # of KV, if it has no share of the common budget
    tuned: dict[str, KernelChoice]


class LoadedWeights(NamedTuple):
    """A model's or its draft model's, and what they were made from."""

    model: PackedModel
    key: tuple[object, ...]
    identity: str
    metadata: dict[str, Any]


class LoadedModel(NamedTuple):
    engine: EngineCore | EncoderEngine
    spec: ModelSpec
    key: ReloadKey
    weights: list[LoadedWeights]  # its own come first


@dataclass(frozen=True)
class ResidentModels:
    """The models that go on serving during a load. At start-up there are none."""

    models: Sequence[LoadedModel] = ()
    draining: Sequence[LoadedModel] = ()  # those that only finish their requests
    turn: Turn = nullcontext
    in_child: RunInChild | None = None

    @property
    def mapped_bytes(self) -> int:
        """Of their weights, if those are in the host's memory."""
        on_cpu = any(each.engine.runner.device.kind == "cpu" for each in self.models)
        return on_cpu * sum(
            {id(each.model): each.model.nbytes for each in self._weights()}.values()
        )

    def with_key(self, key: ReloadKey) -> LoadedModel | None:
        return next((each for each in self.models if each.key == key), None)

    def open(
        self, model: str | None, settings: Settings, adapter: str | None = None, merge: bool = True
    ) -> ModelLoader:
        known = {each.identity: each.metadata for each in self._weights()}
        loader = ModelLoader(
            model, cache_root(settings.cache_dir), adapter, merge, known, self.in_child
        )
        for each in self.models:
            if each.weights[0].identity == loader.identity and each.engine.text:
                loader.text = each.engine.text
        return loader

    def has_pair(self, target: ModelLoader, draft: ModelLoader) -> bool:
        pair = [target.identity, draft.identity]
        return any([each.identity for each in loaded.weights] == pair for loaded in self.models)

    def holds(self, model: PackedModel) -> bool:
        return any(each.model is model for each in self._weights())

    def held(self, loader: ModelLoader, selection: Selection, share: bool) -> LoadedWeights | None:
        key = _key(loader, selection, share)
        return next((each for each in self._weights() if each.key == key), None)

    def load(self, loader: ModelLoader, selection: Selection, share: bool) -> LoadedWeights:
        if held := self.held(loader, selection, share):
            return held
        model = loader.load(selection, share)
        return LoadedWeights(
            model, _key(loader, selection, share), loader.identity, loader.metadata
        )

    def _weights(self) -> list[LoadedWeights]:
        return [each for loaded in (*self.models, *self.draining) for each in loaded.weights]


def _key(loader: ModelLoader, selection: Selection, share: bool) -> tuple[object, ...]:
    """Backends that could read another layout still get their own, so that they answer as after a restart."""
    return loader.identity, selection.format, selection.layouts, share
