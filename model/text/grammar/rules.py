"""Each kind of constraint on a text, as one grammar in llguidance's JSON form."""

import json
from collections.abc import Sequence
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from llamita.kernels.errors import LlamitaError
from llamita.model.text.grammar.schemas import Schema, closed, enforceable, lenient

Rules = dict[str, Any]

# With free whitespace, a tiny model can spend its whole budget on newlines.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def schema_rules(schema: Schema) -> Rules:
    # The schema's own x-guidance could turn unsupported keywords from errors into silence.
    return {"json_schema": enforceable(schema) | {"x-guidance": LAYOUT}}


def argument_rules(parameters: Schema, strict: bool) -> Rules:
    """Libraries write tools' schemas, so unless `strict`, what cannot be enforced is left to the model."""
    schema = closed(enforceable((parameters or {"properties": {}}) | {"type": "object"}))
    return {"json_schema": (schema if strict else lenient(schema)) | {"x-guidance": LAYOUT | {"lenient": not strict}}}


def choice_rules(options: Sequence[str]) -> Rules:
    return lark_rules(f"start: OPTION\nOPTION: {' | '.join(map(literal, options))}")


def regex_rules(pattern: str) -> Rules:
    return lark_rules(f"start: /{llguidance.regex_to_lark(pattern, 'dw')}/")


def grammar_rules(source: str) -> Rules:
    """From Lark, or from llama.cpp's GBNF."""
    try:
        return lark_rules(any_to_lark(source))
    except Exception as error:  # the converter raises the base class
        raise LlamitaError(f"the grammar is neither Lark nor GBNF: {error}") from error


def lark_rules(source: str) -> Rules:
    return {"lark_grammar": source}


def literal(text: str) -> str:
    """A text as Lark quotes it."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
