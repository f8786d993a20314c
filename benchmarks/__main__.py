"""Every benchmark. Run `python -m benchmarks NAME --help` from the repository's root."""

import argparse
import sys
from importlib import import_module

# Each is imported only when it runs: gpu-check must start without the server's packages.
BENCHMARKS = {
    "speed": "speed.command",
    "start": "start",
    "head": "head",
    "host-cost": "host_cost.command",
    "encoders": "encoders",
    "adapters": "adapters",
    "tool-calls": "tool_calls.command",
    "classify": "classify.command",
    "soak": "soak",
    "gpu-check": "gpu_check.command",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS)
    name = parser.parse_args(sys.argv[1:2]).name
    sys.argv[:2] = [f"python -m benchmarks {name}"]
    sys.exit(import_module(f"benchmarks.{BENCHMARKS[name]}").main())
