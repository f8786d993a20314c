"""Text from a model or a server, made safe to show."""

import re

# All but the tab and the line feed, and the marks that reorder what follows them.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return CONTROLS.sub("", text)
