"""The model that a user names, and the shortest way from it to the packed model that some backends need."""

import hashlib
import json
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from xxhash import xxh3_128

from llamita.kernels import formats
from llamita.kernels.device import Device, probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.weights import Layout
from llamita.model.config import Config
from llamita.model.convert import folder as packed_folder
from llamita.model.convert import quantize as converter
from llamita.model.convert.adapters import open_adapter
from llamita.model.convert.cache import SourceCache
from llamita.model.convert.calibrate import calibrated
from llamita.model.convert.folder import MANIFEST, TEXT, check_folder, is_packed, write_folder
from llamita.model.convert.fuse import FloatModel, FusedSource, Unpacked
from llamita.model.convert.sizes import check_memory, format_for, least_bytes
from llamita.model.convert.tensor_file import load_model, read_metadata, save, save_model
from llamita.model.families.modernbert import ARCHITECTURE as MODERNBERT
from llamita.model.packed import PackedModel
from llamita.model.sources.file_names import PACKED_WEIGHTS
from llamita.model.sources.hub import SMALL_FILES, gguf_parts
from llamita.model.sources.lora import Lora
from llamita.model.sources.model_files import ModelFiles, check_base, locate_adapter
from llamita.model.sources.source import Quantization
from llamita.model.tokenizer.resolve import VOCABULARIES, ResolvedText
from llamita.model.tokenizer.text_format import TextFormat
from llamita.model.utils.json_files import read_json, reading

log = logging.getLogger(__name__)

# Runs a call in another process, which needs so many bytes for weights.
RunInChild = Callable[[Callable[[], None], int], None]


class ModelLoader:
    """A checkpoint or a GGUF file, with any adapter, or else a packed folder, which brings its own format."""

    def __init__(
        self,
        model: str | None,
        cache: Path | None,
        adapter: str | None = None,
        merge: bool = True,
        known: Mapping[str, dict[str, Any]] | None = None,
        in_child: RunInChild | None = None,
    ) -> None:
        """`known` has the `metadata` of earlier loaders, by `identity`. What the cache lacks is made by `in_child`."""
        self._arguments = model, cache, adapter, merge
        self._in_child = in_child if cache else None
        self._files = ModelFiles(model, adapter, merge)
        self.name, self.path = self._files.name, self._files.base
        self._fingerprint = self._files.fingerprint()  # before anything is read
        self.identity = f"{self._files.label} {self._fingerprint}"
        stamp = f"{converter.VERSION} {packed_folder.VERSION} {self._fingerprint}"
        self._cache = SourceCache(cache, self._files.label, stamp)
        self.format: str | None = None
        self._is_cached = True
        if is_packed(self.path):
            if self._files.adapter:
                raise LlamitaError(
                    f"{self.path} is packed, and an adapter needs the model that it was made from"
                )
            stated = check_folder(self.path).get("weights")
            metadata = read_metadata(self.path / PACKED_WEIGHTS)
            self.format, self._layouts = metadata["format"], set(metadata["layouts"])
            if stated != self.format or stated not in formats.NAMES:
                problem = f"{self.path / MANIFEST} says that the weights are {stated}, and they are {self.format}"
                raise LlamitaError(f"{problem}; this llamita reads {', '.join(formats.NAMES)}")
            metadata["text"] = read_json(self.path / TEXT)
        elif known and self.identity in known:
            metadata = known[self.identity]
        # So only a first start imports transformers or gguf.
        elif kept := self._cached_metadata():
            metadata = kept
        else:
            metadata, self._is_cached = self._files.describe(), False
        self.metadata = metadata
        self.config: Config = metadata["config"]

    @cached_property
    def text(self) -> TextFormat:
        return TextFormat.of(cast(ResolvedText, self.metadata["text"]))

    def open_adapter(self, name: str, adapter: str) -> Lora:
        """One that is not merged."""
        check_base(folder := locate_adapter(adapter), self.name)
        return open_adapter(name, folder, self.config, self.metadata["text"])

    def own_format(self, plain_only: bool = False) -> str | None:
        """A packed folder's, or the one that suits the model. A GPU takes `plain_only`, which it reads best."""
        if quantization := self.metadata.get("quantization"):
            return format_for(self.config, Quantization(*quantization), plain_only)
        if self.format or not self.config.pooling:
            return self.format
        # Vectors must stay within a cosine of 0.999 of float32's, which int8 does only when rotated.
        # Even then, it moves a probability by up to 0.07, and a few of ModernBERT's vectors to 0.995.
        is_sensitive = self.config.task == "classify" or self.config.architecture == MODERNBERT
        return "bf16" if plain_only or is_sensitive else "int8"

    def load(self, selection: Selection, share: bool = True, keep: bool = True) -> PackedModel:
        """`share` leaves a CPU's weights in the file's pages. Without `keep`, a new conversion is not stored."""
        device, format, layouts = selection.device, selection.format, selection.layouts
        mapped = share and device.kind == "cpu"
        read = partial(load_model, device=device, share=share)
        self.check_format(format)
        check_memory(self.config, format, len(layouts), device)
        if self.format and self._layouts >= selection.needed_layouts:
            packed = read(self.path / PACKED_WEIGHTS)
            self._check_unchanged()  # since its checksums were taken
            return packed
        variant = _variant(format, layouts)
        if self._is_cached and (model := self._cache.read(variant, read)):
            return model
        if self._in_child:
            weights = format, layouts, replace(device)  # a copy, without a GPU's recorder
            nbytes = len(layouts) * least_bytes(self.config, format)
            self._in_child(partial(_fill_cache, self._arguments, weights), nbytes)
            self._check_unchanged()
        with self._cache.writing():
            self._cache_metadata()
            # From the process that this one waited for.
            if model := self._cache.read(variant, read):
                return model
            model = self._convert(format, layouts, device)
            stored = keep and self._cache.write(variant, partial(save_model, model))
            return (stored and mapped and self._cache.read(variant, read)) or model

    def pack(self, out: Path, format: str, layout: Layout, cpu: Device) -> PackedModel:
        self.check_format(format)
        check_memory(self.config, format, 1, cpu)
        with self._cache.writing():
            cached = self._cache.read(_variant(format, {layout}), partial(load_model, device=cpu))
            if self.format and layout in self._layouts:
                cached = load_model(self.path / PACKED_WEIGHTS, cpu)
            model = cached or self._convert(format, {layout}, cpu)

        def fill(folder: Path) -> None:
            save_model(model, folder / PACKED_WEIGHTS)
            (folder / TEXT).write_text(json.dumps(self.metadata["text"]))

        write_folder(out, {"weights": format, "layout": layout}, fill)
        return model

    def check_format(self, format: str) -> None:
        if self.format not in (None, format):
            advice = f"Leave `weights` unset, or pack its source in {format}"
            raise LlamitaError(
                f"{self.name} is packed in {self.format}, and {format} was asked for. {advice}"
            )

    def _convert(self, format: str, layouts: Collection[Layout], device: Device) -> PackedModel:
        floats: FloatModel
        if self.format:
            change = f"{' and '.join(self._layouts)} to {' and '.join(layouts)}"
            log.warning(
                "Repacking %s from %s, which may round its weights a second time", self.name, change
            )
            floats = Unpacked(load_model(self.path / PACKED_WEIGHTS, probe("cpu")))
        else:
            floats = FusedSource(self._files.source)
        if "rotated" in layouts and formats.get(format).levels:
            model = calibrated(floats, self.text.tokenizer, format, layouts, device)
        else:
            model = converter.quantize(floats, format, layouts, device)
        self._check_unchanged()
        return model

    def _cached_metadata(self) -> dict[str, Any] | None:
        if self._in_child and not self._cache.read("about", read_metadata):
            self._in_child(partial(_fill_cache, self._arguments), 0)
            self._check_unchanged()
        return self._cache.read("about", read_metadata)

    def _cache_metadata(self) -> None:
        if not self._is_cached and not self._cache.read("about", read_metadata):
            self._check_unchanged()
            self._cache.write("about", partial(save, self.metadata, {}))
        self._is_cached = True

    def _check_unchanged(self) -> None:
        if self._files.fingerprint() != self._fingerprint:
            raise LlamitaError(
                f"the files of {self._files.label} changed while they were being read: start again"
            )


def _fill_cache(
    arguments: tuple[Any, ...], weights: tuple[str, set[Layout], Device] | None = None
) -> None:
    loader = ModelLoader(*arguments)
    with loader._cache.writing():
        loader._cache_metadata()
        if weights:
            format, layouts, device = weights
            model = loader._convert(format, layouts, probe("cpu", device.threads, device.isa))
            loader._cache.write(_variant(format, layouts), partial(save_model, model))


def _variant(format: str, layouts: Collection[Layout]) -> str:
    return "-".join([format, *sorted(layouts)])


def checksum(model: str | None, adapters: Collection[str]) -> str:
    """Of the files that decide a model's answers. Unlike a fingerprint, it reads them, so a copy has the same."""
    files = ModelFiles(model, None if model else next(iter(adapters)), merge=False)
    paths = [files.base, *filter(None, [files.adapter]), *map(locate_adapter, adapters)]
    whole = xxh3_128()
    for file in (file for path in paths for file in _files_in(path)):
        with reading(file), file.open("rb") as opened:
            whole.update(hashlib.file_digest(opened, xxh3_128).digest())
    return whole.hexdigest()


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return gguf_parts(path)
    vocabulary = [name for name in VOCABULARIES if (path / name).exists()][:1]
    small = [path / name for name in (*SMALL_FILES, *vocabulary, TEXT) if (path / name).exists()]
    return sorted([*small, *path.glob("*.safetensors")])
