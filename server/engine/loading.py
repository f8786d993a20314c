"""From settings to a model that is ready to run."""

from llamita.kernels.device import probe
from llamita.kernels.errors import LlamitaError
from llamita.kernels.selection import Selection
from llamita.model.checkpoint import Checkpoint
from llamita.model.folder import locate
from llamita.model.runner import Capacity, Runner
from llamita.model.text import TextFormat
from llamita.server.engine.params import RequestError, SamplingParams
from llamita.server.settings import Settings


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
    capacity = Capacity(
        rows=max(Capacity.rows, 2 * settings.max_batch),
        logit_rows=max(Capacity.logit_rows, settings.max_batch),
        sequences=settings.max_batch,
        context=settings.max_context,
        kv_megabytes=settings.kv_cache_mb,
    )
    return Runner(checkpoint, selection, capacity), text
