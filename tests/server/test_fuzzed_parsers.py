"""Seeded damage to good input. A parser may accept it or raise LlamitaError, and must neither crash nor hang.

FUZZ_ROUNDS=20 in the environment makes the run that many times longer.
"""

import json
import os
import random
import shutil
import signal
from collections import Counter

import pytest
from texts import load_text

from llamita.kernels.device import probe
from llamita.kernels.dispatch.rules import Rule
from llamita.kernels.errors import LlamitaError
from llamita.model.convert.loader import ModelLoader
from llamita.model.grammar.compiler import GrammarCompiler
from llamita.model.grammar.grammar import allowed_tokens
from llamita.model.grammar.spec import GrammarSpec
from llamita.model.grammar.trial import try_specs
from llamita.model.replies.parser import ReplyParser
from llamita.model.replies.reply_format import ReplyFormat, Thinking
from llamita.model.replies.tool_syntax import GRANITE, LLAMA3, QWEN, SMOLLM2
from llamita.server.commands.load.prompt_file import read_prompts
from llamita.server.engine import Engine
from llamita.server.settings import Settings

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
HANG_SECONDS = 20  # of CPU, for one case
ODD = [
    None,
    True,
    0,
    -1,
    2**64,
    10**400,
    1e308,
    0.5,
    "",
    "a",
    "#",
    "(",
    "\0",
    [],
    [[]],
    [None],
    [{}],
    {},
    {"a": {}},
]
SPLINTERS = [
    *'"\\/{}[]()|*+?,:=<>@%#\n\0 é²',
    "9" * 5000,
    "(" * 300,
    "{99999999999}",
    "\\u",
    "::=",
    "-1",
    "\ufeff",
]
SCHEMA = {
    "type": "object",
    "$defs": {"Key": {"enum": ["a", "b"]}},
    "properties": {
        "map": {
            "propertyNames": {"$ref": "#/$defs/Key"},
            "additionalProperties": {"type": "integer", "minimum": 1},
        },
        "either": {
            "anyOf": [
                {"type": "string", "pattern": "^(?!a)", "format": "uuid4"},
                {"const": 3},
                {"not": {}},
            ]
        },
        "list": {
            "type": "array",
            "items": {"allOf": [{"format": "path"}, {"maximum": 9}]},
            "uniqueItems": False,
        },
    },
    "required": ["map"],
}
GRAMMARS = [
    'root ::= a+ ("," [^0-9]{1,3})? # c\na ::= "\\x41" | .',
    'start: A ("," b)*\nb[lazy]: /x+/\nA: "a".."z"',
]
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
RECORDS = [
    {"body": {"messages": TURNS}},
    {"conversations": [{"from": "human", "value": "Hi"}]},
    {"instruction": "Add", "input": "1"},
    {"prompt": [1, 2]},
]


def garbled(dice, text):
    for _ in range(dice.randint(0, 3)):
        start, other = dice.randint(0, len(text)), dice.randint(0, len(text))
        piece = dice.choice(["", dice.choice(SPLINTERS), text[other : other + 20]])
        text = text[:start] + piece + text[start + dice.choice([0, 1, 9]) :]
    return text


def mutated(dice, value):
    """With one value, at any depth, dropped or replaced."""
    if not (value and isinstance(value, dict | list)) or dice.random() < 0.15:
        return (
            garbled(dice, value)
            if isinstance(value, str) and dice.random() < 0.5
            else dice.choice(ODD)
        )
    value = value.copy()
    key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if dice.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated(dice, value[key])
    return value


def fuzz(cases, attempt):
    """How many were accepted and refused."""

    def hung(*_):
        pytest.fail("it hangs")

    outcomes, usual = Counter(), signal.signal(signal.SIGPROF, hung)
    try:
        for seed in range(cases * ROUNDS):
            signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
            try:
                attempt(random.Random(seed))
                outcomes["accepted"] += 1
            except LlamitaError:
                outcomes["refused"] += 1
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, usual)
    return outcomes


def some_rules(dice):
    schema = SCHEMA | {"properties": mutated(dice, SCHEMA["properties"])}
    schema = changed if isinstance(changed := mutated(dice, schema), dict) else schema
    return dice.choice(
        [
            GrammarSpec("json", schema),
            GrammarSpec("arguments", schema, strict=dice.random() < 0.5),
            GrammarSpec("json", {"pattern": garbled(dice, r"^(?i:\d{2})/[^\w-]+(a|\u00e9.b)?$")}),
            GrammarSpec("grammar", garbled(dice, dice.choice(GRAMMARS))),
            GrammarSpec("regex", garbled(dice, r"^\d{2}/[\w-]+(a|\.b)?$")),
            GrammarSpec("choice", [garbled(dice, "yes"), garbled(dice, "no")]),
        ]
    )


def test_schemas_and_grammars():
    def convert(dice):
        if error := try_specs({"start": some_rules(dice)}).get("error"):
            raise LlamitaError(error)

    assert len(fuzz(2000, convert)) == 2


def test_schemas_and_grammars_as_far_as_their_masks(pristine):
    compiler = GrammarCompiler(load_text(pristine), 400)

    def walk(dice):
        grammar = compiler.compile({"start": some_rules(dice)}).grammar
        for _ in range(20):
            grammar = grammar.after(dice.choice(list(allowed_tokens(grammar.mask()))))

    assert len(fuzz(25, walk)) == 2


def test_backend_rules():
    assert len(fuzz(2000, lambda dice: Rule.parse("linear", garbled(dice, "native:8,torch")))) == 2


def test_tool_calls():
    def parse(dice):
        syntax = dice.choice([QWEN, LLAMA3, GRANITE, SMOLLM2])
        calls = syntax.write([{"name": "say", "arguments": {"a": ['"}\\', {"b": "é"}]}}] * 2)
        text = garbled(dice, dice.choice(["", "So ", "<think>a</think>\n"]) + calls)
        format = ReplyFormat(
            None, dice.choice(list(Thinking)), {"say": {}}, syntax, dice.random() < 0.5
        )
        parser, size = ReplyParser(format), dice.choice([3, 7, 1000])
        for start in range(0, len(text), size):
            parser.add(text[start : start + size], last=start + size >= len(text))
        assert parser.finish in ("stop", "length", "tool_calls")

    assert list(fuzz(2000, parse)) == ["accepted"]


def test_prompt_files(tmp_path):
    def read(dice):
        records = [
            mutated(dice, each) if dice.random() < 0.5 else each for each in dice.sample(RECORDS, 2)
        ]
        text = dice.choice([json.dumps(records), "\n".join(map(json.dumps, records))])
        file = tmp_path / dice.choice(["prompts.jsonl", "prompts.txt"])
        file.write_bytes(
            (garbled(dice, text) if dice.random() < 0.5 else text).encode()[
                : dice.choice([None, 61])
            ]
        )
        assert read_prompts(file)

    assert len(fuzz(2000, read)) == 2


def test_packed_folders(pristine, tmp_path):
    good, folder = tmp_path / "good", tmp_path / "damaged"
    ModelLoader(str(pristine), None).pack(good, "fp8", "rotated", probe("cpu", 1))

    def serve(dice):
        shutil.copytree(good, folder, dirs_exist_ok=True)
        file = dice.choice(sorted(folder.iterdir()))
        content = file.read_bytes()
        at = dice.randrange(len(content))
        if file.suffix == ".json" and dice.random() < 0.7:
            file.write_text(json.dumps(mutated(dice, json.loads(content))))
        elif dice.random() < 0.1:
            file.unlink()
        else:
            file.write_bytes(
                content[:at] + dice.choice([b"", dice.randbytes(1) + content[at + 1 :]])
            )
        assert (
            Engine.load(Settings(str(folder), "cpu", threads=1, kv_cache_mb=1))
            .generate("A")
            .outputs
        )

    assert len(fuzz(200, serve)) == 2
