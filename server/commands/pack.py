"""`llamita pack`: converts a model into a folder that needs no source and no network."""

import argparse
import os
import shlex
from pathlib import Path
from tempfile import TemporaryFile

from llamita.kernels import formats
from llamita.kernels.device import probe
from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.weights import Layout
from llamita.server.loading.engines import chosen_format, early_format, loader_for
from llamita.server.settings import Settings, add_flags, add_model_argument
from llamita.server.settings.model_list import only_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new or empty folder"
    )
    layouts = "rotated is what CPUs read, and rows what GPUs read; each repacks the other (default: this machine's)"
    parser.add_argument("--layout", choices=("rotated", "rows"), help=layouts)
    add_flags(parser, ("model", "adapter", "weights", "device", "threads", "cache_dir"))


def run(args: argparse.Namespace) -> int:
    settings, out = only_model(Settings.read(os.environ, args)), args.out
    for_gpu = args.layout == "rows" if args.layout else probe(settings.device).kind == "cuda"
    format = early_format(settings)
    if args.layout == "rows" and not formats.get(format).plain:
        raise LlamitaError(f"{format} weights have only the rotated layout")
    try:
        if out.exists() and any(out.iterdir()):
            raise LlamitaError(f"{out} is not empty: --out needs a new or empty folder")
        TemporaryFile(
            dir=next(folder for folder in (out, *out.absolute().parents) if folder.exists())
        ).close()
        loader = loader_for(settings)
        loader.text  # noqa: B018, so that a model that could not be served is refused here
        format = chosen_format(settings, loader, for_gpu)
        layout: Layout = "rows" if for_gpu and formats.get(format).plain else "rotated"
        model = loader.pack(out, format, layout, probe("cpu", settings.threads))
    except OSError as error:
        raise LlamitaError(f"cannot write to {out}: {error.strerror}") from error
    print(f"Packed {loader.name} in {format}, {model.nbytes / 1e6:,.0f} MB. To serve it:")
    print(f"llamita serve {shlex.quote(str(out))}")
    return 0
