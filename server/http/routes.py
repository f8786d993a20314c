"""The routes. Each looks up its model in the app's state."""

import time
from importlib.resources import files
from typing import Any, TypeVar

import prometheus_client as prometheus
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from llamita.model.config import Task
from llamita.server.engine import RequestError
from llamita.server.engine.admission import check_tokens
from llamita.server.engine.encoder_engine import Encoding
from llamita.server.engine.worker import EngineDown
from llamita.server.http.body import (
    DetokenizeRequest,
    EmbeddingsBody,
    GenerationBody,
    RerankBody,
    TokenizeRequest,
)
from llamita.server.http.encoding import respond
from llamita.server.http.intake import Intake
from llamita.server.http.protocols.base import Formatter, dump
from llamita.server.http.protocols.chat import ChatFormatter, ChatRequest
from llamita.server.http.protocols.completions import CompletionFormatter, CompletionRequest
from llamita.server.http.protocols.responses import ResponsesFormatter
from llamita.server.http.protocols.responses_request import ResponsesRequest
from llamita.server.http.stats import Stats
from llamita.server.http.streaming import JobResponse
from llamita.server.model_list import ANY_NAME
from llamita.server.requests.caller import Caller
from llamita.server.requests.models import Encoder, Model, Models

BODIES = (
    *(CompletionRequest, ChatRequest, ResponsesRequest, EmbeddingsBody, RerankBody),
    *(TokenizeRequest, DetokenizeRequest),
)
TOKENS_AT_A_TIME = 65536  # no other thread runs while they are written as JSON

Parsed = TypeVar("Parsed", bound=GenerationBody)

router = APIRouter()


def _models(http: Request) -> Models:
    models: Models = http.app.state.models
    return models


def _stats(http: Request) -> Stats:
    stats: Stats = http.app.state.stats
    return stats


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
        model, request = _models(http).generator(body.model), protocol.request_of(body)
        model.worker.check_room(request.sequence_count)
        job = model.maker.make(request, caller, model.adapter_for(body.model))
        for sequence in job.sequences:
            sequence.costs.arrived = arrived
        name = model.name_for(body.model)
        formatter = protocol(body, job, name, model.text.tokenizer)
        return JobResponse(formatter, body.stream, model, name, _stats(http))

    return await _intake(http).handle(http, kind, prepare)


async def _encode(http: Request, kind: type[EmbeddingsBody | RerankBody], task: Task) -> Response:
    arrived = time.perf_counter()

    def prepare(body: Any, caller: Caller) -> tuple[Any, Encoder, Encoding]:
        model = _models(http).encoder(body.model, task)
        model.worker.check_room(1)
        encoding = model.maker.make(body, caller)
        encoding.costs.arrived = arrived
        return body, model, encoding

    return await respond(http, *await _intake(http).handle(http, kind, prepare))


@router.post("/v1/completions", openapi_extra=_takes(CompletionRequest))
async def completions(http: Request) -> Response:
    return await _generate(http, CompletionRequest, CompletionFormatter)


@router.post("/v1/chat/completions", openapi_extra=_takes(ChatRequest))
async def chat_completions(http: Request) -> Response:
    return await _generate(http, ChatRequest, ChatFormatter)


@router.post("/v1/responses", openapi_extra=_takes(ResponsesRequest))
async def responses(http: Request) -> Response:
    return await _generate(http, ResponsesRequest, ResponsesFormatter)


@router.post("/v1/embeddings", openapi_extra=_takes(EmbeddingsBody))
async def embeddings(http: Request) -> Response:
    return await _encode(http, EmbeddingsBody, "embed")


@router.post("/rerank", include_in_schema=False)
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/v1/rerank", openapi_extra=_takes(RerankBody))
async def rerank(http: Request) -> Response:
    return await _encode(http, RerankBody, "rerank")


def _card(http: Request, model: Model, name: str) -> dict[str, object]:
    card = {"id": name, "object": "model", "created": _stats(http).created, "owned_by": "llamita"}
    parent = model.name if name in model.adapters else None
    return card | {
        "root": model.name,
        "parent": parent,
        "task": model.task,
        "max_model_len": model.context,
    }


@router.get("/v1/models/", include_in_schema=False)
@router.get("/v1/models")
async def models(http: Request) -> Response:
    cards = [
        _card(http, each, name) for each in _models(http) for name in each.names if name != ANY_NAME
    ]
    return JSONResponse({"object": "list", "data": cards})


@router.get("/v1/models/{name:path}")
async def model(http: Request, name: str) -> Response:
    found = _models(http).find(name)
    return JSONResponse(_card(http, found, name or found.name))


@router.post("/tokenize", openapi_extra=_takes(TokenizeRequest))
async def tokenize(http: Request) -> Response:
    def encode(body: TokenizeRequest, caller: Caller) -> Response:
        model = _models(http).find(body.model)
        if body.messages:
            tokens = _models(http).generator(body.model).maker.chat_tokens(body, caller)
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
        model = _models(http).find(body.model)
        check_tokens(body.tokens, "tokens", model.engine.runner.config.vocab)
        return JSONResponse({"prompt": model.text.tokenizer.decode(body.tokens)})

    return await _intake(http).handle(http, DetokenizeRequest, decode)


@router.get("/tokenizer_info")
async def tokenizer_info(http: Request) -> Response:
    model = _models(http).find(http.query_params.get("model"))
    names = "bos_token", "eos_token", "pad_token", "unk_token"
    named = {name: model.text.tokenizer.named.get(name) for name in names}
    template = model.text.chat_template.source if model.text.chat_template else None
    return JSONResponse(
        {**named, "chat_template": template, "vocab_size": model.engine.runner.config.vocab}
    )


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(http: Request) -> Response:
    if problem := _models(http).problem():
        raise EngineDown(problem)
    return JSONResponse({"status": "ok"})


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    content = prometheus.generate_latest(_stats(http).metrics.registry)
    return Response(content, media_type=prometheus.CONTENT_TYPE_LATEST)


@router.get("/stats")
async def current_stats(http: Request) -> Response:
    snapshots = {each: _stats(http).snapshot(each) for each in _models(http)}
    chosen = _models(http).find(http.query_params.get("model"))
    return JSONResponse(snapshots[chosen] | {"models": list(snapshots.values())})


@router.get("/stats/requests")
async def recent_requests(http: Request) -> Response:
    history = _stats(http).history
    return JSONResponse({"object": "list", "data": list(reversed(history.values()))})


@router.get("/stats/requests/{id}")
async def recent_request(http: Request, id: str) -> Response:
    if id not in (history := _stats(http).history):
        raise HTTPException(404, f"{id!r} is not among the recent finished requests")
    return JSONResponse(history[id])


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return HTMLResponse(files("llamita.server.http").joinpath("page.html").read_bytes())
