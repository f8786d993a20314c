"""From PEFT adapters to the factors that are applied at run time."""

from collections.abc import Mapping
from pathlib import Path

import torch

from llamita.kernels.device import Device
from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.factors import Part
from llamita.kernels.layouts.weights import GATE_RUN, interleave_gate_up
from llamita.kernels.packing.factors import pack_factors
from llamita.kernels.packing.weight_store import WeightStore
from llamita.model.adapters import Adapters
from llamita.model.config import Config
from llamita.model.families import family_of
from llamita.model.families.base import EMBEDDING, HEAD, MatrixSpec
from llamita.model.packed import PackedModel
from llamita.model.sources.lora import Lora
from llamita.model.tokenizer.resolve import ResolvedText, resolve_text
from llamita.model.tokenizer.tokenizer import Tokenizer
from llamita.model.utils.json_files import naming

MERGE = "Merge it, by naming it as a model or with `llamita pack --adapter`"


def open_adapter(name: str, folder: Path, config: Config, text: ResolvedText) -> Lora:
    """Refuses one that changes anything but the layers' matrices, since all share the rest."""
    with naming(f"the adapter {name}"):
        lora = Lora(folder, config)
        changed = [
            *lora.replaced,
            *(module for module in (EMBEDDING, HEAD) if module in lora.modules),
        ]
        if difference := changed[0] if changed else _text_difference(folder, text):
            raise LlamitaError(
                f"it changes {difference}, so it cannot be applied at run time. {MERGE}"
            )
    return lora


def load_adapters(
    loras: Mapping[str, Lora], model: PackedModel, device: Device, rows: int
) -> Adapters:
    store = WeightStore(device)
    dtype = torch.float32 if model.format == "f32" else torch.bfloat16
    sizes, factors = dict.fromkeys(loras, 0), {}
    for matrix, spec in family_of(model.config).matrices(model.config).items():
        parts = {name: _parts(lora, spec) for name, lora in loras.items()}
        if any(parts.values()):
            factors[model.weights[matrix]] = pack_factors([[], *parts.values()], dtype, store)
        for name, own in parts.items():
            sizes[name] += sum(part.down.numel() + part.up.numel() for part in own) * dtype.itemsize
    room = device.reserve(4 * rows * max(weight.outputs for weight in factors))
    return Adapters(sizes, factors, room)


def _parts(lora: Lora, spec: MatrixSpec) -> list[Part]:
    parts, first_output = [], 0
    for index, (module, outputs) in enumerate(spec.modules.items()):
        if module in lora.modules:
            down, up, scale = lora.factors(module)
            up = spec.share_of(module, up) * scale
            if not spec.gated:
                parts.append(Part(down, up, first_output))
            elif len(spec.modules) == 1:
                parts.append(Part(down, interleave_gate_up(list(up.chunk(2))), 0))
            else:
                parts.append(Part(down, up, index * GATE_RUN, 2 * GATE_RUN))
        first_output += outputs // (2 if module in spec.halved else 1)
    return parts


def _text_difference(folder: Path, base: ResolvedText) -> str | None:
    """A trainer saves the tokenizer beside the adapter, mostly as it was."""
    own = resolve_text(folder, base)
    same = {
        "the chat template": own["templates"] == base["templates"],
        "the end tokens": set(own["end_tokens"]) == set(base["end_tokens"]),
        "the sampling defaults": own["sampling_defaults"] == base["sampling_defaults"],
        "the vocabulary": own["tokenizer"] == base["tokenizer"] or _tokens(own) <= _tokens(base),
    }
    return next((what for what, equal in same.items() if not equal), None)


def _tokens(text: ResolvedText) -> set[tuple[str, int]]:
    return set(Tokenizer(text["tokenizer"], {}).inner.get_vocab().items())
