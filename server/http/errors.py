"""Every refusal and failure as an error object: OpenAI's, or on its routes Anthropic's."""

from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from llamita.kernels.errors import LlamitaError
from llamita.server.core.engine_thread import EngineDown, QueueFull
from llamita.server.core.params import RequestError
from llamita.server.requests.caller import CallerGone
from llamita.server.requests.fields import PromptTooLong


class StepFailed(Exception):
    pass


STATUSES: dict[type[Exception], int] = {
    LlamitaError: 400,
    ClientDisconnect: 400,
    CallerGone: 400,
    QueueFull: 429,
    EngineDown: 503,
    StepFailed: 500,
}
EXPECTED: tuple[type[Exception], ...] = (HTTPException, *STATUSES)
CODES = {
    401: "invalid_api_key",
    413: "request_too_large",
    429: "queue_full",
    503: "engine_unavailable",
}
TYPES = {429: "rate_limit_error"}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    status = next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 500)
    message, param, code = str(error), None, None
    if isinstance(error, RequestError):
        param, code = error.param, error.code
        status = 404 if (code or "").endswith("_not_found") else 400
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    kind = "server_error" if status >= 500 else TYPES.get(status, "invalid_request_error")
    code = code or CODES.get(status)
    return status, {
        "error": {"message": message[:2000], "type": kind, "param": param, "code": code}
    }


def speaks_anthropic(scope: Scope) -> bool:
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path.startswith("/v1/messages")


def describe_for(scope: Scope, error: Exception) -> tuple[int, dict[str, Any]]:
    status, body = describe(error)
    if speaks_anthropic(scope):
        kind = ANTHROPIC_TYPES.get(status, "invalid_request_error")
        body = {"type": "error", "error": body["error"] | {"type": kind}}
        if isinstance(error, PromptTooLong):  # clients compact a chat on these words
            words = f"prompt is too long: {error.tokens} tokens > {error.context} maximum"
            body["error"]["message"] = words
    return status, body


def error_response(scope: Scope, error: Exception) -> JSONResponse:
    status, body = describe_for(scope, error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return JSONResponse(body, status, {"retry-after": "1"} if status == 429 else headers)


def refuse(scope: Scope, error: Exception) -> JSONResponse:
    """A POST's refusal is also counted and logged."""
    if scope["method"] == "POST":
        status, body = describe(error)
        scope["app"].state.stats.record_refusal(scope, status, body["error"])
    return error_response(scope, error)
