"""Generation's speed. Each ratio is the median over rounds that run its two sides in alternation."""

import argparse

from benchmarks.speed import curve, speculation
from llamita.kernels.device import probe
from llamita.server.commands.output import describe_device, markdown, name_device, print_json

COMPARISONS = {"curve": curve.race, "speculation": speculation.ngrams, "draft": speculation.draft}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=COMPARISONS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=probe("cpu").threads)
    parser.add_argument("--json", action="store_true")
    curve.add_arguments(parser)
    options = parser.parse_args()

    device = probe("cpu", options.threads)
    rows = [row for name in options.names for row in COMPARISONS[name](options)]
    if options.json:
        print_json({"device": describe_device(device), "rows": [row._asdict() for row in rows]})
    else:
        print(f"{name_device(device)}; {options.rounds} rounds")
        columns = ["Work", "Against", "llamita", "Other", "Ratio", "Range"]
        print(markdown(columns, (row.cells() for row in rows), labels=2))
