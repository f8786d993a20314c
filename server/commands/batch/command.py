"""The command's arguments, its checks before any work, and its run."""

import argparse
import json
import logging
import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Protocol

from llamita.kernels.errors import LlamitaError
from llamita.model.utils.progress import Progress
from llamita.server.commands.batch.disk_map import DiskMap
from llamita.server.commands.batch.layouts import Layout, OpenAiLines, Result, RowLines
from llamita.server.commands.batch.remote import CONCURRENCY, Remote, Rows
from llamita.server.commands.batch.results import open_results
from llamita.server.commands.batch.rows import NOT_TEXT, TAB_SUFFIXES, Input, Json
from llamita.server.commands.batch.schema_fields import fields_of
from llamita.server.commands.batch.sheet import Sheet
from llamita.server.commands.batch.stock import take_stock
from llamita.server.commands.batch.table import QUOTES
from llamita.server.commands.batch.tasks import Batch, Task
from llamita.server.commands.batch.template import Template, names_in
from llamita.server.commands.options import add_reply_arguments, at_least, one_of, reply_options
from llamita.server.commands.text_file import read_text
from llamita.server.commands.urls import key_for
from llamita.server.settings import Settings, add_flags, flag
from llamita.server.settings.config_file import MODEL_SETTINGS

log = logging.getLogger(__name__)

LOCAL = (*MODEL_SETTINGS, "device", "threads", "cache_dir", "config")
GENERATING = ("schema", "system", "temperature", "max_tokens", "seed")
CUT = "the reply was cut before its JSON ended: raise --max-tokens"


class Answerer(Protocol):
    setup: object  # names the models

    def labels(self, pairs: bool) -> Sequence[str]:
        """If it is a classifier that answers rows. It may download the models, as may `checksum`."""

    def check(self, batch: Batch) -> None: ...

    def checksum(self) -> str:
        """Of the models' files."""

    def answer(self, batch: Batch, tasks: Iterable[Task]) -> Generator[Result, None, None]:
        """In the order in which they end."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="IN", help="OpenAI's batch JSONL, or rows as CSV or JSONL")
    add(
        "--out", type=Path, required=True, help="JSONL, or for rows a .csv or .tsv; it is continued"
    )
    add("--prompt", help="for rows, with their fields in braces: 'Classify: {text}'")
    add("--pair", metavar="PROMPT", help="for a classifier of pairs, the second text")
    add(
        "--schema",
        metavar="JSON",
        help="a JSON Schema for each reply, or a file that holds one; the temperature is then 0 by default",
    )
    add("--id", metavar="FIELD", help="that names a row (default: id, or else the row's number)")
    add("--quotes", type=one_of(QUOTES), help="in a table: csv if they enclose cells, or else text")
    add("--decimal-comma", action="store_true", help="in the columns of a table's fields: 0,5")
    add("--url", help="send the rows to this server, and load no model")
    add(
        "--concurrency",
        type=at_least(1),
        metavar="N",
        help=f"with --url, the most requests at a time (default: {CONCURRENCY})",
    )
    add_reply_arguments(parser)
    add_flags(parser, (*LOCAL, "api_key"))


def run(args: argparse.Namespace) -> int:
    batch, answerer = _batch(args)
    total, layout = sum(1 for _ in batch.rows), _layout(args, batch)
    if args.decimal_comma and not (isinstance(layout, Sheet) and layout.fields):
        raise LlamitaError("--decimal-comma is for a table that has columns for an output's fields")
    with open_results(args.out, layout) as results, DiskMap() as done:
        batch = take_stock(batch, results, done)
        answered = len(done)
        if answered == total:
            results.resume()
        else:
            left = (task for task in batch.tasks() if task.digest not in done)
            with closing(answerer.answer(batch, left)) as answers:
                first = next(answers)  # so that nothing is written or drawn if the start fails
                results.resume()
                every = chain([first], answers)
                for result in Progress(
                    every, total=total, initial=answered, unit="row", leave=True
                ):
                    result = _failed_if_cut(result) if args.schema else result
                    results.add(result)
                    answered += not result.error
        results.finish(batch.rows)
    log.info("Rows in %s: %d answered, %d with an error", args.out, answered, total - answered)
    return int(answered < total)


def _batch(args: argparse.Namespace) -> tuple[Batch, Answerer]:
    options = _options(args)
    rows, template = _rows_and_template(args)
    if args.out.exists() and args.out.samefile(args.input):
        raise LlamitaError("--out is the input file: name another")
    if args.out.suffix.lower() in NOT_TEXT:
        raise LlamitaError(f"cannot write {args.out}: name a .csv or a .jsonl")
    id_field = args.id or ("id" if template else "custom_id")
    answerer = _local(args) if args.url is None else _remote(args)
    batch = Batch(rows, template, options, id_field, answerer.setup, checksum="")
    _check_some_row_runs(batch, args.input)
    answerer.check(batch)
    labels = answerer.labels(args.pair is not None) if template else ()
    if labels and (given := _given(args, *GENERATING)):
        raise LlamitaError(f"{given} is for a model that generates text, and not for a classifier")
    if args.pair is not None and not labels:
        raise LlamitaError("--pair is for a classifier: name one with --model")
    return replace(batch, checksum=answerer.checksum(), labels=labels), answerer


def _local(args: argparse.Namespace) -> Answerer:
    from llamita.server.commands.batch.local import Local  # here, since it loads torch

    if given := _given(args, "concurrency", "api_key"):
        raise LlamitaError(f"{given} needs --url")
    return Local(Settings.read(os.environ, args))


def _remote(args: argparse.Namespace) -> Answerer:
    sent = ("model", "truncate", "truncation_side") if args.prompt is not None else ("model",)
    if given := _given(args, *(name for name in LOCAL if name not in sent)):
        raise LlamitaError(f"{given} is for a model in this process, and not for --url")
    if args.model and (len(args.model) > 1 or args.prompt is None):
        raise LlamitaError("with --url, --model names the one model that answers --prompt")
    settings = Settings.read(os.environ, args)
    key = key_for(args.url, args.api_key and args.api_key.strip(), settings.api_key)
    truncation: Json = {}
    if args.truncate and settings.truncate != "auto":
        truncation["truncate"] = settings.truncate == "true"
    if args.truncation_side:
        truncation["truncation_side"] = settings.truncation_side
    rows = Rows(args.model[0] if args.model else None, args.pair is not None, truncation)
    concurrency = args.concurrency or CONCURRENCY
    return Remote(args.url, key, concurrency, None if args.prompt is None else rows)


def _given(args: argparse.Namespace, *names: str) -> str | None:
    """The first of these flags that the command has."""
    return next((flag(name) for name in names if getattr(args, name) is not None), None)


def _rows_and_template(args: argparse.Namespace) -> tuple[Input, Template | None]:
    if args.prompt is None:
        return Input(args.input, (), (), args.quotes), None
    prompts = [each for each in (args.prompt, args.pair) if each is not None]
    needed, possible = names_in("\n".join(prompts))
    if needed or possible:
        rows = Input(args.input, [*needed, *filter(None, [args.id])], possible, args.quotes)
        if fields := [*needed, *rows.present]:
            return rows, Template(prompts, args.system, fields)
    raise LlamitaError("--prompt names no field of a row: write one in braces, as in {text}")


def _options(args: argparse.Namespace) -> Json:
    options = reply_options(args)
    if args.prompt is None:
        if given := _given(args, *GENERATING, "pair"):
            raise LlamitaError(f"{given} needs --prompt; a request in OpenAI's form has its own")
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


def _layout(args: argparse.Namespace, batch: Batch) -> Layout:
    if args.prompt is None:
        return OpenAiLines()
    dialect, suffix = batch.rows.dialect, args.out.suffix.lower()
    if suffix in TAB_SUFFIXES and not (args.out.is_file() and _holds_json(args.out)):
        dialect = dialect._replace(delimiter="\t")
    elif suffix != ".csv":
        return RowLines()
    fields = fields_of(batch.options["response_format"]["schema"]) if args.schema else []
    if batch.labels:
        fields = [("label",), *(("probs", label) for label in batch.labels)]
    return Sheet(
        dialect, batch.rows.columns, batch.id_field, fields, "," if args.decimal_comma else "."
    )


def _holds_json(path: Path) -> bool:
    """Version 1 wrote JSON Lines under any name but .csv."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(1) == b"{"
    return False


def _check_some_row_runs(batch: Batch, path: Path) -> None:
    """Otherwise the fault is the file's or the command's, and no row's."""
    first = None
    for task in batch.tasks():
        if not task.fault:
            return
        first = first or task.fault
    problem = f"no row that can run: {first}" if first else "no rows"
    raise LlamitaError(f"{path} has {problem}")


def _failed_if_cut(result: Result) -> Result:
    is_cut = not result.error and result.body["choices"][0]["finish_reason"] == "length"
    return Result.failure(result.task, CUT) if is_cut else result
