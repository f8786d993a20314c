"""The families of models. Each is a module that gives its layers, its tensors and the cache that it needs."""

from llamita.model.config import Config
from llamita.model.families import bert, gemma3, lfm2, llama, modernbert, qwen3_5
from llamita.model.families.base import Decoder, Family
from llamita.model.families.model_types import LLAMA_LIKE

MODEL_TYPES = LLAMA_LIKE | {
    "gemma3_text": gemma3.MODEL_TYPE,
    "lfm2": lfm2.MODEL_TYPE,
    "qwen3_5": qwen3_5.MODEL_TYPE,
    "qwen3_5_text": qwen3_5.MODEL_TYPE,
}
DECODERS: dict[str, Decoder] = {
    **{each.architecture: llama for each in LLAMA_LIKE.values()},
    gemma3.MODEL_TYPE.architecture: gemma3,
    lfm2.MODEL_TYPE.architecture: lfm2,
    qwen3_5.MODEL_TYPE.architecture: qwen3_5,
}
FAMILIES: dict[str, Family] = {
    **DECODERS,
    **dict.fromkeys(bert.NAMES, bert),
    modernbert.ARCHITECTURE: modernbert,
}


def family_of(config: Config) -> Family:
    return FAMILIES[config.architecture]
