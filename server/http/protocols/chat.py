"""`POST /v1/chat/completions`."""

from llamita.model.replies.parser import CallPiece
from llamita.server.http.body import GenerationBody
from llamita.server.http.protocols.base import ChoicesFormatter
from llamita.server.requests.events import Delta
from llamita.server.requests.fields import Json
from llamita.server.requests.request import Chat


class ChatRequest(Chat, GenerationBody):
    pass


class ChatFormatter(ChoicesFormatter[ChatRequest]):
    ID_PREFIX = "chatcmpl-"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    @staticmethod
    def request_of(body: ChatRequest) -> Chat:
        return body

    def _split(self, delta: Delta) -> list[Delta]:
        """The openai SDK counts twice the logprobs in the chunk that opens a further choice."""
        if delta.first and delta.scores is not None and self._body.n > 1:
            return [
                Delta(delta.choice, True, 0, "", "", False, [], None, None),
                delta._replace(first=False),
            ]
        return [delta]

    def _is_uniform(self, texts: list[str]) -> bool:
        return not self._body.tools or all(texts)

    def _content(self, delta: Delta) -> Json:
        stream = self._body.stream
        message: Json = {"role": "assistant"} if delta.first else {}
        if not stream:
            message["content"] = delta.text or (None if delta.calls else "")
        elif delta.text or (
            (delta.tokens or delta.first) and not (delta.thinking or self._body.tools)
        ):
            # An empty one would tell some clients that a text has begun.
            message["content"] = delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [
                ({"index": each.index} if stream else {}) | _call(each) for each in delta.calls
            ]
        return {"delta" if stream else "message": message, "logprobs": self._logprobs(delta)}

    def _logprobs(self, delta: Delta) -> Json | None:
        if delta.scores is None:
            return None
        entries = [
            self._entry(token, logprobs.chosen, piece)
            | {"top_logprobs": [self._entry(*each) for each in logprobs.top]}
            for token, _, logprobs, piece in delta.scores
            if logprobs
        ]
        return {"content": entries, "refusal": None}

    def _entry(self, token: int, logprob: float, piece: bytes | None = None) -> Json:
        piece = self._tokenizer.piece(token) if piece is None else piece
        return {
            "token": self._tokenizer.name(token, piece),
            "logprob": logprob,
            "bytes": list(piece),
        }


def _call(piece: CallPiece) -> Json:
    if piece.id is None:
        return {"function": {"arguments": piece.arguments}}
    return {
        "id": piece.id,
        "type": "function",
        "function": {"name": piece.name, "arguments": piece.arguments},
    }
