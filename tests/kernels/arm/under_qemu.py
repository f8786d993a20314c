"""A pytest plugin for `make arm-check`: the native backend sends each op to its aarch64 build, under qemu."""

import subprocess

import pytest
import torch

from llamita.kernels.cpu import library
from llamita.kernels.cpu.backend import Native
from llamita.kernels.layouts.paged import BLOCK


def pytest_configure():
    """Each test runs for `portable`, and for `neon`, whose ops the host's own library only describes."""
    library.supported_isas = lambda _: ["neon", "portable"]
    Native.pool = property(lambda self: library.ThreadPool(library.load(), "portable", 1))


@pytest.fixture(autouse=True)
def native_is_arm(monkeypatch, tmp_path):
    def run(backend, fields):
        tensors = {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}
        content, offsets, spans = bytearray(1024), {}, {}
        for name, tensor in tensors.items():
            start = tensor.storage_offset() * tensor.itemsize
            end = (
                start
                + (
                    sum(
                        (size - 1) * step
                        for size, step in zip(tensor.shape, tensor.stride(), strict=True)
                    )
                    + 1
                )
                * tensor.itemsize
            )
            end += 2 * BLOCK * 4 * (name == "values")  # the int8 KV's scales follow them
            memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())[start:end]
            offsets[name], spans[name] = len(content), memory
            content += memory.numpy().tobytes() + bytes(-len(memory) % 64)
        Args = backend.pool.Args
        args = bytes(Args(**fields | offsets))
        content[: len(args)] = args
        file = tmp_path / "op"
        file.write_bytes(content)
        pointers = [str(getattr(Args, name).offset) for name in tensors]
        subprocess.run(
            ["qemu-aarch64", "build/arm/run_op", backend.isa, file, *pointers], check=True
        )
        before, after = (
            torch.frombuffer(each, dtype=torch.uint8)
            for each in (content, bytearray(file.read_bytes()))
        )
        for name, memory in spans.items():  # tensors overlap, so only what changed goes back
            old, new = (each[offsets[name] :][: len(memory)] for each in (before, after))
            memory.copy_(new.where(new != old, memory))
        return 0

    monkeypatch.setattr(
        Native, "bind", lambda self, op, config=None: lambda: run(self, self.describe(op, config))
    )
