"""What stands between the network and the routes: the API key, and an id for each request."""

import hmac
import os
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamita.server.api.errors import error_response

OPEN_PATHS = ("/", "/health")


class Gate:
    """Plain ASGI, because Starlette's BaseHTTPMiddleware would hide a client's hang-up from the routes."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        id = scope["llamita.id"] = f"req-{uuid.uuid4().hex}"

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).setdefault("x-request-id", id)
            await send(message)

        refusal = HTTPException(401, "send the API key as `Authorization: Bearer KEY`", {"www-authenticate": "Bearer"})
        await (self._app if self._admits(scope) else error_response(refusal))(scope, receive, send_with_id)

    def _admits(self, scope: Scope) -> bool:
        if self._api_key is None or scope["path"].removeprefix(scope.get("root_path", "")) in OPEN_PATHS:
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.encode("latin-1").strip(), os.fsencode(self._api_key))
        return matches and scheme.lower() == "bearer"
