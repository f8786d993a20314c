"""A packed folder: what `llamita pack` writes, and what the cache keeps. docs/formats.md describes it.

Importing this does not load torch.
"""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from llamita.kernels import formats
from llamita.kernels.errors import LlamitaError
from llamita.model.sources.file_names import PACKED_WEIGHTS
from llamita.model.utils.json_files import read_json, reading

VERSION = 4  # rises when an older release could misread a folder. Every earlier version must still be read
MANIFEST = "llamita.json"
TEXT = "text.json"


def is_packed(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (
        (folder / PACKED_WEIGHTS).exists() and not any(folder.glob("model*.safetensors"))
    )


def packed_format(model: str) -> str | None:
    """The format that a packed folder says it is in. `check_folder` reports whatever is wrong with one."""
    stated = read_json(Path(os.path.expanduser(model), MANIFEST), optional=True).get("weights")
    return stated if stated in formats.NAMES else None


def write_folder(
    folder: Path, metadata: Mapping[str, object], fill: Callable[[Path], object]
) -> None:
    """Into a new or empty folder. The manifest comes last, so one that was cut off is never taken for whole."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        fill(folder)
        files = {file.name: _describe(file) for file in sorted(folder.iterdir())}
        (folder / MANIFEST).write_text(
            json.dumps({"version": VERSION, **metadata, "files": files}, indent=2) + "\n"
        )
    except BaseException:
        for file in folder.iterdir():
            file.unlink()
        raise


def check_folder(folder: Path) -> dict[str, Any]:
    """Returns the manifest, if every file is as it was written."""
    if not (folder / MANIFEST).exists():
        raise _damaged(folder / MANIFEST, "is missing, so packing or copying did not finish")
    manifest: dict[str, Any] = read_json(folder / MANIFEST)
    match manifest:
        case {"version": int(version)} if version > VERSION:
            problem = f"is packed in version {version}, and this llamita reads up to {VERSION}"
            raise LlamitaError(
                f"{folder} {problem}: upgrade llamita, or pack the model again with this one"
            )
        case {"version": 1 | 2 | 3 | 4, "files": dict(files)} if PACKED_WEIGHTS in files:
            pass
        case _:
            raise _damaged(folder / MANIFEST, "lacks its version or its list of files")
    present = {file.name for file in folder.iterdir() if file.is_file()}
    for name, expected in files.items():
        if name not in present:
            raise _damaged(folder / name, "is missing")
        if _describe(folder / name) != expected:
            raise _damaged(folder / name, "was cut short or changed")
    return manifest


def _damaged(file: Path, fault: str) -> LlamitaError:
    return LlamitaError(f"the packed model is damaged: {file} {fault}. Copy or pack it again")


def _describe(file: Path) -> dict[str, object]:
    with reading(file), file.open("rb") as opened:
        digest = hashlib.file_digest(opened, xxh3_64).hexdigest()
        return {"bytes": file.stat().st_size, "xxh3": digest}
