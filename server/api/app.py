"""The routes."""

import time
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from importlib.resources import files
from typing import Any, TypeVar

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from llamita.server.api.caller import Caller
from llamita.server.api.endpoints.chat import ChatWire
from llamita.server.api.endpoints.completions import CompletionsWire
from llamita.server.api.endpoints.responses import ResponsesWire
from llamita.server.api.endpoints.responses_request import ResponsesRequest
from llamita.server.api.errors import EXPECTED, describe, error_response
from llamita.server.api.exchange import Exchange
from llamita.server.api.guards import Gate
from llamita.server.api.intake import ANY_NAME, Intake
from llamita.server.api.prompts import JobMaker, count_sequences
from llamita.server.api.schemas import ChatRequest, CompletionRequest, DetokenizeRequest, Sampling, TokenizeRequest
from llamita.server.api.wire import Wire, dump
from llamita.server.engine import Engine, RequestError
from llamita.server.engine.checks import served_context
from llamita.server.engine.worker import EngineDown, Worker
from llamita.server.settings import Settings
from llamita.server.stats import Stats

BODIES = (CompletionRequest, ChatRequest, ResponsesRequest, TokenizeRequest, DetokenizeRequest)

Parsed = TypeVar("Parsed", bound=Sampling)


def create_app(engine: Engine, settings: Settings) -> FastAPI:
    assert engine.text, "serving needs a tokenizer"
    text, tokenizer = engine.text, engine.text.tokenizer
    worker = Worker(engine, settings.max_queue, settings.stall_seconds)
    names = list(dict.fromkeys((engine.name, *settings.model_names)))
    intake = Intake(names, worker, settings.stall_seconds)
    stats = Stats(worker, engine.name, lambda: intake.preparing)
    maker = JobMaker(engine, text, settings.reasoning)
    context = served_context(engine.runner)
    card = {"object": "model", "created": int(time.time()), "owned_by": "llamita"}
    card |= {"root": engine.name, "max_model_len": context}

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        worker.stop()

    # FastAPI's docs pages load from a CDN, so only /openapi.json is served.
    app = FastAPI(title="llamita", version=version("llamita"), lifespan=lifespan, docs_url=None, redoc_url=None)
    app.router.redirect_slashes = False  # a redirect would be built from the client's own Host header
    app.state.worker = worker
    app.add_middleware(Gate, settings=settings)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )

    async def refuse(http: Request, error: Exception) -> Response:
        traceback.clear_frames(error.__traceback__)  # they hold the body, in a cycle that could last for minutes
        if http.method == "POST":
            status, body = describe(error)
            stats.record_refusal(http.scope["llamita.id"], status, body["error"]["param"])
        return error_response(error)

    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, refuse)

    async def generate(
        http: Request, kind: type[Parsed], protocol: Callable[[Parsed, JobMaker, str], Wire]
    ) -> Response:
        arrived = time.perf_counter()

        def prepare(request: Parsed, caller: Caller) -> Response:
            worker.check_room(count_sequences(request))
            wire = protocol(request, maker.for_caller(caller), engine.name)
            for sequence in wire.job.sequences:
                sequence.costs.arrived = arrived
            return Exchange(wire, request.stream, worker, stats, settings)

        return await intake.handle(http, kind, prepare)

    @app.post("/v1/completions", openapi_extra=_takes(CompletionRequest))
    async def completions(http: Request) -> Response:
        return await generate(http, CompletionRequest, CompletionsWire)

    @app.post("/v1/chat/completions", openapi_extra=_takes(ChatRequest))
    async def chat_completions(http: Request) -> Response:
        return await generate(http, ChatRequest, ChatWire)

    @app.post("/v1/responses", openapi_extra=_takes(ResponsesRequest))
    async def responses(http: Request) -> Response:
        return await generate(http, ResponsesRequest, ResponsesWire)

    @app.get("/v1/models/", include_in_schema=False)
    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [{"id": name} | card for name in names if name != ANY_NAME]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        intake.check_model(name)
        return JSONResponse({"id": name or engine.name} | card)

    @app.post("/tokenize", openapi_extra=_takes(TokenizeRequest))
    async def tokenize(http: Request) -> Response:
        def encode(request: TokenizeRequest, caller: Caller) -> Response:
            if request.messages:
                tokens = tokenizer.encode(maker.chats.render(request), add_special_tokens=False, check=caller.check)
            elif request.prompt is not None:
                tokens = tokenizer.encode(request.prompt, request.add_special_tokens, caller.check)
            else:
                raise RequestError("send prompt or messages", "prompt")
            # In parts, since no other thread runs while the encoder does.
            listed = ",".join(dump(tokens[at : at + 65536])[1:-1] for at in range(0, len(tokens), 65536))
            body = f'{{"tokens":[{listed}],"count":{len(tokens)},"max_model_len":{context}}}'
            return Response(body, media_type="application/json")

        return await intake.handle(http, TokenizeRequest, encode)

    @app.post("/detokenize", openapi_extra=_takes(DetokenizeRequest))
    async def detokenize(http: Request) -> Response:
        def decode(request: DetokenizeRequest, caller: Caller) -> Response:
            engine.check_tokens(request.tokens, "tokens")
            return JSONResponse({"prompt": tokenizer.decode(request.tokens)})

        return await intake.handle(http, DetokenizeRequest, decode)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        named = {name: tokenizer.named.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
        template = text.chat_template.source if text.chat_template else None
        return JSONResponse({**named, "chat_template": template, "vocab_size": engine.runner.config.vocab})

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        if problem := worker.problem():
            raise EngineDown(problem)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(prometheus.generate_latest(stats.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    @app.get("/stats")
    async def current_stats() -> Response:
        return JSONResponse(stats.snapshot())

    @app.get("/stats/requests")
    async def recent_requests() -> Response:
        return JSONResponse({"object": "list", "data": list(reversed(stats.history.values()))})

    @app.get("/stats/requests/{id}")
    async def recent_request(id: str) -> Response:
        if id not in stats.history:
            raise HTTPException(404, f"{id!r} is not among the recent finished requests")
        return JSONResponse(stats.history[id])

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(files("llamita.server.api").joinpath("page.html").read_bytes())

    async def no_route(scope: Scope, receive: Receive, send: Send) -> None:
        routes = ", ".join(f"{method.upper()} {path}" for path, its in app.openapi()["paths"].items() for method in its)
        raise HTTPException(404, f"there is no route {scope['path']!r:.200}; this server has {routes}")

    async def wrong_method(http: Request, error: Any) -> Response:
        error.detail = f"{http.scope['path']!r:.200} takes {error.headers['Allow']}, not {http.method}"
        return await refuse(http, error)

    app.router.default = no_route
    app.add_exception_handler(405, wrong_method)
    _, bodies = models_json_schema(
        [(body, "validation") for body in BODIES], ref_template="#/components/schemas/{model}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(bodies["$defs"])
    return app


def _takes(body: type[BaseModel]) -> dict[str, Any]:
    """Routes read their own bodies, to bound them, so the OpenAPI document is told their shape."""
    schema = {"$ref": f"#/components/schemas/{body.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
