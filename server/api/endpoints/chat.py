"""`POST /v1/chat/completions` on the wire."""

from llamita.model.text.tokenizer import Tokenizer
from llamita.server.api.wire import ChoicesWire, Json, token_name
from llamita.server.engine.events import Delta, ScoredToken


class ChatWire(ChoicesWire):
    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def _content(self, delta: Delta) -> Json:
        message = {"role": "assistant"} if delta.first else {}
        if delta.tokens or delta.first:
            message["content"] = delta.text
        logprobs = None
        if delta.scores is not None:
            logprobs = {"content": logprob_entries(self._tokenizer, delta.scores), "refusal": None}
        return {"delta" if self._request.stream else "message": message, "logprobs": logprobs}


def logprob_entries(tokenizer: Tokenizer, scores: list[ScoredToken]) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        return {"token": token_name(tokenizer, token), "logprob": logprob, "bytes": list(tokenizer.piece(token))}

    return [
        entry(token, logprobs.chosen) | {"top_logprobs": [entry(*each) for each in logprobs.top]}
        for token, _, logprobs in scores
        if logprobs
    ]
