"""The command's arguments, its checks before any work, and its run."""

import argparse
import json
import logging
import os
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from llamita.kernels.errors import LlamitaError
from llamita.model.convert.origin import checksum
from llamita.model.progress import Progress
from llamita.server.config_file import MODEL_SETTINGS
from llamita.server.http.protocols.responses_store import Store
from llamita.server.loading import load_models
from llamita.server.model_list import Listing, list_models
from llamita.server.requests.fields import Json
from llamita.server.requests.models import Models
from llamita.server.settings import Settings, add_flags, flag
from llamita.server.tools.batch.answers import answer, prepare
from llamita.server.tools.batch.layouts import Layout, OpenAiLines, Result, RowLines, RowTable
from llamita.server.tools.batch.results import open_results
from llamita.server.tools.batch.rows import NOT_TEXT, Input, Row, folded
from llamita.server.tools.batch.seen import Seen
from llamita.server.tools.batch.stock import take_stock
from llamita.server.tools.batch.table import QUOTES
from llamita.server.tools.batch.tasks import Batch, Task
from llamita.server.tools.batch.template import Template, names_in
from llamita.server.tools.options import add_reply_arguments, one_of, reply_options
from llamita.server.tools.text_file import read_text

log = logging.getLogger(__name__)

CUT = {"error": {"message": "the reply was cut before its JSON ended: raise --max-tokens"}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="IN", help="OpenAI's batch JSONL, or rows as CSV or JSONL")
    add("--out", type=Path, required=True, help="JSONL, or for rows a .csv; it is continued")
    add("--prompt", help="for rows, with their fields in braces: 'Classify: {text}'")
    add(
        "--schema",
        metavar="JSON",
        help="a JSON Schema for each reply, or a file that holds one; the temperature is then 0 by default",
    )
    add("--id", metavar="FIELD", help="that names a row (default: id, or else the row's number)")
    add("--quotes", type=one_of(QUOTES), help="in a table: csv if they enclose cells, or else text")
    add_reply_arguments(parser)
    add_flags(parser, (*MODEL_SETTINGS, "device", "threads", "cache_dir", "config"))


def run(args: argparse.Namespace) -> int:
    settings = Settings.read(os.environ, args)
    batch = _batch(args, settings)
    layout = _layout(args, batch.rows, batch.id_field)
    with open_results(args.out, layout) as results, Seen() as done, Seen() as failed:
        batch = take_stock(batch, results, done, failed)
        total, answered = _count(batch, done)
        left = (task for task in batch.tasks() if task.digest not in done)
        if answered == total:
            results.resume()
        else:
            with closing(_answers(settings, batch, left)) as answers:
                first = next(answers)  # so that nothing is written or drawn if the start fails
                results.resume()
                every = chain([first], answers)
                for result in Progress(
                    every, total=total, initial=answered, unit="row", leave=True
                ):
                    result = _failed_if_cut(result) if args.schema else result
                    if not (result.error and result.task.digest in failed):
                        results.add(result)
                    answered += not result.error
    log.info("Rows in %s: %d answered, %d with an error", args.out, answered, total - answered)
    return int(answered < total)


def _batch(args: argparse.Namespace, settings: Settings) -> Batch:
    options = _options(args)
    rows, template = _rows_and_template(args)
    if args.out.exists() and args.out.samefile(args.input):
        raise LlamitaError("--out is the input file: name another")
    if args.out.suffix.lower() in NOT_TEXT:
        raise LlamitaError(f"cannot write {args.out}: name a .csv or a .jsonl")
    id_field = args.id or ("id" if template else "custom_id")
    listings = list_models(settings)
    setup = [(each.settings.model, each.settings.weights, each.adapters) for each in listings]
    batch = Batch(rows, template, options, id_field, setup, checksum="")
    _check_some_row_runs(batch, args.input)
    if settings.adapter and not template:
        _check_some_request_names_an_adapter(batch, listings[0])
    # Last, since it may download the models.
    sums = " ".join(checksum(each.settings.model, each.adapters.values()) for each in listings)
    return replace(batch, checksum=xxh3_64_hexdigest(sums.encode()))


def _answers(
    settings: Settings, batch: Batch, tasks: Iterator[Task]
) -> Generator[Result, None, None]:
    models = Models(load_models(settings), bounded=False)
    try:
        if batch.template:
            which = {"model": _adapter_for_rows(models, batch)}
            tasks = (task._replace(body=task.body | which) for task in tasks)
            # So that a bad schema stops the command, and does not fail every row.
            trial = batch.task(0, Row(0, dict.fromkeys(batch.template.fields, "a")))
            prepare(trial._replace(body=trial.body | batch.options), models, Store(0, 0))
        yield from answer(models, tasks)
    finally:
        models.stop()


def _adapter_for_rows(models: Models, batch: Batch) -> str | None:
    """A row cannot choose one by its name, as a request does."""
    model = models.generator(None)
    names = [] if model.merged else model.adapters
    if len(names) > 1:
        raise LlamitaError(f"--prompt takes one adapter, and there are {', '.join(names)}")
    if names and batch.version == 1:
        problem = f"--out was begun by a release that ran the base model, and not {names[0]}"
        raise LlamitaError(f"{problem}: name another file, or remove it")
    return names[0] if names else None


def _rows_and_template(args: argparse.Namespace) -> tuple[Input, Template | None]:
    if args.prompt is None:
        return Input(args.input, (), (), args.quotes), None
    needed, possible = names_in(args.prompt)
    if needed or possible:
        rows = Input(args.input, [*needed, *filter(None, [args.id])], possible, args.quotes)
        if fields := [*needed, *rows.present]:
            return rows, Template(args.prompt, args.system, fields)
    raise LlamitaError("--prompt names no field of a row: write one in braces, as in {text}")


def _options(args: argparse.Namespace) -> Json:
    options = reply_options(args)
    if args.prompt is None:
        if given := [
            name for name in (*options, "schema", "system") if getattr(args, name) is not None
        ]:
            raise LlamitaError(
                f"{flag(given[0])} needs --prompt; a request in OpenAI's form has its own"
            )
        if args.out.suffix.lower() == ".csv":
            raise LlamitaError(
                "results in CSV need --prompt; those in OpenAI's form are JSON Lines"
            )
    if args.schema:
        is_json = args.schema.lstrip().startswith("{")
        try:
            schema = json.loads(args.schema if is_json else read_text(Path(args.schema)))
        except ValueError as error:
            raise LlamitaError(f"--schema is not JSON: {error}") from None
        options["response_format"] = {"type": "json_schema", "schema": schema}
    return options


def _layout(args: argparse.Namespace, rows: Input, id_field: str) -> Layout:
    if args.prompt is None:
        return OpenAiLines()
    if args.out.suffix.lower() != ".csv":
        return RowLines(bool(args.schema))
    return RowTable(
        bool(args.schema),
        [name for name in rows.columns if name and folded(name) != folded(id_field)],
    )


def _check_some_row_runs(batch: Batch, path: Path) -> None:
    """Otherwise the fault is the file's or the command's, and no row's."""
    first = None
    for task in batch.tasks():
        if not task.fault:
            return
        first = first or task.fault
    problem = f"no row that can run: {first}" if first else "no rows"
    raise LlamitaError(f"{path} has {problem}")


def _check_some_request_names_an_adapter(batch: Batch, listing: Listing) -> None:
    names = list(listing.adapters)
    if (
        names
        and not listing.merged
        and not any(task.body.get("model") in names for task in batch.tasks())
    ):
        advice = "name it as a body's model, or give --adapter no name, which applies it to all"
        raise LlamitaError(f"no request would use the adapter {names[0]}: {advice}")


def _count(batch: Batch, done: Seen) -> tuple[int, int]:
    """How many tasks there are, and how many are answered."""
    total = answered = 0
    with Seen() as counted:
        for task in batch.tasks():
            total += counted.add(task.digest)
            answered += task.digest in done
    return total, answered


def _failed_if_cut(result: Result) -> Result:
    is_cut = not result.error and result.body["choices"][0]["finish_reason"] == "length"
    return Result(result.task, 400, CUT) if is_cut else result
