"""What stands between the network and the routes: the API key, the host's name, and an id for each request."""

import hmac
import ipaddress
import os
import re
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamita.server.api.errors import error_response
from llamita.server.settings import Settings

OPEN_PATHS = ("/", "/health")


class Gate:
    """Plain ASGI, because Starlette's BaseHTTPMiddleware would hide a client's hang-up from the routes."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._api_key = settings.api_key
        self._origins = settings.cors_origins
        self._hosts = (*settings.allowed_hosts, settings.host.lower())
        trusts_its_network = settings.api_key is None and _is_loopback(settings.host)
        self._checks_hosts = (trusts_its_network or bool(settings.allowed_hosts)) and "*" not in self._hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        id = scope["llamita.id"] = f"req-{uuid.uuid4().hex}"

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).setdefault("x-request-id", id)
            await send(message)

        refusal = self._refusal(scope)
        await (error_response(refusal) if refusal else self._app)(scope, receive, send_with_id)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        if self._checks_hosts and (name := self._rebound_name(Headers(scope=scope))):
            advice = "if the name is yours, add it to LLAMITA_ALLOWED_HOSTS"
            return HTTPException(403, f"a web page reached this server by the name {name!r:.260}; {advice}")
        if not self._admits(scope):
            return HTTPException(401, "send the API key as `Authorization: Bearer KEY`", {"www-authenticate": "Bearer"})
        return None

    def _rebound_name(self, headers: Headers) -> str | None:
        """A page can point its own name at this machine, and then read replies. Only browsers send an Origin."""
        origin, name = headers.get("origin"), re.sub(r":\d*$", "", headers.get("host", "")).lower().removesuffix(".")
        if origin is None or origin in self._origins or "*" in self._origins:
            return None
        return None if name in self._hosts or _address(name) or _is_loopback(name) else name

    def _admits(self, scope: Scope) -> bool:
        if self._api_key is None or scope["path"].removeprefix(scope.get("root_path", "")) in OPEN_PATHS:
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.encode("latin-1").strip(), os.fsencode(self._api_key))
        return matches and scheme.lower() == "bearer"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else f".{host.lower()}".endswith(".localhost")
