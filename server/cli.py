"""The `llamita` command."""

import argparse
import os
import signal
import sys
from importlib import import_module, metadata

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.terminal import printable
from llamita.server.logs import start_logging
from llamita.server.settings import Settings, name_variables, variable

# Each module has add_arguments(parser) and run(args) -> exit status. Only the one asked for is imported.
COMMANDS = {
    "serve": ("http.serve", "Run the HTTP server"),
    "chat": ("commands.chat.command", "Talk to a model in the terminal"),
    "batch": (
        "commands.batch.command",
        "Answer every row of a file, and go on after an interruption",
    ),
    "pack": ("commands.pack", "Convert a model into a folder that serves anywhere"),
    "cache": ("commands.cache", "List or remove the models that were converted"),
    "backends": (
        "commands.backends",
        "Show every backend, whether it runs here, and the choice for each length",
    ),
    "load": ("commands.load.command", "Load-test any OpenAI-compatible server"),
    "bench": ("commands.bench.command", "Measure speed and peak memory in process"),
    "tune": (
        "commands.tune.command",
        "Measure this machine and save the best backend and tile for each shape",
    ),
    "quality": ("commands.quality", "Compare each weight format with float32 on a text"),
}


def _log_settings(args: argparse.Namespace) -> Settings:
    """Only these, since each command reads its own once the log has started."""
    names = "log_level", "log_format", "config"
    variables = {key: os.environ[key] for key in map(variable, names) if key in os.environ}
    flags = {name: getattr(args, name, None) for name in names}
    return Settings.read(variables, argparse.Namespace(**flags))


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="llamita", description="A minimal, fast inference server for tiny Llamas."
    )
    parser.add_argument(
        "--version", action="version", version=f"llamita {metadata.version('llamita')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # In a container, where the kernel would drop a SIGTERM that came while the model loads.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, frame: os._exit(128 + number))
    try:
        for name, (module_name, summary) in COMMANDS.items():
            command = commands.add_parser(name, help=summary, description=summary)
            if argv[:1] == [name]:
                module = import_module(f"llamita.server.{module_name}")
                module.add_arguments(command)
                command.set_defaults(run=module.run)
        args = parser.parse_args(argv)
        start_logging(_log_settings(args))
        return int(args.run(args))
    except LlamitaError as error:
        lines = name_variables(str(error)).splitlines()  # libraries' reasons span several
        print("llamita:", *map(printable, filter(None, lines)), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
