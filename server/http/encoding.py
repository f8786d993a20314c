"""Carries a request to embed or to rerank over HTTP, from its submission to its reply."""

import asyncio
import uuid

from fastapi import Request, Response

from llamita.server.engine.encoder_engine import Encoding
from llamita.server.engine.worker import EngineDown
from llamita.server.http.body import EmbeddingsBody, RerankBody
from llamita.server.http.errors import EXPECTED, StepFailed, error_response
from llamita.server.http.intake import Intake
from llamita.server.http.protocols.encodings import ID_PREFIXES, spell
from llamita.server.http.stats import Stats
from llamita.server.requests.figures import figures_of
from llamita.server.requests.models import Encoder

FEW_VALUES = 4096  # which are written out sooner than another thread could be asked to


async def respond(
    http: Request, body: EmbeddingsBody | RerankBody, model: Encoder, encoding: Encoding
) -> Response:
    intake: Intake = http.app.state.intake
    stats: Stats = http.app.state.stats
    id = ID_PREFIXES[type(body)] + uuid.uuid4().hex
    loop, finished = asyncio.get_running_loop(), asyncio.Event()

    def on_finish(_: Encoding) -> bool:
        if not loop.is_closed():
            loop.call_soon_threadsafe(finished.set)
        return False

    if encoding.count:
        model.worker.submit([encoding], on_finish)
    else:
        finished.set()
    failure, outcome = None, "cancelled"
    try:
        await intake.while_wanted(http, finished.wait())
        failure = encoding.error
        outcome = "error" if failure else "completed"
    except EXPECTED as error:
        failure, outcome = error, "error" if isinstance(error, EngineDown) else "cancelled"
    finally:
        encoding.cancelled = True
        figures = figures_of([encoding.costs], model.engine.runner, encoding.computed)
        stats.record(id, model, model.name, outcome, figures, http.scope)

    if failure:
        is_known = isinstance(failure, EXPECTED)
        response: Response = error_response(
            http.scope, failure if is_known else StepFailed(f"the step failed: {failure}")
        )
    else:
        parts = body, encoding, {"id": id, "model": model.name, **figures}
        is_short = encoding.count * encoding.dimensions <= FEW_VALUES
        content = spell(*parts) if is_short else await asyncio.to_thread(spell, *parts)
        response = Response(content, media_type="application/json")
    response.headers["x-request-id"] = id
    return response
