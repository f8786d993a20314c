"""The files that a user's names for a model and an adapter stand for, and the source that they make."""

import logging
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llamita.kernels.errors import LlamitaError
from llamita.model.sources.checkpoint import Checkpoint
from llamita.model.sources.hub import ADAPTER_CONFIG, find, fingerprint, locate
from llamita.model.sources.lora import MergedSource, base_of, is_adapter
from llamita.model.sources.source import Source
from llamita.model.tokenizer.resolve import resolve_text

if TYPE_CHECKING:
    from llamita.model.sources.gguf_model import GgufModel

log = logging.getLogger(__name__)

# Rises when the same files give another config or tokenizer, so that the cache is not used.
VERSION = 1
# Unsloth trains on bitsandbytes copies, and names each after the model that it was made from.
BITSANDBYTES = re.compile(r"(.+?)(-unsloth)?-bnb-[48]bit/?", re.IGNORECASE)


class ModelFiles:
    def __init__(self, model: str | None, adapter: str | None, merge: bool = True) -> None:
        """With no model, the adapter goes on its own base. Without `merge`, it only names that base."""
        self.adapter = locate_adapter(adapter) if adapter else None
        if model:
            self.name, self.base = model, locate(model)
        else:
            assert adapter and self.adapter
            self.name, self.base = _locate_base(adapter, self.adapter)
        if not merge:
            adapter = self.adapter = None
        self.label = " + ".join(_absolute(name) for name in (self.name, adapter) if name)
        if is_adapter(self.base):
            if adapter:
                raise LlamitaError(
                    f"`model` is the adapter {model}, and `adapter` is set too: only one is merged"
                )
            self.adapter, self.base = self.base, _locate_base(self.name, self.base)[1]
        elif self.adapter:
            check_base(self.adapter, self.name)
        elif (self.base / ADAPTER_CONFIG).exists():
            log.warning(
                "The adapter beside the weights in %s is not merged, since it is not named as one",
                model,
            )

    def fingerprint(self) -> str:
        marks = [fingerprint(path) for path in (self.base, self.adapter) if path]
        return " ".join([str(VERSION), *marks])

    @cached_property
    def source(self) -> Source:
        return MergedSource(self._plain, self.adapter) if self.adapter else self._plain

    def describe(self) -> dict[str, Any]:
        """All that a start needs beside the weights."""
        config, plain = self.source.config, self._plain
        if isinstance(plain, Checkpoint):
            text, quantization = resolve_text(self.base), None
        else:
            text, quantization = plain.text(), plain.quantization
        text = resolve_text(self.adapter, text) if self.adapter else text
        return {"config": config, "text": text, "quantization": quantization}

    @cached_property
    def _plain(self) -> "Checkpoint | GgufModel":
        if self.base.is_dir():
            if not (self.base / "config.json").exists() and (
                found := sorted(self.base.glob("*.gguf"))
            ):
                raise LlamitaError(
                    f"{self.base} has no config.json. To serve a GGUF file, name it: {found[0]}"
                )
            return Checkpoint(self.base)
        from llamita.model.sources.gguf_model import GgufModel

        return GgufModel(self.base)


def locate_adapter(adapter: str) -> Path:
    folder = locate(adapter, "`adapter`")
    if not (folder / ADAPTER_CONFIG).exists():
        problem = f"which is not a PEFT adapter: it has no {ADAPTER_CONFIG}"
        raise LlamitaError(f"`adapter` is {adapter!r}, {problem}")
    return folder


def check_base(adapter: Path, model: str) -> None:
    trained_on, _ = base_of(adapter)
    if trained_on and _absolute(trained_on).lower() != _absolute(model).lower():
        advice = f"make sure that {model} has the same weights"
        log.warning("The adapter was trained on %s: %s", trained_on, advice)


def is_downloaded(model: str | None, adapter: str | None) -> bool:
    path = find(model) if model else find(str(adapter), "`adapter`")
    if path and is_adapter(path):
        name, revision = base_of(path)
        path = find(name, f"the base of the adapter {model or adapter}", revision) if name else path
    return bool(path and (not adapter or find(adapter, "`adapter`")))


def _locate_base(adapter: str, folder: Path) -> tuple[str, Path]:
    name, revision = base_of(folder)
    if not name:
        advice = "give it as `adapter`, and its base as `model`"
        raise LlamitaError(f"the adapter {adapter} names no base: {advice}")
    if found := BITSANDBYTES.fullmatch(name):
        problem = f"the adapter was trained on {name}, whose bitsandbytes weights cannot be read"
        raise LlamitaError(f"{problem}: give the adapter as `adapter`, and {found[1]} as `model`")
    return name, locate(name, f"the base of the adapter {adapter}", revision)


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name
