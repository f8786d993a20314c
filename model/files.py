"""Reading a model's JSON files."""

import json
import os
from pathlib import Path
from typing import Any

from llamita.kernels.errors import LlamitaError


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not os.path.exists(path):
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise LlamitaError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise LlamitaError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise LlamitaError(f"{path} must hold a JSON object")
    return content
