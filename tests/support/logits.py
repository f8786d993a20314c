"""Our logits and those of transformers, on the same tokens."""

import pytest
import torch
from checkpoints import SHAPE
from transformers import AutoModelForCausalLM

from llamita.kernels.batch import Segment
from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.paged import BLOCK
from llamita.model.capacity import Capacity
from llamita.model.convert.quantize import uncalibrated
from llamita.model.runner import Runner
from llamita.model.sources.model_files import ModelFiles
from llamita.server.engine import Engine
from llamita.server.settings import Settings

TOKENS = torch.randint(
    SHAPE["vocab_size"], (100,), generator=torch.Generator().manual_seed(0)
).tolist()
LLAMA3 = {
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def our_logits(
    path, tokens=TOKENS, format="f32", attention="sdpa", linear="reference", adapter=None
):
    """Of every position: a prefill, then three decode steps over its KV."""
    capacity = Capacity(rows=128, logit_rows=128, context=len(tokens), kv_megabytes=16)
    selection = Selection(
        probe("auto" if linear == "triton" else "cpu", 1), format, attention, linear
    )
    source = ModelFiles(str(path), adapter and str(adapter)).source
    runner = Runner(uncalibrated(source, selection), selection, capacity)
    ends, blocks = range(len(tokens) - 3, len(tokens) + 1), list(range(-(-len(tokens) // BLOCK)))
    spans = zip((0, *ends), ends, strict=False)
    return torch.cat(
        [
            runner.logits([Segment(tokens[start:end], start, blocks, end - start)])
            for start, end in spans
        ]
    )


def their_logits(model, tokens=TOKENS):
    if not isinstance(model, torch.nn.Module):
        model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0]


def assert_agree(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5 * theirs.abs().max().item())


def load(model, **settings):
    return Engine.load(Settings(str(model), "cpu", **{"kv_cache_mb": 1, "threads": 1} | settings))


def served_logits(engine, tokens=TOKENS[:32]):
    return engine.runner.logits([Segment(tokens, 0, [0], len(tokens))])


def refusal(model, **settings):
    with pytest.raises(LlamitaError) as error:
        load(model, **settings)
    return str(error.value)
