"""`llamita load`: a load test of any OpenAI-compatible server. Only --vary imports torch."""

from llamita.server.commands.load.command import run
from llamita.server.commands.load.options import add_arguments

__all__ = ["add_arguments", "run"]
