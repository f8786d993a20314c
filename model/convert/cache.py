"""Where converted models are kept: a folder for each source, holding a packed folder for each variant of it.

Importing this does not load torch.
"""

import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from filelock import FileLock, Timeout
from xxhash import xxh3_64_hexdigest

from llamita.kernels.errors import LlamitaError
from llamita.model.convert.folder import MANIFEST, check_folder, write_folder
from llamita.model.sources.file_names import PACKED_WEIGHTS

log = logging.getLogger(__name__)
T = TypeVar("T")

SOURCE = "source.txt"


class Entry(NamedTuple):
    source: str
    variant: str
    nbytes: int
    folder: Path


def cache_folders(setting: str | None) -> list[Path]:
    """The one that the setting names, if any, and then the default."""
    named = [setting] if setting and setting.lower() != "off" else []
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "llamita")
    return [Path(os.path.expanduser(folder)) for folder in (*named, default)]


def cache_root(setting: str | None) -> Path | None:
    """For converted models. None if none is to be stored."""
    if setting and setting.lower() == "off":
        return None
    return cache_folders(setting)[0] / "converted"


def list_entries(root: Path) -> Iterator[Entry]:
    for source_folder in _source_folders(root):
        source = os.fsdecode((source_folder / SOURCE).read_bytes())
        for folder in sorted(source_folder.glob("*/")):
            variant = folder.name.partition("-")[2] + (
                "" if (folder / MANIFEST).exists() else " (unfinished)"
            )
            yield Entry(
                source, variant, sum(file.stat().st_size for file in folder.iterdir()), folder
            )


def clear(root: Path, sources: Collection[str] | None = None) -> None:
    """Of these sources, or of all. A server that has mapped an entry keeps its pages."""
    for source_folder in _source_folders(root):
        if sources is None or os.fsdecode((source_folder / SOURCE).read_bytes()) in sources:
            shutil.rmtree(source_folder)


class SourceCache:
    """`stamp` changes with anything that would convert the source differently."""

    def __init__(self, root: Path | None, source: str, stamp: str) -> None:
        self._source, self._stamp = os.fsencode(source), xxh3_64_hexdigest(os.fsencode(stamp))
        label = re.sub(r"[^\w.]+", "-", Path(source).name, flags=re.ASCII)[:60]
        self._folder = root and root / f"{label}-{xxh3_64_hexdigest(self._source)}"
        self._writable = False
        self._damaged: set[str] = set()

    def read(self, variant: str, load: Callable[[Path], T]) -> T | None:
        if not self._folder or not os.path.exists((entry := self._entry(variant)) / MANIFEST):
            return None
        try:
            check_folder(entry)
            return load(entry / PACKED_WEIGHTS)
        except Exception:  # whatever is wrong with an entry, the source can replace it
            if variant not in self._damaged:
                log.warning("Converting again, because the cache's entry %s is damaged", entry)
            self._damaged.add(variant)
            return None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """One process at a time converts a source. The system frees the lock of one that is killed."""
        with ExitStack() as stack:
            if folder := self._folder:
                with self._or_do_without():
                    folder.mkdir(parents=True, exist_ok=True)
                    lock = FileLock(folder / "lock")
                    try:
                        stack.enter_context(lock.acquire(blocking=False))
                    except Timeout:
                        log.info("Waiting for another process that is converting this model")
                        stack.enter_context(lock.acquire())
                    (folder / SOURCE).write_bytes(self._source)
                    self._writable = True
            yield

    def write(self, variant: str, save: Callable[[Path], object]) -> bool:
        """Within `writing`. It first removes the entries that are outdated, or that a killed process left."""
        if self._folder and self._writable:
            with self._or_do_without():
                for old in self._folder.glob("*/"):
                    if old == self._entry(variant) or not (
                        old.name.startswith(self._stamp) and (old / MANIFEST).exists()
                    ):
                        shutil.rmtree(old)
                write_folder(self._entry(variant), {}, lambda folder: save(folder / PACKED_WEIGHTS))
        return self._writable

    def _entry(self, variant: str) -> Path:
        assert self._folder
        return self._folder / f"{self._stamp}-{variant}"

    @contextmanager
    def _or_do_without(self) -> Iterator[None]:
        try:
            yield
        except (OSError, LlamitaError) as error:
            self._writable = False
            reason = getattr(error, "strerror", None) or error
            log.warning(
                "Cannot write to the cache in %s (%s), so the next start converts again",
                self._folder,
                reason,
            )


def _source_folders(root: Path) -> list[Path]:
    return sorted(file.parent for file in root.glob(f"*-{'[0-9a-f]' * 16}/{SOURCE}"))
