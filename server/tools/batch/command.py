"""The command's arguments, its checks before any work, and its run."""

import argparse
import json
import logging
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

from llamita.kernels.errors import LlamitaError
from llamita.model.progress import Progress
from llamita.server.config_file import MODEL_SETTINGS
from llamita.server.http.protocols.responses_store import Store
from llamita.server.loading import load_models
from llamita.server.model_list import list_models
from llamita.server.requests.models import Models
from llamita.server.settings import Settings, add_flags, flag
from llamita.server.tools.batch.answers import answer, prepare
from llamita.server.tools.batch.layouts import Layout, OpenAiLines, Result, RowLines, RowTable
from llamita.server.tools.batch.results import Results, open_results
from llamita.server.tools.batch.rows import NOT_TEXT, Input, Row, folded
from llamita.server.tools.batch.seen import Seen
from llamita.server.tools.batch.tasks import CHAT, Task, Template, read_tasks
from llamita.server.tools.options import add_reply_arguments, reply_options
from llamita.server.tools.text_file import read_text

log = logging.getLogger(__name__)

Tasks = Callable[[], Iterator[Task]]
CUT = {"error": {"message": "the reply was cut before its JSON ended: raise --max-tokens"}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="IN", help="OpenAI's batch JSONL, or rows as CSV or JSONL")
    add("--out", type=Path, required=True, help="JSONL, or for rows a .csv; it is continued")
    add("--prompt", help="for rows, with their fields in braces: 'Classify: {text}'")
    add("--schema", metavar="JSON", help="a JSON Schema for each reply, or a file that holds one")
    add("--id", metavar="FIELD", help="that names a row (default: id, or else the row's number)")
    add_reply_arguments(parser)
    add_flags(parser, (*MODEL_SETTINGS, "device", "threads", "cache_dir", "config"))


def run(args: argparse.Namespace) -> int:
    settings, template = Settings.read(os.environ, args), _template(args)
    rows = Input(args.input, [*template.fields, *filter(None, [args.id])] if template else ())
    if args.out.exists() and args.out.samefile(args.input):
        raise LlamitaError("--out is the input file: name another")
    if args.out.suffix.lower() in NOT_TEXT:
        raise LlamitaError(f"cannot write {args.out}: name a .csv or a .jsonl")
    id_field = args.id or ("id" if template else "custom_id")
    setup = [
        (each.settings.model, each.settings.weights, each.adapters)
        for each in list_models(settings)
    ]
    tasks = partial(read_tasks, rows, template, id_field, setup)
    _check_some_row_runs(tasks, args.input)

    layout = _layout(args, rows, id_field)
    with open_results(args.out, layout) as results, Seen() as done, Seen() as failed:
        total, answered = _take_stock(tasks, results, done, failed)
        left = (task for task in tasks() if task.digest not in done)
        if answered < total:
            with closing(_answers(settings, template, left)) as answers:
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


def _answers(
    settings: Settings, template: Template | None, tasks: Iterator[Task]
) -> Generator[Result, None, None]:
    models = Models(load_models(settings), bounded=False)
    try:
        if template:  # so that a bad schema stops the command, and does not fail every row
            row = Row(0, dict.fromkeys(template.fields, "a"))
            prepare(Task(0, row, CHAT, template.body(row), None, ""), models, Store(0, 0))
        yield from answer(models, tasks)
    finally:
        models.stop()


def _template(args: argparse.Namespace) -> Template | None:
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
        return None
    if args.schema:
        is_json = args.schema.lstrip().startswith("{")
        try:
            schema = json.loads(args.schema if is_json else read_text(Path(args.schema)))
        except ValueError as error:
            raise LlamitaError(f"--schema is not JSON: {error}") from None
        options["response_format"] = {"type": "json_schema", "schema": schema}
    return Template(args.prompt, args.system, options)


def _layout(args: argparse.Namespace, rows: Input, id_field: str) -> Layout:
    if args.prompt is None:
        return OpenAiLines()
    if args.out.suffix.lower() != ".csv":
        return RowLines(bool(args.schema))
    return RowTable(
        bool(args.schema),
        [name for name in rows.columns if name and folded(name) != folded(id_field)],
    )


def _check_some_row_runs(tasks: Tasks, path: Path) -> None:
    """Otherwise the fault is the file's or the command's, and no row's."""
    first = None
    for task in tasks():
        if not task.fault:
            return
        first = first or task.fault
    problem = f"no row that can run: {first}" if first else "no rows"
    raise LlamitaError(f"{path} has {problem}")


def _take_stock(tasks: Tasks, results: Results, done: Seen, failed: Seen) -> tuple[int, int]:
    """How many tasks there are, and how many are answered. One that failed is tried again."""
    answered = 0
    with Seen() as wanted:
        total = sum(wanted.add(task.digest) for task in tasks())
        for earlier in results.earlier():
            if earlier.failed:
                failed.add(earlier.digest)
            elif earlier.digest in wanted:
                answered += done.add(earlier.digest)
            else:
                raise results.foreign()
    return total, answered


def _failed_if_cut(result: Result) -> Result:
    is_cut = not result.error and result.body["choices"][0]["finish_reason"] == "length"
    return Result(result.task, 400, CUT) if is_cut else result
