"""The routes. Each looks up its model in the app's state."""

import time
from importlib.resources import files
from typing import Any, TypeVar

import prometheus_client as prometheus
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from llamita.server.engine import RequestError
from llamita.server.engine.admission import check_tokens
from llamita.server.engine.worker import EngineDown
from llamita.server.http.body import DetokenizeRequest, GenerationBody, TokenizeRequest
from llamita.server.http.intake import Intake
from llamita.server.http.protocols.base import Formatter, dump
from llamita.server.http.protocols.chat import ChatFormatter, ChatRequest
from llamita.server.http.protocols.completions import CompletionFormatter, CompletionRequest
from llamita.server.http.protocols.responses import ResponsesFormatter
from llamita.server.http.protocols.responses_request import ResponsesRequest
from llamita.server.http.served import ANY_NAME, ServedModel, find_model
from llamita.server.http.streaming import JobResponse
from llamita.server.requests.caller import Caller

BODIES = (CompletionRequest, ChatRequest, ResponsesRequest, TokenizeRequest, DetokenizeRequest)
TOKENS_AT_A_TIME = 65536  # no other thread runs while they are written as JSON

Parsed = TypeVar("Parsed", bound=GenerationBody)

router = APIRouter()


def model_for(http: Request, name: str | None = None) -> ServedModel:
    return find_model(http.app.state.models, name)


def _intake(http: Request) -> Intake:
    intake: Intake = http.app.state.intake
    return intake


def _takes(body: type[BaseModel]) -> dict[str, Any]:
    """Routes read their own bodies, to bound them, so the OpenAPI document is told their shape."""
    schema = {"$ref": f"#/components/schemas/{body.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _generate(
    http: Request, kind: type[Parsed], protocol: type[Formatter[Parsed]]
) -> Response:
    arrived = time.perf_counter()

    def prepare(body: Parsed, caller: Caller) -> Response:
        model, request = model_for(http, body.model), protocol.request_of(body)
        model.worker.check_room(request.sequence_count)
        job = model.maker.make(request, caller)
        for sequence in job.sequences:
            sequence.costs.arrived = arrived
        formatter = protocol(body, job, model.name, model.text.tokenizer)
        return JobResponse(formatter, body.stream, model, http.app.state.settings)

    return await _intake(http).handle(http, kind, prepare)


@router.post("/v1/completions", openapi_extra=_takes(CompletionRequest))
async def completions(http: Request) -> Response:
    return await _generate(http, CompletionRequest, CompletionFormatter)


@router.post("/v1/chat/completions", openapi_extra=_takes(ChatRequest))
async def chat_completions(http: Request) -> Response:
    return await _generate(http, ChatRequest, ChatFormatter)


@router.post("/v1/responses", openapi_extra=_takes(ResponsesRequest))
async def responses(http: Request) -> Response:
    return await _generate(http, ResponsesRequest, ResponsesFormatter)


@router.get("/v1/models/", include_in_schema=False)
@router.get("/v1/models")
async def models(http: Request) -> Response:
    cards = [
        each.card(name) for each in http.app.state.models for name in each.names if name != ANY_NAME
    ]
    return JSONResponse({"object": "list", "data": cards})


@router.get("/v1/models/{name:path}")
async def model(http: Request, name: str) -> Response:
    found = model_for(http, name)
    return JSONResponse(found.card(name or found.name))


@router.post("/tokenize", openapi_extra=_takes(TokenizeRequest))
async def tokenize(http: Request) -> Response:
    def encode(body: TokenizeRequest, caller: Caller) -> Response:
        model = model_for(http, body.model)
        if body.messages:
            tokens = model.maker.chat_tokens(body, caller)
        elif body.prompt is not None:
            tokens = model.text.tokenizer.encode(body.prompt, body.add_special_tokens, caller.check)
        else:
            raise RequestError("send prompt or messages", "prompt")
        starts = range(0, len(tokens), TOKENS_AT_A_TIME)
        listed = ",".join(dump(tokens[at : at + TOKENS_AT_A_TIME])[1:-1] for at in starts)
        content = f'{{"tokens":[{listed}],"count":{len(tokens)},"max_model_len":{model.context}}}'
        return Response(content, media_type="application/json")

    return await _intake(http).handle(http, TokenizeRequest, encode)


@router.post("/detokenize", openapi_extra=_takes(DetokenizeRequest))
async def detokenize(http: Request) -> Response:
    def decode(body: DetokenizeRequest, caller: Caller) -> Response:
        model = model_for(http, body.model)
        check_tokens(body.tokens, "tokens", model.engine.runner.config.vocab)
        return JSONResponse({"prompt": model.text.tokenizer.decode(body.tokens)})

    return await _intake(http).handle(http, DetokenizeRequest, decode)


@router.get("/tokenizer_info")
async def tokenizer_info(http: Request) -> Response:
    model = model_for(http)
    names = "bos_token", "eos_token", "pad_token", "unk_token"
    named = {name: model.text.tokenizer.named.get(name) for name in names}
    template = model.text.chat_template.source if model.text.chat_template else None
    return JSONResponse(
        {**named, "chat_template": template, "vocab_size": model.engine.runner.config.vocab}
    )


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(http: Request) -> Response:
    if problem := model_for(http).worker.problem():
        raise EngineDown(problem)
    return JSONResponse({"status": "ok"})


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    content = prometheus.generate_latest(model_for(http).stats.registry)
    return Response(content, media_type=prometheus.CONTENT_TYPE_LATEST)


@router.get("/stats")
async def current_stats(http: Request) -> Response:
    return JSONResponse(model_for(http).stats.snapshot())


@router.get("/stats/requests")
async def recent_requests(http: Request) -> Response:
    history = model_for(http).stats.history
    return JSONResponse({"object": "list", "data": list(reversed(history.values()))})


@router.get("/stats/requests/{id}")
async def recent_request(http: Request, id: str) -> Response:
    if id not in (history := model_for(http).stats.history):
        raise HTTPException(404, f"{id!r} is not among the recent finished requests")
    return JSONResponse(history[id])


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return HTMLResponse(files("llamita.server.http").joinpath("page.html").read_bytes())
