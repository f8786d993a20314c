"""Finding a model's files, on disk or on the hub."""

import logging
import os
from pathlib import Path

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Config
from llamita.model.files import read_json

log = logging.getLogger(__name__)

TEXT_FILES = [
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
]
SMALL_FILES = [*TEXT_FILES, "model.safetensors.index.json"]


def locate(model: str) -> Path:
    """The folder of a path or a hub id. A model that is whole in the cache is used without the network."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return Path(path)
    if os.path.exists(path) or model.startswith((".", "/", "~")):
        raise LlamitaError(f"`model` is {model!r}, which is not a folder: use a checkpoint's folder or a hub id")
    try:
        return _cached(model) or _download(model)
    except LlamitaError:
        raise
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        raise LlamitaError(f"`model` is {model!r}: no such folder, and the download failed: {error}") from error


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise LlamitaError(f"{index} has no weight_map")
    return [folder / name for name in sorted({str(name) for name in shards.values()})]


def fingerprint(folder: Path) -> str:
    """It changes with any file that a conversion reads, and costs no reading."""

    def mark(file: Path) -> object:
        blob, stat = file.resolve(), file.stat()
        if blob.parent.name == "blobs":  # the hub's cache names a file by its content, so a copy of that cache matches
            return blob.name, stat.st_size
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    files = {*(folder / name for name in SMALL_FILES), *weight_files(folder), *folder.glob("*.safetensors")}
    return repr([(file.name, mark(file)) for file in sorted(files) if os.path.exists(file)])


def _cached(model: str) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(model, allow_patterns=SMALL_FILES, local_files_only=True))
    except FileNotFoundError:
        return None
    has_tokenizer = (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists()
    is_whole = has_tokenizer and all(file.exists() for file in (folder / "config.json", *weight_files(folder)))
    return folder if is_whole else None


def _download(model: str) -> Path:
    from huggingface_hub import snapshot_download

    from llamita.model.progress import Progress

    log.info("Downloading %s", model)
    # The config comes first, so that a model that cannot be served is refused before its weights are fetched.
    folder = Path(snapshot_download(model, allow_patterns=SMALL_FILES, tqdm_class=Progress))
    Config.from_json(read_json(folder / "config.json"))
    weights = [str(file.relative_to(folder)) for file in weight_files(folder)]
    return Path(snapshot_download(model, revision=folder.name, allow_patterns=weights, tqdm_class=Progress))
