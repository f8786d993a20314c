"""The table of docs/performance.md. Each ratio is the median over rounds that run its two sides in alternation."""

import argparse
from pathlib import Path

from benchmarks.speed import (
    against_build,
    against_ceilings,
    against_itself,
    against_llama_cpp,
    against_transformers,
    curve,
    draft,
)
from llamita.kernels.device import probe
from llamita.server.commands.output import describe_device, markdown, name_device, print_json

COMPARISONS = {
    "curve": curve.curve,
    "llama.cpp": against_llama_cpp.short_prompt,
    "llama.cpp-long": against_llama_cpp.long_prompt,
    "llama.cpp-avx2": against_llama_cpp.held_to_avx2,
    "transformers": against_transformers.prefill,
    "bandwidth": against_ceilings.one_stream,
    "compute": against_ceilings.sixteen_streams,
    "http": against_itself.http,
    "int8-kv": against_itself.int8_kv,
    "isas": against_itself.instruction_sets,
    "two-servers": against_itself.two_servers,
    "speculation": against_itself.speculation,
    "draft": draft.draft,
    "build": against_build.build,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=["all", *COMPARISONS])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=probe("cpu").threads)
    parser.add_argument(
        "--peer", type=Path, default="build/peer", help="a venv with llama-cpp-python[server]"
    )
    parser.add_argument(
        "--peer-avx2", type=Path, default="build/peer-avx2", help="the same, built for AVX2 only"
    )
    parser.add_argument(
        "--runtimes",
        type=Path,
        default="build/runtimes",
        help="a venv with the other peers",
    )
    parser.add_argument(
        "--build", type=Path, help="for build: another checkout, with its kernels built"
    )
    parser.add_argument("--text", type=Path, help="for curve: the text that quality is measured on")
    parser.add_argument(
        "--sizes",
        nargs="+",
        choices=curve.DECODE_STEPS,
        default=list(curve.DECODE_STEPS),
        help="for curve",
    )
    parser.add_argument("--plot", type=Path, help="for curve: where to draw it")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    device = probe("cpu", options.threads)
    rows = [
        row
        for name, compare in COMPARISONS.items()
        if name in options.names or ("all" in options.names and name != "build")
        for row in compare(options)
    ]
    if options.json:
        print_json({"device": describe_device(device), "rows": [row._asdict() for row in rows]})
    else:
        print(f"{name_device(device)}; {options.rounds} rounds")
        print(
            markdown(
                ["Work", "Against", "llamita", "Other", "Ratio", "Range"],
                (row.cells() for row in rows),
                labels=2,
            )
        )
