"""The model that a tool measures, and the room that it needs."""

import argparse
from dataclasses import replace
from pathlib import Path

from llamita.kernels.errors import LlamitaError
from llamita.kernels.memory.paged import BLOCK, padded_head_dim
from llamita.model.config import Config
from llamita.model.files import read_json
from llamita.model.runner import Capacity
from llamita.model.sources.checkpoint import SHAPES, Checkpoint, RandomWeights, Source
from llamita.model.sources.hub import locate
from llamita.server.settings import Settings
from llamita.server.tools.options import at_least, one_of


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    shapes = f"random weights in place of the model, so nothing is downloaded: {', '.join(SHAPES)}"
    parser.add_argument("--shape", type=one_of(SHAPES), metavar="NAME", help=shapes)
    parser.add_argument("--layers", type=at_least(1), metavar="N", help="give --shape this many layers")


def open_source(args: argparse.Namespace, settings: Settings) -> tuple[str, Source]:
    """The weights that the arguments ask for, and what to call them."""
    if args.shape and args.model:
        raise LlamitaError("--shape and --model each name the weights: give one of them")
    if args.layers and not args.shape:
        raise LlamitaError("--layers needs --shape")
    if not args.shape:
        return settings.model, Checkpoint(locate(settings.model))
    config = SHAPES[args.shape]
    cut = f", {args.layers} layer{'s' * (args.layers > 1)}" if args.layers else ""
    return f"{args.shape} (random weights{cut})", RandomWeights(replace(config, layers=args.layers or config.layers))


def local_config(model: str) -> Config | None:
    """None for a hub model that has not been downloaded."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    if (folder := Path(model).expanduser()).is_dir():
        return Config.from_json(read_json(folder / "config.json"))
    try:
        cached = try_to_load_from_cache(model, "config.json")
    except HFValidationError as error:
        raise LlamitaError(f"LLAMITA_MODEL is {model!r}: use a checkpoint's folder or a hub id") from error
    return Config.from_json(read_json(Path(cached))) if isinstance(cached, str) else None


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def kv_bytes(config: Config, tokens: int, itemsize: int) -> int:
    """Of one sequence, in whole blocks."""
    values = 2 * config.layers * config.kv_heads * padded_head_dim(config.head_dim)
    return blocks_for(tokens) * BLOCK * values * itemsize


def capacity_for(
    config: Config, context: int, rows: int, logit_rows: int, sequences: int = 1, kv_itemsize: int = 4
) -> Capacity:
    """Just enough for this many sequences of this length."""
    return Capacity(rows, logit_rows, sequences, context, sequences * kv_bytes(config, context, kv_itemsize) / 2**20)
