"""What earlier runs have done of a batch, by their records."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from llamita.server.tools.batch.disk_map import DiskMap
from llamita.server.tools.batch.layouts import Done
from llamita.server.tools.batch.results import Results
from llamita.server.tools.batch.rows import Json
from llamita.server.tools.batch.tasks import REQUEST_DIGITS, Batch

LARGEST_LIMIT = 16_384  # of an earlier run's --max-tokens that is looked for


def take_stock(batch: Batch, results: Results, done: DiskMap) -> Batch:
    """Fills `done` with digests, and returns the batch in the version that the file began in."""
    runs: list[Batch] = []
    with DiskMap() as known, DiskMap() as answers:
        for record in results.earlier():
            if record.failed:
                continue
            if record.digest not in known:
                runs.append(_run_that_wrote(record, batch, results))
                for task in runs[-1].tasks():
                    known.add(task.digest)
            answers[record.digest] = json.dumps(record).encode()

        if runs:
            batch = replace(batch, version=runs[0].version)
        elif results.has_error_of(replace(batch, version=1).tasks()):
            batch = replace(batch, version=1)
        results.check_ending(batch.tasks())
        for now in batch.tasks() if runs else ():
            for run in runs:
                digest = now.digest if run == batch else run.task(now.id, now.row).digest
                if stored := answers.get(digest):
                    results.keep(now, record := Done(*json.loads(stored)))
                    # A reply that ended by itself is the same under any higher limit.
                    if not record.cut or digest == now.digest:
                        done.add(now.digest)
                        break
    return batch


def _run_that_wrote(record: Done, batch: Batch, results: Results) -> Batch:
    # By the digest alone, since a spreadsheet may have changed the id, as from 007 to 7.
    for run in (batch, replace(batch, version=1)):
        if any(task.digest == record.digest for task in run.tasks()):
            return run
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
            changed = "the model's weights or other files changed, or its settings on a server"
            raise results.foreign(f"was begun before {changed}")
    raise results.foreign()


def _earlier_options(batch: Batch) -> Iterator[Json]:
    """The present ones, or those with a lower --max-tokens. A digest does not tell which, so each is tried."""
    yield batch.options
    if batch.template and not batch.labels:
        for limit in range(1, min(batch.options.get("max_tokens", math.inf), LARGEST_LIMIT + 1)):
            yield batch.options | {"max_tokens": limit}
