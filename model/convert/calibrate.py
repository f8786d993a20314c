"""How large each input of each matrix tends to be, on a text that comes with llamita.

The model runs in bf16 and one layer at a time, so that only that layer is in memory.
"""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.memory.batch import Batch, Chunk
from llamita.kernels.memory.paged import BLOCK
from llamita.kernels.memory.store import WeightStore
from llamita.kernels.ops import Linear, Norm
from llamita.kernels.registry import Registry
from llamita.model import llama
from llamita.model.convert.fuse import FloatModel
from llamita.model.convert.quantize import one_torch_thread
from llamita.model.kv import KVPool, block_bytes
from llamita.model.packed import MATRICES, PackedModel, vector_names
from llamita.model.progress import Progress
from llamita.model.rope import rotation_tables
from llamita.model.text.tokenizer import Tokenizer

TEXT = Path(__file__).with_name("calibration.txt")
WINDOWS, WINDOW = 4, 256
MOST_ENERGY = 4  # times the median row's: a text's first token has huge activations, which would drown the rest


def calibrate(model: FloatModel, tokenizer: Tokenizer, cpu: Device) -> dict[str, Tensor]:
    config = replace(model.config, layers=1)
    chunks = _windows(tokenizer, config.vocab)
    tokens = [token for chunk in chunks for token in chunk.tokens]
    backends = ("sdpa", "reference") if Registry(cpu).unavailable("linear", "native", "bf16") else ("native", "native")
    selection = Selection(cpu, "bf16", *backends)
    batch = Batch(cpu, len(tokens), 1, len(chunks), WINDOW)
    batch.fill(chunks)
    (cache,) = KVPool(config, cpu, "bf16", WINDOWS * WINDOW // BLOCK * block_bytes(config, "bf16") / 2**20).layers
    buffers = llama.Activations(config, cpu, torch.float32, len(tokens), 1)
    x, squares = buffers.residual, {}

    with one_torch_thread():
        rotations = rotation_tables(model.config, WINDOW)
        vectors = {name: model.vector(name) for name in vector_names(model.config)}
        x.copy_(model.matrix("head" if config.tied else "embedding").values[tokens])
        for index in Progress(range(model.config.layers), "Calibrating"):
            store, weights = WeightStore(cpu, selection.layouts), {}
            for name in (f"{index}.{role}" for role in MATRICES):
                values, bias, _ = model.matrix(name)
                weights[name] = store.matrix(values, "bf16", bias)
            layer = PackedModel(config, "bf16", frozenset(selection.layouts), weights, vectors).layer(index)
            ops = llama.attend(layer, x, buffers.qkv, buffers.attended, rotations[index], cache, batch, WINDOW)
            ops += llama.feed_forward(layer, x, buffers.attended, buffers.gated, batch.rows)
            for op, _, launch, _ in selection.bind(ops, *backends):
                if isinstance(op, Linear):
                    squares[f"{index}.{op.name}"] = _mean_squares(op.x, op.norm)
                launch()
        return squares | {"head": _mean_squares(x, Norm(vectors["final_norm"], config.norm_epsilon))}


def _windows(tokenizer: Tokenizer, vocab: int) -> list[Chunk]:
    """From all over the text, each after BOS if the model uses one."""
    start = tokenizer.encode("")[:1]
    text = tokenizer.encode(TEXT.read_text(encoding="utf-8"), add_special_tokens=False)
    stride, blocks = -(-len(text) // WINDOWS), WINDOW // BLOCK
    windows = [(start + text[first : first + stride])[:WINDOW] for first in range(0, len(text), stride)]
    return [
        Chunk([token % vocab for token in window], 0, range(number * blocks, (number + 1) * blocks), 0)
        for number, window in enumerate(windows)
    ]


def _mean_squares(x: Tensor, norm: Norm | None) -> Tensor:
    squares = (F.rms_norm(x, x.shape[1:], *norm) if norm else x).square().nan_to_num_(0, 0)
    energy = squares.sum(dim=1, keepdim=True)
    return squares.mul_((MOST_ENERGY * energy.median() / energy.clamp(min=1e-30)).clamp(max=1)).mean(dim=0)
