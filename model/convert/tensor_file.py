"""A packed model as one safetensors file, whose metadata holds its config and the shapes of its weights."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from llamita.kernels.memory.rotated import Rotated, with_sign_bit
from llamita.kernels.memory.store import WeightStore
from llamita.kernels.memory.weights import Layout, Packed, Weight
from llamita.model.config import Config
from llamita.model.convert.folder import VERSION
from llamita.model.packed import PackedModel, vector_names

PLAIN: tuple[Layout, ...] = ("rows", "tiles")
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
    for name, weight in model.weights.items():
        copies: dict[str, Packed | Rotated | None] = {**weight.copies, "rotated": weight.rotated}  # type: ignore[dict-item]
        for layout, copy in copies.items():
            tensors |= {f"{name}.{layout}.{part}": each for part, each in (copy._asdict() if copy else {}).items()}
        tensors |= {f"{name}.scale": weight.scale if weight.copies else None, f"{name}.bias": weight.bias}
    weights = {name: [each.format, each.outputs, each.inputs] for name, each in model.weights.items()}
    about = {"config": asdict(model.config), "format": model.format, "layouts": sorted(model.layouts)}
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    _write(file, kept, {"llamita": json.dumps(about | {"weights": weights, "version": VERSION})})


def save_about(about: Mapping[str, Any], file: Path) -> None:
    """A file with no tensors."""
    _write(file, {}, {"llamita": json.dumps({**about, "config": asdict(about["config"])})})


def read_about(file: Path) -> dict[str, Any]:
    with safe_open(file, "pt") as opened:
        about: dict[str, Any] = json.loads(opened.metadata()["llamita"])
    config: dict[str, Any] = {name: tuple(v) if type(v) is list else v for name, v in about["config"].items()}
    return about | {"config": Config(**config)}


def load_model(file: Path, store: WeightStore | None) -> PackedModel:
    """With no store, the tensors are the file's own pages, which every process that maps it shares."""
    about = read_about(file)
    with safe_open(file, "pt") as opened:
        tensors: dict[str, Tensor] = {name: opened.get_tensor(name) for name in opened.offset_keys()}
    for name, data in tensors.items() if "version" not in about else ():
        if name.endswith(".rotated.data") and data.shape[2] == 6:
            tensors[name] = with_sign_bit(data)
    if store:
        tensors = {name: store.keep(tensor) for name, tensor in tensors.items()}

    def weight(name: str, format: str, outputs: int, inputs: int) -> Weight:
        copies = {
            layout: Packed(tensors[f"{name}.{layout}.data"], tensors.get(f"{name}.{layout}.group_scale"))
            for layout in PLAIN
            if f"{name}.{layout}.data" in tensors
        }
        is_rotated = f"{name}.rotated.data" in tensors
        rotated = Rotated(*(tensors[f"{name}.rotated.{part}"] for part in Rotated._fields)) if is_rotated else None
        scale = tensors[f"{name}.scale" if copies else f"{name}.rotated.scale"]
        return Weight(format, outputs, inputs, copies, scale, tensors.get(f"{name}.bias"), rotated)

    weights = {name: weight(name, *shape) for name, shape in about["weights"].items()}
    vectors = {name: tensors[name] for name in vector_names(about["config"])}
    return PackedModel(about["config"], about["format"], frozenset(about["layouts"]), weights, vectors)


def _write(file: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """The library's own writer would sort the tensors by name, and start them off a cache line."""
    ordered = sorted(tensors.items(), key=lambda item: item[1].nbytes % ALIGNMENT > 0)
    header: dict[str, object] = {"__metadata__": metadata}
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
