"""The app: its models, its routes, its guards and how it refuses."""

import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any
from weakref import WeakKeyDictionary

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from llamita.server.http.errors import EXPECTED, refuse
from llamita.server.http.guards import Guards
from llamita.server.http.intake import Intake
from llamita.server.http.protocols.responses_store import ResponseStore
from llamita.server.http.routes import BODIES, router
from llamita.server.http.stats import Stats
from llamita.server.reload.live_models import LiveModels
from llamita.server.settings import Settings


def create_app(models: LiveModels, settings: Settings) -> FastAPI:
    # FastAPI's docs pages load from a CDN, so only /openapi.json is served.
    app = FastAPI(
        title="llamita",
        version=version("llamita"),
        lifespan=_lifespan,
        docs_url=None,
        redoc_url=None,
    )
    app.state.models = models
    app.state.intake = Intake(models.problem, settings.stall_seconds)
    app.state.wakeups = WeakKeyDictionary()  # by worker
    app.state.store = ResponseStore(settings.store_mb, settings.store_seconds)
    app.state.stats = Stats(models, lambda: app.state.intake.preparing)

    app.router.routes += router.routes  # an included router would match each path twice
    # A redirect would be built from the client's own Host header.
    app.router.redirect_slashes = False
    app.router.default = _no_route
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, _refuse)
    app.add_exception_handler(405, _wrong_method)
    app.add_middleware(Guards, settings=settings, models=models)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after", "x-system-fingerprint"],
        )

    bodies = [(body, "validation") for body in BODIES]
    _, schemas = models_json_schema(bodies, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    yield
    app.state.models.stop()


async def _refuse(http: Request, error: Exception) -> Response:
    # They hold the body, in a cycle that could last for minutes.
    traceback.clear_frames(error.__traceback__)
    return refuse(http.scope, error)


async def _no_route(scope: Scope, receive: Receive, send: Send) -> None:
    paths = scope["app"].openapi()["paths"]
    routes = ", ".join(f"{method.upper()} {path}" for path in paths for method in paths[path])
    raise HTTPException(404, f"there is no route {scope['path']!r:.200}; this server has {routes}")


async def _wrong_method(http: Request, error: Any) -> Response:
    error.detail = f"{http.scope['path']!r:.200} takes {error.headers['Allow']}, not {http.method}"
    return await _refuse(http, error)
