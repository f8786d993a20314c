"""Conversion for the integer kernels, which must know how large each input of each matrix tends to be.

A text that comes with llamita runs through the model as it is converted: each matrix is balanced for the inputs that
reach it, and then multiplies them.
"""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from llamita.kernels import formats
from llamita.kernels.batch import Batch, Segment
from llamita.kernels.device import Device, probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.layouts.paged import BLOCK, blocks_for, head_bytes, layer_caches
from llamita.kernels.layouts.weights import Layout, Weight
from llamita.kernels.ops import Embed, Linear, Op, RopeStore, StepShape
from llamita.kernels.packing.rough_head import make_rough_head
from llamita.kernels.packing.weight_store import WeightStore
from llamita.kernels.reference import normed
from llamita.kernels.registry import Registry
from llamita.model.config import Config
from llamita.model.convert.fuse import FloatModel
from llamita.model.convert.key_statistics import POSITIONS, KeyStatistics, key_statistics
from llamita.model.convert.quantize import one_torch_thread
from llamita.model.families import family_of
from llamita.model.packed import PackedModel
from llamita.model.tokenizer.special_tokens import SpecialTokens
from llamita.model.tokenizer.tokenizer import Tokenizer
from llamita.model.utils.progress import Progress

log = logging.getLogger(__name__)

TEXT = Path(__file__).with_name("calibration.txt")
WINDOWS, WINDOW = 4, 256
SHORT_WINDOWS = 16 * (1, 2, 4, 8, 16)  # tokens of text
MOST_ENERGY = 4  # times the median row's: a text's first token has huge activations, which would drown the rest
MOST_ROUGH_SHARE = 1 / 3  # of the model's bytes, that the head's rough copy may add


def calibrated(
    model: FloatModel,
    tokenizer: Tokenizer,
    format: str,
    layouts: Collection[Layout],
    device: Device,
) -> PackedModel:
    with one_torch_thread():
        conversion = Conversion(model, tokenizer, format, WeightStore(device, layouts))
        for index in Progress(range(model.config.layers), f"Converting to {format}"):
            conversion.add_layer(index)
        return conversion.finish()


class Conversion:
    def __init__(
        self, model: FloatModel, tokenizer: Tokenizer, format: str, store: WeightStore
    ) -> None:
        self._model, self._format, self._store = model, format, store
        config = self._config = model.config
        family = family_of(config)
        cpu = self._cpu = probe("cpu", store.device.threads, store.device.isa)
        lacks_native = Registry(cpu).unavailable("linear", "native", format)
        self._backends = ("sdpa", "reference") if lacks_native else ("native", "native")
        self._selection = Selection(cpu, format, *self._backends)

        segments = _windows(tokenizer, config)
        tokens = [token for segment in segments for token in segment.tokens]
        slots = len(segments) if config.recurrent_layers else 0
        batch = Batch(cpu, len(tokens), 1, len(segments), WINDOW, slots)
        batch.fill(segments)
        self._shape = StepShape(len(tokens), 1, WINDOW, needs_gather=False)
        kv_heads, head_dim = config.kv_heads, config.head_dim
        kv_tokens = BLOCK * sum(len(segment.blocks) for segment in segments)
        memory = cpu.reserve(kv_tokens * kv_heads * head_bytes("bf16", head_dim))
        (self._cache,) = layer_caches(memory.view(torch.bfloat16), 1, kv_heads, head_dim, "cpu")
        self._states = torch.zeros(len(segments), family.state_floats(config))

        # The ops are listed before their weights exist.
        weights = {
            name: Weight(format, spec.outputs, spec.inputs, {}, torch.empty(0), None)
            for name, spec in family.matrices(config).items()
        }
        vectors = {name: model.vector(name) for name in family.vectors(config)}
        self._outline = PackedModel(config, format, frozenset(), weights, vectors)
        largest = self._shape._replace(context=max(WINDOW, min(POSITIONS, config.max_context)))
        self._network = family.network(self._outline, batch, cpu, torch.float32, largest)

        self._weights: dict[str, Weight] = {}
        self._keys: list[KeyStatistics] = []
        table = model.matrix("head" if config.tied else "embedding")
        self._network.residual.copy_(table.values[tokens])
        if not config.tied:
            self._weights["embedding"] = self._quantize("embedding", None, store)
        for op in self._network.embed(self._shape):
            if not isinstance(op, Embed):
                self._run(op)

    def add_layer(self, index: int) -> None:
        cache = self._states if index in self._config.recurrent_layers else self._cache
        for op in self._network.layer(index, cache, self._shape):
            if isinstance(op, RopeStore):
                self._keys.append(key_statistics(op))
            if isinstance(op, Linear):
                name, x = f"{index}.{op.name}", normed(op.x, op.norm)
                op.weight = self._weights[name] = self._quantize(name, x, self._store)
                if self._store.device.kind != "cpu":
                    op.weight = self._quantize(name, x, WeightStore(self._cpu, {"rotated"}))
            self._run(op)

    def finish(self) -> PackedModel:
        store, config = self._store, self._config
        x = self._network.residual
        if not config.pooling:
            x = normed(x, self._outline.norm("final_norm"))
            self._weights["head"] = self._quantize("head", x, store)
        vectors = {name: store.vector(each) for name, each in self._outline.vectors.items()}
        model = PackedModel(config, self._format, frozenset(store.layouts), self._weights, vectors)
        # An encoder reads each key once, over a short text, which does not repay rounding it.
        suits_int8 = config.causal and all(each.suits_int8 for each in self._keys)
        if config.causal and not suits_int8:
            log.info(
                "The KV cache stays in bf16 by default, since int8 would blur this model's attention"
            )
        head, rough = self._weights.get("head"), None
        if store.device.kind == "cpu" and head and head.rotated:
            rough = make_rough_head(head, x.nan_to_num(0, 0, 0), store)
        return replace(
            model,
            rough_head=rough if rough and rough.nbytes <= MOST_ROUGH_SHARE * model.nbytes else None,
            key_transform=store.keep(*(each.transform[None] for each in self._keys)),
            kv_format="int8" if suits_int8 else "bf16",
        )

    def _run(self, op: Op) -> None:
        self._selection.plan([op], *self._backends).program.run()

    def _quantize(self, name: str, x: Tensor | None, store: WeightStore) -> Weight:
        values, bias, fp8_scale = self._model.matrix(name)
        format = formats.get(self._format).of(name.rpartition(".")[2])
        if x is None:  # a table, whose width costs no time
            format = "bf16" if format == "int8" and not self._config.causal else format
            return store.matrix(values, format, bias, fp8_scale)
        # A stored vector outlives its request, and these models are small enough for the slower way.
        sample = x.nan_to_num(0, 0, 0) if self._config.pooling else None
        return store.matrix(values, format, bias, fp8_scale, _mean_squares(x), sample)


def _windows(tokenizer: Tokenizer, config: Config) -> list[Segment]:
    """From all over the text, each after BOS if the model uses one, or between an encoder's special tokens."""
    text = tokenizer.encode(TEXT.read_text(encoding="utf-8"), add_special_tokens=False)
    stride = -(-len(text) // WINDOWS)
    parts = [text[first : first + stride] for first in range(0, len(text), stride)]
    if config.pooling:
        # In a query, the special tokens are much of the text.
        stride = len(text) // len(SHORT_WINDOWS)
        parts += [text[at * stride :][:length] for at, length in enumerate(SHORT_WINDOWS)]
        specials = SpecialTokens(tokenizer)
        room = min(WINDOW, config.max_context) - specials.size
        windows = [specials.around(part[:room]).tokens for part in parts]
    else:
        windows = [(tokenizer.encode("")[:1] + part)[:WINDOW] for part in parts]
    segments, blocks = [], range(0)
    for window in filter(None, windows):
        blocks = range(blocks.stop, blocks.stop + blocks_for(len(window)))
        segments.append(Segment([token % config.vocab for token in window], 0, blocks, 0))
    return segments


def _mean_squares(x: Tensor) -> Tensor:
    squares = x.square().nan_to_num_(0, 0)
    energy = squares.sum(dim=1, keepdim=True)
    return squares.mul_(
        (MOST_ENERGY * energy.median() / energy.clamp(min=1e-30)).clamp(max=1)
    ).mean(dim=0)
