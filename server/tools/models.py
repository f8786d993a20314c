"""The model that a tool measures, and the room that it needs."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.memory.paged import BLOCK
from llamita.model.config import Config
from llamita.model.convert.cache import cache_root
from llamita.model.convert.folder import packed_format
from llamita.model.convert.origin import Origin
from llamita.model.convert.quantize import uncalibrated
from llamita.model.files import read_json
from llamita.model.kv import block_bytes
from llamita.model.packed import PackedModel
from llamita.model.runner import Capacity
from llamita.model.sources.random_weights import SHAPES, RandomWeights
from llamita.server.settings import Settings
from llamita.server.tools.options import at_least, one_of


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    shapes = f"random weights in place of the model, so nothing is downloaded: {', '.join(SHAPES)}"
    parser.add_argument("--shape", type=one_of(SHAPES), metavar="NAME", help=shapes)
    parser.add_argument("--layers", type=at_least(1), metavar="N", help="give --shape this many layers")


class Shape(NamedTuple):
    """Stands where an Origin would, with random weights."""

    name: str
    config: Config

    def load(self, selection: Selection, share: bool = True, keep: bool = False) -> PackedModel:
        return uncalibrated(RandomWeights(self.config), selection)


def open_model(args: argparse.Namespace, settings: Settings) -> Origin | Shape:
    if args.shape and args.model:
        raise LlamitaError("--shape and --model each name the weights: give one of them")
    if args.layers and not args.shape:
        raise LlamitaError("--layers needs --shape")
    if not args.shape:
        return Origin(settings.model, cache_root(settings.cache_dir))
    config = SHAPES[args.shape]
    cut = f", {args.layers} layer{'s' * (args.layers > 1)}" if args.layers else ""
    return Shape(f"{args.shape} (random weights{cut})", replace(config, layers=args.layers or config.layers))


def default_format(args: argparse.Namespace, settings: Settings) -> str:
    return settings.weights_for(None if args.shape else packed_format(settings.model))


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


def kv_bytes(config: Config, tokens: int, kv_format: str) -> int:
    """Of one sequence, in whole blocks."""
    return blocks_for(tokens) * block_bytes(config, kv_format)


def capacity_for(
    config: Config, context: int, rows: int, logit_rows: int, sequences: int = 1, kv_format: str = "f32"
) -> Capacity:
    """Just enough for this many sequences of this length."""
    return Capacity(rows, logit_rows, sequences, context, sequences * kv_bytes(config, context, kv_format) / 2**20)
