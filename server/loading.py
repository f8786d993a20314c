"""From settings to an engine that is ready to run."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from llamita.kernels.device import Device, probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.gpu.launch import capability
from llamita.kernels.memory.rotated import TILE
from llamita.model import self_check
from llamita.model.capacity import Capacity
from llamita.model.config import Config
from llamita.model.convert.cache import cache_root
from llamita.model.convert.folder import packed_format
from llamita.model.convert.origin import Origin
from llamita.model.convert.quantize import one_torch_thread
from llamita.model.kv import block_bytes, count_blocks
from llamita.model.packed import PackedModel
from llamita.model.runner import Runner
from llamita.model.warm_up import warm_up
from llamita.server.engine import Engine, RequestError, SamplingParams
from llamita.server.settings import (
    DEFAULT_KV_MEGABYTES,
    DEFAULT_WEIGHTS,
    Settings,
    errors_naming_variables,
)
from llamita.server.tuning import TuningTable

log = logging.getLogger(__name__)

DEFAULT_DRAFT_WEIGHTS = "int8"
SPARE_MEGABYTES = 512  # for steps, requests and grammars

Loaded = tuple[PackedModel, Selection]


@errors_naming_variables()
def load_engine(settings: Settings | None) -> Engine:
    settings = settings or Settings()
    # In a forked child, OpenMP hangs on any thread that the parent used it from.
    with one_torch_thread():
        engine = _load(settings)
    device = engine.runner.device
    torch.set_num_threads(device.threads)
    if device.kind == "cuda":
        _prepare(engine, settings, ("true", "auto"))
    else:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_prepare, engine, settings, ("true",)).result()
    return engine


def _load(settings: Settings) -> Engine:
    """Whatever can be checked is checked before the download, or else before the conversion."""
    selection = select(settings, early_format(settings))
    origin = open_origin(settings)
    device = device_for(settings, origin.config)
    format = chosen_format(settings, origin, device.kind == "cuda")
    if (format, device.threads) != (selection.format, selection.device.threads):
        selection = select(settings, format, origin.config)
    _check_against_model(settings, origin, selection)
    draft = _load_draft(settings, origin, selection)

    table = TuningTable(settings.cache_dir, selection, origin.config)
    if table.apply():
        log.info("Using %d tuned choices from %s", len(selection.tuned), table.path)
    model = origin.load(selection, settings.share_weights)
    if draft and draft[0].nbytes >= model.nbytes:
        advice = "so it cannot pay. Are the two swapped?"
        log.warning("LLAMITA_DRAFT_MODEL is no smaller than the model, %s", advice)
    capacity = serving_capacity(settings)
    if settings.kv_cache_mb is None:
        capacity = replace(capacity, kv_megabytes=_fit_pool(selection, model, draft and draft[0]))
    runner = Runner(model, selection, capacity)
    torch.set_num_threads(1)  # again, since a runner sets the count
    draft_runner = _runner_beside(runner, *draft) if draft else None
    speculate = settings.speculate == "auto"
    return Engine(runner, origin.text, settings.prefix_cache, speculate, draft_runner, origin.name)


def _prepare(engine: Engine, settings: Settings, chosen: tuple[str, ...]) -> None:
    if settings.self_check in chosen:  # not the draft model, whose wrong guess changes no answer
        log.info("Checking the backends against the reference")
        self_check.check(engine.runner)
        log.info("They agree")
    if settings.warm_up in chosen:
        for runner in filter(None, (engine.runner, engine.draft_runner)):
            warm_up(runner)


def open_origin(settings: Settings) -> Origin:
    return Origin(settings.model, cache_root(settings.cache_dir), settings.adapter)


def early_format(settings: Settings) -> str:
    """As far as it is known without a download."""
    return settings.weights or (settings.model and packed_format(settings.model)) or DEFAULT_WEIGHTS


def chosen_format(settings: Settings, origin: Origin, for_gpu: bool) -> str:
    return settings.weights or origin.own_format(for_gpu) or DEFAULT_WEIGHTS


def device_for(settings: Settings, config: Config | None) -> Device:
    """In decode, a layer's smallest product has a task for each tile. Further threads would only add to the waiting."""
    device = probe(settings.device, settings.threads, settings.isa)
    if settings.threads or not config:
        return device
    return replace(device, threads=min(device.threads, max(2, config.hidden // TILE)))


def select(settings: Settings, format: str, config: Config | None = None) -> Selection:
    device = device_for(settings, config)
    if settings.dependent_launch:
        if capability(device) < 90:
            found = device.arch or "a CPU"
            raise LlamitaError(f"`dependent_launch` needs a GPU from sm_90, and this is {found}")
        device = replace(device, dependent_launch=True)
    return Selection(device, format, settings.attention, settings.linear, settings.kv_format)


def serving_capacity(settings: Settings) -> Capacity:
    return Capacity(
        rows=max(Capacity.rows, 2 * settings.max_batch),
        logit_rows=max(Capacity.logit_rows, settings.max_batch),
        sequences=settings.max_batch,
        context=settings.max_context,
        kv_megabytes=settings.kv_cache_mb or DEFAULT_KV_MEGABYTES,
    )


def _check_against_model(settings: Settings, origin: Origin, selection: Selection) -> None:
    try:
        SamplingParams(**origin.text.sampling_defaults)
    except RequestError as error:
        stated_in = origin.path / "generation_config.json" if origin.path.is_dir() else origin.path
        raise LlamitaError(f"{stated_in}: {error}") from error
    config = origin.config
    if config.windowed:
        log.info(
            "The context is capped at the model's sliding window, %d tokens", config.max_context
        )
    serving_capacity(settings).context_for(config)
    if settings.kv_cache_mb is not None:
        smallest = selection.kv_format_for("int8")
        count_blocks(config, selection.device, smallest, settings.kv_cache_mb)


def _fit_pool(selection: Selection, model: PackedModel, draft: PackedModel | None) -> int:
    """A CPU's pool fills over time, so one that is too large would get the server killed long after its start."""
    models = [model, draft] if draft else [model]
    limit, held = selection.device.memory_budget()
    if selection.device.kind == "cpu":  # `held` leaves mapped weights out
        held += sum(each.nbytes for each in models)
    free = (limit - held) >> 20
    sizes = [block_bytes(each.config, selection.kv_format_for(each.kv_format)) for each in models]
    fitted = max(free - SPARE_MEGABYTES, free // 2, 0) * sizes[0] // sum(sizes)
    if fitted < DEFAULT_KV_MEGABYTES:
        advice = "LLAMITA_KV_CACHE_MB sets its size"
        log.warning(
            "The KV pool has %d MiB, to fit a memory limit of %d MiB; %s",
            fitted,
            limit >> 20,
            advice,
        )
    return min(DEFAULT_KV_MEGABYTES, fitted)


def _load_draft(settings: Settings, target: Origin, beside: Selection) -> Loaded | None:
    if not settings.draft_model:
        if settings.draft_weights:
            log.warning("LLAMITA_DRAFT_WEIGHTS is ignored, since LLAMITA_DRAFT_MODEL is not set")
        return None
    if settings.speculate == "off":
        log.warning("LLAMITA_DRAFT_MODEL is ignored, since LLAMITA_SPECULATE is off")
        return None
    device = beside.device
    try:
        origin = Origin(settings.draft_model, cache_root(settings.cache_dir))
        _check_vocabulary(origin, target)
        format = (
            settings.draft_weights
            or origin.own_format(device.kind == "cuda")
            or DEFAULT_DRAFT_WEIGHTS
        )
        selection = Selection(
            device, format, settings.attention, settings.linear, settings.kv_format
        )
        # The two take turns, so one pool of threads serves both.
        selection.registry = beside.registry
        model = origin.load(selection, settings.share_weights)
    except LlamitaError as error:
        cause = (
            str(error).replace("`weights`", "`draft_weights`").replace("`model`", "`draft_model`")
        )
        prefix = "" if "`draft_model`" in cause else "cannot use `draft_model`: "
        raise LlamitaError(prefix + cause) from error
    log.info("Drafting with %s in %s", settings.draft_model, format)
    return model, selection


def _check_vocabulary(draft: Origin, target: Origin) -> None:
    """Sizes of one family may pad their tables differently, so only the tokens in use count."""
    problem = f"{draft.name} has another vocabulary than {target.name}"
    sizes = draft.config.vocab, target.config.vocab
    for token in range(max(sizes)):
        ours, theirs = draft.text.tokenizer.piece(token), target.text.tokenizer.piece(token)
        in_larger = ours if sizes[0] > sizes[1] else theirs
        if token >= min(sizes) and in_larger not in (b"", b"[PAD%d]" % token):
            raise LlamitaError(f"{problem}: {sizes[0]} tokens against {sizes[1]}")
        # A GGUF names the ids that a checkpoint leaves unused.
        if ours != theirs and ours and theirs:
            spellings = (repr(piece.decode(errors="replace")) for piece in (ours, theirs))
            raise LlamitaError(f"{problem}: token {token} is {' against '.join(spellings)}")


def _runner_beside(target: Runner, model: PackedModel, selection: Selection) -> Runner:
    """Its KV pool has as many blocks as the target's, so one table of blocks serves both."""
    kv_format = selection.kv_format_for(model.kv_format)
    megabytes = target.kv.blocks * block_bytes(model.config, kv_format) / 2**20
    context = min(target.max_context, model.config.max_context)
    return Runner(
        model, selection, replace(target.capacity, context=context, kv_megabytes=megabytes)
    )
