"""Text from a model or a server, made safe to show."""

import re

# All but the tab and the line feed, and the marks that reorder what follows them.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return CONTROLS.sub("", text)


def one_line(text: str) -> str:
    """What a server wrote, made safe for a terminal."""
    return " ".join("".join(char if char.isprintable() else " " for char in text[:300]).split())
