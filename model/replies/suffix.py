"""Finds where the text for a gap runs on into the suffix, which small models write again."""

import regex

# A stop string that stands for the suffix. Its first character is not for use in texts.
SUFFIX_BEGINS = "\ufdd1suffix"
MAX_LINE = 256  # characters that are compared
LINE_END = r"[ \t\r]*\n"


def repeat_pattern(prefix: str, suffix: str) -> regex.Pattern[str] | None:
    """The suffix's first line that is not blank, where the suffix itself could stand."""
    if not (text := suffix.lstrip()):
        return None
    breaks, newline, indent = suffix[: len(suffix) - len(text)].rpartition("\n")
    line = (indent + text.partition("\n")[0]).rstrip()
    pattern = regex.escape(line[:MAX_LINE]) + (LINE_END if len(line) <= MAX_LINE else "")
    before = prefix[prefix.rfind("\n") + 1 :]
    if newline:
        return regex.compile(rf"(?:\r?\n){{1,{min(breaks.count(newline), MAX_LINE) + 1}}}{pattern}")
    if before.strip():
        return regex.compile(pattern)
    return regex.compile(rf"(?<=(?:^|\n)(?:{regex.escape(before[:MAX_LINE])})?){pattern}")


class SuffixWatch:
    """For one sequence. It holds back what may become a repeat, and gives `SUFFIX_BEGINS` in place of one."""

    def __init__(self, pattern: regex.Pattern[str], min_tokens: int) -> None:
        self._pattern = pattern
        self._tokens_owed = min_tokens
        self._text = ""
        self._sent = 0  # characters

    def split(self, text: str, last: bool) -> tuple[str, str, str]:
        """Called for each token, with its text."""
        self._text += text
        self._tokens_owed -= 1
        start, end, stop = self._sent, len(self._text), ""
        if self._tokens_owed <= 0:
            if (repeat := self._find(self._text + "\n" * last, partial=False)) is not None:
                end, stop = repeat, SUFFIX_BEGINS
            elif not last and (begun := self._find(self._text, partial=True)) is not None:
                end = begun
        self._sent = end
        return "", self._text[start:end] + stop, ""

    def _find(self, text: str, partial: bool) -> int | None:
        """Inside a bracket that the reply has opened, the same line is the reply's own."""
        for found in self._pattern.finditer(text, self._sent, overlapped=True, partial=partial):
            before = text[: found.start()]
            if sum(map(before.count, "([{")) <= sum(map(before.count, ")]}")):
                return found.start()
        return None
