"""`llamita chat`: a conversation in the terminal, or one answer in a pipe."""

from llamita.server.commands.chat.command import add_arguments, run

__all__ = ["add_arguments", "run"]
