"""From a body in any protocol that generates, to its job and the formatter of its reply."""

from typing import Any, NamedTuple

from llamita.server.http.body import GenerationBody
from llamita.server.http.protocols.base import Formatter
from llamita.server.http.protocols.chat import ChatFormatter, ChatRequest
from llamita.server.http.protocols.completions import CompletionFormatter, CompletionRequest
from llamita.server.http.protocols.infill import InfillFormatter, InfillRequest
from llamita.server.http.protocols.messages import MessagesFormatter
from llamita.server.http.protocols.messages_request import MessagesRequest
from llamita.server.http.protocols.responses import ResponsesFormatter
from llamita.server.http.protocols.responses_request import ResponsesRequest
from llamita.server.http.protocols.responses_store import ResponseStore
from llamita.server.requests.caller import Caller
from llamita.server.requests.models import GenerativeModel, Models

FORMATTERS: dict[type[GenerationBody], type[Formatter[Any]]] = {
    CompletionRequest: CompletionFormatter,
    ChatRequest: ChatFormatter,
    ResponsesRequest: ResponsesFormatter,
    MessagesRequest: MessagesFormatter,
    InfillRequest: InfillFormatter,
}


class Started(NamedTuple):
    formatter: Formatter[Any]
    model: GenerativeModel
    name: str  # the model's, or its adapter's


def start(body: GenerationBody, models: Models, store: ResponseStore, caller: Caller) -> Started:
    """The job is not yet submitted."""
    protocol, more = FORMATTERS[type(body)], {}
    if isinstance(body, ResponsesRequest):
        body, more = body.recall(store, caller), {"store": store}
    request = protocol.request_of(body)
    model = models.generator_for(body.model, request)
    model.worker.check_room(request.sequence_count)
    job = model.maker.make(request, caller, model.adapter_for(body.model))
    name = model.name_for(body.model)
    return Started(protocol(body, job, name, model.text.tokenizer, **more), model, name)
