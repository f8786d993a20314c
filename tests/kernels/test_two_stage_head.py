"""The head in two stages, on each instruction set here, against the reference's sample from all the logits."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from llamita.kernels import reference
from llamita.kernels.batch import Batch, Segment
from llamita.kernels.cpu import head as two_stages
from llamita.kernels.cpu import library
from llamita.kernels.cpu.backend import Native
from llamita.kernels.device import probe
from llamita.kernels.ops import Linear, Norm, ProcessLogits, Sample
from llamita.kernels.packing.rough_head import MARGIN, make_rough_head
from llamita.kernels.packing.weight_store import WeightStore
from llamita.kernels.sampling import RowParams
from llamita.kernels.token_tables import IN_PROMPT, TokenTables

ROWS, HIDDEN, VOCAB = 16, 330, 3003
FILTERS = [(0, 1, 0), (0, 0.9, 0), (0, 0.3, 0), (5, 1, 0), (0, 1, 0.1), (40, 0.8, 0.01), (1, 1, 0)]


def lopsided(rows, spread):
    mean, direction = torch.randn(2, HIDDEN)
    return torch.randn(rows, HIDDEN) + mean + torch.randn(rows, 1) * spread * direction


class Head:
    """Its rows and its inputs each have a large mean and a direction of large variance, as a real one's do."""

    def __init__(self, isa, format):
        torch.manual_seed(0)
        device = probe("cpu", 3, isa)
        self.backend, store = Native(device), WeightStore(device, {"rotated"})
        weight = store.matrix(lopsided(VOCAB, 0.25) * 4 / HIDDEN**0.5, format)
        x, sample = lopsided(ROWS + 200, 0.6).tensor_split([ROWS])
        norm = Norm(torch.rand(HIDDEN) + 0.5, 1e-5)
        self.batch = Batch(device, ROWS, ROWS, 1, 32)
        self.batch.fill([Segment([0] * ROWS, 0, [0], ROWS)])
        self.out = torch.empty(ROWS, VOCAB)
        rough = make_rough_head(weight, F.rms_norm(sample, [HIDDEN], *norm), store)
        self.exact = Linear("head", x, weight, self.out, self.batch.logit_rows, norm, rough=rough)
        self.bounds = replace(self.exact, only_sampled=True)
        tables = TokenTables(device, VOCAB, ROWS, ROWS)
        self.process = ProcessLogits(self.out, torch.empty_like(self.out), tables, self.batch)
        self.processed = False

    def set_params(self, settings):
        more = [
            (self.processed and row > 0, self.processed and row > 6, False, row, 1.7)
            for row in range(ROWS)
        ]
        params = [RowParams(*each, *rest) for each, rest in zip(settings, more, strict=True)]
        self.batch.set_params(np.array(params, np.float32))

    def logits(self, op):
        self.backend.bind(op)()
        return self.out.clone()

    def samples(self, first):
        self.logits(first)
        sample = Sample(self.out, self.batch, first)
        if self.processed:
            self.backend.bind(self.process)()
            sample = Sample(self.process.out, self.batch, first, self.process)
        self.backend.bind(sample)()
        return self.batch.sampled.host.tolist()

    def check(self, temperatures):
        logits = self.logits(self.exact).minimum(self.logits(self.bounds))
        processed = torch.empty_like(logits)
        for temperature, each in itertools.product(temperatures, FILTERS):
            self.set_params(
                [(temperature, *each, uniform) for uniform in torch.rand(ROWS).tolist()]
            )
            reference.process_logits(replace(self.process, logits=logits, out=processed))
            reference.sample(Sample(processed, self.batch))
            expected = self.batch.sampled.host.tolist()
            assert self.samples(self.bounds) == self.samples(self.exact) == expected


@pytest.fixture(autouse=True)
def any_rows_are_rough(monkeypatch):
    monkeypatch.setattr(two_stages, "MAX_ROUGH_ROWS", ROWS)


@pytest.fixture(params=library.supported_isas(library.load()) if library.load() else [])
def isa(request):
    return request.param


@pytest.mark.parametrize("format", ["int8", "fp6", "int5"])
def test_native_bounds_lie_the_stated_margin_above_the_logits(isa, format):
    head = Head(isa, format)
    x = F.rms_norm(head.exact.x, [HIDDEN], *head.exact.norm)
    rough, balance = head.bounds.rough, head.exact.weight.rotated.balance
    away = (F.pad(x, (0, -HIDDEN % 64)) - rough.centre) * balance
    distance = (away - away @ rough.directions.T @ rough.directions).norm(dim=1, keepdim=True)
    assert distance.mean() < 0.95 * away.norm(dim=1).mean()
    deviations = distance * rough.terms[:, 2].flatten()[:VOCAB] / MARGIN
    gaps = (head.logits(head.bounds) - head.logits(head.exact)) / deviations
    assert gaps.mean() == pytest.approx(MARGIN, abs=0.05)
    assert gaps.std() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("format", ["int8", "int5"])
def test_native_samples_the_same_token_from_either_stage(isa, format):
    Head(isa, format).check([0, 0.8, 1.5])


def test_native_samples_the_same_token_from_either_stage_where_bounds_are_too_low(isa):
    head = Head(isa, "int8")
    head.bounds.rough.terms[:, 2] = 0
    head.check([0, 1])


def test_native_processes_both_stages(isa):
    head = Head(isa, "int8")
    likely = head.logits(head.exact).topk(20).indices
    tables, head.processed = head.process.tables, True
    tables.counts[1:5].scatter_(1, likely[1:5], IN_PROMPT)
    tables.bias[3:8] = torch.randn(5, tables.width) * 3
    tables.bias[13:, VOCAB - 1] = torch.tensor([0, -1e9, 100])
    allowed = np.zeros((ROWS, VOCAB), bool)
    allowed[7:12], allowed[13:, -1] = torch.rand(5, VOCAB) > 0.99, True
    tables.set_masks(dict(enumerate(map(bytes, np.packbits(allowed, 1, "little")))))
    head.check([0, 1e-6, 1])


def test_native_reads_little_of_the_head_for_a_likely_token(isa):
    head = Head(isa, "int8")
    head.exact.x += head.exact.weight.take(torch.arange(ROWS)) * 5
    bounds = head.logits(head.bounds)
    head.set_params([(0, 0, 1, 0, 0)] * ROWS)
    assert head.samples(head.bounds) == list(range(ROWS))
    assert 0 < (head.out != bounds).float().mean() < 0.05


def test_native_finds_a_row_that_is_not_finite(isa):
    head = Head(isa, "int8")
    head.exact.x[3, 7] = torch.nan
    head.set_params([(1, 0, 0.9, 0, 0.5)] * ROWS)
    for first in (head.bounds, head.exact):
        assert [row for row, token in enumerate(head.samples(first)) if token < 0] == [3]
