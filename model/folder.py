"""Finding a model's files, on disk or on the hub, and reading the JSON ones."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config

log = logging.getLogger(__name__)

SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model"]


def locate(model: str) -> Path:
    """The folder of a path or a hub id. A model that is whole in the cache is used without the network."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    if folder.exists() or model.startswith((".", "/", "~")) or not model:
        raise LlamitaError(f"LLAMITA_MODEL is {model!r}, which is not a folder")

    from huggingface_hub import snapshot_download, try_to_load_from_cache

    with suppress(ValueError):  # a malformed id is reported below
        cached = try_to_load_from_cache(model, "config.json")
        if isinstance(cached, str) and _is_whole(Path(cached).parent):
            return Path(cached).parent
    log.info("Downloading %s", model)
    try:
        # The config comes first, so that another architecture is refused before its weights are fetched.
        folder = Path(snapshot_download(model, allow_patterns=SMALL_FILES, ignore_patterns=["*/*"]))
        Config.from_json(read_json(folder / "config.json"))
        snapshot_download(model, allow_patterns=[file.name for file in weight_files(folder)])
    except LlamitaError:
        raise
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        reason = " ".join(str(error).split())
        raise LlamitaError(f"LLAMITA_MODEL is {model!r}: no such folder, and the hub gave: {reason}") from error
    return folder


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise LlamitaError(f"{index} has no weight_map")
    return [folder / name for name in sorted({str(name) for name in shards.values()})]


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LlamitaError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise LlamitaError(f"{path} must hold a JSON object")
    return content


def _is_whole(folder: Path) -> bool:
    has_tokenizer = (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists()
    return has_tokenizer and all(file.exists() for file in weight_files(folder))
