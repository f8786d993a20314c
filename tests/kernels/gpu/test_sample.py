"""Sampling on rows that span several programs: on the GPU if there is one, and otherwise in the interpreter."""

import pytest
import torch

from llamita.kernels.batch import Batch, Segment
from llamita.kernels.device import probe
from llamita.kernels.gpu.backend import Triton
from llamita.kernels.ops import Sample
from llamita.kernels.reference import Reference

DEVICE = probe(threads=1)
VOCAB, SAMPLES = (151936, 64) if DEVICE.kind == "cuda" else (4500, 3)
LOGITS = {
    "flat": lambda noise: noise,
    "tied": lambda noise: (noise * 2).round(),
    "negative": lambda noise: noise * 4 - 100,
    "masked": lambda noise: noise.masked_fill(torch.arange(VOCAB) % (VOCAB // 3) != 9, -torch.inf),
    "clustered": lambda noise: noise + 6 * (torch.arange(VOCAB) // 40 == 51),
}


@pytest.mark.parametrize(
    ("shape", "filters"),
    [
        ("flat", (1, 0, 0.9, 0)),
        ("flat", (1, 0, 0.02, 0)),  # more rounds than launches
        ("flat", (5, 135, 0.7, 0)),  # more runs than the shortlist holds
        ("flat", (5, 4000, 1, 0.5)),  # and than there are
        ("tied", (3, 5, 0.5, 0)),
        ("tied", (1e-6, 0, 0, 0)),
        ("negative", (9, 20, 0.8, 0.1)),
        ("masked", (2, 50, 0.9, 0)),
        ("clustered", (9, 3, 1, 0)),
    ],
)
def test_the_token_is_the_references(shape, filters):
    torch.manual_seed(0)
    logits = LOGITS[shape](torch.randn(SAMPLES + 1, VOCAB)).to(DEVICE.kind)
    batch = Batch(DEVICE, SAMPLES, SAMPLES + 1, 1, 64)
    batch.fill([Segment([0] * SAMPLES, 0, [0, 1], SAMPLES)])
    batch.sampling.host[:SAMPLES] = [
        (*filters, uniform) for uniform in torch.rand(SAMPLES).tolist()
    ]
    tokens = []
    for backend in (Triton(DEVICE), Reference(DEVICE)):
        batch.upload()
        batch.sampled.device.fill_(-7)
        backend.bind(Sample(logits, batch))()
        tokens.append(batch.sampled.device.tolist())
    assert tokens[0] == tokens[1] and tokens[0][-1] == -7
