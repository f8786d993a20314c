"""The engine, usable without HTTP: `Engine.load().generate("Once upon a time").text`."""

from llamita.server.engine.engine import Engine
from llamita.server.engine.params import RequestError, SamplingParams
from llamita.server.engine.sequence import Sequence

__all__ = ["Engine", "RequestError", "SamplingParams", "Sequence"]
