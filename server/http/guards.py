"""What lies between the network and the routes: the API key, checks on web pages, and an id for each request."""

import hmac
import ipaddress
import os
import re
from random import Random

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamita.server.http.errors import refuse, speaks_anthropic
from llamita.server.reload.live_models import LiveModels
from llamita.server.settings import Settings

OPEN_PATHS = ("/", "/health")


class Guards:
    """Plain ASGI, because Starlette's BaseHTTPMiddleware would hide a client's hang-up from the routes."""

    def __init__(self, app: ASGIApp, settings: Settings, models: LiveModels) -> None:
        self._app = app
        self._models = models
        self._ids = Random()  # uuid4 would give up the GIL, and these are no secret
        self._api_key = settings.api_key
        self._origins = settings.cors_origins
        self._hosts = (*settings.allowed_hosts, settings.host.lower())
        trusts_its_network = settings.api_key is None and _is_loopback(settings.host)
        self._checks_hosts = (
            trusts_its_network or bool(settings.allowed_hosts)
        ) and "*" not in self._hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        id = scope["llamita.id"] = f"req-{self._ids.getrandbits(128):032x}"

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                own = headers.setdefault("x-request-id", id)
                if speaks_anthropic(scope):
                    headers["request-id"] = own
            await send(message)

        if refusal := self._refusal(scope):
            return await refuse(scope, refusal)(scope, receive, send_with_id)
        # A request keeps the models that it finds until it ends, whatever a reload does meanwhile.
        with self._models.lease() as scope["llamita.models"]:
            await self._app(scope, receive, send_with_id)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        headers, reads = Headers(scope=scope), scope["method"] in ("GET", "HEAD")
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        origin = headers.get("origin")
        if path != "/health" and origin not in self._origins and "*" not in self._origins:
            # A page's own GET has no Origin. Programs send none either, but no page can POST without one.
            from_page = origin is not None or (reads and self._api_key is None)
            if from_page and (name := self._foreign_name(headers)):
                advice = "if the name is yours, add it to LLAMITA_ALLOWED_HOSTS"
                return HTTPException(
                    403, f"this server was reached by the name {name!r:.260}; {advice}"
                )
            if origin is not None and not reads and not _is_same_origin(origin, headers):
                advice = "if the page is yours, add it to LLAMITA_CORS_ORIGINS"
                return HTTPException(
                    403, f"the request comes from a page at {origin!r:.260}; {advice}"
                )
        if path not in OPEN_PATHS and not self._has_key(headers):
            return HTTPException(
                401,
                "send the API key as `Authorization: Bearer KEY` or `x-api-key: KEY`",
                {"www-authenticate": "Bearer"},
            )
        return None

    def _foreign_name(self, headers: Headers) -> str | None:
        """A page can point its own name at this machine, and then read replies."""
        name = re.sub(r":\d*$", "", headers.get("host", "")).lower().removesuffix(".")
        is_own = name in self._hosts or _address(name) or _is_loopback(name)
        return name if self._checks_hosts and not is_own else None

    def _has_key(self, headers: Headers) -> bool:
        if self._api_key is None:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        own = os.fsencode(self._api_key)
        return any(hmac.compare_digest(key.encode("latin-1").strip(), own) for key in keys)


def _is_same_origin(origin: str, headers: Headers) -> bool:
    """Behind a proxy that rewrites Host, only the browser can tell, and no page can forge its word."""
    host = re.sub(r":(80|443)$", "", headers.get("host", "")).lower()
    return (
        headers.get("sec-fetch-site") == "same-origin" or origin.lower().partition("://")[2] == host
    )


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else f".{host.lower()}".endswith(".localhost")
