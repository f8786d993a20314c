"""A PEFT adapter, and a source that merges it into its base as each tensor is read."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config
from llamita.model.families.base import EMBEDDING, HEAD
from llamita.model.sources.checkpoint import TABLES, TensorFiles
from llamita.model.sources.file_names import ADAPTER_WEIGHTS
from llamita.model.sources.hub import ADAPTER_CONFIG, weight_files
from llamita.model.sources.source import Matrix, Source, finite, in_text_model, tensor_shapes
from llamita.model.utils.json_files import count, flag, naming, positive, read_json, refusing

# Any other option that is set is refused, since it may change what the tensors mean.
COVERED = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "modules_to_save", "bias"),
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "ensure_weight_tying",
    "base_model_name_or_path",
    "revision",
    "peft_version",
    "auto_mapping",
    "inference_mode",
    "runtime_config",
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config"),
}
CHOICES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    # The others change the base too.
    "init_lora_weights": (True, False, None, "gaussian", "orthogonal", "eva"),
}
FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")


def is_adapter(folder: Path) -> bool:
    """A folder that has whole weights too holds a model, which the adapter may already be part of."""
    return (folder / ADAPTER_CONFIG).exists() and not weight_files(folder)[0].exists()


def base_of(adapter: Path) -> tuple[str | None, str | None]:
    """The name and the revision that it states."""
    options = read_json(adapter / ADAPTER_CONFIG)
    name, revision = (options.get(key) for key in ("base_model_name_or_path", "revision"))
    return str(name) if name else None, str(revision) if revision else None


class Lora:
    """An adapter's files, checked against its base. `config` is the base's as the adapter leaves it."""

    def __init__(self, folder: Path, base: Config) -> None:
        if base.pooling:
            raise LlamitaError("adapters are supported only on models that generate text")
        self._base = base
        self._options = options = read_json(folder / ADAPTER_CONFIG)
        with naming(folder / ADAPTER_CONFIG):
            _check_options(options)
        self._files = TensorFiles([folder / ADAPTER_WEIGHTS])
        self.modules: dict[str, dict[str, str]] = {}  # the stored names of A and B, by module
        # The stored names of the tensors that stand in for the base's.
        self.replaced: dict[str, str] = {}
        for stored in self._files.shapes:
            name = in_text_model(_as_trained(stored))
            if name.startswith("model.visual."):  # it has no effect on text
                continue
            if found := FACTOR.fullmatch(name):
                self.modules.setdefault(found[1], {})[found[2] or found[3]] = stored
            else:
                self.replaced[name] = stored
        tables = {name: self.replaced[name] for name in TABLES if name in self.replaced}
        # `modules_to_save` trains a copy. Any other stored table is the one that both share.
        copies = tuple(f"{name}.weight" for name in options.get("modules_to_save") or ())
        shared = [stored for name, stored in tables.items() if not name.endswith(copies)]
        if base.tied and shared:
            self.replaced = dict.fromkeys(TABLES, shared[-1]) | self.replaced
        vocab = next((self._files.shapes[stored][0] for stored in tables.values()), base.vocab)
        self.config = replace(base, vocab=vocab, tied=base.tied and self._tables_stay_equal())
        with naming(folder):
            self._scales = {module: self._scale(module) for module in self.modules}
            self._check_fit()

    def factors(self, module: str) -> tuple[Tensor, Tensor, float]:
        """A, B and the scale of their product."""
        down, up = (self.read(self.modules[module][letter]) for letter in "AB")
        return down, up, self._scales[module]

    def read(self, stored: str) -> Tensor:
        return finite(stored, self._files.read(stored).float())

    def _tables_stay_equal(self) -> bool:
        embedding, head = map(self.replaced.get, TABLES)
        same = embedding == head or bool(embedding and head and self._files.equal(embedding, head))
        return same and not {EMBEDDING, HEAD} & set(self.modules)

    def _option(self, module: str, name: str, patterns: str) -> dict[str, Any]:
        """The first pattern that matches the end of the module's name overrides the option."""
        module = _as_trained(min(self.modules[module].values())).rpartition(".lora_")[0]
        problem = f"{patterns} must map regular expressions to numbers"
        with refusing(problem, re.error, AttributeError):
            overrides = (self._options.get(patterns) or {}).items()
            matches = [
                value for key, value in overrides if re.fullmatch(rf"(.*\.)?({key})", module)
            ]
        return {name: matches[0] if matches else self._options.get(name, 8)}

    def _rank(self, module: str) -> int:
        return count(self._option(module, "r", "rank_pattern"), "r")

    def _scale(self, module: str) -> float:
        alpha = positive(self._option(module, "lora_alpha", "alpha_pattern"), "lora_alpha")
        rank = self._rank(module)
        return alpha / (math.sqrt(rank) if flag(self._options, "use_rslora") else rank)

    def _check_fit(self) -> None:
        shapes, options = tensor_shapes(self.config), self._options
        expected = {stored: shapes.get(name) for name, stored in self.replaced.items()}
        for module, factors in self.modules.items():
            if len(factors) < 2:
                raise LlamitaError(f"the adapter has only one of the two factors for {module}")
            rank, shape = self._rank(module), shapes.get(f"{module}.weight", ())
            if (found := self._files.shapes[factors["A"]][0]) != rank:
                raise LlamitaError(
                    f"{factors['A']} has rank {found}, but {ADAPTER_CONFIG} says {rank}"
                )
            outputs, inputs = (
                (shape[::-1] if module == EMBEDDING else shape) if len(shape) == 2 else (0, 0)
            )
            expected |= {
                factors["A"]: (rank, inputs) if inputs else None,
                factors["B"]: (outputs, rank),
            }
        if not expected:
            raise LlamitaError("the adapter has no tensors")
        misfit = f"the adapter, made for {options.get('base_model_name_or_path')}, does not fit this model"
        for stored, wanted in expected.items():
            if self._files.shapes[stored] != wanted:
                needed = f"needs {list(wanted)}" if wanted else "has no place for it"
                raise LlamitaError(
                    f"{misfit}: {stored} has shape {list(self._files.shapes[stored])}, and it {needed}"
                )
        if self.config.vocab != self._base.vocab and not self.replaced.keys() >= set(TABLES):
            raise LlamitaError(
                f"{misfit}: it has {self.config.vocab} tokens, and the model {self._base.vocab}"
            )
        targets = options.get("target_modules")
        some_layers = options.get("layers_to_transform") not in (None, [])
        if isinstance(targets, list) and not some_layers and not options.get("exclude_modules"):
            endings = tuple(f".{target}.weight" for target in targets)
            adapted = {*self.replaced, *(f"{module}.weight" for module in self.modules)}
            if left := [name for name in shapes if name.endswith(endings) and name not in adapted]:
                raise LlamitaError(
                    f"{misfit}: it has nothing for {left[0]}, which its target_modules name"
                )


class MergedSource:
    def __init__(self, base: Source, folder: Path) -> None:
        self._base = base
        self._lora = Lora(folder, base.config)
        self.config = self._lora.config

    def vector(self, name: str, *shape: int) -> Tensor:
        stored = self._lora.replaced.get(name)
        return self._lora.read(stored) if stored else self._base.vector(name, *shape)

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        if stored := self._lora.replaced.get(f"{module}.weight"):
            matrix = Matrix(self._lora.read(stored))
        else:
            in_base = EMBEDDING if module == HEAD and self._base.config.tied else module
            matrix = self._base.matrix(in_base, outputs, inputs)
        if module not in self._lora.modules:
            return matrix
        down, up, scale = self._lora.factors(module)
        factors = (down.T, up.T) if module == EMBEDDING else (up, down)
        return Matrix(torch.addmm(matrix.values.float(), *factors, alpha=scale))


def _as_trained(stored: str) -> str:
    return stored.removeprefix("base_model.model.").replace(".base_layer.", ".")


def _check_options(options: dict[str, Any]) -> None:
    covered = (
        "supported is plain LoRA, with rank_pattern, alpha_pattern, use_rslora and modules_to_save"
    )
    for name, values in CHOICES.items():
        if options.get(name) not in values:
            raise LlamitaError(f"{name} is {options.get(name)!r}; {covered}")
    for name, value in options.items():
        is_note = name.startswith("unsloth_")  # its notes on itself, which PEFT ignores too
        if value and name not in COVERED and name not in CHOICES and not is_note:
            raise LlamitaError(f"{name} is set; {covered}")
    if not isinstance(options.get("modules_to_save") or [], list):
        raise LlamitaError("modules_to_save must be a list of names")
