"""From settings to a model that is ready to run."""

import logging
from dataclasses import replace

from llamita.kernels.device import Device, probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.dispatch.tuning import TuningTable
from llamita.kernels.errors import LlamitaError
from llamita.kernels.gpu.launch import capability
from llamita.model import self_check
from llamita.model.convert.cache import cache_root
from llamita.model.convert.folder import packed_format
from llamita.model.convert.origin import Origin
from llamita.model.kv import count_blocks
from llamita.model.runner import Capacity, Runner
from llamita.model.text.format import TextFormat
from llamita.model.warm_up import warm_up
from llamita.server.engine.draft_loading import load_draft
from llamita.server.engine.params import RequestError, SamplingParams
from llamita.server.settings import Settings, UnstatedSize, errors_naming_variables

log = logging.getLogger(__name__)

SPARE_MEGABYTES = 512  # for steps, requests and grammars


def load_model(settings: Settings) -> tuple[Runner, TextFormat]:
    """Without any draft model."""
    return load_models(replace(settings, draft_model=None))[:2]


@errors_naming_variables()
def load_models(settings: Settings) -> tuple[Runner, TextFormat, Runner | None]:
    """The model, its text format, and the draft model if there is one."""
    selection = select(settings, settings.weights_for(packed_format(settings.model)))  # fails before a download
    origin, capacity = open_origin(settings), serving_capacity(settings)
    if (format := chosen_format(settings, origin, selection.device.kind == "cuda")) != selection.format:
        selection = select(settings, format)
    try:
        SamplingParams(**origin.text.sampling_defaults)
    except RequestError as error:
        stated_in = origin.path / "generation_config.json" if origin.path.is_dir() else origin.path
        raise LlamitaError(f"{stated_in}: {error}") from error
    if origin.config.windowed:
        log.info("The context is capped at the model's sliding window, %d tokens", origin.config.max_context)
    capacity.context_for(origin.config)  # and these before a conversion
    if not isinstance(settings.kv_cache_mb, UnstatedSize):
        count_blocks(origin.config, selection.device, settings.kv_format, settings.kv_cache_mb)
    draft = load_draft(settings, origin, selection)
    table = TuningTable(settings.tuning_dir, selection, origin.config)
    if table.apply():
        log.info("Using %d tuned choices from %s", len(selection.tuned), table.path)
    model, text = origin.load(selection, settings.share_weights), origin.text
    if draft and draft.model.nbytes >= model.nbytes:
        log.warning("LLAMITA_DRAFT_MODEL is no smaller than the model, so it cannot pay. Are the two swapped?")
    if isinstance(settings.kv_cache_mb, UnstatedSize):
        weights_bytes, share = model.nbytes + (draft.model.nbytes if draft else 0), draft.kv_share if draft else 0
        capacity = replace(
            capacity, kv_megabytes=_fit_pool(settings.kv_cache_mb, selection.device, weights_bytes, share)
        )
    runner = Runner(model, selection, capacity)
    draft_runner = draft.runner_beside(runner) if draft else None
    chosen = ("true", "auto") if selection.device.kind == "cuda" else ("true",)
    if settings.self_check in chosen:  # not the draft model, whose wrong guess changes no answer
        log.info("Checking the backends against the reference")
        self_check.check(runner)
        log.info("They agree")
    for each in (runner, draft_runner) if settings.warm_up in chosen else ():
        if each:
            warm_up(each)
    return runner, text, draft_runner


def _fit_pool(megabytes: int, device: Device, weights_bytes: int, draft_share: float) -> int:
    """A CPU's pool fills over time, so one that is too large would get the server killed long after its start."""
    limit, held = device.memory_budget()
    free = (limit - held - (weights_bytes if device.kind == "cpu" else 0)) >> 20  # `held` leaves mapped weights out
    if (fitted := int(max(free - SPARE_MEGABYTES, free // 2, 0) / (1 + draft_share))) < megabytes:
        advice = "LLAMITA_KV_CACHE_MB sets its size"
        log.warning("The KV pool has %d MiB, to fit a memory limit of %d MiB; %s", fitted, limit >> 20, advice)
    return min(megabytes, fitted)


def open_origin(settings: Settings) -> Origin:
    return Origin(settings.model, cache_root(settings.cache_dir), settings.adapter)


def chosen_format(settings: Settings, origin: Origin, for_gpu: bool) -> str:
    return settings.weights_for(None if settings.states_weights else origin.own_format(for_gpu))


def select(settings: Settings, format: str) -> Selection:
    device = probe(settings.device, settings.threads, settings.isa)
    if settings.dependent_launch:
        if capability(device) < 90:
            raise LlamitaError(f"`dependent_launch` needs a GPU from sm_90, and this is {device.arch or 'a CPU'}")
        device = replace(device, dependent_launch=True)
    return Selection(device, format, settings.attention, settings.linear, settings.kv_format)


def serving_capacity(settings: Settings) -> Capacity:
    return Capacity(
        rows=max(Capacity.rows, 2 * settings.max_batch),
        logit_rows=max(Capacity.logit_rows, settings.max_batch),
        sequences=settings.max_batch,
        context=settings.max_context,
        kv_megabytes=settings.kv_cache_mb,
    )
