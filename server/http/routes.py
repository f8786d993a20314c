"""The routes. Each looks up its model in the app's state."""

import time
from collections.abc import Callable, Coroutine
from inspect import signature
from typing import Any

import prometheus_client as prometheus
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from llamita.server.core.admission import check_tokens
from llamita.server.core.params import RequestError
from llamita.server.core.worker import EngineDown
from llamita.server.http.body import (
    ClassifyBody,
    DetokenizeRequest,
    EmbeddingsBody,
    GenerationBody,
    RerankBody,
    TokenizeRequest,
)
from llamita.server.http.intake import Intake
from llamita.server.http.pooling import answer_pooling
from llamita.server.http.protocols.base import dump
from llamita.server.http.protocols.chat import ChatRequest
from llamita.server.http.protocols.completions import CompletionRequest
from llamita.server.http.protocols.infill import InfillRequest
from llamita.server.http.protocols.messages_request import MessagesRequest
from llamita.server.http.protocols.responses_request import ResponsesRequest
from llamita.server.http.protocols.responses_store import ResponseStore
from llamita.server.http.protocols.start import FORMATTERS, start
from llamita.server.http.startup import page_response
from llamita.server.http.stats import Stats, shown_id
from llamita.server.http.streaming import JobResponse
from llamita.server.requests.caller import Caller
from llamita.server.requests.models import Model, Models
from llamita.server.settings.model_list import ANY_NAME

BODIES = (*FORMATTERS, EmbeddingsBody, RerankBody, ClassifyBody, TokenizeRequest, DetokenizeRequest)
TOKENS_AT_A_TIME = 65536  # no other thread runs while they are written as JSON


class PlainRoute(APIRoute):
    """FastAPI's solver of dependencies has nothing to do for a route that takes only the request."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        is_plain = list(signature(self.endpoint).parameters) == ["http"]
        return self.endpoint if is_plain else super().get_route_handler()


router = APIRouter(route_class=PlainRoute)


def _models(http: Request) -> Models:
    models: Models = http.scope["llamita.models"]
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


def _store(http: Request) -> ResponseStore:
    store: ResponseStore = http.app.state.store
    return store


async def _generate(http: Request, kind: type[GenerationBody]) -> Response:
    arrived = time.perf_counter()

    def prepare(body: GenerationBody, caller: Caller) -> Response:
        formatter, model, name = start(body, _models(http), _store(http), caller)
        for sequence in formatter.job.sequences:
            sequence.costs.arrived = arrived
        return JobResponse(formatter, body.stream, model, name, _stats(http))

    return await _intake(http).handle(http, kind, prepare)


@router.post("/v1/completions", openapi_extra=_takes(CompletionRequest))
async def completions(http: Request) -> Response:
    return await _generate(http, CompletionRequest)


@router.post("/v1/chat/completions", openapi_extra=_takes(ChatRequest))
async def chat_completions(http: Request) -> Response:
    return await _generate(http, ChatRequest)


@router.post("/v1/responses", openapi_extra=_takes(ResponsesRequest))
async def responses(http: Request) -> Response:
    return await _generate(http, ResponsesRequest)


@router.get("/v1/responses/{id}")
async def stored_response(http: Request, id: str) -> Response:
    stored = _store(http).get("response", id, None, "response_not_found")
    return Response(stored, media_type="application/json")


@router.delete("/v1/responses/{id}")
async def delete_response(http: Request, id: str) -> Response:
    _store(http).forget(id)
    return JSONResponse({"id": id, "object": "response.deleted", "deleted": True})


@router.post("/v1/messages", openapi_extra=_takes(MessagesRequest))
async def messages(http: Request) -> Response:
    return await _generate(http, MessagesRequest)


@router.post("/v1/messages/count_tokens", openapi_extra=_takes(MessagesRequest))
async def count_tokens(http: Request) -> Response:
    def count(body: MessagesRequest, caller: Caller) -> Response:
        tokens = _models(http).generator(body.model).maker.chat_tokens(body.as_chat(), caller)
        return JSONResponse({"input_tokens": len(tokens)})

    return await _intake(http).handle(http, MessagesRequest, count)


@router.post("/infill", openapi_extra=_takes(InfillRequest))
async def infill(http: Request) -> Response:
    return await _generate(http, InfillRequest)


@router.post("/v1/embeddings", openapi_extra=_takes(EmbeddingsBody))
async def embeddings(http: Request) -> Response:
    return await answer_pooling(http, EmbeddingsBody, "embed", _models(http))


@router.post("/rerank", include_in_schema=False)
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/v1/rerank", openapi_extra=_takes(RerankBody))
async def rerank(http: Request) -> Response:
    return await answer_pooling(http, RerankBody, "rerank", _models(http))


@router.post("/classify", include_in_schema=False)
@router.post("/v1/classify", openapi_extra=_takes(ClassifyBody))
async def classify(http: Request) -> Response:
    return await answer_pooling(http, ClassifyBody, "classify", _models(http))


def _card(http: Request, model: Model, name: str) -> dict[str, object]:
    card = {"id": name, "object": "model", "created": _stats(http).created, "owned_by": "llamita"}
    parent = model.name if name in model.adapters else None
    if (pooling := model.engine.runner.config.pooling) and model.task == "classify":
        card["labels"] = pooling.labels
    return card | {
        "root": model.name,
        "parent": parent,
        "task": model.task,
        "max_model_len": model.context,
        "system_fingerprint": model.fingerprints[model.name_for(name)],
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
    chosen = _models(http).find(http.query_params.get("model"))
    return JSONResponse(_stats(http).report(chosen))


@router.get("/stats/requests")
async def recent_requests(http: Request) -> Response:
    history = _stats(http).history
    return JSONResponse({"object": "list", "data": list(reversed(history.values()))})


@router.get("/stats/requests/{id}")
async def recent_request(http: Request, id: str) -> Response:
    if shown_id(id) not in (history := _stats(http).history):
        raise HTTPException(404, f"{id!r} is not among the recent finished requests")
    return JSONResponse(history[shown_id(id)] | {"id": id})


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return page_response()
