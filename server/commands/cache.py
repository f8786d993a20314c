"""`llamita cache`: the converted models that are kept, and their sizes."""

import argparse
import os

from llamita.kernels.errors import LlamitaError
from llamita.model.convert.cache import Entry, cache_root, clear, list_entries
from llamita.server.commands import output
from llamita.server.settings import Settings, add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--clear", action="store_true", help="remove them all; tuning tables stay")
    add("--remove", metavar="MODEL", help="remove one model, in every format and with any adapter")
    add_flags(parser, ("cache_dir",))


def run(args: argparse.Namespace) -> int:
    root = cache_root(Settings.read(os.environ, args).cache_dir)
    if root is None:
        print("The cache is off.")
        return 0
    removes = args.clear or args.remove is not None
    try:
        entries = list(list_entries(root))
        if args.clear:
            clear(root)
        elif removes:
            entries = _entries_of(args.remove, entries)
            clear(root, {entry.source for entry in entries})
    except OSError as error:
        raise LlamitaError(
            f"cannot {'clear' if removes else 'read'} {error.filename}: {error.strerror}"
        ) from error
    if entries and not removes:
        rows = [(entry.source, entry.variant, f"{entry.nbytes / 1e6:,.1f}") for entry in entries]
        print(output.markdown(("model", "form", "MB"), rows, 2))
    megabytes = sum(entry.nbytes for entry in entries) / 1e6
    total = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {megabytes:,.1f} MB"
    print(f"Removed {total}, from {root}" if removes else f"{total}, in {root}")
    return 0


def _entries_of(model: str, entries: list[Entry]) -> list[Entry]:
    """A merged adapter's source is `model + adapter`, and either names it."""
    path = os.path.expanduser(model)
    names = {model, os.path.abspath(path), os.path.realpath(path)} if model else set()
    found = [each for each in entries if names & {each.source, *each.source.split(" + ")}]
    if not found:
        kept = ", ".join(dict.fromkeys(each.source for each in entries)) or "nothing"
        raise LlamitaError(f"the cache has no {model!r}; it has {kept}")
    return found
