"""Every refusal and failure as an OpenAI error object."""

from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from llamita.kernels.errors import LlamitaError
from llamita.server.engine.params import RequestError
from llamita.server.engine.worker import EngineDown, QueueFull
from llamita.server.requests.caller import CallerGone


class StepFailed(Exception):
    pass


EXPECTED = (
    LlamitaError,
    HTTPException,
    QueueFull,
    EngineDown,
    StepFailed,
    ClientDisconnect,
    CallerGone,
)
CODES = {
    401: "invalid_api_key",
    413: "request_too_large",
    429: "queue_full",
    503: "engine_unavailable",
}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    status, message, param, code = 500, str(error), None, None
    match error:
        case RequestError():
            status, param, code = (
                404 if error.code == "model_not_found" else 400,
                error.param,
                error.code,
            )
        case LlamitaError() | ClientDisconnect() | CallerGone():
            status = 400
        case HTTPException():
            status, message = error.status_code, error.detail
        case QueueFull():
            status = 429
        case EngineDown():
            status = 503
    kind = (
        "server_error"
        if status >= 500
        else "rate_limit_error"
        if status == 429
        else "invalid_request_error"
    )
    return status, {
        "error": {
            "message": message[:2000],
            "type": kind,
            "param": param,
            "code": code or CODES.get(status),
        }
    }


def error_response(error: Exception) -> JSONResponse:
    status, body = describe(error)
    headers = (
        {"retry-after": "1"}
        if status == 429
        else error.headers
        if isinstance(error, HTTPException)
        else None
    )
    return JSONResponse(body, status, headers)
