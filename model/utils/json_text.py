"""JSON for values that were read from JSON, where a number such as 1e999 has become infinite."""

import json
import re
from typing import Any

CONSTANTS = {"Infinity": "1e999", "NaN": "null"}
STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]++|\\.)*+"|Infinity|NaN')


def json_text(value: Any, **options: Any) -> str:
    """As `json.dumps`, which would write words that JSON does not have."""
    try:
        return json.dumps(value, allow_nan=False, **options)
    except ValueError:
        text = json.dumps(value, **options)
        return STRING_OR_CONSTANT.sub(lambda found: CONSTANTS.get(found[0], found[0]), text)
