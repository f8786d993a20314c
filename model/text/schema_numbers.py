"""llguidance reads a schema's numbers as doubles, so past 2^53 it would allow values that the schema does not."""

import json
import math
from typing import Any

from llamita.kernels.errors import LlamitaError

EXACT = 2**53
INWARD = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def with_safe_numbers(schema: Any) -> Any:
    """Large bounds, such as those of int64, move inward by a double's step. A large constant is refused."""
    if isinstance(schema, list):
        return [with_safe_numbers(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {keyword: _safe_value(keyword, value) for keyword, value in schema.items()}


def _safe_value(keyword: str, value: Any) -> Any:
    if keyword in ("const", "enum"):
        return json.loads(json.dumps(value), parse_int=_exact_integer)
    if keyword in SCHEMAS_BY_NAME and isinstance(value, dict):
        return {name: with_safe_numbers(each) for name, each in value.items()}
    if keyword in INWARD and isinstance(value, int | float) and EXACT <= abs(value) <= 2**64:
        return int(math.nextafter(value, INWARD[keyword]))  # its JSON parser rounds long fractions loosely
    return with_safe_numbers(value)


def _exact_integer(digits: str) -> int:
    if abs(value := int(digits)) > EXACT:
        raise LlamitaError(f"the schema cannot be enforced: {digits:.40} is beyond 2^53; make it a string")
    return value
