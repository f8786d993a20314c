"""Rounding with error feedback, as in GPTQ: later inputs make up for the error of each earlier one."""

from collections.abc import Callable

import torch
from torch import Tensor

DAMPING = 0.1  # of the mean variance. It is large, since the sample is small
RUN = 64  # columns whose errors reach the later ones in one product


def feedback_for(sample: Tensor) -> Tensor:
    """From rows of inputs. Row i says how much of input i's error each later input takes."""
    moments = sample.double().T @ sample.double()
    moments.diagonal().add_(DAMPING * moments.diagonal().mean() + 1e-30)
    factor: Tensor = torch.linalg.cholesky(torch.linalg.inv(moments), upper=True)
    return (factor / factor.diagonal()[:, None]).float()


def compensate(rows: Tensor, feedback: Tensor, rounded: Callable[[Tensor], Tensor]) -> Tensor:
    """The rows, moved so that plain rounding of them gives the least error in a product."""
    columns = rows.T.contiguous()
    for first in range(0, len(columns), RUN):
        end, errors = first + RUN, []
        for index in range(first, end):
            errors.append(columns[index] - rounded(columns[index, :, None])[:, 0])
            columns[index + 1 : end].addr_(feedback[index, index + 1 : end], errors[-1], alpha=-1)
        columns[end:] -= feedback[first:end, end:].T @ torch.stack(errors)
    return columns.T.contiguous()
