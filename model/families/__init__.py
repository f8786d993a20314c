"""The families of models. Each is a module that gives its layers, its tensors and the cache that it needs."""

from llamita.model.config import Config
from llamita.model.families import bert, llama
from llamita.model.families.base import Decoder, Family
from llamita.model.families.relatives import RELATIVES

DECODERS: dict[str, Decoder] = {each.architecture: llama for each in RELATIVES.values()}
FAMILIES: dict[str, Family] = {**DECODERS, bert.ARCHITECTURE: bert}


def family_of(config: Config) -> Family:
    return FAMILIES[config.architecture]
