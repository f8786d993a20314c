"""`llamita batch`: answers every row of a file, and goes on where it was after an interruption."""

from llamita.server.commands.batch.command import add_arguments, run

__all__ = ["add_arguments", "run"]
