"""Finding a model's files, on disk or on the hub."""

import glob
import logging
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from llamita.kernels.errors import LlamitaError
from llamita.model.sources.config_json import read_config
from llamita.model.sources.file_names import ADAPTER_WEIGHTS, INDEX, PACKED_WEIGHTS, SINGLE
from llamita.model.sources.pooling_files import MODULE_FILE, MODULES, POOLING_FILES
from llamita.model.tokenizer.resolve import SETTINGS_FILES, TEMPLATE_FILES, VOCABULARIES
from llamita.model.utils.json_files import read_json, refusing

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    ADAPTER_CONFIG,
    INDEX,
    *SETTINGS_FILES,
    *TEMPLATE_FILES,
    *POOLING_FILES,
)
GGUF_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
# A vision projector, or an importance matrix. A model that was made with one may say so after its quantization.
NOT_A_MODEL = re.compile(r"mmproj|^(?!.*Q\d).*imatrix", re.IGNORECASE)
USUAL_QUANT = "Q4_K_M"  # as in llama.cpp


def locate(name: str, role: str = "`model`", revision: str | None = None) -> Path:
    """The folder or GGUF file of a path or a hub id. What is whole in the hub's cache is used without the network."""
    if found := find(name, role, revision):
        return found
    unlisted = _cached(name, revision, trust=True)
    try:
        return _download(name, unlisted.name if unlisted else revision)
    except LlamitaError:
        raise
    # The hub client passes on the errors of whichever HTTP library it uses.
    except Exception as error:
        if unlisted and _is_readable(unlisted):
            log.warning(
                "Using %s as it is in the hub's cache, which may lack files: %s", name, error
            )
            return unlisted
        raise LlamitaError(
            f"{role} is {name!r}: no such folder, and the download failed: {error}"
        ) from error


def find(name: str, role: str = "`model`", revision: str | None = None) -> Path | None:
    """None for a hub id that would need a download."""
    path, is_gguf = os.path.expanduser(name), name.lower().endswith(".gguf")
    if os.path.isdir(path) or (os.path.isfile(path) and (is_gguf or _starts_as_gguf(path))):
        return Path(path)
    if os.path.exists(path) or name.startswith((".", "/", "~")) or (is_gguf and ":" not in name):
        raise LlamitaError(
            f"{role} is {name!r}, which is not a folder or a GGUF file: use one of those, or a hub id"
        )
    with refusing(f"{role} is {name!r}: no such folder, and it is no hub id", ValueError):
        return _cached(name, revision)


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [folder / SINGLE]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise LlamitaError(f"{folder / INDEX} has no weight_map")
    return [folder / name for name in sorted({str(name) for name in shards.values()})]


def gguf_parts(file: Path) -> list[Path]:
    """All the files of a GGUF that is split, from any one."""
    if not (found := GGUF_PART.search(file.name)):
        return [file]
    numbers = range(1, max(1, int(found[2])) + 1)
    return [
        file.with_name(GGUF_PART.sub(f"-{number:05}-of-{found[2]}", file.name))
        for number in numbers
    ]


def fingerprint(path: Path) -> str:
    """It changes with any file that a conversion reads, and costs no reading."""

    def mark(file: Path) -> object:
        blob, stat = file.resolve(), file.stat()
        # The hub's cache names a file by its content, so a copy of that cache matches.
        if blob.parent.name == "blobs":
            return blob.name, stat.st_size
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    if path.is_dir():
        known = (*SMALL_FILES, *VOCABULARIES, "merges.txt", SINGLE)
        present = [name for name in known if os.path.exists(path / name)]
        present += [file.relative_to(path).as_posix() for file in path.glob("[0-9]*_*/*")]
        names = (*_small_files(present), ADAPTER_WEIGHTS, PACKED_WEIGHTS)
        files = {*(path / name for name in names), *weight_files(path)}
    else:
        files = set(gguf_parts(path))
    return repr([(file.name, mark(file)) for file in sorted(files) if os.path.exists(file)])


def _starts_as_gguf(path: str) -> bool:
    """Ollama keeps its models under names with no suffix."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _is_readable(folder: Path) -> bool:
    with suppress(LlamitaError):
        read_config(folder)
        return True
    return False


def _cached(name: str, revision: str | None, trust: bool = False) -> Path | None:
    """With `trust`, a checkpoint that another program fetched is taken to lack nothing but essentials."""
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    repository, _, quant = name.partition(":")
    try:
        folder = Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=[], local_files_only=True
            )
        )
    except FileNotFoundError:
        return None
    try:
        listed = [file.path for file in get_cached_repo_tree(repository, revision=folder.name)]
    # Another program fetched it, so only the essentials are known to be needed.
    except CachedRepoTreeNotFoundError:
        listed = [str(file.relative_to(folder)) for file in folder.rglob("*")]
        # transformers leaves out the files of sentence-transformers, and without them even a decoder
        # that embeds passes for a chat model. It fetches generation_config.json only to generate.
        generates = "generation_config.json" in listed and MODULES not in listed
        if not quant and ADAPTER_CONFIG not in listed:
            if {SINGLE, INDEX} & set(listed) and not (generates or trust):
                return None
            listed.append("config.json")
            if set(VOCABULARIES).isdisjoint(listed):
                listed.append(VOCABULARIES[0])

    def has(names: Sequence[str | Path]) -> bool:
        return all((folder / each).exists() for each in names)

    with suppress(LlamitaError):  # the hub may have gained that quantization since
        if chosen := _gguf_file(repository, quant, listed):
            return folder / chosen if has(gguf_parts(Path(chosen))) else None
        if has(_small_files(listed)) and has(_large_files(folder, listed)):
            return folder
    return None


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

    from llamita.model.utils.progress import Progress

    repository, _, quant = name.partition(":")

    def fetch(names: Sequence[object], revision: str | None) -> Path:
        """The first file names the commit, since a mirror's summary of a repository can be newer than its files."""
        first = hf_hub_download(repository, str(names[0]), revision=revision, tqdm_class=Progress)
        commit = Path(first.removesuffix(str(names[0]))).name
        patterns = [glob.escape(str(each)) for each in names]
        return Path(
            snapshot_download(
                repository, revision=commit, allow_patterns=patterns, tqdm_class=Progress
            )
        )

    log.info("Downloading %s", name)
    listed = list_repo_files(repository, revision=revision)
    if chosen := _gguf_file(repository, quant, listed):
        return fetch(gguf_parts(Path(chosen)), revision) / chosen
    if not {"config.json", ADAPTER_CONFIG} & set(listed):
        raise LlamitaError(f"{repository} has no config.json, {ADAPTER_CONFIG} or GGUF file")
    # The config comes first, so that a model that cannot be served is refused before its weights are fetched.
    folder = fetch(_small_files(listed), revision)
    if ADAPTER_CONFIG not in listed:
        read_config(folder)
    large = [each for each in _large_files(folder, listed) if each in listed]
    return fetch(large, folder.name) if large else folder


def _small_files(listed: Collection[str]) -> list[str]:
    vocabulary = [name for name in VOCABULARIES if name in listed][:1]
    wanted = (*SMALL_FILES, *vocabulary, *(["merges.txt"] if vocabulary == ["vocab.json"] else []))
    files = [name for name in wanted if name in listed and (name != INDEX or SINGLE not in listed)]
    return files + [name for name in listed if MODULE_FILE.fullmatch(name)]


def _large_files(folder: Path, listed: Collection[str]) -> list[str]:
    """A single file beats an index, which is often left over from an earlier upload."""
    if INDEX in listed and SINGLE not in listed:
        return [str(file.relative_to(folder)) for file in weight_files(folder)]
    return [ADAPTER_WEIGHTS if ADAPTER_CONFIG in listed and SINGLE not in listed else SINGLE]


def _gguf_file(repository: str, quant: str, listed: Collection[str]) -> str | None:
    """The one that is asked for. With none asked for, None unless the repository has only GGUF weights."""
    firsts = (name for name in sorted(listed) if gguf_parts(Path(name))[0] == Path(name))
    files = [
        name for name in firsts if name.lower().endswith(".gguf") and not NOT_A_MODEL.search(name)
    ]
    if not quant and (not files or {SINGLE, INDEX, ADAPTER_CONFIG} & set(listed)):
        return None
    if not quant and len(files) == 1:
        return files[0]
    wanted = quant or USUAL_QUANT
    pattern = rf"(^|[-._/]){re.escape(wanted)}([-._](imat|imatrix|i1))?(\.gguf)?$"
    if matches := [
        name for name in files if re.search(pattern, GGUF_PART.sub("", name), re.IGNORECASE)
    ]:
        return min(matches, key=len)  # Q4_K_M means model-Q4_K_M, and not model-UD-Q4_K_M
    held = f"{', '.join(files)}. Name one as {repository}:QUANT" if files else "no GGUF files"
    raise LlamitaError(f"{repository} has no GGUF file in {wanted}: it has {held}")
