"""The metadata and the tensors of a GGUF file, through the `gguf` package."""

from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.weights import row_slices
from llamita.model.sources.hub import gguf_parts
from llamita.model.utils.json_files import reading, refusing

LONGEST_LIST = 1 << 21  # far more than any vocabulary's merges


class StoredTensor(NamedTuple):
    file: Path
    offset: int
    nbytes: int
    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]

    def split_off(self, rows: int) -> tuple["StoredTensor", "StoredTensor"]:
        """The rows before its last ones, and those."""
        kept = max(self.shape[0] - rows, 0)
        cut = self.nbytes // max(self.shape[0], 1) * kept
        rest = self.shape[0] - kept, *self.shape[1:]
        return (
            self._replace(nbytes=cut, shape=(kept, *self.shape[1:])),
            self._replace(offset=self.offset + cut, nbytes=self.nbytes - cut, shape=rest),
        )

    def values(self) -> Tensor:
        """Read anew each time, so that none of the file stays resident."""
        width = self.shape[-1]
        rows = np.fromfile(self.file, np.uint8, self.nbytes, offset=self.offset).reshape(
            *self.shape[:-1] or [1], -1
        )
        halves = {
            gguf.GGMLQuantizationType.F16: torch.float16,
            gguf.GGMLQuantizationType.BF16: torch.bfloat16,
        }
        if self.type in halves:
            return torch.from_numpy(rows).view(halves[self.type]).view(self.shape)
        values = torch.empty(len(rows), width)
        try:
            with np.errstate(all="ignore"):  # a damaged scale is reported by its result
                for some in row_slices(len(rows), width):
                    values[some] = torch.from_numpy(gguf.dequantize(rows[some], self.type))
        except NotImplementedError as error:
            supported = "F32, F16, BF16, and the Q, K, IQ and TQ quantizations"
            raise LlamitaError(
                f"{self.file} has {self.type.name} tensors; supported are {supported}"
            ) from error
        return values.view(self.shape)


def read_gguf(file: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    metadata: dict[str, Any] = {}
    tensors = {}
    for part in gguf_parts(file):
        problem = "which is damaged, cut short, or not a little-endian GGUF of version 2 or 3"
        errors = ValueError, KeyError, IndexError, OverflowError, RecursionError
        with refusing(f"cannot read {part}, {problem}", *errors), reading(part):
            reader = _CheckedReader(part)
            metadata = {name: field.contents() for name, field in reader.fields.items()} | metadata
        for each in reader.tensors:
            shape = tuple(reversed(each.shape.tolist()))
            tensors[each.name] = StoredTensor(
                part, each.data_offset, each.n_bytes, each.tensor_type, shape
            )
    return metadata, tensors


class _CheckedReader(gguf.GGUFReader):
    """The library's own reads on past the end of a damaged file, and is several times slower."""

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: object = None
    ) -> NDArray[Any]:
        if self.byte_order != "I":
            raise ValueError("its bytes are swapped")
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if (
            int(raw_type) == gguf.GGUFValueType.ARRAY
            and self._get(orig_offs + 4, np.uint64)[0] > LONGEST_LIST
        ):
            raise ValueError("a list is impossibly long")
        return super()._get_field_parts(orig_offs, int(raw_type))
