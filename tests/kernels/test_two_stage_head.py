"""The head in two stages, on each instruction set here, against the reference's draw from all the logits."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from llamita.kernels import reference
from llamita.kernels.cpu import library
from llamita.kernels.cpu.backend import Native
from llamita.kernels.device import probe
from llamita.kernels.memory.batch import Batch, Chunk
from llamita.kernels.memory.rough_head import MARGIN, rough_head
from llamita.kernels.memory.store import WeightStore
from llamita.kernels.ops import BoundLogits, Linear, Norm, Sample, SecondStage

ROWS, HIDDEN, VOCAB = 16, 330, 3003
FILTERS = [(0, 1, 0), (0, 0.9, 0), (0, 0.3, 0), (5, 1, 0), (0, 1, 0.1), (40, 0.8, 0.01), (1, 1, 0)]


class Head:
    """Its rows and its inputs each have a large mean, as a real one's do."""

    def __init__(self, isa, format):
        torch.manual_seed(0)
        device = probe("cpu", 3, isa)
        self.backend, store = Native(device), WeightStore(device, {"rotated"})
        values = (torch.randn(VOCAB, HIDDEN) + torch.randn(HIDDEN)) * 4 / HIDDEN**0.5
        weight, mean = store.matrix(values, format), torch.randn(HIDDEN)
        x, norm = torch.randn(ROWS, HIDDEN) + mean, Norm(torch.rand(HIDDEN) + 0.5, 1e-5)
        self.batch = Batch(device, ROWS, ROWS, 1, 32)
        self.batch.fill([Chunk([0] * ROWS, 0, [0], ROWS)])
        self.out = torch.empty(ROWS, VOCAB)
        self.exact = Linear("head", x, weight, self.out, self.batch.logit_rows, norm)
        self.bounds = BoundLogits(self.exact, rough_head(weight, mean * norm.gain / 2**0.5, store))
        self.edited = torch.zeros(ROWS, dtype=torch.int32)
        self.edits = torch.stack([torch.ones(ROWS, VOCAB), torch.zeros(ROWS, VOCAB)], dim=1)

    def logits(self, op):
        self.backend.bind(op)()
        return self.out.clone()

    def draws(self, first):
        self.logits(first)
        second = SecondStage(self.bounds, first is self.bounds, self.edited, self.edits)
        self.backend.bind(Sample(self.out, self.batch, second))()
        return self.batch.sampled.host.tolist()

    def check(self, temperatures):
        logits = self.logits(self.exact).minimum(self.logits(self.bounds))
        penalties, added = self.edits.unbind(1)
        logits = torch.where(logits > 0, logits / penalties, logits * penalties) + added
        for temperature, each in itertools.product(temperatures, FILTERS):
            self.batch.set_sampling(
                [(temperature, *each, draw) for draw in torch.rand(ROWS).tolist()]
            )
            reference.sample(Sample(logits, self.batch))
            expected = self.batch.sampled.host.tolist()
            assert self.draws(self.bounds) == self.draws(self.exact) == expected


@pytest.fixture(params=library.supported_isas(library.load()) if library.load() else [])
def isa(request):
    return request.param


@pytest.mark.parametrize("format", ["int8", "fp6", "int5"])
def test_native_bounds_lie_the_stated_margin_above_the_logits(isa, format):
    head = Head(isa, format)
    x = F.rms_norm(head.exact.x, [HIDDEN], *head.exact.norm)
    rough, balance = head.bounds.rough, head.exact.weight.rotated.balance
    distance = ((F.pad(x, (0, -HIDDEN % 64)) - rough.centre) * balance).norm(dim=1, keepdim=True)
    deviations = distance * rough.terms[:, 2].flatten()[:VOCAB] / MARGIN
    gaps = (head.logits(head.bounds) - head.logits(head.exact)) / deviations
    assert gaps.mean() == pytest.approx(MARGIN, abs=0.05)
    assert gaps.std() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("format", ["int8", "int5"])
def test_native_draws_the_same_token_from_either_stage(isa, format):
    Head(isa, format).check([0, 0.8, 1.5])


def test_native_draws_the_same_token_from_either_stage_where_bounds_are_too_low(isa):
    head = Head(isa, "int8")
    head.bounds.rough.terms[:, 2] = 0
    head.check([0, 1])


def test_native_edits_both_stages(isa):
    head = Head(isa, "int8")
    likely = head.logits(head.exact).topk(20).indices
    head.edited[1:] = 1
    head.edits[1:5, 0].scatter_(1, likely[1:5], 1.7)
    head.edits[3:8, 1] = torch.randn(5, VOCAB) * 3
    head.edits[7:12, 1].masked_fill_(torch.rand(5, VOCAB) < 0.99, -torch.inf)
    head.edits[12:, 1] = -torch.inf
    head.edits[13:, 1, -1] = torch.tensor([0, -1e9, 100])
    head.check([0, 1e-6, 1])


def test_native_reads_little_of_the_head_for_a_likely_token(isa):
    head = Head(isa, "int8")
    head.exact.x += head.exact.weight.take(torch.arange(ROWS)) * 5
    bounds = head.logits(head.bounds)
    head.batch.set_sampling([(0, 0, 1, 0, 0)] * ROWS)
    assert head.draws(head.bounds) == list(range(ROWS))
    assert 0 < (head.out != bounds).float().mean() < 0.05


def test_native_finds_a_row_that_is_not_finite(isa):
    head = Head(isa, "int8")
    head.exact.x[3, 7] = torch.nan
    head.batch.set_sampling([(1, 0, 0.9, 0, 0.5)] * ROWS)
    for first in (head.bounds, head.exact):
        assert [row for row, token in enumerate(head.draws(first)) if token < 0] == [3]
