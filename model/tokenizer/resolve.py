"""A checkpoint's many files about text, resolved by transformers into one document that is read without it."""

import json
import shutil
from logging import ERROR
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypedDict

from llamita.kernels.errors import LlamitaError
from llamita.model.utils.json_files import flag, naming, read_json, refusing, without_nulls

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class ResolvedText(TypedDict):
    """Packed folders hold it as JSON."""

    tokenizer: str  # as `tokenizers` serializes it
    named_tokens: dict[str, str]
    templates: dict[str, str]  # "default" and "tool_use", of those that there are
    end_tokens: list[int]
    sampling_defaults: dict[str, Any]


def resolve_text(folder: Path, base: ResolvedText | None = None) -> ResolvedText:
    """An adapter's folder takes from `base` whatever it has no file for."""
    vocabulary = next((folder / name for name in VOCABULARIES if (folder / name).exists()), None)
    if vocabulary:
        text = _from_tokenizer_files(vocabulary)
    elif base:
        text = base | {"templates": _template_files(folder), "end_tokens": []}
    else:
        raise LlamitaError(f"{folder} has no tokenizer: none of {', '.join(VOCABULARIES)}")
    generation = folder / "generation_config.json"
    stated_ends = _stated_ends(generation) or (
        base["end_tokens"] if base else _stated_ends(folder / "config.json")
    )
    text["end_tokens"] += stated_ends
    text["sampling_defaults"] = _sampling_defaults(generation) or (
        base["sampling_defaults"] if base else {}
    )
    text["templates"] = text["templates"] or (base["templates"] if base else {})
    return text


def _from_tokenizer_files(vocabulary: Path) -> ResolvedText:
    folder = vocabulary.parent
    documents = {
        name: read_json(folder / name) for name in SETTINGS_FILES if (folder / name).exists()
    }
    settings = documents.setdefault("tokenizer_config.json", {})
    settings.pop("auto_map", None)
    with naming("tokenizer_config.json"):
        _check_settings(settings)
    config = read_json(folder / "config.json", optional=True)
    documents["config.json"] = {"model_type": "llama"} | {
        name: config[name] for name in ("model_type", "tokenizer_class") if config.get(name)
    }
    if vocabulary.suffix == ".json":
        documents[vocabulary.name] = read_json(vocabulary)
    # These models were trained with BOS, which transformers 5 leaves out.
    elif vocabulary.suffix == ".model" and settings.get("add_bos_token") is None:
        settings["add_bos_token"] = True
    # It lets through the errors of every library that it uses.
    with refusing(f"cannot make a tokenizer of {vocabulary} and its settings", Exception):
        loaded = _load_with_transformers(vocabulary, documents)
        tokenizer = json.loads(loaded.backend_tokenizer.to_str())
    tokenizer |= {"truncation": None, "padding": None}
    stated = documents.get("tokenizer.json", {})
    if "ByteLevel" in str(stated.get("pre_tokenizer")):
        # transformers 5 would split as the class does, and so lose SmolLM2's rule for digits.
        tokenizer |= {part: stated.get(part) for part in ("normalizer", "pre_tokenizer")}
    if not isinstance(templates := loaded.chat_template, dict):
        templates = {"default": templates}
    return {
        "tokenizer": json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":")),
        "named_tokens": {
            name: token
            for name, token in loaded.special_tokens_map.items()
            if isinstance(token, str)
        },
        "templates": _template_files(folder)
        or {name: source for name, source in templates.items() if source},
        "end_tokens": [] if loaded.eos_token_id is None else [loaded.eos_token_id],
        "sampling_defaults": {},
    }


def _load_with_transformers(vocabulary: Path, documents: dict[str, dict[str, Any]]) -> Any:
    """From a copy, which has neither the byte order marks that it would refuse nor any code that it could run."""
    from transformers import AutoTokenizer
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    with TemporaryDirectory() as copy:
        for file in (vocabulary, vocabulary.with_name("merges.txt")):
            if file.exists() and file.name not in documents:
                shutil.copyfile(file, Path(copy, file.name))
        for name, document in documents.items():
            Path(copy, name).write_text(json.dumps(document))
        logging.set_verbosity(ERROR)
        try:
            return AutoTokenizer.from_pretrained(
                copy, trust_remote_code=False, local_files_only=True
            )
        finally:
            logging.set_verbosity(verbosity)


def _check_settings(settings: dict[str, Any]) -> None:
    """transformers would take "false" for true, and its own errors do not name the field."""
    for name in ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy"):
        flag(settings, name)
    for kind in ("bos", "eos", "unk", "pad", "sep", "cls", "mask"):
        name = f"{kind}_token"
        match settings.get(name):
            case None | str():
                pass
            case {"content": str()}:
                settings[name]["__type"] = "AddedToken"
            case other:
                raise LlamitaError(f"{name} must be a token's text, not {other!r}")


def _template_files(folder: Path) -> dict[str, str]:
    with refusing(f"cannot read the chat template in {folder}", OSError, ValueError):
        return {
            name: (folder / file).read_text(encoding="utf-8-sig")
            for name, file in zip(("default", "tool_use"), TEMPLATE_FILES, strict=True)
            if (folder / file).exists()
        }


def _stated_ends(file: Path) -> list[int]:
    document = read_json(file, optional=True)
    text_model = document.get("text_config")
    stated = (text_model | document if isinstance(text_model, dict) else document).get(
        "eos_token_id"
    )
    ends = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if not all(type(token) is int for token in ends):
        raise LlamitaError(
            f"{file}: eos_token_id must be a token id or a list of them, not {stated!r}"
        )
    return ends


def _sampling_defaults(file: Path) -> dict[str, Any]:
    generation = without_nulls(read_json(file, optional=True))
    defaults = {name: generation[name] for name in SAMPLING_DEFAULTS if name in generation}
    with naming(file):
        samples = flag({"do_sample": True} | generation, "do_sample")
    return defaults if samples else defaults | {"temperature": 0}
