"""The address of a server, as people write it."""

import re

from yarl import URL

from llamita.kernels.errors import LlamitaError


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
