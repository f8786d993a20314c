"""A request to embed or to rerank, which HTTP and `LLM` come down to, and its texts as tokens."""

from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field, field_validator

from llamita.model.pooling import Floats
from llamita.model.text.frame import Frame, Framed
from llamita.model.text.tokenizer import encode_text
from llamita.server.engine import RequestError
from llamita.server.engine.admission import check_tokens
from llamita.server.engine.encoder_engine import EncoderEngine, Encoding
from llamita.server.requests.caller import Caller
from llamita.server.requests.fields import Fields

MAX_TEXTS = 2048
MAX_TOKENS = 1 << 20  # of a request's texts together, as they are run
TO_THE_LIMIT = -1  # as vLLM writes it


class Truncating(Fields):
    truncate_prompt_tokens: int | None = Field(None, ge=TO_THE_LIMIT)


class Embed(Truncating):
    input: str | Annotated[list[str], Field(fail_fast=True, min_length=1, max_length=MAX_TEXTS)]
    dimensions: int | None = Field(None, ge=1)

    @field_validator("input", mode="before")
    @classmethod
    def _refuse_token_ids(cls, raw: Any) -> Any:
        match raw:
            case [int(), *_] | [[int(), *_], *_]:
                message = (
                    "input has token ids, which may be another tokenizer's: send text. "
                    "In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False"
                )
                raise RequestError(message, "input")
        return raw


class Document(Fields):
    text: str


class Rerank(Truncating):
    query: str
    documents: list[str | Document] = Field(fail_fast=True, max_length=MAX_TEXTS)
    top_n: int | None = Field(None, ge=0)  # 0 is all, as in vLLM
    max_tokens_per_doc: int | None = Field(None, ge=1)

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def ranking(self, vectors: list[Floats]) -> list[tuple[int, float]]:
        """Indices and scores, best first."""
        scores = enumerate(float(vector[0]) for vector in vectors)
        return sorted(scores, key=lambda each: -each[1])[: self.top_n or None]


class EncodingMaker:
    """An error counts texts from `first_index`, for a caller who sends a long list in parts."""

    def __init__(self, engine: EncoderEngine) -> None:
        assert engine.runner.config.pooling
        self._pooling = engine.runner.config.pooling
        self._runner = engine.runner
        self._tokenizer = engine.text.tokenizer
        self._frame = Frame(self._tokenizer, pair=self._pooling.task == "rerank")

    def make(self, request: Embed | Rerank, caller: Caller, first_index: int = 0) -> Encoding:
        most = self._pooling.dimensions
        if isinstance(request, Embed):
            texts, field = self._singles(request, caller), "input"
            dimensions = request.dimensions or most
        else:
            texts, field, dimensions = self._pairs(request, caller), "documents", most
        if dimensions > most:
            raise RequestError(
                f"dimensions is {dimensions}, and this model has {most}", "dimensions"
            )
        return Encoding(self._checked(texts, field, first_index), dimensions)

    def _singles(self, request: Embed, caller: Caller) -> Iterator[Framed]:
        """Special tokens in a text are read as such, as they were when the model was trained."""
        room = self._room(request)
        for text in [request.input] if isinstance(request.input, str) else request.input:
            tokens = self._encode(self._tokenizer.inner, self._pooling.prompt + text, caller)
            yield self._frame.around(tokens[:room])

    def _pairs(self, request: Rerank, caller: Caller) -> Iterator[Framed]:
        room = self._room(request)
        query = self._encode(self._literal, self._pooling.prompt + request.query, caller)
        for text in request.texts:
            document = self._encode(self._literal, text, caller)[: request.max_tokens_per_doc]
            kept = _cut_longest(len(query), len(document), room) if room else (None, None)
            yield self._frame.around(query[: kept[0]], document[: kept[1]])

    @cached_property
    def _literal(self) -> Any:
        """A tokenizer for which a separator in a document is only text."""
        inner = type(self._tokenizer.inner).from_str(self._tokenizer.inner.to_str())
        inner.encode_special_tokens = True
        return inner

    def _encode(self, tokenizer: Any, text: str, caller: Caller) -> list[int]:
        caller.check()
        text = text.lower() if self._pooling.lowercase else text
        return encode_text(tokenizer, text, False, caller.check)

    def _room(self, request: Truncating) -> int | None:
        """For the tokens of text, if it may be cut."""
        wanted, limit = request.truncate_prompt_tokens, self._runner.max_context
        if wanted is None:
            return None
        if wanted != TO_THE_LIMIT and not self._frame.size < wanted <= limit:
            advice = f"use {self._frame.size + 1} to {limit}, or -1 for this model's limit"
            message = f"truncate_prompt_tokens is {wanted}: {advice}"
            raise RequestError(message, "truncate_prompt_tokens")
        return (limit if wanted == TO_THE_LIMIT else wanted) - self._frame.size

    def _checked(self, texts: Iterable[Framed], field: str, first_index: int) -> list[Framed]:
        checked, total, limit = [], 0, self._runner.max_context
        for index, (tokens, types) in enumerate(texts, first_index):
            name = f"{field}[{index}]" + (" with the query" if field == "documents" else "")
            if not tokens:
                raise RequestError(f"{name} has no tokens", field)
            if len(tokens) > limit:
                message = (
                    f"This model's maximum context length is {limit} tokens, and {name} has "
                    f"{len(tokens)}. Split it, or send truncate_prompt_tokens: -1 to keep its start"
                )
                raise RequestError(message, field, "context_length_exceeded")
            if (total := total + len(tokens)) > MAX_TOKENS:
                raise RequestError(
                    f"{field} has over {MAX_TOKENS} tokens: send fewer at once", field
                )
            check_tokens([max(tokens)], field, self._runner.config.vocab)
            checked.append(Framed(array("i", tokens), bytes(types)))  # a tenth of a list's memory
        return checked


def _cut_longest(query: int, document: int, room: int) -> tuple[int, int]:
    """The lengths that fit, cut as transformers does: the shorter keeps up to half, and the longer has the rest."""
    shorter = min(query, document, room // 2)
    return (room - shorter, shorter) if query > document else (shorter, room - shorter)
