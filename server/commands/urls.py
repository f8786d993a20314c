"""The address of a server, as people write it, and the key that it may be sent."""

import ipaddress
import re

from yarl import URL

from llamita.kernels.errors import LlamitaError

KEY_ADVICE = "pass --api-key, or for a server on loopback, set LLAMITA_API_KEY"


def parse_url(text: str) -> URL:
    try:
        address = URL(text.strip() if "://" in text else f"http://{text.strip()}")
    except ValueError as error:
        raise LlamitaError(f"--url is not a URL: {error}") from None
    if address.scheme not in ("http", "https") or not address.raw_host:
        raise LlamitaError("--url must look like http://HOST:PORT or https://HOST/v1")
    return address


def route_url(address: URL, name: str) -> URL:
    """`name` is relative to /v1. The address may stop before that, or go on to a route."""
    path = address.path.rstrip("/")
    base = re.sub("((/chat)?/completions|/embeddings)$", "", path)
    base = base if base != path or re.search(r"/v\d", base) else f"{base}/v1"
    return address.with_path(f"{base}/{name}".rstrip("/"), keep_query=True)


def key_for(url: str, given: str | None, own: str | None) -> str | None:
    """`given` was named for this address. `own` guards this machine's server, so it never leaves the machine."""
    return given or (own if _is_this_machine(str(parse_url(url).host)) else None)


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    # A server that listens everywhere announces itself at 0.0.0.0, which leads to loopback.
    return address.is_loopback or address.is_unspecified
