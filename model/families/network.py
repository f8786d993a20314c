"""What every family's forward pass starts from."""

from typing import Literal

import torch
from torch import Tensor

from llamita.kernels.batch import Batch, Field
from llamita.kernels.device import Device
from llamita.kernels.layouts.paged import LayerCache
from llamita.kernels.ops import Gated, Linear, StepShape
from llamita.model.config import Config
from llamita.model.families.rope import rotation_tables
from llamita.model.packed import PackedModel

# What a layer keeps between steps: its KV, or its states as [slots, state_floats].
Cache = LayerCache | Tensor


def first_rows(buffer: Tensor, rows: int, width: int) -> Tensor:
    """Contiguous, in a buffer whose own rows may be wider."""
    return buffer.view(-1)[: min(rows, len(buffer)) * width].view(-1, width)


class Network:
    """A model with the buffers that every layer of every step works in. A smaller step uses their first rows."""

    def __init__(
        self, model: PackedModel, batch: Batch, device: Device, dtype: torch.dtype, most: StepShape
    ) -> None:
        self.model, self.config, self.batch = model, model.config, batch
        self._device, self._dtype, self._most = device, dtype, most
        self.row_bytes = self.logit_row_bytes = 0
        self.residual = self.per_row(self.config.hidden, dtype=torch.float32)
        self.last_residual = self.per_logit_row(self.config.hidden, torch.float32)
        self.rotations = rotation_tables(self.config, most.context, self.residual.device.type)
        self.allocate(self.config)

    def allocate(self, config: Config) -> None:
        """A family's own buffers."""

    def per_row(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        made = self._device.zeros(dtype or self._dtype, self._most.rows, *shape)
        self.row_bytes += made[0].nbytes
        return made

    def per_logit_row(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        made = self._device.zeros(dtype or self._dtype, self._most.logit_rows, width)
        self.logit_row_bytes += made[0].nbytes
        return made

    def linear(
        self,
        index: int,
        role: str,
        x: Tensor,
        out: Tensor,
        live: Field,
        norm: str | None = None,
        epilogue: Literal["store", "add", "gelu"] | Gated = "store",
    ) -> Linear:
        """With a layer's matrix, after any of its norms."""
        before = self.model.norm(f"{index}.{norm}") if norm else None
        return Linear(role, x, self.model.weights[f"{index}.{role}"], out, live, before, epilogue)
