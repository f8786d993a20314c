"""What makes a checkpoint an encoder: the files of sentence-transformers, or a head that classifies."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config, Dense, Pooling
from llamita.model.families import bert
from llamita.model.pooling import ACTIVATIONS, MODES
from llamita.model.sources.classifier import HEAD_MODULES, classifier_of, is_classifier
from llamita.model.utils.json_files import count, flag, naming, positive, read_json

MODULES, TRANSFORMER, SETTINGS = POOLING_FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")
# Before version 5, each mode had a flag. Several are joined in this order.
MODE_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
UNKNOWN_POOLING = (
    f"the pooling is unknown, since no {MODULES} lists a Pooling module. "
    "Save the model with sentence-transformers, with the pooling that it was trained for"
)


def modules_of(folder: Path) -> list[tuple[str, Path]]:
    """The kind and the folder of each. Dropout does nothing after training."""
    modules = []
    for entry in read_json(folder / MODULES, optional=True, kind=list):
        match entry:
            case {"type": str(kind), "path": str(path)}:
                name = re.sub(r"^sentence_transformers\.(.*\.)?", "", kind)
                modules += [(name, folder / path)] if name != "Dropout" else []
            case _:
                raise LlamitaError(f"{folder / MODULES}: {entry!r} has no type or no path")
    return modules


def has_pooling(folder: Path) -> bool:
    return "Pooling" in dict(modules_of(folder))


def with_pooling(config: Config, stated: dict[str, Any], folder: Path) -> Config:
    """`stated` is config.json."""
    transformer, settings = (read_json(folder / name, True) for name in (TRANSFORMER, SETTINGS))
    if "AutoModel" in (stated.get("auto_map") or ()):
        raise LlamitaError(
            "config.json: auto_map names code of the model's own, which is never run"
        )
    if has_pooling(folder):
        pooling = _embedder(config, folder, settings)
    elif is_classifier(stated):
        pooling = _classifier(config, stated, folder, settings)
    else:
        raise LlamitaError(UNKNOWN_POOLING)
    with naming(TRANSFORMER):
        for name in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
            if transformer.get(name):
                raise LlamitaError(f"{name} is set, and is not supported")
        pooling = replace(
            pooling,
            lowercase=flag(transformer, "do_lower_case"),
            prompts=_prompts(settings),
            message_format=_message_format(transformer, pooling),
        )
    context = min(config.max_context, _length_limit(transformer, folder) or config.max_context)
    return replace(config, pooling=pooling, max_context=context, tied=False, logit_scale=1.0)


def dense_files(folder: Path, name: str) -> list[Path]:
    return [path / name for kind, path in modules_of(folder) if kind == "Dense"]


def usual_name(config: Config, stored: str) -> str:
    """A tensor's name as its family has it. A model with a head and one without store it differently."""
    module, _, part = re.sub(r"^(bert|roberta|distilbert)\.", "", stored).rpartition(".")
    if config.task != "embed" and module in HEAD_MODULES:
        return f"{HEAD_MODULES[module]}.{part}"
    if config.architecture not in bert.NAMES:
        return stored if stored.startswith(("model.", "lm_head.")) else f"model.{stored}"
    return module + "." + {"gamma": "weight", "beta": "bias"}.get(part, part)


def _embedder(config: Config, folder: Path, settings: dict[str, Any]) -> Pooling:
    modules = modules_of(folder)
    kinds = " ".join(kind for kind, _ in modules)
    if not re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", kinds):
        supported = "supported are Transformer, Pooling, any Dense and Normalize, in that order"
        raise LlamitaError(f"{MODULES} lists {kinds}; {supported}")
    stated = read_json(file := dict(modules)["Pooling"] / "config.json")
    prompt, include_prompt = _default_prompt(settings), stated.get("include_prompt") is not False
    with naming(file):
        modes = _modes(stated)
        if prompt and not include_prompt:
            raise LlamitaError("include_prompt is false, which is not supported with a prompt")
    dense = tuple(map(_dense, dense_files(folder, "config.json")))
    dimensions = dense[-1].outputs if dense else len(modes) * config.hidden
    if settings.get("truncate_dim"):
        with naming(SETTINGS):
            dimensions = min(dimensions, count(settings, "truncate_dim"))
    normalized = kinds.endswith("Normalize")
    return Pooling(
        "embed", modes, dense, dimensions, normalized, prompt, include_prompt=include_prompt
    )


def _classifier(
    config: Config, stated: dict[str, Any], folder: Path, settings: dict[str, Any]
) -> Pooling:
    """With one label, it is a reranker."""
    if extra := [kind for kind, _ in modules_of(folder) if kind != "Transformer"]:
        raise LlamitaError(f"{MODULES} lists {extra[0]}, which a classifier may not have")
    with naming("config.json"):
        pooling = classifier_of(config, stated)
    pooling = replace(pooling, prompt=_default_prompt(settings))
    if len(pooling.labels) > 1:
        return pooling
    section = stated.get("sentence_transformers")
    activation = (
        settings.get("activation_fn")
        or (isinstance(section, dict) and section.get("activation_fn"))
        or stated.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    *first, last = pooling.dense
    dense = *first, last._replace(activation=_activation(activation))
    return replace(pooling, task="rerank", dense=dense)


def _modes(stated: dict[str, Any]) -> tuple[str, ...]:
    flagged = [mode for mode, name in MODE_FLAGS.items() if flag(stated, f"pooling_mode_{name}")]
    named = stated.get("pooling_mode") or flagged
    modes = tuple(map(str, named if isinstance(named, list) else [named]))
    if not modes or not set(modes) <= set(MODES):
        found = ", ".join(modes) or "not stated"
        raise LlamitaError(f"the pooling is {found}; supported are {', '.join(MODES)}")
    return modes


def _dense(file: Path) -> Dense:
    stated = {"bias": True, "activation_function": "torch.nn.Tanh"} | read_json(file)
    with naming(file):
        ends = {stated.get(f"module_{end}_name") for end in ("input", "output")}
        if stated.get("use_residual") or not ends <= {None, "sentence_embedding"}:
            raise LlamitaError("only a plain dense layer on the pooled vector is supported")
        activation = _activation(stated["activation_function"])
        return Dense(count(stated, "out_features"), flag(stated, "bias"), activation)


def _activation(path: object) -> str:
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.") or name not in ACTIVATIONS:
        raise LlamitaError(f"the activation is {path!r}; supported are {', '.join(ACTIVATIONS)}")
    return name


def _prompts(settings: dict[str, Any]) -> dict[str, str]:
    prompts = settings.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(
        isinstance(each, str | None) for each in prompts.values()
    ):
        raise LlamitaError(f"{SETTINGS}: prompts must be an object of texts, not {prompts!r}")
    return {name: prompt or "" for name, prompt in prompts.items()}


def _default_prompt(settings: dict[str, Any]) -> str:
    name, prompts = settings.get("default_prompt_name"), _prompts(settings)
    if name and str(name) not in prompts:
        raise LlamitaError(f"{SETTINGS}: default_prompt_name is {name!r}, which prompts lacks")
    return prompts[str(name)] if name else ""


def _message_format(transformer: dict[str, Any], pooling: Pooling) -> str:
    match transformer.get("modality_config"):
        case {"message": _} if pooling.task != "embed":
            raise LlamitaError("the message modality is set, and only an embedder may have it")
        case {"message": {"format": "structured"}}:
            return "structured"
        case {"message": _}:
            return "flat"
    return ""


def _length_limit(transformer: dict[str, Any], folder: Path) -> int | None:
    tokenizer = read_json(folder / "tokenizer_config.json", optional=True)
    for file, stated, name in (
        (TRANSFORMER, transformer, "max_seq_length"),
        ("tokenizer_config.json", tokenizer, "model_max_length"),
    ):
        if stated.get(name) is not None:
            with naming(file):
                return int(positive(stated, name))
    return None
