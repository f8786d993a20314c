"""How large each input of each matrix tends to be, on a text that comes with llamita.

The model runs in bf16 and one layer at a time, so that only that layer is in memory.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.memory.batch import Batch, Chunk
from llamita.kernels.memory.paged import BLOCK, head_bytes, layer_caches
from llamita.kernels.memory.store import WeightStore
from llamita.kernels.ops import Linear, Norm
from llamita.kernels.registry import Registry
from llamita.model.capacity import StepShape
from llamita.model.convert.fuse import FloatModel
from llamita.model.convert.quantize import one_torch_thread
from llamita.model.families import family_of
from llamita.model.packed import PackedModel
from llamita.model.progress import Progress
from llamita.model.text.tokenizer import Tokenizer

TEXT = Path(__file__).with_name("calibration.txt")
WINDOWS, WINDOW = 4, 256
MOST_ENERGY = 4  # times the median row's: a text's first token has huge activations, which would drown the rest


def calibrate(model: FloatModel, tokenizer: Tokenizer, cpu: Device) -> dict[str, Tensor]:
    config, family = model.config, family_of(model.config)
    chunks = _windows(tokenizer, config.vocab)
    tokens = [token for chunk in chunks for token in chunk.tokens]
    backends = (
        ("sdpa", "reference")
        if Registry(cpu).unavailable("linear", "native", "bf16")
        else ("native", "native")
    )
    selection = Selection(cpu, "bf16", *backends)
    batch = Batch(cpu, len(tokens), 1, len(chunks), WINDOW)
    batch.fill(chunks)
    _, kv_heads, head_dim = family.cache_shape(config)
    memory = cpu.reserve(WINDOWS * WINDOW * kv_heads * head_bytes("bf16", head_dim))
    (cache,) = layer_caches(memory.view(torch.bfloat16), 1, kv_heads, head_dim, pack=2)
    shape, matrices = StepShape(len(tokens), 1, WINDOW), family.matrices(config)

    with one_torch_thread():
        buffers = family.Activations(config, cpu, torch.float32, shape)
        x, squares = buffers.residual, {}
        vectors = {name: model.vector(name) for name in family.vectors(config)}
        x.copy_(model.matrix("head" if config.tied else "embedding").values[tokens])
        for index in Progress(range(config.layers), "Calibrating"):
            store, weights = WeightStore(cpu, selection.layouts), {}
            for name in (name for name in matrices if name.startswith(f"{index}.")):
                values, bias, _ = model.matrix(name)
                weights[name] = store.matrix(values, "bf16", bias)
            part = PackedModel(config, "bf16", frozenset(selection.layouts), weights, vectors)
            ops = family.layer(part, index, buffers, cache, batch, shape)
            for op, _, launch, _ in selection.bind(ops, *backends):
                if isinstance(op, Linear):
                    squares[f"{index}.{op.name}"] = _mean_squares(op.x, op.norm)
                launch()
        return squares | {
            "head": _mean_squares(x, Norm(vectors["final_norm"], config.norm_epsilon))
        }


def _windows(tokenizer: Tokenizer, vocab: int) -> list[Chunk]:
    """From all over the text, each after BOS if the model uses one."""
    start = tokenizer.encode("")[:1]
    text = tokenizer.encode(TEXT.read_text(encoding="utf-8"), add_special_tokens=False)
    stride, blocks = -(-len(text) // WINDOWS), WINDOW // BLOCK
    windows = [
        (start + text[first : first + stride])[:WINDOW] for first in range(0, len(text), stride)
    ]
    return [
        Chunk(
            [token % vocab for token in window], 0, range(number * blocks, (number + 1) * blocks), 0
        )
        for number, window in enumerate(windows)
    ]


def _mean_squares(x: Tensor, norm: Norm | None) -> Tensor:
    squares = (F.rms_norm(x, x.shape[1:], *norm) if norm else x).square().nan_to_num_(0, 0)
    energy = squares.sum(dim=1, keepdim=True)
    return squares.mul_(
        (MOST_ENERGY * energy.median() / energy.clamp(min=1e-30)).clamp(max=1)
    ).mean(dim=0)
