"""The command's arguments, its checks before any work, and its run."""

import argparse
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from llamita.kernels.errors import LlamitaError
from llamita.model.progress import Progress
from llamita.server.config_file import MODEL_SETTINGS
from llamita.server.http.protocols.responses_store import Store
from llamita.server.loading import load_models
from llamita.server.model_list import list_models
from llamita.server.requests.models import Models
from llamita.server.settings import Settings, add_flags
from llamita.server.tools.batch.answers import answer, prepare
from llamita.server.tools.batch.layouts import Layout, OpenAiLines, Result, RowLines, RowTable
from llamita.server.tools.batch.results import Results, open_results
from llamita.server.tools.batch.rows import Input, Row, folded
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
    id_field = args.id or ("id" if template else "custom_id")
    setup = [
        (each.settings.model, each.settings.weights, each.adapters)
        for each in list_models(settings)
    ]
    tasks = partial(read_tasks, rows, template, id_field, setup)
    _check_some_row_runs(tasks, args.input)

    with open_results(args.out, _layout(args, rows, id_field)) as results, Seen() as done:
        total, counts = _take_stock(tasks, results, done)
        if counts.total() < total:
            models = Models(load_models(settings), bounded=False)
            try:
                if template:
                    _try_options(template, models)
                results.resume()
                left = (task for task in tasks() if task.digest not in done)
                with (
                    Progress(total=total, initial=counts.total(), unit="row", leave=True) as bar,
                    closing(answer(models, left)) as answers,
                ):
                    for result in answers:
                        result = _failed_if_cut(result) if args.schema else result
                        results.add(result)
                        counts[bool(result.error)] += 1
                        bar.update()
            finally:
                models.stop()
    log.info("%s has %d results and %d errors", args.out, counts[False], counts[True])
    return int(counts[True] > 0)


def _template(args: argparse.Namespace) -> Template | None:
    options = reply_options(args)
    if args.prompt is None:
        if options or args.schema or args.system or args.out.suffix.lower() == ".csv":
            raise LlamitaError("options for replies and an OUT in CSV are for rows, with --prompt")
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


def _take_stock(tasks: Tasks, results: Results, done: Seen) -> tuple[int, Counter[bool]]:
    """How many tasks there are, and how many are done, by whether they failed."""
    counts = Counter[bool]()
    with Seen() as wanted:
        total = sum(wanted.add(task.digest) for task in tasks())
        for digest, failed in results.earlier():
            if digest in wanted:
                counts[failed] += done.add(digest)
            elif not failed:  # a row that failed may have been mended since
                raise results.foreign()
    return total, counts


def _try_options(template: Template, models: Models) -> None:
    """So that a bad schema stops the command, and does not fail every row."""
    row = Row(0, dict.fromkeys(template.fields, "a"))
    prepare(Task(0, row, CHAT, template.body(row), None, ""), models, Store(0, 0))


def _failed_if_cut(result: Result) -> Result:
    is_cut = not result.error and result.body["choices"][0]["finish_reason"] == "length"
    return Result(result.task, 400, CUT) if is_cut else result
