"""`POST /v1/completions` on the wire."""

from llamita.model.sampling import Logprobs
from llamita.server.api.schemas import CompletionRequest
from llamita.server.api.wire import ChoicesWire, Json, token_name
from llamita.server.engine.events import Delta


class CompletionsWire(ChoicesWire[CompletionRequest]):
    ID_PREFIX = "cmpl"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    def _content(self, delta: Delta) -> Json:
        if delta.scores is None:
            return {"text": delta.text, "logprobs": None}
        logprobs = {
            "tokens": [token_name(self._tokenizer, each.token) for each in delta.scores],
            "token_logprobs": [each.logprobs and each.logprobs.chosen for each in delta.scores],
            "top_logprobs": [each.logprobs and self._top(each.token, each.logprobs) for each in delta.scores],
            "text_offset": [each.offset for each in delta.scores],
        }
        return {"text": delta.text, "logprobs": logprobs}

    def _top(self, token: int, logprobs: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for each, logprob in logprobs.top:  # two tokens can have one name, and the likelier is first
            top.setdefault(token_name(self._tokenizer, each), logprob)
        return top | {token_name(self._tokenizer, token): logprobs.chosen}
