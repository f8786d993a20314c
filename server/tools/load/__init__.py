"""`llamita load`: a load test of any OpenAI-compatible server. Only --vary imports torch."""

from llamita.server.tools.load.command import run
from llamita.server.tools.load.options import add_arguments

__all__ = ["add_arguments", "run"]
