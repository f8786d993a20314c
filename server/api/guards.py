"""What stands between the network and the routes: the API key, request ids, and a bounded, checked body."""

import hmac
import uuid
from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamita.server.api.errors import error_response

MAX_BODY_BYTES = 4 << 20
OPEN_PATHS = ("/", "/health")

Model = TypeVar("Model", bound=BaseModel)


class Gate:
    """Plain ASGI, because Starlette's BaseHTTPMiddleware would hide a client's hang-up from the routes."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).setdefault("x-request-id", f"req-{uuid.uuid4().hex}")
            await send(message)

        refusal = HTTPException(401, "send the API key as `Authorization: Bearer KEY`", {"www-authenticate": "Bearer"})
        await (self._app if self._admits(scope) else error_response(refusal))(scope, receive, send_with_id)

    def _admits(self, scope: Scope) -> bool:
        if self._api_key is None or scope["path"].removeprefix(scope.get("root_path", "")) in OPEN_PATHS:
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode()) and scheme.lower() == "bearer"


async def read_body(request: Request, model: type[Model]) -> Model:
    """pydantic's JSON parser refuses bad UTF-8, lone surrogates and nesting past 200 levels."""
    too_large = HTTPException(413, f"the request body is over the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return model.model_validate_json(body)
