"""The model that a command measures, and the room that it needs."""

import argparse
import os
from dataclasses import replace
from typing import NamedTuple

from llamita.kernels.batch import Segment
from llamita.kernels.device import Device
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.paged import blocks_for
from llamita.model.capacity import Capacity
from llamita.model.config import Config
from llamita.model.convert.loader import ModelLoader
from llamita.model.convert.quantize import uncalibrated
from llamita.model.kv import block_bytes
from llamita.model.packed import PackedModel
from llamita.model.sources.random_weights import SHAPES, RandomWeights
from llamita.server.commands.options import count, one_of, refuse
from llamita.server.commands.output import counted
from llamita.server.loading.engines import chosen_format, loader_for
from llamita.server.settings import DEFAULT_WEIGHTS, Settings
from llamita.server.settings.model_list import only_model

Step = list[Segment]


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    shapes = f"random weights in place of the model, so nothing is downloaded: {', '.join(SHAPES)}"
    parser.add_argument("--shape", type=one_of(SHAPES), metavar="NAME", help=shapes)
    parser.add_argument("--layers", **count("give --shape this many layers"))


def read_settings(args: argparse.Namespace) -> Settings:
    return only_model(Settings.read(os.environ, args))


class RandomModel(NamedTuple):
    """Stands where a ModelLoader would, with random weights."""

    name: str
    config: Config

    def load(self, selection: Selection, share: bool = True, keep: bool = False) -> PackedModel:
        return replace(uncalibrated(RandomWeights(self.config), selection), kv_format="int8")


def open_model(args: argparse.Namespace, settings: Settings) -> ModelLoader | RandomModel:
    if args.shape and args.model:
        raise LlamitaError("--shape and --model each name the weights: give one of them")
    if args.shape and args.adapter:
        raise LlamitaError("--adapter needs a model, and --shape has random weights")
    if not args.shape:
        refuse(args, ["layers"], "needs --shape")
        return open_generator(settings)
    config = SHAPES[args.shape]
    cut = f", {counted(args.layers, 'layer')}" if args.layers else ""
    layers = args.layers or config.layers
    # At least one layer must have attention.
    recurrent = [index for index in config.recurrent_layers if index < layers][: layers - 1]
    config = replace(config, layers=layers, recurrent_layers=tuple(recurrent))
    return RandomModel(f"{args.shape} (random weights{cut})", config)


def open_generator(settings: Settings) -> ModelLoader:
    loader = loader_for(settings)
    if loader.config.pooling:
        advice = {
            "embed": "`llamita load --embeddings` measures a server",
            "rerank": "`llamita serve` answers /v1/rerank with it",
            "classify": "`llamita serve` answers /v1/classify with it",
        }[loader.config.task]
        raise LlamitaError(
            f"{loader.name} does not generate text, which this command needs; {advice}"
        )
    return loader


def default_format(
    model: ModelLoader | RandomModel | None, settings: Settings, device: Device
) -> str:
    if isinstance(model, ModelLoader):
        return chosen_format(settings, model, device.kind == "cuda")
    return settings.weights or DEFAULT_WEIGHTS


def capacity_for(
    config: Config,
    context: int,
    rows: int,
    logit_rows: int,
    sequences: int = 1,
    kv_format: str = "f32",
) -> Capacity:
    """Just enough for this many sequences of this length."""
    megabytes = sequences * blocks_for(context) * block_bytes(config, kv_format) / 2**20
    return Capacity(rows, logit_rows, sequences, context, megabytes, slots=sequences)
