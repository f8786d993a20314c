"""From a body in any protocol that generates, to its job and the formatter of its reply."""

from typing import Any

from llamita.server.http.body import GenerationBody
from llamita.server.http.protocols.base import Formatter
from llamita.server.http.protocols.responses_request import ResponsesRequest
from llamita.server.http.protocols.responses_store import ResponseStore
from llamita.server.requests.caller import Caller
from llamita.server.requests.models import GenerativeModel, Models


def prepare(
    protocol: type[Formatter[Any]],
    body: GenerationBody,
    models: Models,
    store: ResponseStore,
    caller: Caller,
) -> tuple[Formatter[Any], GenerativeModel]:
    """The job is not yet submitted."""
    more = {}
    if isinstance(body, ResponsesRequest):
        body, more = body.recall(store, caller), {"store": store}
    request = body.as_request()
    model = models.generator_for(body.model, request)
    model.worker.check_room(request.sequence_count)
    job = model.maker.make(request, caller, model.adapter_for(body.model))
    return protocol(body, job, model.name_for(body.model), **more), model
