"""The registry of weight formats. Each is the module of its name. Importing this one does not load torch."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llamita.kernels.formats.base import Format

# f32, which tests and commands measure against, is not a setting.
NAMES = ("fp8", "bf16", "int8", "fp6", "int5", "int4")


def get(name: str) -> "Format":
    format: Format = import_module(f"{__name__}.{name}").FORMAT
    return format
