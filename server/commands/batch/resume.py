"""What earlier runs have done of a batch, by their records."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from llamita.server.commands.batch.csv_file import cell
from llamita.server.commands.batch.disk_map import DiskMap
from llamita.server.commands.batch.input_file import InputRow
from llamita.server.commands.batch.output_file import OutputFile
from llamita.server.commands.batch.requests import REQUEST_DIGITS, BatchRequest, BatchSpec
from llamita.server.commands.batch.results import ForeignFile, StoredResult
from llamita.server.commands.output import Json

LARGEST_LIMIT = 16_384  # of an earlier run's --max-tokens that is looked for


def find_answered(batch: BatchSpec, results: OutputFile, done: DiskMap) -> BatchSpec:
    """Fills `done` with digests, and returns the batch in the version that the file began in."""
    runs: list[BatchSpec] = []
    with DiskMap() as known, DiskMap() as answers:
        for record in results.earlier():
            if record.failed:
                continue
            if record.digest not in known:
                runs.append(_run_that_wrote(record, batch))
                for request in runs[-1].requests():
                    known.add(request.digest)
            answers[record.digest] = json.dumps(record).encode()

        oldest = replace(batch, version=1)
        if runs:
            batch = replace(batch, version=runs[0].version)
        elif results.has_error_of(oldest.requests()):
            batch = oldest
        results.check_ending(chain(batch.requests(), oldest.requests()))
        for now in batch.requests() if runs else ():
            for run in runs:
                digest = now.digest if run == batch else run.request(now.id, now.row).digest
                if stored := answers.get(digest):
                    results.keep(now, record := StoredResult(*json.loads(stored)))
                    # A reply that ended by itself is the same under any higher limit.
                    if not record.cut or digest == now.digest:
                        done.add(now.digest)
                        break
    return batch


def _run_that_wrote(record: StoredResult, batch: BatchSpec) -> BatchSpec:
    # By the digest alone, since a spreadsheet may have changed the id, as from 007 to 7.
    versions = batch, replace(batch, version=1)
    for run in versions:
        if any(request.digest == record.digest for request in run.requests()):
            return run
    requests = [
        (each.version, request)
        for each in versions
        for request in each.requests()
        if record.id in (str(request.id), cell(request.id))
    ]
    has_other_weights = False
    for options in _earlier_options(batch) if requests else ():
        for version, request in requests:
            run = replace(batch, options=options, version=version)
            digest = run.request(request.id, request.row).digest
            if digest == record.digest:
                return run
            has_other_weights |= digest[:REQUEST_DIGITS] == record.digest[:REQUEST_DIGITS]
        if has_other_weights:
            changed = "the model's weights or other files changed, or its settings on a server"
            raise ForeignFile(f"was begun before {changed}")
    raise _cause(record, batch, requests[0][1] if requests else None)


def _cause(record: StoredResult, batch: BatchSpec, now: BatchRequest | None) -> ForeignFile:
    """Why a record is of no row. `now` has its id."""
    row = record.id if record.id.startswith("row ") else f"row {record.id:.64}"
    has = f"has a result for {row}"
    ids: list[str | int] = [record.id, *([int(record.id)] if record.id.isdecimal() else [])]
    for request in batch.requests():
        if any(batch.request(id, request.row).digest == record.digest for id in ids):
            problem = f"{has}, which is now the input's row {request.row.number}, under another id"
            remedy = "put it back, since a row with no id goes by its number and new ones go last"
            return ForeignFile(problem, remedy)
    if not now:
        return ForeignFile(f"{has}, which the input does not have", "put the row back")
    stored = InputRow(0, record.cells or {})
    for name in batch.template.fields if batch.template else ():
        then = stored.get(f"input.{name}") or stored.get(name)
        if then is not None and cell(then).lstrip() != cell(now.row.get(name)).lstrip():
            problem = f"{has} with another {name!r} than the input has"
            return ForeignFile(problem, "put it back")
    asked = "another --prompt or other options" if batch.template else f"another request as {row}"
    if record.digest[REQUEST_DIGITS:] == now.digest[REQUEST_DIGITS:]:
        problem = f"was begun with the same weights under another name or format, or with {asked}"
        return ForeignFile(problem)
    return ForeignFile(f"was begun with another model, or with {asked}")


def _earlier_options(batch: BatchSpec) -> Iterator[Json]:
    """The present ones, or those with a lower --max-tokens. A digest does not tell which, so each is tried."""
    yield batch.options
    if batch.template and not batch.labels:
        for limit in range(1, min(batch.options.get("max_tokens", math.inf), LARGEST_LIMIT + 1)):
            yield batch.options | {"max_tokens": limit}
