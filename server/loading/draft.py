"""A draft model, loaded beside the model that it guesses for."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.model.convert.loader import ModelLoader
from llamita.model.kv import LEAST_SLOTS, block_bytes
from llamita.model.packed import PackedModel
from llamita.model.runner import Runner
from llamita.server.loading.loaded import LoadedWeights, ResidentModels
from llamita.server.settings import Settings

log = logging.getLogger(__name__)

DEFAULT_DRAFT_WEIGHTS = "int8"


class Draft(NamedTuple):
    weights: LoadedWeights
    selection: Selection


def open_draft(settings: Settings, resident: ResidentModels) -> ModelLoader | None:
    if not settings.draft_model:
        if settings.draft_weights:
            log.warning("LLAMITA_DRAFT_WEIGHTS is ignored, since LLAMITA_DRAFT_MODEL is not set")
        return None
    if settings.speculate == "off":
        log.warning("LLAMITA_DRAFT_MODEL is ignored, since LLAMITA_SPECULATE is off")
        return None
    with _blaming_the_draft():
        return resident.open(settings.draft_model, settings)


def load_draft(
    settings: Settings,
    loader: ModelLoader,
    target: ModelLoader,
    beside: Selection,
    resident: ResidentModels,
) -> Draft:
    device = beside.device
    with _blaming_the_draft():
        if loader.config.pooling:
            raise LlamitaError(f"{loader.name} does not generate text")
        if not resident.has_pair(target, loader):
            _check_vocabulary(loader, target)
        format = (
            settings.draft_weights
            or loader.own_format(device.kind == "cuda")
            or DEFAULT_DRAFT_WEIGHTS
        )
        selection = Selection(
            device, format, settings.attention, settings.linear, settings.kv_format
        )
        # The two take turns, so one pool of threads serves both.
        selection.registry = beside.registry
        weights = resident.load(loader, selection, settings.share_weights)
    log.info("Drafting with %s in %s", settings.draft_model, format)
    return Draft(weights, selection)


@contextmanager
def _blaming_the_draft() -> Iterator[None]:
    try:
        yield
    except LlamitaError as error:
        cause = (
            str(error).replace("`weights`", "`draft_weights`").replace("`model`", "`draft_model`")
        )
        prefix = "" if "`draft_model`" in cause else "cannot use `draft_model`: "
        raise LlamitaError(prefix + cause) from error


def _check_vocabulary(draft: ModelLoader, target: ModelLoader) -> None:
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
            texts = (repr(piece.decode(errors="replace")) for piece in (ours, theirs))
            raise LlamitaError(f"{problem}: token {token} is {' against '.join(texts)}")


def runner_beside(target: Runner, model: PackedModel, selection: Selection) -> Runner:
    """Its KV pool has as many blocks as the target's, so one table of blocks serves both."""
    kv_format = selection.kv_format_for(model.kv_format)
    megabytes = target.kv.blocks * block_bytes(model.config, kv_format) / 2**20
    context = min(target.max_context, model.config.max_context)
    slots = target.kv.slots or LEAST_SLOTS * target.capacity.sequences
    capacity = replace(target.capacity, context=context, kv_megabytes=megabytes, slots=slots)
    return Runner(model, selection, capacity)
