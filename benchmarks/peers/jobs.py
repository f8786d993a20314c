"""How a peer's own Python takes its jobs. Each line of input is a JSON list of a job's name and arguments."""

import json
import os
import sys
from collections.abc import Callable

THREADS, CONTEXT = map(int, sys.argv[1:])


def serve(*jobs: Callable[..., object]) -> None:
    """Each gets one line in answer. Whatever else is printed goes to stderr."""
    by_name = {job.__name__: job for job in jobs}
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(by_name[name](*arguments)), file=answers, flush=True)
