"""The table that `llamita tune` saves and `auto` reads. docs/measuring.md describes it, and it outlives releases."""

import hashlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Mapping
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from llamita.kernels.cpu.backend import Native
from llamita.kernels.dispatch.selection import KernelChoice, Selection
from llamita.kernels.errors import LlamitaError
from llamita.model.convert.cache import cache_folders

log = logging.getLogger(__name__)

VERSION = 1  # rises only if a field changes its meaning or goes, and then the older versions must still be read
SHAPE = ("vocab", "hidden", "intermediate", "layers", "heads", "kv_heads", "head_dim")
KEY = re.compile(r"(linear) \w+ rows=\d+|(attention) rows=\d+ context=\d+")


class StoredChoice(BaseModel, strict=True):
    backend: str
    config: str | None


class StoredTable(BaseModel, strict=True, extra="allow"):
    """The other keys name what it was measured on."""

    version: Literal[1]
    kernels: str
    choices: dict[str, StoredChoice]


class TuningTable:
    """The file for one device, model shape and weight format. The default cache is searched too."""

    def __init__(self, cache_dir: str | None, selection: Selection, config: object) -> None:
        self.selection = selection
        device = selection.device
        details = (
            {"isa": Native(device).isa, "threads": device.threads} if device.kind == "cpu" else {}
        )
        self.subject = {
            "device": {"kind": device.kind, "name": device.name, **details},
            "shape": {name: getattr(config, name) for name in SHAPE},
            "weights": selection.format,
        }
        digest = hashlib.sha256(json.dumps(self.subject, sort_keys=True).encode()).hexdigest()[:16]
        self._paths = [folder / f"tuning-{digest}.json" for folder in cache_folders(cache_dir)]
        self.path = self._paths[0]

    def apply(self) -> bool:
        """Hands the saved choices to the selection. Whatever is wrong with the file costs only a warning."""
        self.path = next(filter(os.path.exists, self._paths), self.path)
        try:
            self.selection.use_tuned(self._choices(json.loads(self.path.read_bytes())))
            return True
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            problem = f"it cannot be read ({error.strerror})"
        except ValidationError as error:
            problem = f"it is damaged at {error.errors()[0]['loc']}"
        except (ValueError, RecursionError) as error:
            problem = f"it is damaged ({error})"
        except LlamitaError as error:
            problem = str(error)
        log.warning(
            "Using the defaults and not %s, because %s. `llamita tune` replaces it",
            self.path,
            problem,
        )
        return False

    def check_writable(self) -> None:
        """Call it before measuring, so that a run is not lost."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()
        except OSError as error:
            raise self._unwritable(error) from error

    def save(self, choices: Mapping[str, KernelChoice]) -> None:
        """A server that starts meanwhile reads the old table or the new one, never a part."""
        saved = {key: choice._asdict() for key, choice in choices.items()}
        document = {
            "version": VERSION,
            **self.subject,
            "kernels": self._kernels(),
            "choices": saved,
        }
        draft = self.path.with_suffix(f".{os.getpid()}.tmp")
        self.check_writable()
        try:
            draft.write_text(json.dumps(document, indent=2) + "\n")
            draft.replace(self.path)
        except OSError as error:
            raise self._unwritable(error) from error
        finally:
            draft.unlink(missing_ok=True)

    def _choices(self, document: Any) -> dict[str, KernelChoice]:
        match document:
            case {"version": int(version)} if version > VERSION:
                raise LlamitaError(
                    f"it has version {version}, and this release reads up to {VERSION}"
                )
        table = StoredTable.model_validate(document)
        if other := [name for name, value in self.subject.items() if document.get(name) != value]:
            raise LlamitaError(f"it does not match this run's {' and '.join(other)}")
        if table.kernels != self._kernels():
            raise LlamitaError("it is stale: the kernels have changed since it was measured")
        return {key: self._choice(key, entry) for key, entry in table.choices.items()}

    def _choice(self, key: str, entry: StoredChoice) -> KernelChoice:
        if not (found := KEY.fullmatch(key)):
            raise ValueError(f"{key!r} is not an op")
        if reason := self.selection.untunable(found[1] or found[2], entry.backend):
            raise LlamitaError(f"it gives {key!r} to {entry.backend!r}, and {reason}")
        return KernelChoice(entry.backend, entry.config)

    def _kernels(self) -> str:
        """A digest of the code that was timed."""
        on_gpu = self.selection.device.kind == "cuda"
        folder = Path(__file__).parents[2] / "kernels" / ("gpu" if on_gpu else "cpu")
        digest = hashlib.sha256()
        for file in sorted(folder.rglob("*.py" if on_gpu else "*.so")):
            digest.update(file.read_bytes())
        for package in ("torch", "triton") if on_gpu else ():
            digest.update(" ".join(each.version for each in distributions(name=package)).encode())
        return digest.hexdigest()[:16]

    def _unwritable(self, error: OSError) -> LlamitaError:
        return LlamitaError(
            f"cannot write {self.path}: {error.strerror}. `cache_dir` names another folder"
        )
