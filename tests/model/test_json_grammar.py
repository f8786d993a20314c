"""JSON under a schema: whatever ends is valid, and whatever is valid in our layout can be written."""

import ast
import json
import random
from collections import Counter
from itertools import combinations, product

import jsonschema
import jsonschema_rs
import llguidance
import numpy as np
import pytest
import regex
from pydantic import BaseModel
from texts import grammar_of, load_text

from llamita.model.grammar.compiler import GrammarCompiler
from llamita.model.grammar.formats import FORMATS
from llamita.model.grammar.notations import NOTHING
from llamita.model.grammar.spec import GrammarSpec, grammar_source
from llamita.model.grammar.trial import try_specs
from llamita.model.replies.parser import ReplyParser
from llamita.model.replies.reply_format import ReplyFormat
from llamita.model.replies.tool_syntax import FUNCTION_GEMMA, LFM2, QWEN_XML

BYTES = llguidance.LLTokenizer("byte")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
WORDS = [
    "Zürich",
    "東京",
    "Αθήνα",
    "مرحبا",
    "a🦙b",
    'say "hi"\\',
    "a/b",
    "tab\there\n",
    "\x7f",
    "Rome",
    "<b>",
]


def has_bit(grammar, token):
    return grammar.mask()[token // 8] >> token % 8 & 1


def matcher_of(schema, kind="json", strict=True):
    """None if the schema is refused."""
    result = try_specs({"start": GrammarSpec(kind, schema, strict)})
    return "error" not in result and llguidance.LLMatcher(
        BYTES, grammar_source(result["grammars"], False), log_level=0
    )


def ends_after(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def accepts(schema, text, kind="json", strict=True):
    return ends_after(matcher_of(schema, kind, strict), text)


def some_schema(dice, depth=0):
    def inner():
        return some_schema(dice, depth + 1) if dice.random() < 0.9 else dice.choice([True, False])

    def names():
        return dice.sample(["a", "b", "bb", "é"], dice.randint(0, 3))

    small = lambda: dice.randint(0, 3)  # noqa: E731
    scalar = {
        "type": lambda: dice.choice(
            ["string", "integer", "number", ["null", "boolean"], ["string", "null"]]
        ),
        "enum": lambda: dice.sample(["a", "bb", "é", 1, 2.5, True, None, [1], {"a": 1}], 3),
        "pattern": lambda: dice.choice(["^b", "a$", "^[a-c]{2}$", "é|^a", r"^\d+$"]),
        "multipleOf": lambda: dice.choice([2, 3]),
        **dict.fromkeys(("minLength", "maxLength"), small),
        **dict.fromkeys(BOUNDS, lambda: dice.choice([0, 1, 2, 3, -1, 0.5, -0.5, 0.25, 1.5])),
    }

    def key_schema():
        kinds = scalar | {"not": lambda: {"enum": names()}}
        chosen = dice.sample(["enum", "maxLength", "pattern", "type", "not"], dice.randint(1, 2))
        return {key: kinds[key]() for key in chosen}

    keywords = dice.choice(
        [scalar]
        if depth > 1
        else [
            scalar,
            {
                "properties": lambda: {name: inner() for name in names()},
                "required": names,
                "additionalProperties": inner,
                "patternProperties": lambda: {
                    each: inner() for each in dice.sample(["^b", "b$", "^é$"], 2)
                },
                "propertyNames": key_schema,
                **dict.fromkeys(("minProperties", "maxProperties"), small),
            },
            {
                "items": inner,
                "prefixItems": lambda: [inner(), inner()],
                "uniqueItems": lambda: dice.random() < 0.3,
            }
            | dict.fromkeys(("minItems", "maxItems"), small),
            scalar
            | dict.fromkeys(("anyOf", "allOf", "oneOf"), lambda: [inner(), inner()])
            | {"not": inner},
        ]
    )
    schema = {name: keywords[name]() for name in dice.sample(sorted(keywords), dice.randint(1, 3))}
    kind = "object" if "required" in keywords else "array" if "items" in keywords else None
    return schema | ({"type": kind} if kind and dice.random() < 0.8 else {})


def some_reply(matcher, dice):
    """A random walk, which leans to closing what it has opened. None if it is still going on."""
    weights = np.ones(256)
    weights[list(b"ab\\u06")], weights[list(b'",}]')] = 20, 150
    matcher, text = matcher.deep_copy(), b""
    for _ in range(150):
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:256] > 0
        assert not matcher.is_error(), f"nothing can follow {text}"
        if matcher.is_accepting() and (not allowed.any() or dice.random() < 0.3):
            return text
        (byte,) = dice.choices(range(256), weights * allowed)
        matcher.consume_token(byte)
        text += bytes([byte])
    return None


def test_a_reply_that_ends_is_valid_once_parsed():
    outcomes = Counter()
    for seed in range(1500):
        dice = random.Random(seed)
        schema = some_schema(dice)
        matcher = matcher_of(
            schema, "arguments" if seed % 2 and schema.get("type") == "object" else "json"
        )
        outcomes["refused"] += not matcher
        for reply in filter(None, (some_reply(matcher, dice) for _ in range(4 if matcher else 0))):
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(reply)), (
                schema,
                reply,
            )
            outcomes["valid"] += 1
    assert outcomes["valid"] > 3000 and outcomes["refused"] < 500


def test_nothing_is_not_spelled_with_opposite_classes():
    """`regex` 2025.10.23 and 2026.2.28 let such a set match any character."""
    assert not regex.search(r"\\[sdw]", NOTHING, regex.IGNORECASE)
    assert not regex.search(NOTHING, "".join(WORDS) + "\0\U0010ffff")


def test_a_number_is_allowed_exactly_if_it_is_within_its_bounds():
    values = [0, 1, -1, 0.5, -0.5, 0.1, 0.2, 0.25, 0.05, 0.001, 0.004, 1.5, 9.99, 10, -12.5, 100]
    texts = [*map(str, values), "0.0", "0.10", "0.50", "1.0", "-1.00", "0.21", "0.0005", "1000"]
    dice = random.Random(0)
    for _ in range(200):
        schema = {"type": "number"} | {name: dice.choice(values) for name in dice.sample(BOUNDS, 2)}
        matcher, validator = matcher_of(schema), jsonschema.Draft202012Validator(schema)
        allowed = [text for text in texts if matcher and ends_after(matcher, text)]
        assert allowed == [text for text in texts if validator.is_valid(json.loads(text))], schema


@pytest.mark.parametrize(
    ("bounds", "text"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5, "multipleOf": 0.25}, "0"),
        ({"exclusiveMaximum": 0, "minimum": -0.5}, "-0"),
        ({"exclusiveMaximum": 1}, "0." + "9" * 20),
        ({"exclusiveMinimum": 0}, "0." + "0" * 400 + "1"),
    ],
    ids=["a multiple", "minus zero", "rounds up", "rounds down"],
)
def test_what_is_read_as_an_excluded_bound_is_not_allowed(bounds, text):
    assert not accepts({"type": "number"} | bounds, text)


def test_a_constant_that_is_not_finite_is_refused():
    assert not matcher_of({"enum": [1, json.loads("1e999")]})


def test_true_is_not_1_at_any_depth():
    assert not matcher_of({"const": [{"a": True}], "enum": [[{"a": 1}]]})


def test_property_names_are_enforced_or_refused():
    not_id = {"type": "object", "propertyNames": {"not": {"const": "id"}}}
    assert not any(map(matcher_of, (not_id, not_id | {"required": ["id"]})))
    assert not matcher_of({"type": "object", "propertyNames": {"type": "null"}, "required": ["a"]})
    assert accepts(not_id | {"properties": {"name": {}}}, '{"name": 1}')


def test_members_in_order_are_allowed_exactly_if_their_count_is():
    objects = [dict.fromkeys(keys, 1) for size in range(5) for keys in combinations("abcx", size)]
    for required, least, most, others in product(["", "b", "ac"], [0, 2], [1, 2, 9], [False, True]):
        schema = {
            "type": "object",
            "properties": {key: {} for key in "abc"},
            "required": [*required],
        }
        schema |= {"minProperties": least, "maxProperties": most, "additionalProperties": others}
        matcher, validator = matcher_of(schema), jsonschema.Draft202012Validator(schema)
        allowed = [each for each in objects if matcher and ends_after(matcher, json.dumps(each))]
        assert allowed == list(filter(validator.is_valid, objects)), schema


def test_a_long_enum_and_a_wide_object_are_enforced(model_folder):
    text, dice = load_text(model_folder), random.Random(0)
    compiler = GrammarCompiler(text, text.tokenizer.inner.get_vocab_size())
    labels = ["".join(chr(dice.randrange(0x4E00, 0x9FA5)) for _ in "ab") for _ in range(3000)]
    wide = {"type": "object", "properties": {f"n{n}": {"type": "integer"} for n in range(700)}}

    def allows(grammar, reply):
        for token in (*text.tokenizer.encode(reply, add_special_tokens=False), text.end_tokens[0]):
            if not has_bit(grammar, token):
                return False
            grammar = grammar.after(token)
        return True

    enum = grammar_of(compiler, {"enum": labels})
    assert all(allows(enum, each) for each in spellings(labels[7])) and not allows(enum, '"東京"')
    for grammar in (grammar_of(compiler, wide), grammar_of(compiler, wide, "arguments")):
        assert allows(grammar, '{"n3": 1, "n650": 2}') and not allows(grammar, '{"n3": 1, "n3": 2}')


def spellings(value):
    escaped = json.dumps(value)
    upper = escaped.replace("\\u00fc", "\\u00FC").replace("/", "\\/").replace("<", "\\u003c")
    return [json.dumps(value, ensure_ascii=False), escaped, upper]


@pytest.mark.parametrize("word", WORDS)
def test_every_spelling_of_a_string(word):
    pattern = "^" + "".join(char if char.isalnum() else "[^a]" for char in word) + "$"
    for keywords in (
        {},
        {"maxLength": len(word)},
        {"enum": WORDS},
        {"pattern": pattern},
        {"pattern": "[^#]"},
    ):
        assert all(accepts({"type": "string", **keywords}, text) for text in spellings(word))
    assert not any(accepts({"maxLength": len(word) - 1}, text) for text in spellings(word))
    for schema in (
        {},
        {"properties": {word: {}}},
        {"patternProperties": {pattern: {}}, "additionalProperties": False},
    ):
        assert all(accepts(schema, text) for text in spellings({word: 1}))


def test_an_escape_neither_hides_a_key_nor_begins_where_it_cannot_end():
    schema = {"properties": {"a": {"type": "null"}}, "patternProperties": {"^b": {"type": "null"}}}
    assert accepts(schema, r'{"\u0063": 1}')
    assert not any(
        accepts(schema, text) for text in (r'{"\u0061": 1}', r'{"\u0062": 1}', r'{"\ud83e": 1}')
    )
    for schema in ({"enum": ["Rome"]}, {"type": "string", "format": "date"}):
        assert not matcher_of(schema).consume_tokens(list(b'"\\'))


class Person(BaseModel):
    name: str
    age: int


def test_an_object_has_only_the_properties_that_it_lists_and_an_empty_list_is_free_form():
    assert not accepts(Person.model_json_schema(), '{"name": "Al", "age": 3, "more": 1}')
    assert accepts(
        Person.model_json_schema() | {"additionalProperties": True},
        '{"name": "Al", "age": 3, "more": 1}',
    )
    assert accepts(
        {"properties": {"it": {"type": "object", "properties": {}}}},
        '{"it": {"a": [1]}}',
        "arguments",
    )
    for empty in ({}, {"properties": {}}, {"properties": None}):
        assert [accepts(empty, text, "arguments", False) for text in ("{}", '{"a": 1}')] == [
            True,
            False,
        ]


def test_arguments_come_in_any_order_each_once():
    schema = {"properties": {"days": {}, "city": {}}, "required": ["city"]}
    texts = (
        '{"city": 1, "days": 2}',
        '{"days": 2, "city": 1}',
        '{"city": 1, "city": 1}',
        '{"days": 2}',
    )
    assert [accepts(schema, text, "arguments") for text in texts] == [True, True, False, False]


def test_a_pattern_that_javascript_accepts_is_enforced():
    assert [accepts({"pattern": r"^[a-z[\]]+$"}, text) for text in ('"a[b]"', '"A"')] == [
        True,
        False,
    ]


@pytest.mark.parametrize("published", ["model_folder", "granite_folder"])
def test_a_constraint_never_masks_a_token_of_a_reply_that_fits(request, published):
    """So a greedy reply that fits is the same with the constraint as without."""
    text, dice = load_text(request.getfixturevalue(published)), random.Random(0)
    compiler = GrammarCompiler(text, text.tokenizer.inner.get_vocab_size())
    kinds = {
        "city": ({"type": "string", "maxLength": 12}, WORDS),
        "größe": ({"enum": WORDS}, WORDS),
        "code": ({"type": "string", "pattern": "^[^#]+$"}, WORDS),
        "days": ({"type": "integer", "minimum": -5, "maximum": 365}, [0, -5, 7, 365]),
        "mass": ({"type": "number", "minimum": 0}, [0.5, 3, 6.02e23, 1e-05, 10.0]),
        "any": ({}, [-0.0, 1e100, None, [1, "é"], {"é": True}, []]),
        "stops": (
            {"type": "array", "items": {"properties": {"a": {}, "b": {}}}},
            [[], [{"b": 1, "a": "é"}, {}]],
        ),
    }
    schema = {"properties": {name: each for name, (each, _) in kinds.items()}, "required": ["city"]}
    start = grammar_of(compiler, schema, "arguments")
    for _ in range(60):
        names = dice.sample(sorted(kinds), len(kinds))
        value = {
            name: dice.choice(kinds[name][1])
            for name in names
            if name == "city" or dice.random() < 0.5
        }
        reply, grammar = dice.choice(spellings(value)), start
        for token in (*text.tokenizer.encode(reply, add_special_tokens=False), text.end_tokens[0]):
            assert has_bit(grammar, token), (reply, text.tokenizer.piece(token))
            grammar = grammar.after(token)


each_notation = pytest.mark.parametrize(
    "syntax", [QWEN_XML, LFM2, FUNCTION_GEMMA], ids=lambda syntax: syntax.notation.name
)
DELIMITERS = ["<escape>", "\n</parameter>\n", "</function>", "<parameter=", "</tool_call>"]
LOOK_ALIKES = ["<escape", "\n</parameter", "None", "true", "12", "1.5", "\\x", "\\U000", "é", "🦙"]
PIECES = [each.encode() for each in (*DELIMITERS, *LOOK_ALIKES, *"\"'\\\n,:=>)]}")]
ODD_KEYS = ["x-id", "two words", "é", "from", "a.b[0]", "1", 'say "a"', "a:b", "a=b"]


class Calls:
    """The grammar of one call to a tool, and its reader."""

    def __init__(self, syntax, schema, strict=True):
        tools = {"f": GrammarSpec("arguments", schema, strict)}
        self.form = ReplyFormat(tools=tools, syntax=syntax, must_call=True, parallel=False)
        result = try_specs(self.form.specs())
        self.error = result.get("error")
        if not self.error:
            source = grammar_source(result["grammars"], False)
            self.matcher = llguidance.LLMatcher(BYTES, source, log_level=0)

    def accepts(self, text):
        return ends_after(self.matcher, text)

    def read(self, text):
        """The arguments, having checked that they are the same a character at a time."""
        readings = set()
        for pieces in ([text], text):
            parser = ReplyParser(self.form)
            calls = [call for piece in pieces for call in parser.add(piece).calls]
            assert parser.finish == "tool_calls", text
            readings.add("".join(call.arguments for call in calls))
        (arguments,) = readings
        return json.loads(arguments)

    def some_texts(self, dice, count):
        """Random walks that end. They lean to delimiters, and to what looks like one."""
        for _ in range(count):
            matcher, text = self.matcher.deep_copy(), b""
            while len(text) < 400 and not matcher.is_accepting():
                allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:256]
                assert not matcher.is_error(), f"nothing can follow {text}"
                piece = bytes([dice.choice(np.flatnonzero(allowed))])
                if dice.random() < 0.7:
                    fitting = (each for each in PIECES if allowed[each[0]])
                    whole = [
                        each for each in fitting if matcher.validate_tokens(list(each)) == len(each)
                    ]
                    piece = dice.choice([piece, *whole])
                assert matcher.consume_tokens(list(piece)), text + piece
                text += piece
            if matcher.is_accepting():
                yield text.decode()


def one_argument(schema, key="a"):
    return {"type": "object", "properties": {key: schema}, "required": [key]}


def call_with(syntax, arguments):
    return syntax.write([{"name": "f", "arguments": arguments}])


@each_notation
def test_a_call_that_ends_is_valid_once_translated(syntax):
    outcomes = Counter()
    for seed in range(100):
        dice = random.Random(seed)
        schema = some_schema(dice)
        if schema.get("type") != "object":
            schema = one_argument(schema, dice.choice(ODD_KEYS))
        calls = Calls(syntax, schema)
        for text in () if calls.error else calls.some_texts(dice, 3):
            arguments = calls.read(text)
            assert jsonschema.Draft202012Validator(schema).is_valid(arguments), (schema, text)
            outcomes[seed] += 1
    assert len(outcomes) > 60


@each_notation
def test_a_value_that_is_written_is_allowed_and_read_back(syntax):
    texts = [
        *WORDS,
        "",
        " a ",
        "\n",
        "it's",
        "123",
        "None",
        "[1]",
        "a</parameter>",
        "<escape",
        "),}",
    ]
    # A long bound must not make the lexer search for a way past the string's end.
    enums = {"enum": texts}, {"enum": [*texts, *map(str, range(300))]}
    for keywords in ({}, {"maxLength": 5000}, *enums, {"pattern": "^[^#]*$|#a"}):
        string = {"type": "string", **keywords}
        calls = Calls(syntax, {"properties": {"a": string, "x-list": {"items": string}, "é 1": {}}})
        for text in texts:
            nested = {"two words": [{}, [], None, True, -1.5e-07, {"b": text}]}
            arguments = {"x-list": [text, text], "a": text, "é 1": nested}
            written = call_with(syntax, arguments)
            assert calls.accepts(written), written
            assert calls.read(written) == arguments


FORMATTED = {
    "date-time": "2024-02-29T23:59:59.5+01:00",
    "date": "1999-12-31",
    "time": "08:30:00Z",
    "duration": "P1DT12H",
    "email": "ana.b+c@mail.example.org",
    "hostname": "my-host.example.org",
    "ipv4": "192.0.2.255",
    "ipv6": "2001:db8::1",
    "uri": "https://example.org:8080/a%20b?c=d&e#f",
    "uuid": "123e4567-e89b-42d3-a456-426614174000",
}


@each_notation
def test_formats_are_enforced_in_any_quoting(syntax):
    for name in FORMATS:
        schema = one_argument({"type": "string", "format": name})
        calls = Calls(syntax, schema)
        assert calls.accepts(call_with(syntax, {"a": FORMATTED[name]})), name
        made = [calls.read(text) for text in calls.some_texts(random.Random(0), 8)]
        validator = jsonschema_rs.Draft202012Validator(schema, validate_formats=True)
        assert made and [each for each in made if not validator.is_valid(each)] == []
    dates = Calls(syntax, one_argument({"format": "date"}))
    assert not dates.accepts(call_with(syntax, {"a": "2023-02-29"}))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "integer"}, "123", 123),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "None of it", "None of it"),
        ({"type": ["string", "null"]}, "[1]", "[1]"),
        ({"type": ["string", "integer"], "minimum": 5}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"enum": ["1", "2", None]}, "1", "1"),
        ({}, '{"b": "\\n</parameter>\\n"}', {"b": "\n</parameter>\n"}),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_the_schema_says_whether_an_xml_parameter_is_a_string(schema, text, value):
    calls, written = Calls(QWEN_XML, one_argument(schema)), call_with(QWEN_XML, {"a": text})
    assert calls.accepts(written)
    assert json.dumps(calls.read(written)) == json.dumps({"a": value})


def test_an_xml_parameter_is_checked_as_what_it_will_be_read_as():
    either = Calls(QWEN_XML, one_argument({"type": ["string", "integer"], "minimum": 5}))
    assert not either.accepts(call_with(QWEN_XML, {"a": "3"}))
    # No object fits, so any is allowed. The reader still takes `a` for an integer.
    impossible = one_argument({"type": "integer"}) | {"maxProperties": 0}
    loose = Calls(QWEN_XML, impossible, strict=False)
    assert loose.accepts(call_with(QWEN_XML, {"a": 1, "b": "text"}))
    assert not loose.accepts(call_with(QWEN_XML, {"a": "text"}))


@pytest.mark.parametrize(
    "literal",
    [
        r"""'it\'s "so"'""",
        r"'\xe9\u00e9\U0001f999\\n\t'",
        """[None, True, {'b': "it's"}, -1e3]""",
    ],
)
def test_a_python_literal_is_read_as_python_would(literal):
    calls, written = Calls(LFM2, one_argument({})), f"{LFM2.marker}[f(a={literal}){LFM2.closing}"
    assert calls.accepts(written)
    assert calls.read(written) == {"a": ast.literal_eval(literal)}


@pytest.mark.parametrize(
    ("syntax", "key", "schema", "cause"),
    [
        (QWEN_XML, "a>b", {}, "the key 'a>b' would be misread"),
        (LFM2, "a=b", {}, "the key 'a=b' would be misread"),
        (FUNCTION_GEMMA, "a:b", {}, "the key 'a:b' would be misread"),
        (FUNCTION_GEMMA, "a", {"enum": ["b", "<escape>"]}, "the string '<escape>' would be"),
        (QWEN_XML, "a", {"enum": ["None", None]}, "the string 'None' would be"),
        (QWEN_XML, "a", {"pattern": "(^b|c)d"}, "a pattern has ^ or $ in its middle"),
    ],
)
def test_what_a_notation_cannot_hold_is_refused_only_if_strict(syntax, key, schema, cause):
    assert cause in Calls(syntax, one_argument(schema, key)).error
    assert not Calls(syntax, one_argument(schema, key), strict=False).error
