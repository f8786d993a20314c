"""A script that turns the specs on stdin into Lark, and compiles that to see whether the work ends.

A small schema or grammar can take minutes, or overflow llguidance's stack. Neither can be stopped
inside a process, so all work on new specs is done in this one first, under limits.
"""

import json
import re
import resource
import sys
import threading
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from llamita.kernels.errors import LlamitaError
from llamita.model.grammar.json_grammar import JsonGrammar, lists_labels
from llamita.model.grammar.notations import NOTATIONS, XML
from llamita.model.grammar.parameter_types import parameter_types
from llamita.model.grammar.scalars import BYTES
from llamita.model.grammar.schemas import JOINS
from llamita.model.grammar.spec import GrammarSpec, grammar_source, literal
from llamita.model.grammar.strings import lists_words

CPU_SECONDS = 2
MEMORY_BYTES = 512 << 20
STACK_BYTES = 2 << 20  # a quarter of what the server's threads have
MAX_LARK_BYTES = 2 << 20
# The defaults refuse a long enum or object whose masks are quick enough.
LIMITS = llguidance.LLParserLimits(max_items_in_row=10_000, step_lexer_fuel=2_000_000)
OBJECT = {"type": "object"}
NO_ARGUMENTS = {"additionalProperties": False}


def to_lark(spec: GrammarSpec) -> tuple[str, bool]:
    """The grammar, and whether it only chooses among labels."""
    match spec.kind:
        case "json":
            # A text that the client began need not be in our layout.
            grammar = JsonGrammar(any_order=bool(spec.begun), indented=bool(spec.begun))
            grammar.add("start", spec.body, spec.strict)
            return grammar.lark(), lists_labels(spec.body)
        case "choice":
            return f"start: OPTION\nOPTION: {' | '.join(map(literal, spec.body))}", True
        case "regex":
            return f"start: /{llguidance.regex_to_lark(spec.body, 'dw')}/", lists_words(spec.body)
    try:
        lark = any_to_lark(spec.body)
    except Exception as error:  # the converter raises the base class
        raise LlamitaError(f"the grammar is neither Lark nor GBNF: {error}") from error
    return lark, _lists_literals(lark)


def _add_arguments(grammar: JsonGrammar, name: str, spec: GrammarSpec) -> None:
    schema = spec.body
    lists_none = not schema or ("properties" in schema and not schema["properties"])
    allows_others = "additionalProperties" in schema or any(
        map(schema.get, ("patternProperties", "required", *JOINS))
    )
    also = [OBJECT, NO_ARGUMENTS] if lists_none and not allows_others else [OBJECT]
    if grammar.notation is XML:  # the reader of calls goes by these, even if the schema is dropped
        grammar.parameter_types = parameter_types(schema)
    try:
        grammar.add(name, schema, spec.strict, *also)
    except (LlamitaError, RecursionError):
        if spec.strict:
            raise
        grammar.add(name, OBJECT, False)


def _lists_literals(lark: str) -> bool:
    """Whether every rule only chooses among literals and other rules."""
    bare = re.sub(
        r'"(\\.|[^"\\])*"|(?P<comment>(//|#|%llguidance).*)',
        lambda found: "" if found["comment"] else "x",
        lark,
    )
    _, *bodies = re.split(r"(?m)^\s*\w+\s*:", bare)
    options = [option.strip("() \t\r\n") for body in bodies for option in body.split("|")]
    return len(options) > len(bodies) and all(option.isidentifier() for option in options)


def try_specs(named: dict[str, GrammarSpec]) -> dict[str, Any]:
    """The first may refer to the others: to tools' arguments as rules, and to the rest as `@name`."""
    grammars, labels = {}, []
    # All the tools share one grammar, and so one notation.
    notation = next((spec.notation for spec in named.values() if spec.kind == "arguments"), "json")
    indented = any(spec.indented for spec in named.values())
    arguments = JsonGrammar(any_order=True, indented=indented, notation=NOTATIONS[notation])
    for name, spec in named.items():
        try:
            if spec.kind == "arguments":
                _add_arguments(arguments, name, spec)
            else:
                grammars[name], are_labels = to_lark(spec)
                labels.append(are_labels)
        except LlamitaError as error:
            return {"error": str(error), "part": name}
        except RecursionError:
            return {"error": "it is too deep", "part": name}
    if len(grammars) < len(named):
        first = next(iter(named))
        grammars[first] = f"{grammars.get(first, '')}\n{arguments.lark()}"
    if len(source := grammar_source(grammars, forces=False)) > MAX_LARK_BYTES:
        return {"error": f"its grammar has over {MAX_LARK_BYTES} bytes"}
    matcher = llguidance.LLMatcher(BYTES, source, log_level=0, limits=LIMITS)
    if matcher.is_error():
        return {"error": " ".join(matcher.get_error().split())[:1000]}
    begun = next(iter(named.values())).begun.encode()
    if (fitting := matcher.try_consume_tokens(list(begun))) < len(begun):
        rest = begun[fitting:].decode(errors="ignore")
        return {"error": f"the message that is continued does not fit it, from {rest[:40]!r}"}
    matcher.compute_logit_bias()
    return {"grammars": grammars, "labels": len(named) == 1 and any(labels)}


def main() -> None:
    named = {name: GrammarSpec(*fields) for name, fields in json.load(sys.stdin).items()}
    try:
        json.dump(try_specs(named), sys.stdout)
    except MemoryError:
        json.dump({"error": "it takes too much memory"}, sys.stdout)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    if sys.platform == "linux":  # macOS counts address space that is only reserved
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=main).start()
