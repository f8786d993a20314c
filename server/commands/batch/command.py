"""The command's arguments, its checks before any work, and its run."""

import argparse
import json
import logging
import os
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from llamita.kernels.errors import LlamitaError
from llamita.model.utils.progress import Progress
from llamita.server.commands.batch.csv_file import QUOTES
from llamita.server.commands.batch.csv_format import CsvFormat, fields_of
from llamita.server.commands.batch.disk_map import DiskMap
from llamita.server.commands.batch.input_file import NOT_TEXT, TAB_SUFFIXES, InputFile
from llamita.server.commands.batch.output_file import open_output
from llamita.server.commands.batch.remote import CONCURRENCY, HttpBatchClient
from llamita.server.commands.batch.requests import BatchSpec, PromptTemplate, names_in
from llamita.server.commands.batch.results import (
    BatchClient,
    OpenAiJsonl,
    Result,
    ResultFormat,
    RowJsonl,
)
from llamita.server.commands.batch.resume import find_answered
from llamita.server.commands.files import read_text
from llamita.server.commands.options import (
    MODEL_FLAGS,
    add_reply_arguments,
    api_key,
    count,
    file,
    one_of,
    refuse,
    reply_options,
)
from llamita.server.commands.output import Json
from llamita.server.settings import Settings, add_flags

log = logging.getLogger(__name__)

GENERATING = ("schema", "system", "temperature", "max_tokens", "seed")
CUT = "the reply was cut before its JSON ended: raise --max-tokens"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", **file("OpenAI's batch JSONL, or rows as CSV or JSONL", "IN"))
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
        **count(f"with --url, the most requests at a time (default: {CONCURRENCY})"),
    )
    add_reply_arguments(parser)
    add_flags(parser, (*MODEL_FLAGS, "api_key"))


def run(args: argparse.Namespace) -> int:
    batch, client = _batch(args)
    total, format = sum(1 for _ in batch.rows.read()), _format(args, batch)
    if args.decimal_comma and not (isinstance(format, CsvFormat) and format.fields):
        raise LlamitaError("--decimal-comma is for a table that has columns for an output's fields")
    with open_output(args.out, format) as results, DiskMap() as done:
        batch = find_answered(batch, results, done)
        answered = len(done)
        if answered == total:
            results.resume()
        else:
            left = (request for request in batch.requests() if request.digest not in done)
            with closing(client.answer(batch, left)) as answers:
                first = next(answers)  # so that nothing is written or shown if the start fails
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


def _batch(args: argparse.Namespace) -> tuple[BatchSpec, BatchClient]:
    options = _options(args)
    rows, template = _rows_and_template(args)
    if args.out.exists() and args.out.samefile(args.input):
        raise LlamitaError("--out is the input file: name another")
    if args.out.suffix.lower() in NOT_TEXT:
        raise LlamitaError(f"cannot write {args.out}: name a .csv or a .jsonl")
    id_field = args.id or ("id" if template else "custom_id")
    client = _local(args) if args.url is None else _remote(args)
    batch = BatchSpec(rows, template, options, id_field, client.setup, checksum="")
    _check_some_row_runs(batch, args.input)
    client.check(batch)
    labels = client.labels(args.pair is not None) if template else ()
    if labels:
        refuse(args, GENERATING, "is for a model that generates text, and not for a classifier")
    else:
        refuse(args, ["pair"], "is for a classifier: name one with --model")
    return replace(batch, checksum=client.checksum(), labels=labels), client


def _local(args: argparse.Namespace) -> BatchClient:
    from llamita.server.commands.batch.local import LocalBatchClient  # here, since it loads torch

    refuse(args, ("concurrency", "api_key"), "needs --url")
    return LocalBatchClient(Settings.read(os.environ, args))


def _remote(args: argparse.Namespace) -> BatchClient:
    sent = ("model", "truncate", "truncation_side") if args.prompt is not None else ("model",)
    own = (name for name in MODEL_FLAGS if name not in sent)
    refuse(args, own, "is for a model in this process, and not for --url")
    if args.model and (len(args.model) > 1 or args.prompt is None):
        raise LlamitaError("with --url, --model names the one model that answers --prompt")
    settings = Settings.read(os.environ, args)
    truncation: Json = {}
    if args.truncate and settings.truncate != "auto":
        truncation["truncate"] = settings.truncate == "true"
    if args.truncation_side:
        truncation["truncation_side"] = settings.truncation_side
    return HttpBatchClient(args, api_key(args), truncation)


def _rows_and_template(args: argparse.Namespace) -> tuple[InputFile, PromptTemplate | None]:
    if args.prompt is None:
        return InputFile(args.input, (), (), args.quotes), None
    prompts = [each for each in (args.prompt, args.pair) if each is not None]
    needed, possible = names_in("\n".join(prompts))
    if needed or possible:
        rows = InputFile(args.input, [*needed, *filter(None, [args.id])], possible, args.quotes)
        if fields := [*needed, *rows.present]:
            return rows, PromptTemplate(prompts, args.system, fields)
    raise LlamitaError("--prompt names no field of a row: write one in braces, as in {text}")


def _options(args: argparse.Namespace) -> Json:
    options = reply_options(args)
    if args.prompt is None:
        refuse(
            args, (*GENERATING, "pair"), "needs --prompt; a request in OpenAI's form has its own"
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


def _format(args: argparse.Namespace, batch: BatchSpec) -> ResultFormat:
    if args.prompt is None:
        return OpenAiJsonl()
    dialect, suffix = batch.rows.dialect, args.out.suffix.lower()
    if suffix in TAB_SUFFIXES and not (args.out.is_file() and _holds_json(args.out)):
        dialect = dialect._replace(delimiter="\t")
    elif suffix != ".csv":
        return RowJsonl()
    fields = fields_of(batch.options["response_format"]["schema"]) if args.schema else []
    if batch.labels:
        fields = [("label",), *(("probs", label) for label in batch.labels)]
    return CsvFormat(
        dialect, batch.rows.columns, batch.id_field, fields, "," if args.decimal_comma else "."
    )


def _holds_json(path: Path) -> bool:
    """Version 1 wrote JSON Lines under any name but .csv."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(1) == b"{"
    return False


def _check_some_row_runs(batch: BatchSpec, path: Path) -> None:
    """Otherwise the fault is the file's or the command's, and no row's."""
    if all(request.fault for request in batch.requests()):
        first = next(batch.requests(), None)
        problem = f"no row that can run: {first.fault}" if first else "no rows"
        raise LlamitaError(f"{path} has {problem}")


def _failed_if_cut(result: Result) -> Result:
    is_cut = not result.error and result.body["choices"][0]["finish_reason"] == "length"
    return Result.failure(result.request, CUT) if is_cut else result
