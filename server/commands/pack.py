"""`llamita pack`: converts a model into a folder that needs no source and no network."""

import argparse
import shlex
from tempfile import TemporaryFile

from llamita.kernels import formats
from llamita.kernels.device import probe
from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.weights import Layout
from llamita.model.utils.json_files import failing_as
from llamita.server.commands.models import read_settings
from llamita.server.commands.options import file
from llamita.server.loading.engines import chosen_format, early_format, loader_for
from llamita.server.settings import add_flags, add_model_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--out", **file("a new or empty folder", "DIR"), required=True)
    layouts = "rotated is what CPUs read, and rows what GPUs read; each repacks the other (default: this machine's)"
    parser.add_argument("--layout", choices=("rotated", "rows"), help=layouts)
    add_flags(parser, ("model", "adapter", "weights", "device", "threads", "cache_dir"))


def run(args: argparse.Namespace) -> int:
    settings, out = read_settings(args), args.out
    for_gpu = args.layout == "rows" if args.layout else probe(settings.device).kind == "cuda"
    format = early_format(settings)
    if args.layout == "rows" and not formats.get(format).plain:
        raise LlamitaError(f"{format} weights have only the rotated layout")
    with failing_as(f"cannot write to {out}"):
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
    print(f"Packed {loader.name} in {format}, {model.nbytes / 1e6:,.0f} MB. To serve it:")
    print(f"llamita serve {shlex.quote(str(out))}")
    return 0
