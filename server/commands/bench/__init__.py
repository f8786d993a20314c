"""`llamita bench`: speed and peak memory in process, over lengths, batch sizes, backends and weight formats."""

from llamita.server.commands.bench.command import add_arguments, run

__all__ = ["add_arguments", "run"]
