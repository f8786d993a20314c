"""The families of models. Each is a module that gives its layers, its tensors and the cache that it needs."""

from llamita.model.config import Config
from llamita.model.families import bert, gemma3, lfm2, modernbert, qwen3_5
from llamita.model.families.family import Family
from llamita.model.families.model_types import LLAMA_LIKE

MODEL_TYPES = LLAMA_LIKE | {
    "gemma3_text": gemma3.MODEL_TYPE,
    "lfm2": lfm2.MODEL_TYPE,
    "qwen3_5": qwen3_5.MODEL_TYPE,
    "qwen3_5_text": qwen3_5.MODEL_TYPE,
}
FAMILIES: dict[str, Family] = {
    **{each.architecture: Family() for each in LLAMA_LIKE.values()},
    **{each.MODEL_TYPE.architecture: each.FAMILY for each in (gemma3, lfm2, qwen3_5)},
    **dict.fromkeys(bert.NAMES, bert.FAMILY),
    modernbert.ARCHITECTURE: modernbert.FAMILY,
}


def family_of(config: Config) -> Family:
    return FAMILIES[config.architecture]
