"""The model that a user names, and the shortest way from it to the packed model that some backends need."""

import logging
import shutil
from collections.abc import Collection
from functools import cached_property, partial
from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor

from llamita.kernels import formats
from llamita.kernels.device import Device, probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.memory.store import WeightStore
from llamita.kernels.memory.weights import Layout
from llamita.model.config import Config
from llamita.model.convert import folder as packed_folder
from llamita.model.convert import quantize as converter
from llamita.model.convert.cache import Shelf
from llamita.model.convert.calibrate import calibrate
from llamita.model.convert.folder import MANIFEST, WEIGHTS, check_folder, is_packed, write_folder
from llamita.model.convert.fuse import FloatModel, Fused, Unpacked
from llamita.model.convert.tensor_file import load_model, read_about, save_model
from llamita.model.packed import PackedModel
from llamita.model.sources.checkpoint import Checkpoint
from llamita.model.sources.hub import TEXT_FILES, fingerprint, locate
from llamita.model.text.format import TextFormat

log = logging.getLogger(__name__)


class Origin:
    """A checkpoint, or a packed folder, which brings its own format."""

    def __init__(self, model: str, cache: Path | None) -> None:
        self.name, self.folder = model, locate(model)
        self._fingerprint = fingerprint(self.folder)  # before anything is read
        self.format: str | None = None
        self.config: Config
        self._squares: dict[str, Tensor] | None = None
        if is_packed(self.folder):
            stated = check_folder(self.folder).get("weights")
            about = read_about(self.folder / WEIGHTS)
            self.config, self.format, self._layouts = about["config"], about["format"], set(about["layouts"])
            if stated != self.format or stated not in formats.NAMES:
                problem = f"{self.folder / MANIFEST} says that the weights are {stated}, and they are {self.format}"
                raise LlamitaError(f"{problem}; this llamita reads {', '.join(formats.NAMES)}")
        else:
            self._checkpoint = Checkpoint(self.folder)
            self.config = self._checkpoint.config
        source = str(self.folder.resolve()) if Path(model).expanduser().exists() else model
        self._shelf = Shelf(cache, source, f"{converter.VERSION} {packed_folder.VERSION} {self._fingerprint}")

    @cached_property
    def text(self) -> TextFormat:
        return TextFormat.load(self.folder)

    def load(self, selection: Selection, share: bool = True, keep: bool = True) -> PackedModel:
        """`share` leaves a CPU's weights in the file's pages. Without `keep`, a new conversion is not stored."""
        device, format, layouts = selection.device, selection.format, selection.layouts
        mapped = share and device.kind == "cpu"
        read = partial(load_model, store=None if mapped else WeightStore(device))
        self.check_format(format)
        if self.format and self._layouts >= selection.needed_layouts:
            return read(self.folder / WEIGHTS)
        form = "-".join([format, *sorted(layouts)])
        if model := self._shelf.read(form, read):
            return model
        with self._shelf.writing():
            if model := self._shelf.read(form, read):  # from the process that this one waited for
                return model
            model = self._convert(format, layouts, device)
            stored = keep and self._shelf.write(form, partial(save_model, model))
            return (stored and mapped and self._shelf.read(form, read)) or model

    def pack(self, out: Path, format: str, layout: Layout, cpu: Device) -> PackedModel:
        self.check_format(format)
        with self._shelf.writing():
            cached = self._shelf.read(f"{format}-{layout}", partial(load_model, store=None))
            if self.format and layout in self._layouts:
                cached = load_model(self.folder / WEIGHTS, None)
            model = cached or self._convert(format, {layout}, cpu)

        def fill(folder: Path) -> None:
            save_model(model, folder / WEIGHTS)
            for name in TEXT_FILES:
                if (self.folder / name).exists():
                    shutil.copyfile(self.folder / name, folder / name)

        write_folder(out, {"weights": format, "layout": layout}, fill)
        return model

    def check_format(self, format: str) -> None:
        if self.format not in (None, format):
            advice = f"Leave `weights` unset, or pack its source in {format}"
            raise LlamitaError(f"{self.name} is packed in {self.format}, and {format} was asked for. {advice}")

    def _convert(self, format: str, layouts: Collection[Layout], device: Device) -> PackedModel:
        floats: FloatModel
        if self.format:
            change = f"{' and '.join(self._layouts)} to {' and '.join(layouts)}"
            log.warning("Repacking %s from %s, which may round its weights a second time", self.name, change)
            floats = Unpacked(load_model(self.folder / WEIGHTS, None))
        else:
            floats = Fused(self._checkpoint)
        balanced = "rotated" in layouts and formats.get(format).levels
        squares = self._calibration(floats, device) if balanced else None
        model = converter.quantize(floats, format, layouts, device, squares)
        self._check_unchanged()
        return model

    def _calibration(self, floats: FloatModel, device: Device) -> dict[str, Tensor]:
        self._squares = self._squares or self._shelf.read("calibration", load_file)
        if not self._squares:
            self._squares = squares = calibrate(floats, self.text.tokenizer, probe("cpu", device.threads, device.isa))
            self._check_unchanged()
            self._shelf.write("calibration", lambda file: file.write_bytes(save(squares)))
        return self._squares

    def _check_unchanged(self) -> None:
        if fingerprint(self.folder) != self._fingerprint:
            raise LlamitaError(f"the files in {self.folder} changed while they were being converted: start again")
