"""Each kind of constraint on a text. Importing this is quick, and so is making one."""

import json
from typing import Any, Literal, NamedTuple

# Nothing refers to it, but its option holds for all the grammars beside it.
NO_FORCING = '%llguidance {"no_forcing": true}\nstart: ""'


class GrammarSpec(NamedTuple):
    """`json` and `arguments` have a schema, `choice` a list of texts, and the others their source."""

    kind: Literal["json", "arguments", "choice", "regex", "grammar"]
    body: Any
    strict: bool = True  # whether what cannot be enforced is refused, or else left to the model
    indented: bool = False  # whether JSON may have line breaks
    notation: str = "json"  # the name of the one that arguments are written in
    begun: str = ""  # the start of the text, which the prompt has


def grammar_source(larks: dict[str, str], forces: bool) -> str:
    """Named Lark grammars, as llguidance takes them."""
    larks = larks if forces else larks | {"no forcing": NO_FORCING}
    return json.dumps(
        {"grammars": [{"name": name, "lark_grammar": lark} for name, lark in larks.items()]}
    )


def literal(text: str) -> str:
    """A text as Lark quotes it."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
