"""The host's CPU time for each token or text, on models so small that their kernels cost next to nothing.

That is what bounds a GPU, or many cores. A unit is the time of one json.dumps of a chunk, which cancels the machine's
speed.
"""

import argparse
import json
import re
import time
import timeit
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.host_cost.generation import generation_costs

CHUNK = {
    "id": "cmpl-" + "0" * 32,
    "object": "text_completion",
    "created": 1,
    "model": "a model",
    "choices": [{"index": 0, "text": " word", "finish_reason": None}],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the names of cases")
    parser.add_argument(
        "--source", type=Path, help="another build's src, for the HTTP cases of tokens"
    )
    options = parser.parse_args()

    def wanted(name: str) -> bool:
        return bool(re.search(options.only, name))

    with TemporaryDirectory() as folder:
        costs = generation_costs(Path(folder), wanted, options.source)
        if wanted("embeddings") and not options.source:
            from benchmarks.host_cost.embeddings import embedding_costs  # slow to import

            costs = chain(costs, embedding_costs())
        for name, microseconds in costs:
            print(f"{name}: {microseconds:.1f} us, {microseconds / unit():.1f} units", flush=True)
    return 0


def unit() -> float:
    timer = timeit.Timer(lambda: json.dumps(CHUNK), timer=time.process_time)
    return min(timer.repeat(repeat=5, number=10000)) * 100
