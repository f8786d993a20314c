"""Weights as plain matrices, for a library that reads no quantized ones."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from llamita.kernels.device import Device
from llamita.kernels.layouts.weights import Weight


class DenseCopies:
    """Each is made at its first use, and lasts as long as its weight."""

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._copies: WeakKeyDictionary[Weight, Tensor] = WeakKeyDictionary()

    def __getitem__(self, weight: Weight) -> Tensor:
        """[padded outputs, inputs]"""
        if weight not in self._copies:
            copy = self._device.zeros(self._dtype, len(weight.scale), weight.inputs)
            for rows in weight.slices():
                copy[rows] = weight.dense(rows)
            self._copies[weight] = copy
        return self._copies[weight]
