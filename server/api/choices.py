"""A sequence's outputs as an OpenAI choice. A whole reply and each chunk of a stream are made by the same code."""

from typing import Any, NamedTuple

from llamita.model.sampling import Logprobs
from llamita.model.text.tokenizer import Tokenizer
from llamita.server.engine import Sequence
from llamita.server.engine.detokenizer import Detokenizer
from llamita.server.engine.sequence import Output

Json = dict[str, Any]


class Scored(NamedTuple):
    token: int
    offset: int
    logprobs: Logprobs | None


class Choice:
    def __init__(self, index: int, sequence: Sequence, tokenizer: Tokenizer) -> None:
        self.index = index
        self.sequence = sequence
        self.tokenizer = tokenizer
        self.sent = 0  # outputs
        self.opened = False
        self.closed = False

    def take(self, count: int, finish_reason: str | None, stream: bool) -> Json:
        """The next `count` outputs."""
        outputs = self.sequence.outputs[self.sent : self.sent + count]
        body = self._body(outputs, stream)
        self.sent, self.opened, self.closed = self.sent + count, True, finish_reason is not None
        return {"index": self.index, **body, "finish_reason": finish_reason}

    def _body(self, outputs: list[Output], stream: bool) -> Json:
        raise NotImplementedError

    def _name(self, token: int) -> str:
        """A token that is only part of a character is spelled out, as OpenAI does, so that names stay distinct."""
        piece = self.tokenizer.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class ChatChoice(Choice):
    def _body(self, outputs: list[Output], stream: bool) -> Json:
        message = {} if self.opened else {"role": "assistant"}
        if outputs or not self.opened:
            message["content"] = "".join(output.text for output in outputs)
        scores = [
            self._score(output.token, output.logprobs.chosen)
            | {"top_logprobs": [self._score(*entry) for entry in output.logprobs.top]}
            for output in outputs
            if output.logprobs
        ]
        logprobs = None if self.sequence.params.logprobs is None else {"content": scores, "refusal": None}
        return {"delta" if stream else "message": message, "logprobs": logprobs}

    def _score(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self.tokenizer.piece(token))}


class TextChoice(Choice):
    def __init__(self, index: int, sequence: Sequence, tokenizer: Tokenizer, echo: str | None) -> None:
        super().__init__(index, sequence, tokenizer)
        self._echo = echo or ""

    def _body(self, outputs: list[Output], stream: bool) -> Json:
        text = ("" if self.opened else self._echo) + "".join(output.text for output in outputs)
        if self.sequence.params.logprobs is None:
            return {"text": text, "logprobs": None}
        scored = self._scored_prompt() if self.sequence.params.score_prompt and not self.opened else []
        scored += [Scored(output.token, len(self._echo) + output.offset, output.logprobs) for output in outputs]
        logprobs = {
            "tokens": [self._name(each.token) for each in scored],
            "token_logprobs": [each.logprobs and each.logprobs.chosen for each in scored],
            "top_logprobs": [each.logprobs and self._top(each.token, each.logprobs) for each in scored],
            "text_offset": [each.offset for each in scored],
        }
        return {"text": text, "logprobs": logprobs}

    def _top(self, token: int, logprobs: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for each, logprob in logprobs.top:
            top.setdefault(self._name(each), logprob)  # two tokens can have one name, and the likelier is first
        return top | {self._name(token): logprobs.chosen}

    def _scored_prompt(self) -> list[Scored]:
        decoder, offsets, spelled = Detokenizer(), [], ""
        for token in self.sequence.prompt:
            offsets.append(decoder.offset)
            spelled += decoder.add(self.tokenizer.piece(token))
        added = max(spelled.find(self._echo), 0)  # a BOS or a leading space that is not in the echoed text
        entries = zip(self.sequence.prompt, offsets, (None, *self.sequence.prompt_logprobs), strict=True)
        return [Scored(token, min(max(offset - added, 0), len(self._echo)), score) for token, offset, score in entries]
