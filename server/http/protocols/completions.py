"""`POST /v1/completions`."""

from llamita.model.sampling import Logprobs
from llamita.server.http.body import GenerationBody
from llamita.server.http.protocols.base import ChoicesFormatter
from llamita.server.requests.events import Delta
from llamita.server.requests.fields import Json
from llamita.server.requests.request import Completion


class CompletionRequest(Completion, GenerationBody):
    pass


class CompletionFormatter(ChoicesFormatter[CompletionRequest]):
    ID_PREFIX = "cmpl-"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    @staticmethod
    def request_of(body: CompletionRequest) -> Completion:
        return body

    def _content(self, delta: Delta) -> Json:
        if delta.scores is None:
            return {"text": delta.text, "logprobs": None}
        logprobs = {
            "tokens": [self._tokenizer.name(each.token) for each in delta.scores],
            "token_logprobs": [each.logprobs and each.logprobs.chosen for each in delta.scores],
            "top_logprobs": [
                each.logprobs and self._top(each.token, each.logprobs) for each in delta.scores
            ],
            "text_offset": [each.offset for each in delta.scores],
        }
        return {"text": delta.text, "logprobs": logprobs}

    def _top(self, token: int, logprobs: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        # Two tokens can have one name, and the likelier is first.
        for each, logprob in logprobs.top:
            top.setdefault(self._tokenizer.name(each), logprob)
        return top | {self._tokenizer.name(token): logprobs.chosen}
