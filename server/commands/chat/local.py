"""A model in this process."""

import sys
import weakref
from collections.abc import Generator
from contextlib import closing

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.chat.client import ChatDelta
from llamita.server.commands.output import Json
from llamita.server.loading.engines import load_models
from llamita.server.requests.caller import Caller
from llamita.server.requests.events import Delta
from llamita.server.requests.feed import Submission, feed
from llamita.server.requests.fields import naming_fields
from llamita.server.requests.models import Models
from llamita.server.requests.request import Chat
from llamita.server.settings import Settings
from llamita.server.settings.model_list import only_model


class LocalChatClient:
    def __init__(self, settings: Settings) -> None:
        models = Models(load_models(only_model(settings)), bounded=False)
        weakref.finalize(self, models.stop)
        self._model = models.generator(None)
        self.name = self._model.name
        if not self._model.text.chat_template:
            raise LlamitaError(f"{self.name} has no chat template: use a model tuned for chat")

    def reply(self, request: Json) -> Generator[ChatDelta, None, None]:
        with naming_fields():
            job = self._model.maker.make(Chat.model_validate(request), Caller())
        with closing(
            feed([Submission(job, self._model, job.sequences)], every_token=True)
        ) as changes:
            for _ in changes:
                if error := job.error:
                    raise LlamitaError(str(error)) from error
                for event in job.events(sys.maxsize):
                    if isinstance(event, Delta):
                        yield ChatDelta(event.text, event.reasoning, event.finish_reason)
                    else:
                        yield ChatDelta(metrics=event.metrics)
                        return
