"""Rows a second of `llamita batch` against `LLM.chat` on the same prompts, each with its start, in a new process."""

import argparse
import csv
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.rounds import alternate, row
from benchmarks.servers import prompt
from llamita.kernels.device import probe
from llamita.server.commands.output import name_device

SCHEMA = '{"enum": ["legal", "other"]}'
IN_PYTHON = f"""
import csv, sys
from llamita import LLM
LLM().chat([f"Classify: {{row['text']}}" for row in csv.DictReader(open(sys.argv[1]))], schema={SCHEMA})
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with TemporaryDirectory() as folder:
        rows, out = Path(folder, "rows.csv"), Path(folder, "out.jsonl")

        def rate(number: int, *arguments: object) -> float:
            count = options.rows if number else 1
            with rows.open("w", newline="") as file:
                texts = ([f"{each} {prompt(12, each % 20)}"] for each in range(count))
                csv.writer(file).writerows([["text"], *texts])
            out.unlink(missing_ok=True)
            start = time.perf_counter()
            subprocess.run([sys.executable, *map(str, arguments)], check=True)
            return count / (time.perf_counter() - start)

        command = "-m", "llamita.server.cli", "batch", rows, "--out", out
        rates = alternate(
            options.rounds,
            lambda number: rate(
                number, *command, "--prompt=Classify: {text}", f"--schema={SCHEMA}"
            ),
            lambda number: rate(number, "-c", IN_PYTHON, rows),
        )
    print(name_device(probe("cpu")))
    print(*row(f"{options.rows} rows", "LLM.chat", *rates, "rows/s").cells(), sep=" | ")
