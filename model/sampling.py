"""The ops from a step's logits to its tokens and their logprobs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llamita.kernels.batch import Batch
from llamita.kernels.device import Device
from llamita.kernels.ops import Op, ProcessLogits, Sample, TopLogprobs
from llamita.kernels.sampling import COLUMN
from llamita.kernels.token_tables import TokenTables


class Logprobs(NamedTuple):
    """From the model's own distribution, before penalties, temperature and filters."""

    chosen: float
    top: list[tuple[int, float]]


class Sampler:
    def __init__(self, device: Device, logits: Tensor, batch: Batch, sequences: int) -> None:
        rows, vocab = logits.shape
        self.tables = TokenTables(device, vocab, sequences, rows)
        self._processed = device.zeros(logits.dtype, rows, vocab)
        self._batch = batch

    def ops(self, plain: Sample, processed: bool, scored: bool) -> list[Op]:
        logits, batch = plain.logits, self._batch
        ops: list[Op] = [plain]
        if processed or scored:  # Sample may overwrite the logits that it is given
            process = ProcessLogits(logits, self._processed[: len(logits)], self.tables, batch)
            ops = [process, replace(plain, logits=process.out, process=process)]
        return [*ops, TopLogprobs(logits, batch)] if scored else ops

    def read_logprobs(self, params: NDArray[np.float32]) -> list[Logprobs | None]:
        scored, tops = params[:, [COLUMN.scored, COLUMN.top_logprobs]].astype(int).T.tolist()
        rows = self._batch.logprobs.host[: len(params), : 1 + 2 * max(tops)]
        tokens, values = rows[:, 1::2].astype(int).tolist(), rows[:, ::2].tolist()
        return [
            Logprobs(row[0], list(zip(listed[:top], row[1:], strict=False))) if wanted else None
            for wanted, top, listed, row in zip(scored, tops, tokens, values, strict=True)
        ]
