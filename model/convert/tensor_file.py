"""A packed model as one safetensors file, whose metadata holds its config and the shapes of its weights."""

import json
import mmap
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.layouts.rotated import Rotated, with_sign_bit
from llamita.kernels.layouts.rough_head import DIRECTIONS, RoughHead
from llamita.kernels.layouts.weights import Layout, Packed, Weight
from llamita.kernels.packing.weight_store import WeightStore
from llamita.model.config import Config
from llamita.model.convert.folder import VERSION
from llamita.model.convert.mapping import map_leased
from llamita.model.families import family_of
from llamita.model.packed import PackedModel

PLAIN: tuple[Layout, ...] = ("rows", "tiles")
Parts = TypeVar("Parts", Packed, Rotated, RoughHead)
ALIGNMENT = 64
DTYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.uint8: "U8",
}


def save_model(model: PackedModel, file: Path) -> None:
    tensors: dict[str, Tensor | None] = dict(model.vectors)

    def add(prefix: str, parts: Packed | Rotated | RoughHead | None) -> None:
        for part, tensor in parts._asdict().items() if parts else ():
            tensors[f"{prefix}.{part}"] = tensor

    for name, weight in model.weights.items():
        for layout, copy in weight.copies.items():
            add(f"{name}.{layout}", copy)
        add(f"{name}.rotated", weight.rotated)
        tensors[f"{name}.scale"] = weight.scale if weight.copies else None
        tensors[f"{name}.bias"] = weight.bias
    tensors["key_transform"] = model.key_transform
    add("rough_head", model.rough_head)
    weights = {
        name: [each.format, each.outputs, each.inputs] for name, each in model.weights.items()
    }
    metadata = {
        "config": model.config,
        "format": model.format,
        "layouts": sorted(model.layouts),
        "kv_format": model.kv_format,
        "weights": weights,
        "version": VERSION,
    }
    save(metadata, {name: each for name, each in tensors.items() if each is not None}, file)


def read_metadata(file: Path) -> dict[str, Any]:
    with safe_open(file, "pt") as opened:
        metadata: dict[str, Any] = json.loads(opened.metadata()["llamita"])
    return metadata | {"config": Config.from_json(metadata["config"])}


def load_model(file: Path, device: Device, share: bool = True) -> PackedModel:
    """With `share`, a CPU's tensors are the file's own pages, of which all processes hold one copy."""
    pages = map_leased(file) if share and device.kind == "cpu" else None
    metadata = read_metadata(file)
    with file.open("rb") as opened:
        tensors = _views(pages or mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY))
    _migrate(tensors, metadata.get("version", 1))
    if pages is None:
        store = WeightStore(device)
        tensors = {name: store.keep(tensor) for name, tensor in tensors.items()}

    def parts(kind: type[Parts], prefix: str) -> Parts | None:
        found: list[Any] = [tensors.get(f"{prefix}.{part}") for part in kind._fields]
        return None if found[0] is None else kind(*found)

    def weight(name: str, format: str, outputs: int, inputs: int) -> Weight:
        copies = {layout: copy for layout in PLAIN if (copy := parts(Packed, f"{name}.{layout}"))}
        rotated = parts(Rotated, f"{name}.rotated")
        scale = tensors[f"{name}.scale" if copies else f"{name}.rotated.scale"]
        return Weight(format, outputs, inputs, copies, scale, tensors.get(f"{name}.bias"), rotated)

    weights = {name: weight(name, *shape) for name, shape in metadata["weights"].items()}
    config = metadata["config"]
    vectors = {name: tensors[name] for name in family_of(config).vectors(config)}
    rough = parts(RoughHead, "rough_head")
    calibrated = rough, tensors.get("key_transform"), metadata.get("kv_format", "bf16")
    layouts = frozenset(metadata["layouts"])
    return PackedModel(config, metadata["format"], layouts, weights, vectors, *calibrated)


def _migrate(tensors: dict[str, Tensor], version: int) -> None:
    for name, data in tensors.items() if version < 2 else ():
        if name.endswith(".rotated.data") and data.shape[2] == 6:
            tensors[name] = with_sign_bit(data)
    if version < 4 and "rough_head.terms" in tensors:
        tensors["rough_head.terms"] = F.pad(tensors["rough_head.terms"], (0, 0, 0, DIRECTIONS))
        tensors["rough_head.directions"] = torch.zeros(
            DIRECTIONS, len(tensors["rough_head.centre"])
        )


def _views(pages: mmap.mmap) -> dict[str, Tensor]:
    start = 8 + int.from_bytes(pages[:8], "little")
    header = json.loads(pages[8:start])
    del header["__metadata__"]
    data = torch.frombuffer(pages, dtype=torch.uint8)[start:]
    dtypes = {name: dtype for dtype, name in DTYPES.items()}
    return {
        name: data[slice(*each["data_offsets"])].view(dtypes[each["dtype"]]).view(each["shape"])
        for name, each in header.items()
    }


def save(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], file: Path) -> None:
    """The library's own writer would sort the tensors by name, and start them off a cache line."""
    ordered = sorted(tensors.items(), key=lambda item: item[1].nbytes % ALIGNMENT > 0)
    stored = json.dumps({**metadata, "config": asdict(metadata["config"])})
    header: dict[str, object] = {"__metadata__": {"llamita": stored}}
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    with file.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            out.write(tensor.view(torch.uint8).cpu().numpy().data)
        out.flush()
        os.fsync(out.fileno())
