"""The TOML file of `--config`: settings at its top, and a table under `models` for each model."""

import difflib
import logging
import os
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from llamita.kernels.errors import LlamitaError

log = logging.getLogger(__name__)

ENCODER_SETTINGS = ("default_prompt", "default_prompt_name", "truncate", "truncation_side")
# Those that a model's table may set. The others belong to the process.
MODEL_SETTINGS = (
    *("model", "model_names", "adapter", "weights", "attention", "linear", "kv_format"),
    *("max_context", "max_batch", "max_queue", "kv_cache_mb", "prefix_cache", "reasoning"),
    *("speculate", "draft_model", "draft_weights", "share_weights", "self_check", "warm_up"),
    *ENCODER_SETTINGS,
)
PATHS = ("model", "adapter", "draft_model", "cache_dir")


class ConfigFile(NamedTuple):
    settings: dict[str, Any]
    models: dict[str, dict[str, Any]]


def read_config_file(path: str, known: Collection[str]) -> ConfigFile:
    file = Path(path).expanduser()
    try:
        settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LlamitaError(f"cannot read {path}, which is `config`: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise LlamitaError(f"{path} is not TOML in UTF-8: {error}") from error
    if settings.pop("dependent_launch", None) is not None:
        log.warning("%s: dependent_launch is no setting any more, and can be removed", path)
    models = settings.pop("models", {})
    if not isinstance(models, dict) or not all(isinstance(each, dict) for each in models.values()):
        raise LlamitaError(f"{path}: each model needs a table of its own, such as [models.chat]")
    if isinstance(stray := settings.get("model"), dict) and dict in map(type, stray.values()):
        raise LlamitaError(f"{path}: a model's table is [models.NAME], not [model.NAME]")
    _check_names(path, settings, set(known) - {"config"})
    for name, table in models.items():
        if shared := sorted((table.keys() & set(known)) - set(MODEL_SETTINGS)):
            raise LlamitaError(f"{path} [models.{name}]: {shared[0]} goes above the first table")
        _check_names(f"{path} [models.{name}]", table, MODEL_SETTINGS)
    for table in (settings, *models.values()):
        table |= {name: _beside(file, table[name]) for name in PATHS if name in table}
    return ConfigFile(settings, models)


def _check_names(where: str, table: dict[str, Any], known: Collection[str]) -> None:
    for name in table.keys() - set(known):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"; is it {close[0]}?" if close else ""
        if isinstance(table[name], dict) and not close:
            hint = '; a table is [models.NAME], with quotes around a name such as "Qwen2.5"'
        raise LlamitaError(f"{where}: {name} is not a setting{hint}")


def _beside(file: Path, value: Any) -> Any:
    """A path that starts with ./ or ../ is from the file's folder."""
    match value:
        case list():
            return [_beside(file, each) for each in value]
        case dict():
            return {name: _beside(file, each) for name, each in value.items()}
        case str() if value.startswith(("./", "../")):
            return os.path.abspath(file.parent / value)
        case str() if "=" in value:
            name, _, source = value.partition("=")
            return f"{name}={_beside(file, source)}"
    return value
