"""The families of models. Each is a module that gives its layers, its tensors and the cache that it needs."""

from llamita.model.config import Config
from llamita.model.families import llama
from llamita.model.families.base import Family
from llamita.model.families.relatives import RELATIVES

FAMILIES: dict[str, Family] = {each.architecture: llama for each in RELATIVES.values()}


def family_of(config: Config) -> Family:
    return FAMILIES[config.architecture]
