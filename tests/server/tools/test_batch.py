"""`llamita batch`."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from checkpoints import edit_json
from published import EMBEDDER
from servers import LLAMITA, environment, wait_until

from llamita import LLM
from llamita.server.tools.batch.layouts import _cell
from llamita.server.tools.batch.rows import Input

TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
ROWS = 'id,text,note\na,"good, very",1\nb,"two\nlines",2\nc,=1+1,3\n'
FLAGS = "--prompt", "Classify: {text}", "--max-tokens", "6"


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
    batch(ROWS, *FLAGS, "--seed=3", "--system=Be brief.")
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Classify: two\nlines"},
    ]
    reply = LLM(model).chat(chat, seed=3, max_tokens=6)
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
    assert list(map(_cell, cells)) == ["-2.5", "'-2+3", "' @a", "'\ta", "'+x", "a=b"]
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
    assert [(row.get("id"), row.get("text"), row.fault) for row in Input(file, ["text"])] == [
        ("1", "a, b", None)
    ]


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        (ROWS, (), "needs --prompt"),
        (ROWS, ("--prompt=Classify",), "names no field"),
        (ROWS, ("--prompt={review}",), "no header with 'review'"),
        (ROWS, (*FLAGS, "--schema={"), "--schema is not JSON"),
        (ROWS, (*FLAGS, '--schema={"type": "colour"}'), "cannot be enforced"),
        (ROWS, (*FLAGS, "--out=in.csv"), "is the input file"),
        (ROWS + 'd,"open\ne,f\n', FLAGS, "line 6"),
        (ROWS.encode("utf-16"), FLAGS, "save it as UTF-8"),
        ('{\n "text": "a"\n}', FLAGS, "one whole object on each line"),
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
