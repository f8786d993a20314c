"""`llamita cache`: the converted models that are kept, and their sizes."""

import argparse
import os

from llamita.kernels.errors import LlamitaError
from llamita.model.convert.cache import cache_root, clear, list_entries
from llamita.server.settings import Settings, add_flags
from llamita.server.tools import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove them all; tuning tables stay")
    add_flags(parser, ("cache_dir",))


def run(args: argparse.Namespace) -> int:
    root = cache_root(Settings.read(os.environ, args).cache_dir)
    if root is None:
        print("The cache is off.")
        return 0
    try:
        entries = list(list_entries(root))
        if args.clear:
            clear(root)
    except OSError as error:
        raise LlamitaError(
            f"cannot {'clear' if args.clear else 'read'} {error.filename}: {error.strerror}"
        ) from error
    if entries and not args.clear:
        rows = [(entry.source, entry.form, f"{entry.nbytes / 1e6:,.1f}") for entry in entries]
        print(output.markdown(("model", "form", "MB"), rows, 2))
    megabytes = sum(entry.nbytes for entry in entries) / 1e6
    total = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {megabytes:,.1f} MB"
    print(f"Removed {total}, from {root}" if args.clear else f"{total}, in {root}")
    return 0
