"""`llamita tune`: measures every backend and tile config on this machine, and saves the choices that `auto` may use."""

from llamita.server.commands.tune.command import add_arguments, run

__all__ = ["add_arguments", "run"]
