"""From `draft_model` to a second runner, on the first one's device, threads and table of blocks."""

import logging
from dataclasses import replace
from typing import NamedTuple

from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.model.convert.cache import cache_root
from llamita.model.convert.origin import Origin
from llamita.model.kv import block_bytes
from llamita.model.packed import PackedModel
from llamita.model.runner import Runner
from llamita.server.settings import Settings

log = logging.getLogger(__name__)

DEFAULT_FORMAT = "int8"


class Draft(NamedTuple):
    model: PackedModel
    selection: Selection
    kv_share: float  # the size of its KV over the target's

    def runner_beside(self, target: Runner) -> Runner:
        megabytes = target.kv.blocks * block_bytes(self.model.config, self.selection.kv_format) / 2**20
        context = min(target.max_context, self.model.config.max_context)
        return Runner(self.model, self.selection, replace(target.capacity, context=context, kv_megabytes=megabytes))


def load_draft(settings: Settings, target: Origin, beside: Selection) -> Draft | None:
    if not settings.draft_model:
        if settings.draft_weights:
            log.warning("LLAMITA_DRAFT_WEIGHTS is ignored, since LLAMITA_DRAFT_MODEL is not set")
        return None
    if settings.speculate == "off":
        log.warning("LLAMITA_DRAFT_MODEL is ignored, since LLAMITA_SPECULATE is off")
        return None
    try:
        origin = Origin(settings.draft_model, cache_root(settings.cache_dir))
        _check_vocabulary(origin, target)
        format = settings.draft_weights or origin.own_format(beside.device.kind == "cuda") or DEFAULT_FORMAT
        selection = Selection(beside.device, format, settings.attention, settings.linear, settings.kv_format)
        selection.registry = beside.registry  # the two take turns, so one pool of threads serves both
        model = origin.load(selection, settings.share_weights)
    except LlamitaError as error:
        cause = str(error).replace("`weights`", "`draft_weights`").replace("`model`", "`draft_model`")
        raise LlamitaError(cause if "`draft_model`" in cause else f"cannot use `draft_model`: {cause}") from error
    log.info("Drafting with %s in %s", settings.draft_model, format)
    sizes = [block_bytes(each.config, selection.kv_format) for each in (origin, target)]
    return Draft(model, selection, sizes[0] / sizes[1])


def _check_vocabulary(draft: Origin, target: Origin) -> None:
    problem = f"{draft.name} has another vocabulary than {target.name}"
    if draft.config.vocab != target.config.vocab:
        raise LlamitaError(f"{problem}: {draft.config.vocab} tokens against {target.config.vocab}")
    for token in range(target.config.vocab):
        ours, theirs = draft.text.tokenizer.piece(token), target.text.tokenizer.piece(token)
        if ours != theirs and ours and theirs:  # a GGUF names the ids that a checkpoint leaves unused
            spellings = (repr(piece.decode(errors="replace")) for piece in (ours, theirs))
            raise LlamitaError(f"{problem}: token {token} is {' against '.join(spellings)}")
