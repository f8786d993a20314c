"""`llamita tune`: measures every backend and tile config on this machine, and saves the choices that `auto` may use."""

from llamita.server.tools.tune.command import add_arguments, run

__all__ = ["add_arguments", "run"]
