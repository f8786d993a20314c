"""Environment variables that look like ours and are no setting: a slip of the pen, or another program's."""

import logging
import re
from collections.abc import Collection
from difflib import SequenceMatcher, get_close_matches

from llamita.kernels.errors import LlamitaError

log = logging.getLogger(__name__)

PREFIX = "LLAMITA"
NEAR_PREFIX = 0.85  # LAMITA is, and llama.cpp's LLAMA is not
NEAR_NAME = 0.75  # one slip in four letters
OTHER_NAMES = dict.fromkeys(("KEY", "TOKEN", "APITOKEN", "AUTHTOKEN"), "LLAMITA_API_KEY")
SERVICE_NAME = re.compile(r"LLAMITA_(\w+_)?(SERVICE(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")
SERVICE_ADDRESS = re.compile(r"(tcp|udp|sctp)://\S+")


def is_service_link(key: str, text: str) -> bool:
    """Kubernetes makes these for a Service named llamita. One of them is LLAMITA_PORT."""
    is_address = key.endswith("_PORT") and SERVICE_ADDRESS.fullmatch(text)
    return bool(is_address or SERVICE_NAME.fullmatch(key))


def check_stray(key: str, known: Collection[str]) -> None:
    """A near miss is an error, since a misspelt API key would leave the server open."""
    if meant := _meant(key, known):
        # Renamed, its path would become the key.
        is_secret = key.endswith("_FILE") and meant.endswith("_KEY")
        advice = "Put the file's text there and unset it" if is_secret else "Rename it, or unset it"
        raise LlamitaError(f"{key} is not a setting; is it {meant}? {advice}")
    if key.startswith(f"{PREFIX}_"):
        log.warning("%s is not a setting and is ignored", key)


def _meant(key: str, known: Collection[str]) -> str | None:
    prefix, name = _split(key)
    if SequenceMatcher(None, prefix, PREFIX).ratio() < NEAR_PREFIX:
        return None
    variables = {_split(each)[1]: each for each in known}
    close = get_close_matches(name, variables, n=1, cutoff=NEAR_NAME)
    return variables[close[0]] if close else OTHER_NAMES.get(name)


def _split(key: str) -> tuple[str, str]:
    """The first word and the rest, in capitals and with no separators."""
    spaced = key.upper().replace(PREFIX, f"{PREFIX}_")
    prefix, *words = re.findall("[A-Z0-9]+", spaced) or [""]
    return prefix, "".join(words)
