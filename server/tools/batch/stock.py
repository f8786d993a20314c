"""What earlier runs have done of a batch, by their records."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from llamita.server.requests.fields import Json
from llamita.server.tools.batch.layouts import Done
from llamita.server.tools.batch.results import Results
from llamita.server.tools.batch.seen import Seen
from llamita.server.tools.batch.tasks import REQUEST_DIGITS, Batch

LARGEST_LIMIT = 16_384  # of an earlier run's --max-tokens that is looked for


def take_stock(batch: Batch, results: Results, done: Seen, failed: Seen) -> Batch:
    """Fills both sets with digests, and returns the batch in the version that the file began in."""
    runs: list[Batch] = []
    with Seen() as known, Seen() as ended, Seen() as cut:
        for record in results.earlier():
            if record.failed:
                failed.add(record.digest)
                continue
            if record.digest not in known:
                runs.append(_run_that_wrote(record, batch, results))
                for task in runs[-1].tasks():
                    known.add(task.digest)
            (cut if record.cut else ended).add(record.digest)

        if runs:
            batch = replace(batch, version=runs[0].version)
        elif any(task.digest in failed for task in replace(batch, version=1).tasks()):
            batch = replace(batch, version=1)
        results.check_ending(batch.tasks())
        for run in runs:
            for then, now in zip(run.tasks(), batch.tasks(), strict=True):
                # A reply that ended by itself is the same under any higher limit.
                if then.digest in ended or now.digest in cut:
                    done.add(now.digest)
    return batch


def _run_that_wrote(record: Done, batch: Batch, results: Results) -> Batch:
    tasks = [task for task in batch.tasks() if record.is_of(task)]
    has_other_weights = False
    for options in _earlier_options(batch) if tasks else ():
        for version, task in product((batch.version, 1), tasks):
            run = replace(batch, options=options, version=version)
            digest = run.task(task.id, task.row).digest
            if digest == record.digest:
                return run
            has_other_weights |= digest[:REQUEST_DIGITS] == record.digest[:REQUEST_DIGITS]
        if has_other_weights:
            raise results.foreign("was begun before the model's weights or other files changed")
    raise results.foreign()


def _earlier_options(batch: Batch) -> Iterator[Json]:
    """The present ones, or those with a lower --max-tokens. A digest does not tell which, so each is tried."""
    yield batch.options
    if batch.template:
        for limit in range(1, min(batch.options.get("max_tokens", math.inf), LARGEST_LIMIT + 1)):
            yield batch.options | {"max_tokens": limit}
