"""Regexes for the formats of strings, since llguidance has its own only between JSON's quotes.

No format allows a quote or a backslash, so they hold in any quoting.
"""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"

_LABEL = "[0-9a-zA-Z](-?[0-9a-zA-Z]){0,31}"  # so it has 63 characters at most
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[0-9a-zA-Z!#$%*+=?_{|}\x26\x2f\x5e\x60\x7e-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = f"{_HEX}{{1,4}}"
_URI_CHARACTER = rf"([0-9a-zA-Z._!$()*+,;=\x26\x7e-]|%{_HEX}{{2}})"
_PATH_CHARACTER = f"({_URI_CHARACTER}|[:@])"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_SHORT_IPV6 = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = f"({_GROUP}(:{_GROUP}){{7}}|{_SHORT_IPV6})"
_AUTHORITY = rf"(({_URI_CHARACTER}|:)*@)?({_URI_CHARACTER}*|\[{_IPV6}\])(:[0-9]*)?"
_SEGMENTS = rf"(\x2f{_PATH_CHARACTER}*)*"
_PATH = rf"(\x2f\x2f{_AUTHORITY}{_SEGMENTS}|\x2f?({_PATH_CHARACTER}+{_SEGMENTS})?)"
_QUERY = rf"({_PATH_CHARACTER}|[\x2f?])*"

# A string must match each of its format's regexes.
FORMATS = {
    "date-time": [f"{_DATE}T{_TIME}"],
    "date": [_DATE],
    "time": [_TIME],
    "duration": [f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)"],
    "email": [rf"{_ATOM}(\.{_ATOM})*@{_HOSTNAME}", "[!-?A-~]{1,64}@[!-~]{1,189}"],
    "hostname": [_HOSTNAME, "[!-~]{1,253}"],
    "ipv4": [rf"{_OCTET}(\.{_OCTET}){{3}}"],
    "ipv6": [_IPV6],
    "uri": [rf"[a-zA-Z][0-9a-zA-Z+.-]*:{_PATH}(\?{_QUERY})?(#{_QUERY})?"],
    "uuid": [f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"],
}
