"""From settings to a model that is ready to run."""

import logging

from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.dispatch.tuning import TuningTable
from llamita.kernels.errors import LlamitaError
from llamita.model.runner import Capacity, Runner
from llamita.model.sources.checkpoint import Checkpoint
from llamita.model.sources.hub import locate
from llamita.model.text.format import TextFormat
from llamita.server.engine.params import RequestError, SamplingParams
from llamita.server.settings import Settings

log = logging.getLogger(__name__)


def load_model(settings: Settings) -> tuple[Runner, TextFormat]:
    device = probe(settings.device, settings.threads, settings.isa)
    selection = Selection(device, settings.weights, settings.attention, settings.linear)  # fails before a download
    folder = locate(settings.model)
    checkpoint = Checkpoint(folder)
    text = TextFormat.load(folder)
    try:
        SamplingParams(**text.sampling_defaults)
    except RequestError as error:
        raise LlamitaError(f"{folder / 'generation_config.json'}: {error}") from error
    table = TuningTable(settings.tuning_dir, selection, checkpoint.config)
    if table.apply():
        log.info("Using %d tuned choices from %s", len(selection.tuned), table.path)
    return Runner(checkpoint, selection, serving_capacity(settings)), text


def serving_capacity(settings: Settings) -> Capacity:
    return Capacity(
        rows=max(Capacity.rows, 2 * settings.max_batch),
        logit_rows=max(Capacity.logit_rows, settings.max_batch),
        sequences=settings.max_batch,
        context=settings.max_context,
        kv_megabytes=settings.kv_cache_mb,
    )
