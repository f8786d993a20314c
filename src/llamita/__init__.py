"""A minimal, fast inference server for tiny Llama models. In Python, start with `from llamita import LLM`."""

from typing import TYPE_CHECKING

__all__ = ["LLM"]

if TYPE_CHECKING:
    from llamita.server.llm import LLM
else:

    def __getattr__(name: str) -> object:
        """Imports on first use, so that a command that runs no model loads no torch."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from llamita.server.llm import LLM

        return LLM
