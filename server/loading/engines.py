"""From settings to engines that are ready to run. They share one device, its threads and its memory."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch

from llamita.kernels.device import Device, probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.paged import blocks_for
from llamita.kernels.layouts.rotated import TILE
from llamita.model import self_check
from llamita.model.capacity import Capacity
from llamita.model.config import Config
from llamita.model.convert.adapters import load_adapters
from llamita.model.convert.cache import cache_root
from llamita.model.convert.folder import packed_format
from llamita.model.convert.loader import ModelLoader
from llamita.model.convert.quantize import one_torch_thread
from llamita.model.convert.sizes import check_memory
from llamita.model.encoder_runner import EncoderRunner
from llamita.model.kv import block_bytes, pool_size
from llamita.model.runner import Runner
from llamita.model.sources.hub import fingerprint
from llamita.model.sources.model_files import locate_adapter
from llamita.model.utils.json_files import naming
from llamita.model.warm_up import (
    Turn,
    estimate_rows_beside_decodes,
    measure_rows_beside_decodes,
    warm_up,
    warm_up_encoder,
)
from llamita.server.core.encoder_engine import EncoderEngine
from llamita.server.core.engine import EngineCore
from llamita.server.core.params import RequestError, SamplingParams
from llamita.server.loading.draft import load_draft, open_draft, runner_beside
from llamita.server.loading.kv_budget import KvBudget
from llamita.server.loading.loaded import LoadedModel, ReloadKey, ResidentModels
from llamita.server.loading.tuning import TuningTable
from llamita.server.settings import (
    DEFAULT_KV_MEGABYTES,
    DEFAULT_WEIGHTS,
    FIELDS,
    Settings,
    errors_naming_variables,
)
from llamita.server.settings.config_file import ENCODER_SETTINGS
from llamita.server.settings.model_list import ModelSpec, check_distinct, list_models

log = logging.getLogger(__name__)

GPU_CAPACITY = Capacity(rows=4096, logit_rows=256, sequences=256, rows_beside_decodes=512)


@errors_naming_variables()
def load_models(settings: Settings, kind: type[EngineCore] = EngineCore) -> list[LoadedModel]:
    return load_specs(list_models(settings), ResidentModels(), kind)


def load_specs(
    specs: list[ModelSpec], resident: ResidentModels, kind: type[EngineCore] = EngineCore
) -> list[LoadedModel]:
    """A running model that has not changed comes back as it is. None of them is altered."""
    # In a forked child, OpenMP hangs on any thread that the parent used it from.
    with one_torch_thread():
        loaded = _load(specs, resident, kind)
    device = loaded[0].engine.runner.device
    torch.set_num_threads(device.threads)
    for each in loaded:
        if resident.with_key(each.key):
            continue
        if device.kind == "cuda":
            _prepare(each, ("true", "auto"), resident.turn)
        else:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(_prepare, each, ("true",), resident.turn).result()
    return loaded


def _load(
    specs: list[ModelSpec], resident: ResidentModels, kind: type[EngineCore]
) -> list[LoadedModel]:
    """Whatever can be checked is checked before any download, or else before any conversion."""
    models = [_EngineBuilder(each, len(specs) > 1, resident) for each in specs]
    for model in models:
        with model.naming_errors():
            model.open()
    check_distinct([name for model in models for name in model.names()])
    threads = _threads(models, resident)
    for model in models:
        with model.naming_errors():
            model.choose(threads)
        # They take turns, so one pool of threads serves all.
        model.selection.registry = models[0].selection.registry

    kept = {model: each for model in models if (each := resident.with_key(model.key))}
    changed = [model for model in models if model not in kept]
    for model in changed:
        with model.naming_errors():
            model.open_adapters()
    common = next(
        (each.settings.kv_cache_mb for each in specs if "kv_cache_mb" not in each.own), None
    )
    budget = KvBudget(common, models[0].selection.device, resident, kept.values())
    for model in changed:
        with model.naming_errors():
            model.load_weights(budget)
    if changed:
        budget.measure_room()
    for model in changed:
        with model.naming_errors():
            kept[model] = LoadedModel(
                model.engine(budget, kind), model.spec, model.key, model.weights
            )
    return [kept[model] for model in models]


def _threads(models: "list[_EngineBuilder]", resident: ResidentModels) -> int:
    wanted = max(device_for(model.settings, model.loader.config).threads for model in models)
    threads = resident.models[0].engine.runner.device.threads if resident.models else wanted
    if threads < wanted:
        log.info("The pool keeps its %d threads, where a restart would take %d", threads, wanted)
    return threads


class _EngineBuilder:
    """One model, through the stages that all go through together."""

    def __init__(self, spec: ModelSpec, among_several: bool, resident: ResidentModels) -> None:
        self.spec = spec
        self.settings = spec.settings
        self._among_several = among_several
        self._resident = resident
        with self.naming_errors():
            self.selection = select(self.settings, early_format(self.settings))

    def naming_errors(self) -> AbstractContextManager[None]:
        name = self.spec.name or self.settings.model
        return naming(name) if self._among_several else nullcontext()

    def open(self) -> None:
        settings, spec = self.settings, self.spec
        first = next(iter(spec.adapters.values()), None)
        adapter = first if spec.merged or not settings.model else None
        self.loader = self._resident.open(settings.model, settings, adapter, spec.merged)
        self.name = spec.name or self.loader.name
        for name in () if self.loader.config.pooling else ENCODER_SETTINGS:
            is_meant = name in spec.own or not self._among_several
            if is_meant and getattr(settings, name) != FIELDS[name].default:
                raise LlamitaError(f"{self.name} generates text, and `{name}` is for encoders")
        self._unmerged = {} if spec.merged else spec.adapters
        if self._among_several and settings.max_context and "max_context" not in spec.own:
            context = min(settings.max_context, self.loader.config.max_context)
            self.settings = replace(settings, max_context=context)

    def names(self) -> list[str]:
        own = [self.name, *self.settings.model_names]
        merged = list(self.spec.adapters) if self.spec.merged else []
        return [*dict.fromkeys(own + merged), *self._unmerged]

    def choose(self, threads: int) -> None:
        """Sets its `key`."""
        settings, loader, early = self.settings, self.loader, self.selection
        format = chosen_format(settings, loader, early.layouts != {"rotated"})
        if (format, threads) != (early.format, early.device.threads):
            self.selection = select(replace(settings, threads=threads), format)
        if self._resident.models:
            # On a GPU the graphs then share one stream, each of which keeps a workspace for good.
            serving = self._resident.models[0].engine.runner.selection
            self.selection.device, self.selection.registry = serving.device, serving.registry
        _check_against_model(settings, loader, self.selection)
        self._table = TuningTable(settings.cache_dir, self.selection, loader.config)
        self._is_tuned = self._table.apply()
        self._draft_loader = open_draft(settings, self._resident)
        files = [each.identity for each in (loader, self._draft_loader) if each]
        files += [fingerprint(locate_adapter(each)) for each in self._unmerged.values()]
        self.key = ReloadKey(
            self.name, settings, tuple(files), self._own_megabytes, self.selection.tuned
        )

    def open_adapters(self) -> None:
        self._loras = {
            name: self.loader.open_adapter(name, each) for name, each in self._unmerged.items()
        }

    def load_weights(self, budget: KvBudget) -> None:
        settings = self.settings
        loader = self.loader
        selection = self.selection
        resident = self._resident
        self._draft = draft = self._draft_loader and load_draft(
            settings, self._draft_loader, loader, selection, resident
        )
        if self._is_tuned:
            log.info("Using %d tuned choices from %s", len(selection.tuned), self._table.path)
        if not resident.held(loader, selection, settings.share_weights):
            copies = len(selection.layouts)
            check_memory(loader.config, selection.format, copies, selection.device, budget.mapped)
        self.weights = [resident.load(loader, selection, settings.share_weights)]
        model = self.weights[0].model
        self._adapters = None
        if self._loras:
            rows = serving_capacity(settings, selection.device).rows
            self._adapters = load_adapters(self._loras, model, selection.device, rows)
        budget.add(model, selection, self._own_megabytes)
        if draft:
            self.weights.append(draft.weights)
            budget.add_weights(draft.weights.model, draft.selection)
            if draft.weights.model.nbytes >= model.nbytes:
                advice = "so it cannot pay. Are the two swapped?"
                log.warning("LLAMITA_DRAFT_MODEL is no smaller than the model, %s", advice)

    def engine(self, budget: KvBudget, kind: type[EngineCore]) -> EngineCore | EncoderEngine:
        settings, selection, draft = self.settings, self.selection, self._draft
        model = self.weights[0].model
        capacity = serving_capacity(settings, selection.device)
        if model.config.causal and self._own_megabytes is None:
            sizes = [
                block_bytes(each.model.config, selection.kv_format_for(each.model.kv_format))
                for each in self.weights
            ]
            usable = capacity.sequences * blocks_for(capacity.context_for(model.config))
            capacity = replace(capacity, kv_megabytes=budget.share(usable, *sizes))
        if settings.kv_format == "auto" and model.kv_format == "int8" and not selection.all_native:
            cause = "LLAMITA_KV_FORMAT=auto takes int8 only on the native backends"
            message = "The KV cache of %s is in %s, which holds fewer tokens, since %s"
            log.info(message, self.name, selection.kv_format, cause)
        text = self.loader.text
        if model.config.pooling:
            return EncoderEngine(EncoderRunner(model, selection, capacity), text, self.name)
        runner = Runner(model, selection, capacity, self._adapters)
        if 0 < runner.kv.slots <= capacity.sequences:
            message = "%s has %d slots for states, so %d sequences run at once; LLAMITA_KV_CACHE_MB sets that"
            log.info(message, self.name, runner.kv.slots, runner.kv.slots - 1)
        draft_runner = (
            runner_beside(runner, draft.weights.model, draft.selection) if draft else None
        )
        torch.set_num_threads(1)  # again, since a runner sets the count
        speculate = settings.speculate == "auto"
        return kind(runner, text, settings.prefix_cache, speculate, draft_runner, self.name)

    @property
    def _own_megabytes(self) -> float | None:
        return self.settings.kv_cache_mb if "kv_cache_mb" in self.spec.own else None


def _prepare(loaded: LoadedModel, chosen: tuple[str, ...], turn: Turn) -> None:
    engine, settings = loaded.engine, loaded.spec.settings
    if settings.self_check in chosen:  # not the draft model, whose wrong guess changes no answer
        log.info("Checking the backends against the reference")
        draft = engine.draft_runner if isinstance(engine, EngineCore) else None
        self_check.check_or_fall_back(engine.runner, draft, turn)
        log.info("They agree")
    if isinstance(engine, EngineCore) and engine.runner.device.kind == "cpu":
        engine.scheduler.rows_beside_decodes = estimate_rows_beside_decodes(engine.runner)
    if settings.warm_up in chosen and isinstance(engine, EngineCore):
        for runner in filter(None, (engine.runner, engine.draft_runner)):
            warm_up(runner, turn)
        if engine.runner.device.kind == "cuda":
            with turn():
                engine.scheduler.rows_beside_decodes = measure_rows_beside_decodes(engine.runner)
    elif settings.warm_up in chosen and isinstance(engine, EncoderEngine):
        warm_up_encoder(engine.runner, turn)


def loader_for(settings: Settings) -> ModelLoader:
    """For a command. The settings are those of `only_model`."""
    return ModelLoader(settings.model, cache_root(settings.cache_dir), settings.adapter)


def early_format(settings: Settings) -> str:
    """As far as it is known without a download."""
    return settings.weights or (settings.model and packed_format(settings.model)) or DEFAULT_WEIGHTS


def chosen_format(settings: Settings, loader: ModelLoader, plain_only: bool) -> str:
    return settings.weights or loader.own_format(plain_only) or DEFAULT_WEIGHTS


def device_for(settings: Settings, config: Config | None) -> Device:
    """In decode, a layer's smallest product has a task for each tile. Further threads would only add to the waiting."""
    device = probe(settings.device, settings.threads, settings.isa)
    if settings.threads or not config:
        return device
    return replace(device, threads=min(device.threads, max(2, config.hidden // TILE)))


def select(settings: Settings, format: str, config: Config | None = None) -> Selection:
    device = device_for(settings, config)
    return Selection(device, format, settings.attention, settings.linear, settings.kv_format)


def serving_capacity(settings: Settings, device: Device) -> Capacity:
    usual = GPU_CAPACITY if device.kind == "cuda" else Capacity()
    sequences = settings.max_batch or usual.sequences
    return replace(
        usual,
        rows=max(usual.rows, 2 * sequences),
        logit_rows=max(usual.logit_rows, sequences),
        sequences=sequences,
        context=settings.max_context,
        kv_megabytes=settings.kv_cache_mb or DEFAULT_KV_MEGABYTES,
    )


def _check_against_model(settings: Settings, loader: ModelLoader, selection: Selection) -> None:
    try:
        SamplingParams(**loader.text.sampling_defaults)
    except RequestError as error:
        stated_in = loader.path / "generation_config.json" if loader.path.is_dir() else loader.path
        raise LlamitaError(f"{stated_in}: {error}") from error
    config = loader.config
    if config.pooling and settings.draft_model:
        advice = "name a model that generates text first"
        raise LlamitaError(
            f"{loader.name} does not generate text, so `draft_model` has no use: {advice}"
        )
    serving_capacity(settings, selection.device).context_for(config)
    if settings.kv_cache_mb is not None and config.causal:
        smallest = selection.kv_format_for("int8")
        pool_size(config, selection.device, smallest, settings.kv_cache_mb)
