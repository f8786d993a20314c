"""`llamita batch`."""

import csv
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Barrier, Thread

import pytest
import torch
from checkpoints import edit_json, random_llama
from peft import LoraConfig, get_peft_model
from published import EMBEDDER
from safetensors.torch import load_file, save_file
from servers import LLAMITA, environment, serving, wait_until
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

from llamita import LLM
from llamita.kernels.errors import LlamitaError
from llamita.model.sources.hub import locate
from llamita.server.commands.batch.csv_file import Dialect, cell
from llamita.server.commands.batch.csv_format import CsvFormat, fields_of
from llamita.server.commands.batch.input_file import InputFile
from llamita.server.commands.batch.output_file import CsvOutputFile, OutputFile, open_output

TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
ROWS = 'id,text,note\na,"good, very",1\nb,"two\nlines",2\nc,=1+1,3\n'
FLAGS = "--prompt", "Classify: {text}", "--max-tokens", "6"
COPIES = "id,text\n" + "".join(f"{id},the same review\n" for id in range(12))
LABELS = "--prompt={text}", '--schema={"enum": ["a", "b", "c"]}'
CLASSES = ["no", "sí", "=maybe"]
VERSION_1 = Path(__file__).with_name("batch_v1")


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("chat") / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.fixture
def batch(llamita, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *flags, name="in.csv", out="out.jsonl"):
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        status, _, err = llamita.run("batch", name, "--out", out, f"--model=m={model}", *flags)
        return status, err

    return run


def lines(path="out.jsonl", key="id"):
    records = [json.loads(line) for line in Path(path).read_text().splitlines()]
    assert len({each[key] for each in records}) == len(records)
    return {each[key]: each for each in records}


def test_3000_rows_killed_twice_give_the_text_of_an_unbroken_run(batch, model):
    assert batch("text\n" + "".join(f"row {number}\n" for number in range(3000)), *FLAGS)[0] == 0
    command = [*LLAMITA, "batch", "in.csv", "--out=killed.jsonl", f"--model=m={model}", *FLAGS]
    killed = Path("killed.jsonl")
    for size in (50_000, 200_000):
        with subprocess.Popen(command, env=environment(threads=1)) as process:
            wait_until(lambda size=size: killed.exists() and killed.stat().st_size > size)
            process.kill()
        assert killed.read_bytes().count(b"\n") < 3000
    subprocess.run(command, env=environment(threads=2), check=True)
    assert lines(killed) == lines() and len(lines()) == 3000
    assert len({each["output"] for each in lines().values()}) > 100


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv"])
def test_it_goes_on_after_a_cut_at_any_byte(batch, out):
    assert batch(ROWS, *FLAGS, "--max-batch=1", out=out)[0] == 0
    whole = Path(out).read_bytes()
    line_ends = [at + 1 for at, byte in enumerate(whole) if byte == 10]
    for size in {*range(0, len(whole), 23), *line_ends, *(end - 1 for end in line_ends)}:
        Path(out).write_bytes(whole[:size])
        assert batch(ROWS, *FLAGS, "--max-batch=1", out=out)[0] == 0
        assert Path(out).read_bytes() == whole


def test_rows_give_what_python_gives(batch, model):
    batch(ROWS, *FLAGS, "--temperature=0", "--system=Be brief.")
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Classify: two\nlines"},
    ]
    reply = LLM(model).chat(chat, temperature=0, max_tokens=6)
    row = lines()["b"]
    assert (row["output"], row["finish_reason"], row["error"]) == (reply.text, "length", None)
    assert row["input"] == {"id": "b", "text": "two\nlines", "note": "2"}


def test_a_schema_and_a_table_with_no_formula(batch):
    schema = json.dumps({"enum": ["=SUM(A1)"]})
    assert batch(ROWS, "--prompt={text}", "--schema", schema.join("  "), out="out.csv")[0] == 0
    with Path("out.csv").open(newline="") as file:
        table = {row["id"]: row for row in csv.DictReader(file)}
    assert list(table["c"]) == ["id", "text", "note", "output", "finish_reason", "error", "digest"]
    assert (table["c"]["text"], table["c"]["output"]) == ("'=1+1", "'=SUM(A1)")
    cells = ["-2.5", "-2+3", " @a", "\ta", "+x", "a=b"]
    assert list(map(cell, cells)) == ["-2.5", "'-2+3", "' @a", "'\ta", "'+x", "a=b"]
    assert batch(ROWS, "--prompt={text}", f"--schema={schema}", "--max-tokens=1")[0] == 1
    assert "raise --max-tokens" in lines()["a"]["error"]


def test_a_bad_row_gets_an_error_line_and_can_be_mended(batch):
    rows = [
        '{"text": "fine"}',
        "{oops",
        '{"id": "x", "text": null}',
        json.dumps({"id": "y", "text": "a " * 300}),
    ]
    assert batch("\n".join(rows), *FLAGS, name="in.jsonl")[0] == 1
    errors = {id: each["error"] for id, each in lines().items()}
    assert errors["row 1"] is None and "line 2 is not JSON" in errors["row 2"]
    assert errors["x"] == "row 3 has no 'text'" and "maximum context length" in errors["y"]
    before = Path("out.jsonl").read_text()
    batch(
        "\n".join([*rows[:3], '{"id": "y", "text": "a"}', '{"id": "y", "text": "b"}']),
        *FLAGS,
        name="in.jsonl",
    )
    added = map(json.loads, Path("out.jsonl").read_text().removeprefix(before).splitlines())
    assert {each["error"] for each in added} == {None, "row 5 has the id of an earlier row"}


def test_a_rows_number_is_not_taken_for_an_id_and_an_error_is_tried_again(batch):
    body = {"model": "gpt-4o", "prompt": "Hi"}
    text = "{broken\n" + json.dumps({"custom_id": 1, "url": "/v1/completions", "body": body})
    for flags in ((), (), ("--model-names=*",), ("--model-names=*",)):
        assert batch(text, *flags, name="in.jsonl")[0] == 1
    records = map(json.loads, Path("out.jsonl").read_text().splitlines())
    found = [(each["custom_id"], each["response"]["status_code"]) for each in records]
    assert found == [("row 1", 400), (1, 404), (1, 200)]


def test_openais_form(batch):
    bodies = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
        "/v1/completions": {"model": "m", "prompt": "Hi", "n": 2, "stream": True},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
        "/v1/embeddings": {"input": ["Hi", "there"]},
        "/v1/images": {},
    }
    rows = (
        json.dumps({"custom_id": url[4:], "method": "POST", "url": url, "body": body})
        for url, body in bodies.items()
    )
    assert batch("\n".join(rows), f"--model={EMBEDDER}", name="in.jsonl")[0] == 1
    results = lines(key="custom_id")
    assert results.pop("images")["error"]["message"].startswith("url is '/v1/images'")
    assert all(
        each["error"] is None and each["response"]["status_code"] == 200
        for each in results.values()
    )
    found = {name: each["response"]["body"] for name, each in results.items()}
    assert len(found["completions"]["choices"]) == len(found["embeddings"]["data"]) == 2
    assert (
        found["chat/completions"]["usage"]["completion_tokens"]
        == found["responses"]["usage"]["output_tokens"]
        == 2
    )


@pytest.mark.parametrize(
    "saved",
    [
        '\ufeffid,text\r\n1,"a, b"\r\n',
        "sep=;\nid;text\n1;a, b\n;\n",
        'My reviews,,\n,,\n ID , Text ,\n1, "a, b",\n\n',
        "id\ttext\r1\ta, b\r",
        '\ufeff{"id": "1", "text": "a, b"}\r\n\r\n',
    ],
)
def test_a_file_as_people_save_it(tmp_path, saved):
    (file := tmp_path / "rows.txt").write_bytes(saved.encode())
    assert [
        (row.get("id"), row.get("text"), row.fault) for row in InputFile(file, ["text"]).read()
    ] == [("1", "a, b", None)]


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        (ROWS, (), "needs --prompt"),
        (ROWS, ("--prompt=Classify",), "names no field"),
        (ROWS, ("--prompt={review}",), "no header with 'review'"),
        (ROWS, (*FLAGS, "--pair={note}"), "--pair is for a classifier"),
        (ROWS, (*FLAGS, "--schema={"), "--schema is not JSON"),
        (ROWS, (*FLAGS, "--url="), "--url must look like"),
        (ROWS, (*FLAGS, '--schema={"type": "colour"}'), "cannot be enforced"),
        (ROWS, (*FLAGS, "--out=in.csv"), "is the input file"),
        (ROWS + 'd,"open\ne,f\n', FLAGS, "line 6"),
        (ROWS.encode("utf-16"), FLAGS, "save it as UTF-8"),
        ('{\n "text": "a"\n}', FLAGS, "one whole object on each line"),
        (ROWS, (*FLAGS, f"--seed={2**64}"), "seed must be"),
        (ROWS, ('--prompt=Answer as {"label": 1}',), "no header with"),
        ('{"text": "a"}', ('--prompt=Answer as {"label": 1}',), "names no field"),
        (ROWS, ("--prompt={text} {Customer's mesage}",), "Customer's mesage"),
        ('{"text": "a"}', (*FLAGS, "--quotes=text"), "--quotes is for a table"),
        ("text\n", FLAGS, "has no rows"),
        ('[\n{"text": "a"},\n{"text": "b"}\n]', FLAGS, "is one JSON array"),
        ("id,text\nTotal, \n", FLAGS, "row 1 has nothing in 'text'"),
    ],
)
def test_a_fault_of_the_whole_stops_it_with_no_result(batch, text, flags, words):
    status, err = batch(text, *flags)
    assert status == 2 and words in err
    assert not (Path("out.jsonl").exists() and Path("out.jsonl").read_bytes())


def test_another_file_or_another_jobs_results_are_left_alone(batch):
    batch(ROWS, *FLAGS)
    for content in (Path("out.jsonl").read_bytes(), b"my notes", b"my notes\n", b'{"id": 1}\n'):
        Path("out.jsonl").write_bytes(content)
        status, err = batch(ROWS, "--prompt=Rate: {text}")
        assert (
            status == 2 and "name another file" in err and Path("out.jsonl").read_bytes() == content
        )


def records(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file) if path.endswith(".csv") else map(json.loads, file))


def outputs(path="out.jsonl"):
    """A row's last record is the one that counts."""
    return {each["id"]: each["output"] for each in records(path)}


@pytest.mark.parametrize(
    "content",
    [
        b'{"id": 7}',
        b'{"id":7}',
        b'{"id":"a","input":"mine"}',
        b'{"id":"a","input":{"id":"z"',
        b'{"id":1,"finish_reason":null,"error":"x","digest":5}\n',
    ],
)
def test_a_foreign_last_line_is_not_taken_for_a_cut_record(batch, content):
    assert batch(ROWS, *FLAGS)[0] == 0
    for before in (b"", Path("out.jsonl").read_bytes().splitlines(keepends=True)[0]):
        Path("out.jsonl").write_bytes(before + content)
        status, err = batch(ROWS, *FLAGS)
        assert status == 2 and "name another file" in err
        assert Path("out.jsonl").read_bytes() == before + content


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv"])
def test_another_jobs_record_is_kept_though_it_lacks_its_line_ending(batch, out):
    batch("text\nonly\n", *FLAGS, out=out)
    Path(out).write_bytes(content := Path(out).read_bytes().rstrip())
    assert batch("text\nonly\n", "--prompt=Rate: {text}", "--max-tokens=6", out=out)[0] == 2
    assert Path(out).read_bytes() == content


def save_adapter(folder):
    options = LoraConfig("CAUSAL_LM", lora_alpha=64, init_lora_weights=False)
    get_peft_model(random_llama(), options).save_pretrained(folder)


@pytest.mark.parametrize("changed", ["model/model.safetensors", "lora/adapter_model.safetensors"])
def test_it_goes_on_with_a_copy_of_the_weights_and_not_with_others(
    llamita, model, tmp_path, monkeypatch, changed
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "model")
    save_adapter("lora")
    command = "batch", "in.csv", "--out=out.jsonl", "--model=model", "--adapter=lora", *FLAGS
    Path("in.csv").write_text(ROWS)
    llamita.text(*command)
    Path(shutil.copy(changed, "copy")).replace(changed)
    Path("in.csv").write_text(ROWS + "d,more,4\n")
    llamita.text(*command)
    assert len(lines()) == 4

    save_file({name: -each for name, each in load_file(changed).items()}, changed)
    Path("in.csv").write_text(ROWS + "d,more,4\ne,yet more,5\n")
    assert "the model's weights or other files changed" in llamita.refusal(*command)
    assert len(lines()) == 4


@pytest.fixture
def version_1(llamita, model, tmp_path, monkeypatch):
    """Runs beside results in version 1, as a kill would have left them."""
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "old"))
    shutil.copytree(model, "model")

    def run(name, out, *flags):
        Path(out).write_bytes(b"".join(Path(out).read_bytes().splitlines(keepends=True)[:3])[:-9])
        return llamita.run("batch", name, f"--out={out}", "--model=model", *flags)[0]

    return run


@pytest.mark.parametrize(
    ("name", "out", "flags", "key"),
    [
        ("rows.csv", "labels.csv", LABELS, "digest"),
        ("rows.csv", "seeded.jsonl", ("--prompt={text}", "--seed=3", "--max-tokens=4"), "digest"),
        ("requests.jsonl", "responses.jsonl", (), "id"),
    ],
)
def test_results_of_version_1_go_on_with_the_requests_that_they_began_with(
    version_1, name, out, flags, key
):
    assert version_1(name, out, *flags) == 0
    found, whole = ([each[key] for each in records(path)] for path in (out, f"{VERSION_1}/{out}"))
    assert sorted(found) == sorted(whole)


def test_results_of_version_1_go_on_under_a_higher_limit_with_their_one_seed(version_1):
    flags = "--prompt={text}", "--seed=3", "--max-tokens=8"
    assert version_1("rows.csv", "seeded.jsonl", *flags) == 0
    reply = LLM("model").chat("the same review", seed=3, max_tokens=8)
    assert outputs("seeded.jsonl") == dict.fromkeys("abcdef", reply.text)


def test_a_named_adapter_answers_the_rows(batch, model):
    save_adapter("lora")
    flags = "--prompt={text}", "--max-tokens=8", "--temperature=0"
    assert batch("text\nHello\n", *flags, "--adapter=x=lora")[0] == 0
    llm = LLM(model, adapter="x=lora")
    adapted, base = (
        llm.chat("Hello", adapter=name, max_tokens=8, temperature=0).text for name in ("x", None)
    )
    assert outputs()[1] == adapted != base

    status, err = batch(ROWS, *flags, "--adapter=x=lora", "--adapter=y=lora", out="two.jsonl")
    assert status == 2 and "takes one adapter, and there are x, y" in err
    for body, expected in (({}, 2), ({"model": "x"}, 0)):
        request = json.dumps({"url": "/v1/completions", "body": body | {"prompt": "Hi"}})
        status, err = batch(request, "--adapter=x=lora", name="in.jsonl", out="requests.jsonl")
        assert (status, "no request would use the adapter x" in err) == (expected, not body)


def test_labels_are_greedy_unless_a_temperature_is_given(batch, model):
    schema = {"type": "string", "maxLength": 4}
    flags = "--prompt={text}", f"--schema={json.dumps(schema)}"
    batch(COPIES, *flags)
    greedy = LLM(model).chat("the same review", schema=schema, temperature=0)
    assert set(outputs().values()) == {json.loads(greedy.text)}
    batch(COPIES, *flags, "--temperature=1", out="sampled.jsonl")
    assert len(set(outputs("sampled.jsonl").values())) > 1


def test_a_seed_is_mixed_with_each_rows_id(batch):
    for out, seed in (("a.jsonl", 3), ("b.jsonl", 3), ("c.jsonl", 4)):
        batch(COPIES, *FLAGS, f"--seed={seed}", out=out)
    assert outputs("a.jsonl") == outputs("b.jsonl") != outputs("c.jsonl")
    assert len(set(outputs("a.jsonl").values())) > 6


@pytest.mark.parametrize("name", ["Customer's message", "Price, net", "Q1: why?", '# of "stars"'])
def test_any_column_can_be_named_in_the_prompt(batch, name):
    flags = "--max-tokens=6", "--temperature=0"
    batch("text\nHello\n", '--prompt={text} as {"a": 1}', *flags, out="plain.jsonl")
    quoted = name.replace('"', '""')
    for file, text in (("a.csv", f'"{quoted}"\nHello\n'), ("a.jsonl", json.dumps({name: "Hello"}))):
        prompt = f'--prompt={{{name.upper()}}} as {{"a": 1}}'
        assert batch(text, prompt, *flags, name=file, out=f"{file}.jsonl")[0] == 0
        assert records(f"{file}.jsonl")[0]["digest"] == records("plain.jsonl")[0]["digest"]


def texts_in(tmp_path, saved, *quotes):
    (file := tmp_path / "rows.tsv").write_text(saved)
    return [
        row.get("text")
        for row in InputFile(file, ["text"], *([(), *quotes] if quotes else ())).read()
    ]


@pytest.mark.parametrize("form", ["{0}\t{1}", "{1}\t{0}", "{0}|{1}|{0}0"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Stop," she said.', "fine"],
        ['"Great phone', 'the screen is 6"', '"Poor', 'it is 4"'],
        ['"Never closed', "fine"],
    ],
)
def test_bare_quotation_marks_in_a_tsv_are_text(tmp_path, form, texts):
    rows = [("id", "text"), *enumerate(texts)]
    assert texts_in(tmp_path, "".join(f"{form.format(*row)}\n" for row in rows)) == texts


def test_quotes_that_enclose_cells_are_read_and_a_doubt_is_named(tmp_path, caplog):
    saved = 'id\ttext\n1\t"two\nlines"\n2\t"a ""b"""\n'
    assert texts_in(tmp_path, saved) == ["two\nlines", 'a "b"'] and not caplog.messages
    assert texts_in(tmp_path, 'text\n"Stop," she said.\n') == ['"Stop," she said.']
    with pytest.raises(LlamitaError, match=r"line 2: .* pass --quotes csv"):
        texts_in(tmp_path, saved := 'text\n"two\nlines"\n')
    assert texts_in(tmp_path, saved, "csv") == ["two\nlines"]
    assert texts_in(tmp_path, saved, "text") == ['"two', 'lines"']
    assert texts_in(tmp_path, 'id,text\n1,"Great\n2,it is 6"\n') == ["Great\n2,it is 6"]
    assert "line 2: quotation marks join what may be separate rows" in caplog.messages[-1]


def test_a_table_of_results_with_a_long_cell_goes_on(batch):
    csv.field_size_limit(131_072)  # as in a new process
    text = json.dumps({"text": "a" * 140_000}) + '\n{"text": "short"}'
    for _ in range(2):
        assert batch(text, *FLAGS, name="in.jsonl", out="out.csv")[0] == 1
    assert len(records("out.csv")) == 2


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv"])
def test_a_higher_limit_runs_only_the_rows_that_were_cut(batch, out):
    schema = json.dumps({"enum": ["a", "b" + "z" * 30]})
    flags = "--prompt={text}", f"--schema={schema}", "--temperature=50"
    assert batch(COPIES, *flags, "--max-tokens=12", out=out)[0] == 1
    cut = sum(bool(each["error"]) for each in records(out))
    for higher in (["--max-tokens=60"], []):
        assert batch(COPIES, *flags, *higher, out=out)[0] == 0
        assert 0 < cut < 12 and len(records(out)) == 12 + (cut if out == "out.jsonl" else 0)
    batch(COPIES, *flags, out=f"unbroken.{out}")
    assert outputs(out) == outputs(f"unbroken.{out}")
    assert batch(COPIES, *flags, "--max-tokens=12", out=out)[0] == 2


def test_a_full_disk_gives_a_message_and_the_batch_goes_on_later(batch, model, monkeypatch):
    batch(COPIES, *FLAGS, out="first.jsonl")  # which converts the model
    command = [*LLAMITA, "batch", "in.csv", "--out=out.jsonl", f"--model=m={model}", *FLAGS]
    limited = ["sh", "-c", 'ulimit -f 1 && exec "$@"', "sh", *command]
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(limited, env=variables, capture_output=True, text=True)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("llamita: cannot write out.jsonl")
    assert batch(COPIES, *FLAGS)[0] == 0 and len(lines()) == 12

    def connect_to_a_full_disk(name, connect=sqlite3.connect):
        database = connect(name)
        database.execute("PRAGMA max_page_count = 3")
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_to_a_full_disk)
    status, err = batch("text\n" + "a\n" * 1000, *FLAGS, out="more.csv")
    assert status == 2 and "cannot write a temporary file (database or disk is full)" in err


def table(path="out.csv", **dialect):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file, **dialect))


def save(rows, path="out.csv", encoding="utf-8", **dialect):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    ("start", "delimiter", "ending", "out"),
    [
        ("", ",", "\n", "out.csv"),
        ("\ufeff", ";", "\r\n", "out.csv"),
        ("sep=|\r\n", "|", "\r\n", "out.csv"),
        ("\ufeff", "\t", "\n", "out.tsv"),
    ],
)
def test_a_table_comes_back_in_its_dialect_and_order(batch, start, delimiter, ending, out):
    rows = [["", "sku", "text"], *([str(n), f"00{9 - n}", f"é {n}" * (n != 4)] for n in range(9))]
    saved = start + "".join(delimiter.join(row) + ending for row in rows)
    assert batch(saved, *FLAGS, "--id=sku", out=out)[0] == 1  # the blank row ends first
    names = "id", *rows[0], "output", "finish_reason", "error", "digest"
    header = start + delimiter.join(f'"{name}"' for name in names) + ending
    assert Path(out).read_bytes().startswith(header.encode())
    assert [row[1:4] for row in table(out, delimiter=delimiter)[-10:]] == rows

    whole, before = Path(out).read_bytes(), Path(out).stat()
    assert batch(saved, *FLAGS, "--id=sku", out=out)[0] == 1
    assert (Path(out).read_bytes(), Path(out).stat().st_mtime_ns) == (whole, before.st_mtime_ns)
    for size in (2, len(header) - 3, len(whole) // 2):
        Path(out).write_bytes(whole[:size])
        batch(saved, *FLAGS, "--id=sku", out=out)
        assert Path(out).read_bytes() == whole


def test_a_mended_row_replaces_its_error_and_the_table_follows_the_input(batch):
    assert batch("id,text,note\na,one,1\nb,,2\nc,three,3\nsum,,6\n", *FLAGS, out="out.csv")[0] == 1
    Path("out.csv").chmod(0o640)
    Path("link.csv").symlink_to("out.csv")
    mended = "id,text,note\nc,three,30\nnew,four,4\nb,two,2\na,one,1\n"
    assert batch(mended, *FLAGS, out="link.csv")[0] == 0
    batch(mended, *FLAGS, out="unbroken.csv")
    assert table() == table("unbroken.csv") and table()[1][:3] == ["c", "three", "30"]
    assert Path("link.csv").is_symlink() and Path("out.csv").stat().st_mode & 0o777 == 0o640


def test_a_schemas_fields_are_columns(batch):
    schema = object_of(
        note={"const": "=1+1"},
        Error={"const": -1e-7},
        place={"anyOf": [{"$ref": "#/$defs/place"}]},
        tags={"const": ["a", "b"]},
        **{"=cmd": {"const": True}},
    )
    schema["$defs"] = {"place": object_of(city={"const": "Lima"}, zip={"const": None})}
    saved = "text,note,output,input.output\nHello,1,2,3\n"
    assert batch(saved, "--prompt={text}", f"--schema={json.dumps(schema)}", out="out.csv")[0] == 0
    (row,) = records("out.csv")
    assert json.loads(row.pop("output"))["note"] == "=1+1" and row.pop("digest")
    assert list(row.items()) == [
        *{"id": "1", "text": "Hello", "note": "1"}.items(),
        *{"input.input.output": "2", "input.output": "3"}.items(),
        *{"output.note": "'=1+1", "output.Error": "-1e-7"}.items(),
        *{"place.city": "Lima", "place.zip": "", "tags": '["a","b"]', "'=cmd": "true"}.items(),
        *{"finish_reason": "stop", "error": ""}.items(),
    ]
    assert batch(saved, "--prompt={text}", f"--schema={json.dumps(schema)}", out="out.csv")[0] == 0


def test_decimal_commas_come_and_go_with_their_flag(batch):
    schema = json.dumps(object_of(score={"const": -0.5}, text={"const": "1.5"}))
    for more, score in (([], "-0.5"), (["--decimal-comma"], "-0,5"), ([], "-0.5")):
        batch("text;price\na;2.5\n", "--prompt={text}", f"--schema={schema}", *more, out="out.csv")
        row = table(delimiter=";")[1]
        assert (row[2], *row[4:6]) == ("2.5", score, "1.5")
    assert "--decimal-comma is for a table" in batch(ROWS, *FLAGS, "--decimal-comma")[1]


def test_an_object_within_itself_is_one_field():
    node = object_of(name={}, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})
    assert fields_of({"$ref": "#/$defs/node", "$defs": {"node": node}}) == [("name",), ("next",)]
    assert fields_of(object_of(child={"$ref": "#"})) == [("child",)]


def test_a_table_that_a_spreadsheet_saved_goes_on_with_its_corrections(batch):
    saved = "id,text,note\n007,é,0.50\n008,,x\n009,three,y\n"
    batch(saved, *FLAGS, out="out.csv")
    header, *rows = table()
    rows[0][:4] = "7", "é", "0,5", "=corrected"
    resaved = [[*row, ""] for row in (header, *reversed(rows), [""] * 7)]

    save([[*header, "my notes"], *rows], delimiter=";")
    status, err = batch(saved, *FLAGS, out="out.csv")
    assert status == 2 and "digest, my notes, and not id, text" in err
    Path("out.csv").write_bytes(",".join(header).encode() + b"\r\n7,\xe9\r\n")
    assert "out.csv is not UTF-8" in batch(saved, *FLAGS, out="out.csv")[1]

    save(resaved, encoding="utf-8-sig", delimiter=";")
    theirs = Path("out.csv").read_bytes()
    for _ in range(2):
        assert batch(saved.replace(",,", ",two,"), *FLAGS, out="out.csv")[0] == 0
        assert table()[1][:4] == ["007", "é", "0.50", "'=corrected"]
        assert [row[1] for row in table()] == ["text", "é", "two", "three"]
    assert [each.read_bytes() for each in Path().glob("out.saved-*.csv")] == [theirs]


def test_a_kill_while_the_rows_are_put_in_order_loses_nothing(batch, model):
    saved = "text\none\ntwo\n \t,x\n"
    kill = "import os, sys; os.fsync = lambda file: os._exit(9); from llamita.server import cli"
    batch(saved, *FLAGS, out="out.csv")
    header, *rows = table()
    whole = Path("out.csv").read_bytes()
    save([header, *reversed(rows)], quoting=csv.QUOTE_ALL, lineterminator="\n")
    unordered = Path("out.csv").read_bytes()
    command = "batch", "in.csv", "--out=out.csv", f"--model=m={model}", *FLAGS
    assert subprocess.call([sys.executable, "-c", f"{kill}; cli.main()", *command]) == 9
    assert Path("out.csv").read_bytes() == unordered and Path(".out.csv.tmp").exists()
    batch(saved, *FLAGS, out="out.csv")
    assert Path("out.csv").read_bytes() == whole and not Path(".out.csv.tmp").exists()


def test_a_table_stays_locked_once_it_is_replaced(tmp_path):
    sheet = CsvFormat(Dialect(";"), ["text"], "id", [])
    (path := tmp_path / "out.csv").write_text("id,text,output,finish_reason,error,digest\n")
    with open_output(path, sheet) as results:
        assert not list(results.earlier())
        results.resume()
        assert path.read_bytes() == sheet.header
        with pytest.raises(LlamitaError, match="another batch"), open_output(path, sheet):
            pass


def test_an_input_that_changes_under_a_run_is_not_put_in_order(batch, monkeypatch):
    def resume_and_edit(results, resume=CsvOutputFile.resume):
        resume(results)
        Path("in.csv").write_text(ROWS + "d,more,4\n")

    with monkeypatch.context() as patch:
        patch.setattr(CsvOutputFile, "resume", resume_and_edit)
        status, err = batch(ROWS, *FLAGS, out="out.csv")
    assert status == 2 and "in.csv changed while the batch ran" in err
    assert batch(ROWS + "d,more,4\n", *FLAGS, out="out.csv")[0] == 0
    assert list(outputs("out.csv")) == list("abcd")


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_table_goes_on_and_ends_in_the_inputs_dialect(
    llamita, model, tmp_path, monkeypatch, version
):
    monkeypatch.chdir(shutil.copytree(VERSION_1.with_name(f"batch_v{version}"), tmp_path / "old"))
    shutil.copytree(model, "model")
    monkeypatch.setattr("llamita.server.commands.batch.local.checksum", lambda *model: "any")
    stored = Path("fields.csv").read_bytes().splitlines(keepends=True)
    Path("out.csv").write_bytes(stored[0] + stored[3] + stored[1] + stored[2][:-9])
    schema = json.dumps(object_of(label={"const": "good"}))
    flags = "--prompt={text}", f"--schema={schema}", "--id=sku", "--model=model"
    llamita.text("batch", "excel.csv", "--out=out.csv", *flags)
    assert (
        Path("out.csv")
        .read_bytes()
        .startswith('\ufeff"id";"sku";"text";"output";"label";'.encode())
    )
    rows = table(delimiter=";")[1:]
    assert [(row[1], row[4]) for row in rows] == [("a", "good"), ("b", "good"), ("c", "good")]
    assert all(row[-1].encode() in b"".join(stored) for row in rows)
    assert not list(Path().glob("*.saved-*"))


def test_json_lines_under_the_name_of_a_table_go_on(batch):
    batch("text\none\n", *FLAGS)
    Path("out.jsonl").rename("out.tsv")
    assert batch("text\none\ntwo\n", *FLAGS, out="out.tsv")[0] == 0 and len(lines("out.tsv")) == 2


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    shape = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = BertConfig(
        id2label=dict(enumerate(CLASSES)),
        max_position_embeddings=64,
        initializer_range=0.3,
        **shape,
    )
    torch.manual_seed(0)
    BertForSequenceClassification(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(locate(EMBEDDER)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def served(model, classifier):
    """With room for few requests, so that it turns many away."""
    settings = {"max_batch": 2, "max_queue": 2, "api_key": "key", "threads": 1, "device": "cpu"}
    with serving(model=f"c={classifier},m={model}", **settings) as server:
        yield server


def test_a_server_gives_what_this_process_gives(batch, llamita, served, monkeypatch):
    saved = COPIES + "12,\n13," + "a " * 300 + "\n"
    batch(saved, *FLAGS, out="here.csv")
    command = "batch", "in.csv", "--out=out.csv", f"--url={served.url}", *FLAGS
    assert "wants a valid API key" in llamita.refusal(*command)
    monkeypatch.setenv("LLAMITA_API_KEY", "key")
    assert "cannot be enforced" in llamita.refusal(*command, '--schema={"type": "colour"}')
    assert "can answer rows with m, c" in llamita.refusal(*command, "--model=other")
    assert "--threads is for a model in this process" in llamita.refusal(*command, "--threads=1")
    assert "--concurrency needs --url" in batch(saved, *FLAGS, "--concurrency=2")[1]
    assert llamita.run(*command, "--concurrency=6")[0] == 1
    assert [row[:-1] for row in table()] == [row[:-1] for row in table("here.csv")]
    whole = Path("out.csv").read_bytes()
    Path("out.csv").write_bytes(whole[:-400])
    assert llamita.run(*command, "--model=m")[0] == 1 and Path("out.csv").read_bytes() == whole


@pytest.mark.parametrize("has_url", [False, True])
def test_a_classifier_labels_texts_and_pairs(
    llamita, classifier, served, tmp_path, monkeypatch, has_url
):
    monkeypatch.chdir(tmp_path)
    where = (
        [f"--url={served.url}", "--api-key=key", "--model=c"]
        if has_url
        else [f"--model={classifier}"]
    )
    command = "batch", "in.csv", "--prompt={text}", *where
    rows = [["a good phone", "it is good"], ["broken", "it works"], ["cat " * 100, " "]]
    save([["text", "claim", "label"], *([*row, "mine"] for row in rows)], "in.csv")
    llm = LLM(classifier)

    assert llamita.run(*command, "--out=out.csv")[0] == 1
    assert "pass --truncate true" in records("out.csv")[2]["error"]
    llamita.text(*command, "--out=out.csv", "--truncate=true")
    expected = llm.classify([text for text, _ in rows], truncate=True)
    for row, each, reason in zip(
        records("out.csv"), expected, ("stop", "stop", "length"), strict=True
    ):
        assert (row["label"], row["output.label"], row["finish_reason"]) == (
            "mine",
            cell(each.label),
            reason,
        )
        assert [float(row[f"probs.{name}"]) for name in CLASSES] == each.probs
    assert "or other options" in llamita.refusal(
        *command, "--out=out.csv", "--truncation-side=left"
    )

    assert llamita.run(*command, "--pair={claim}.", "--out=out.jsonl")[0] == 1
    for id, each in enumerate(llm.classify([(text, f"{claim}.") for text, claim in rows[:2]]), 1):
        probs = dict(zip(CLASSES, each.probs, strict=True))
        assert lines()[id]["output"] == {"label": each.label, "probs": probs}
    assert lines()[3]["error"] == "row 3 has nothing in 'claim'"
    assert "--seed is for a model that generates" in llamita.refusal(
        *command, "--out=no.csv", "--seed=1"
    )

    Path("in.jsonl").write_text(json.dumps({"url": "/v1/classify", "body": {"input": "broken"}}))
    llamita.text("batch", "in.jsonl", "--out=requests.jsonl", *where[:2])
    assert records("requests.jsonl")[0]["response"]["body"]["data"][0]["probs"] == expected[1].probs


def test_openais_form_through_a_server_imports_no_torch(served, tmp_path):
    bodies = [("/v1/completions", {"prompt": "Hi"}), ("/v1/completions", {}), ("/stats", {})]
    rows = (json.dumps({"url": url, "body": body}) for url, body in bodies)
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    script = "import sys; from llamita.server import cli; cli.main(); print('torch' in sys.modules)"
    command = "batch", "in.jsonl", "--out=out.jsonl", f"--url={served.url}", "--api-key=key"
    ran = subprocess.run(
        [sys.executable, "-c", script, *command], cwd=tmp_path, stdout=subprocess.PIPE, check=True
    )
    results = lines(tmp_path / "out.jsonl", "custom_id")
    assert [results[id]["response"]["status_code"] for id in (1, 2, 3)] == [200, 400, 400]
    assert results[3]["error"]["message"].startswith("url is") and ran.stdout == b"False\n"


@pytest.fixture
def scripted(llamita, tmp_path, monkeypatch):
    """Runs rows against a server whose status for each text is what `script` says."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("llamita.server.commands.batch.remote.FIRST_WAIT", 0.001)

    def run(texts, script, *flags):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.reply(200, {"data": [{"id": "m"}]})

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["content-length"])))
                text = body["messages"][0]["content"]
                choice = {"message": {"content": text.upper()}, "finish_reason": "stop"}
                if status := 200 if text == "a" else script(text):  # "a" is the trial
                    self.reply(status, {"choices": [choice]} if status == 200 else "no")

            def reply(self, status, body):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        Path("in.csv").write_text("\n".join(["text", *texts]))
        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            Thread(target=server.serve_forever, args=[0.01]).start()
            url = f"--url=127.0.0.1:{server.server_port}"
            try:
                return llamita.run(
                    "batch", "in.csv", "--out=out.csv", url, "--prompt={text}", *flags
                )
            finally:
                server.shutdown()

    return run


def test_a_busy_server_is_asked_again_with_few_requests_at_a_time(scripted):
    texts, tries, unfinished, most = [f"row {n}" for n in range(20)], Counter(), set(), []
    together = Barrier(3, timeout=60)

    def script(text):
        unfinished.add(text)
        most.append(len(unfinished))
        tries[text] += 1
        if text in texts[:3] and tries[text] == 1:
            together.wait()
        if tries[text] < 3:
            return (429, 503)[tries[text] - 1]
        unfinished.remove(text)
        return 500 if text == "row 7" else 200

    assert scripted(texts, script, "--concurrency=3")[0] == 1
    assert max(most) == 3 and set(tries.values()) == {3}
    found = [each["output"] or each["error"] for each in records("out.csv")]
    assert found == ['"no"' if text == "row 7" else text.upper() for text in texts]


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (None, "no answer from"),
        (503, "stays busy"),
        (302, "did not answer as"),
        (404, "no longer has the model"),
    ],
)
def test_a_server_that_fails_stops_the_batch_which_goes_on_later(
    scripted, monkeypatch, status, words
):
    monkeypatch.setattr("llamita.server.commands.batch.remote.PATIENCE", 0.05)
    texts, asked = ["one", "two", "three"], []
    code, _, err = scripted(texts, lambda text: 200 if text == "one" else status, "--concurrency=1")
    assert code == 2 and words in err and outputs("out.csv") == {"1": "ONE"}
    assert scripted(texts, lambda text: asked.append(text) or 200)[0] == 0
    assert sorted(asked) == ["three", "two"] and len(outputs("out.csv")) == 3


def test_a_reload_never_mixes_models(llamita, classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = tmp_path / "llamita.toml"
    first = f'[models.c]\nmodel = "{classifier}"\n'
    config.write_text(first)
    Path("in.csv").write_text("text\none\ntwo\nthree\n")
    request = json.dumps({"url": "/v1/classify", "body": {"model": "c", "input": "a"}})
    Path("in.jsonl").write_text(f"{request}\n" * 3)

    with serving(config=config, threads=1, device="cpu") as server:

        def reload(text):
            def completed():
                return server.http.get("/stats").json()["reloads"]["completed"]

            before = completed()
            config.write_text(text)
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: completed() > before)

        changes = {
            first + 'default_prompt = "so: "': "changed while the batch ran",
            first.replace("models.c", "models.d"): "no longer has the model",
        }
        for number, (changed, words) in enumerate(changes.items()):
            for flags in (["in.csv", "--prompt={text}"], ["in.jsonl"]):
                out = f"{number}.{flags[0]}"
                command = "batch", *flags, f"--out={out}", f"--url={server.url}", "--concurrency=1"

                def add_and_reload(results, result, changed=changed, add=OutputFile.add):
                    reload(changed)
                    return add(results, result)

                with monkeypatch.context() as patch:
                    patch.setattr(OutputFile, "add", add_and_reload)
                    status, _, err = llamita.run(*command)
                assert status == 2 and words in err
                assert "name another file" in llamita.refusal(*command) and len(records(out)) == 1
                reload(first)
                llamita.text(*command)
                assert len(records(out)) == 3


@pytest.mark.parametrize(
    ("row", "column", "is_kept"),
    [(1, 2, False), (1, 3, False), (2, 2, False), (2, 5, False), (2, 7, False), (1, 5, True)],
)
def test_nothing_that_was_typed_into_a_table_is_lost(batch, row, column, is_kept):
    saved = "text,note,,\none,1,,\n,2,,\n"
    batch(saved, *FLAGS, out="out.csv")
    rows = table()
    rows[row][column] = "typed"
    save(rows, quoting=csv.QUOTE_ALL, lineterminator="\n")
    for _ in range(2):
        assert batch(saved, *FLAGS, out="out.csv")[0] == 1
    assert table("out.csv" if is_kept else "out.saved-1.csv") == rows
    assert batch(saved.replace("\n,2", "\ntwo,2"), *FLAGS, out="out.csv")[0] == 0
    assert len(list(Path().glob("*.saved-*"))) == (not is_kept)


def test_a_cell_typed_after_the_last_record_is_not_taken_for_a_cut(batch):
    batch(ROWS, *FLAGS, out="out.csv")
    Path("out.csv").write_bytes(typed := Path("out.csv").read_bytes().rstrip() + b',"typed"')
    assert "cells beyond its header in row 'c'" in batch(ROWS, *FLAGS, out="out.csv")[1]
    assert Path("out.csv").read_bytes() == typed


@pytest.mark.parametrize("delimiter", ",;\t")
def test_leading_spaces_and_a_last_column_with_no_name_come_back(batch, delimiter):
    rows = [["text", "code", ""], [" a", "    return x", ""], [' "b"\n c', "  ", " check this"]]
    save(rows, "saved.csv", delimiter=delimiter)
    assert batch(Path("saved.csv").read_bytes(), *FLAGS, "--quotes=csv", out="out.csv")[0] == 0
    assert [row[1:4] for row in table(delimiter=delimiter)] == rows


def test_spaces_that_lay_a_table_out_are_no_part_of_its_cells(tmp_path):
    assert texts_in(tmp_path, 'id, "x,y", text\n1, 2,   a\n2, 3, " b"\n') == ["a", " b"]
    assert texts_in(tmp_path, 'id,text\n1, "a, b"\n2, c\n') == ["a, b", " c"]
    assert texts_in(tmp_path, 'id\ttext\n1\t "a" b\n', "text") == [' "a" b']


def test_results_of_version_1_go_on_without_leading_spaces(version_1):
    header, rows = Path("rows.csv").read_text().split("\n", 1)
    Path("rows.csv").write_text(f"{header}\n{rows.replace(',', ',  ')}")
    assert version_1("rows.csv", "labels.csv", *LABELS) == 0
    found, whole = (records(path) for path in ("labels.csv", f"{VERSION_1}/labels.csv"))
    assert {each["digest"] for each in found} == {each["digest"] for each in whole}


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv"])
def test_a_refusal_to_go_on_names_the_row_or_the_cause(batch, llamita, model, out):
    batch("text\none\n", *FLAGS, out=out)
    Path("renamed").symlink_to(model)
    renamed = llamita.refusal("batch", "in.csv", f"--out={out}", "--model=renamed", *FLAGS)
    assert "the same weights under another name" in renamed
    for text, words in {
        "text\nnew\none\n": "row 1, which is now the input's row 2",
        "text\nOne\n": "row 1 with another 'text'",
        "id,text\na,two\n": "row 1, which the input does not have",
    }.items():
        status, err = batch(text, *FLAGS, out=out)
        assert status == 2 and words in err
