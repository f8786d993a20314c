"""The routes. Each looks up its model in the app's state."""

import time
from collections.abc import Callable, Coroutine
from functools import partial
from inspect import signature
from typing import Any

import prometheus_client as prometheus
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from llamita.server.core.admission import check_tokens
from llamita.server.core.engine_thread import EngineDown
from llamita.server.core.params import RequestError
from llamita.server.http.body import (
    Body,
    ClassifyBody,
    DetokenizeRequest,
    EmbeddingsBody,
    GenerationBody,
    PoolingBody,
    RerankBody,
    TokenizeRequest,
)
from llamita.server.http.intake import Intake
from llamita.server.http.pooling import PoolingExchange
from llamita.server.http.prometheus import StatsCollector
from llamita.server.http.protocols.base import Formatter, dump
from llamita.server.http.protocols.choices import ChatFormatter, CompletionFormatter
from llamita.server.http.protocols.infill import InfillFormatter
from llamita.server.http.protocols.messages import MessagesFormatter
from llamita.server.http.protocols.messages_request import MessagesRequest
from llamita.server.http.protocols.prepare import prepare
from llamita.server.http.protocols.responses import ResponsesFormatter
from llamita.server.http.protocols.responses_store import ResponseStore
from llamita.server.http.startup import page_response
from llamita.server.http.stats import Stats, shown_id
from llamita.server.http.streaming import JobResponse
from llamita.server.requests.caller import Caller
from llamita.server.requests.models import Model, Models
from llamita.server.settings.model_list import ANY_NAME

TOKENS_AT_A_TIME = 65536  # no other thread runs while they are written as JSON


Endpoint = Callable[[Request], Coroutine[Any, Any, Response]]


class PlainRoute(APIRoute):
    """FastAPI's solver of dependencies has nothing to do for a route that takes only the request."""

    def get_route_handler(self) -> Endpoint:
        is_plain = list(signature(self.endpoint).parameters) == ["http"]
        return self.endpoint if is_plain else super().get_route_handler()


router = APIRouter(route_class=PlainRoute)
BODIES: list[type[Body]] = []


def _models(http: Request) -> Models:
    models: Models = http.scope["llamita.models"]
    return models


def _stats(http: Request) -> Stats:
    stats: Stats = http.app.state.stats
    return stats


def _intake(http: Request) -> Intake:
    intake: Intake = http.app.state.intake
    return intake


def _store(http: Request) -> ResponseStore:
    store: ResponseStore = http.app.state.store
    return store


def _post(path: str, name: str, body: type[Body], answer: Endpoint, *aliases: str) -> None:
    """Routes read their own bodies, to bound them, so the OpenAPI document is told their shape."""
    BODIES.append(body)
    schema = {"$ref": f"#/components/schemas/{body.__name__}"}
    takes = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
    router.post(path, name=name, openapi_extra=takes)(answer)
    for alias in aliases:
        router.post(alias, include_in_schema=False)(answer)


def _generating(path: str, name: str, protocol: type[Formatter[Any]]) -> None:
    async def answer(http: Request) -> Response:
        arrived = time.perf_counter()

        def respond(body: GenerationBody, caller: Caller) -> Response:
            formatter, model = prepare(protocol, body, _models(http), _store(http), caller)
            for sequence in formatter.job.sequences:
                sequence.costs.arrived = arrived
            return JobResponse(formatter, model, _stats(http))

        return await _intake(http).handle(http, protocol.BODY, respond)

    _post(path, name, protocol.BODY, answer)


def _pooling(path: str, name: str, body: type[PoolingBody], *aliases: str) -> None:
    async def answer(http: Request) -> Response:
        return await PoolingExchange(http, _models(http)).answer(body)

    _post(path, name, body, answer, *aliases)


def _tokenizing(
    path: str, body: type[Body], work: Callable[[Models, Any, Caller], Response]
) -> None:
    async def answer(http: Request) -> Response:
        return await _intake(http).handle(http, body, partial(work, _models(http)))

    _post(path, work.__name__, body, answer)


_generating("/v1/completions", "completions", CompletionFormatter)
_generating("/v1/chat/completions", "chat_completions", ChatFormatter)
_generating("/v1/responses", "responses", ResponsesFormatter)


@router.get("/v1/responses/{id}")
async def stored_response(http: Request, id: str) -> Response:
    stored = _store(http).get("response", id, None, "response_not_found")
    return Response(stored, media_type="application/json")


@router.delete("/v1/responses/{id}")
async def delete_response(http: Request, id: str) -> Response:
    _store(http).forget(id)
    return JSONResponse({"id": id, "object": "response.deleted", "deleted": True})


def count_tokens(models: Models, body: MessagesRequest, caller: Caller) -> Response:
    tokens = models.generator(body.model).maker.chat_tokens(body.as_request(), caller)
    return JSONResponse({"input_tokens": len(tokens)})


_generating("/v1/messages", "messages", MessagesFormatter)
_tokenizing("/v1/messages/count_tokens", MessagesRequest, count_tokens)
_generating("/infill", "infill", InfillFormatter)
_pooling("/v1/embeddings", "embeddings", EmbeddingsBody)
_pooling("/v1/rerank", "rerank", RerankBody, "/v2/rerank", "/rerank")
_pooling("/v1/classify", "classify", ClassifyBody, "/classify")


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


def tokenize(models: Models, body: TokenizeRequest, caller: Caller) -> Response:
    model = models.find(body.model)
    if body.messages:
        tokens = models.generator(body.model).maker.chat_tokens(body, caller)
    elif body.prompt is not None:
        tokens = model.text.tokenizer.encode(body.prompt, body.add_special_tokens, caller.check)
    else:
        raise RequestError("send prompt or messages", "prompt")
    starts = range(0, len(tokens), TOKENS_AT_A_TIME)
    listed = ",".join(dump(tokens[at : at + TOKENS_AT_A_TIME])[1:-1] for at in starts)
    content = f'{{"tokens":[{listed}],"count":{len(tokens)},"max_model_len":{model.context}}}'
    return Response(content, media_type="application/json")


def detokenize(models: Models, body: DetokenizeRequest, caller: Caller) -> Response:
    model = models.find(body.model)
    check_tokens(body.tokens, "tokens", model.engine.runner.config.vocab)
    return JSONResponse({"prompt": model.text.tokenizer.decode(body.tokens)})


_tokenizing("/tokenize", TokenizeRequest, tokenize)
_tokenizing("/detokenize", DetokenizeRequest, detokenize)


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
    content = prometheus.generate_latest(StatsCollector(_stats(http)))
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
