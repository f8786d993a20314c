"""A request to embed or to rerank, which HTTP and `LLM` come down to, and its texts as tokens."""

import json
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from llamita.kernels.errors import LlamitaError
from llamita.model.pooling import Floats
from llamita.model.text.encoder_input import EncoderInput
from llamita.model.text.frame import Frame, Framed
from llamita.server.engine import RequestError
from llamita.server.engine.admission import check_tokens
from llamita.server.engine.encoder_engine import EncoderEngine, Encoding
from llamita.server.requests.caller import Caller
from llamita.server.requests.encoding_options import TO_THE_LIMIT, EncodingOptions, agreed
from llamita.server.requests.fields import Json, Texts

MAX_TEXTS = 2048
MAX_TOKENS = 1 << 20  # of a request's texts together, as they are run
MAX_RANK_FIELDS = 64


class Embed(EncodingOptions):
    HARMLESS: ClassVar[dict[str, tuple[Any, ...]]] = EncodingOptions.HARMLESS | {
        "late_chunking": (False,),
        "endianness": ("native", "little"),
        **dict.fromkeys(("embed_dtype", "output_dtype", "precision"), ("float", "float32")),
        **dict.fromkeys(("embedding_type", "embedding_types"), ("float", ["float"])),
        **dict.fromkeys(("output_dimension", "truncate_dim", "embd_normalize", "messages"), ()),
    }

    input: str | Annotated[list[str], Field(fail_fast=True, min_length=1, max_length=MAX_TEXTS)]
    dimensions: int | None = Field(None, ge=1)
    normalize: bool | None = None
    # The same, as Jina, sentence-transformers and vLLM write it.
    normalized: bool | None = None
    normalize_embeddings: bool | None = None
    use_activation: bool | None = None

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

    def normalizes(self, default: bool) -> bool:
        names = "normalize", "normalized", "normalize_embeddings", "use_activation"
        return agreed({name: getattr(self, name) for name in names}, default)


class Rerank(EncodingOptions):
    HARMLESS: ClassVar[dict[str, tuple[Any, ...]]] = EncodingOptions.HARMLESS | {
        "max_chunks_per_doc": (1,),
        "score_threshold": (),
        **dict.fromkeys(("raw_scores", "normalize"), (False,)),
        **dict.fromkeys(("use_activation", "activation"), (True,)),
    }
    TRUNCATES: ClassVar[bool] = True

    query: str
    documents: list[str | Json] = Field(fail_fast=True, max_length=MAX_TEXTS)
    rank_fields: Texts = Field([], max_length=MAX_RANK_FIELDS)
    # For each of these, 0 is all, as in vLLM.
    top_n: int | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=0)  # Voyage's name for it
    max_tokens_per_query: int = Field(0, ge=0)
    max_tokens_per_doc: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _settle_top_n(self) -> Self:
        self.top_n = agreed({"top_n": self.top_n, "top_k": self.top_k}, 0)
        return self

    def document(self, index: int) -> Json:
        """As a reply returns it."""
        document = self.documents[index]
        if isinstance(document, str):
            return {"text": document}
        return document if self.rank_fields else {"text": document.get("text")}

    def text(self, index: int) -> str:
        """The fields that are ranked, each on a line."""
        document, names = self.document(index), dict.fromkeys(self.rank_fields or ["text"])
        values = [document[name] for name in names if document.get(name) is not None]
        if not self.rank_fields and not isinstance(document["text"], str):
            message = f"documents[{index}] has no text: give it one, or name others in rank_fields"
            raise RequestError(message, "documents")
        if not values:
            raise RequestError(f"documents[{index}] has none of the rank_fields", "rank_fields")
        try:
            json.dumps(document, allow_nan=False)
        except ValueError:
            message = f"documents[{index}] has a number that is not finite"
            raise RequestError(message, "documents") from None
        return "\n".join(
            each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)
            for each in values
        )

    def ranking(self, vectors: list[Floats]) -> list[tuple[int, float]]:
        """Indices and scores, best first."""
        scores = enumerate(float(vector[0]) for vector in vectors)
        return sorted(scores, key=lambda each: -each[1])[: self.top_n or None]


class EncodingMaker:
    """An error counts texts from `first_index`, for a caller who sends a long list in parts."""

    def __init__(self, engine: EncoderEngine) -> None:
        assert engine.runner.config.pooling
        self._pooling = pooling = engine.runner.config.pooling
        self._runner = engine.runner
        self._tokenizer = engine.text.tokenizer
        self._template = engine.text.chat_template if pooling.message_format else None
        if pooling.message_format and not self._template:
            raise LlamitaError("the model has the message modality, and no chat template")
        # A template writes its own special tokens.
        self._frame = Frame(self._tokenizer, pooling.task == "rerank", special=not self._template)

    def make(self, request: Embed | Rerank, caller: Caller, first_index: int = 0) -> Encoding:
        most, normalized = self._pooling.dimensions, self._pooling.normalized
        if isinstance(request, Embed):
            texts, field = self._singles(request, caller, first_index), "input"
            dimensions, normalized = request.dimensions or most, request.normalizes(normalized)
        else:
            texts, field, dimensions = self._pairs(request, caller, first_index), "documents", most
        if dimensions > most:
            raise RequestError(
                f"dimensions is {dimensions}, and this model has {most}", "dimensions"
            )
        try:
            return Encoding(self._checked(texts, field, first_index), dimensions, normalized)
        except RequestError:
            raise
        except LlamitaError as error:  # the template's
            raise RequestError(str(error), field) from error

    def _singles(self, request: Embed, caller: Caller, first_index: int) -> Iterator[Framed]:
        """Special tokens in a text are read as such, as they were when the model was trained."""
        room, truncates = self._room(request), request.truncates
        prompt = request.prompt_for(self._pooling)
        reader = self._reader(self._tokenizer.inner, prompt, request, caller)
        _check_prompt(reader, room)
        texts = [request.input] if isinstance(request.input, str) else request.input
        for index, text in enumerate(texts, first_index):
            read = reader.read(text, room, count_all=not truncates)
            if read.length > room and not truncates:
                raise self._too_long(f"input[{index}]", read.length, "input")
            framed = self._frame.around(reader.cut(read, room))
            yield framed._replace(truncated=read.length > room)

    def _pairs(self, request: Rerank, caller: Caller, first_index: int) -> Iterator[Framed]:
        room, truncates = self._room(request), request.truncates
        queries = self._reader(self._literal, request.prompt_for(self._pooling), request, caller)
        documents = self._reader(self._literal, "", request, caller)
        query = queries.read(request.query, room, count_all=not truncates)
        query_length = min(query.length, request.max_tokens_per_query or query.length)
        for index in range(len(request.documents)):
            document = documents.read(request.text(index), room, count_all=not truncates)
            lengths = (
                query_length,
                min(document.length, request.max_tokens_per_doc or document.length),
            )
            if sum(lengths) > room:
                if not truncates:
                    name = f"documents[{first_index + index}] with the query"
                    raise self._too_long(name, sum(lengths), "documents")
                lengths = _cut_longest(*lengths, room)
            if lengths[0] < query.length:
                _check_prompt(queries, lengths[0])
            kept = queries.cut(query, lengths[0]), documents.cut(document, lengths[1])
            truncated = lengths != (query.length, document.length)
            yield self._frame.around(*kept)._replace(truncated=truncated)

    @cached_property
    def _literal(self) -> Any:
        """A tokenizer for which a separator in a document is only text."""
        inner = type(self._tokenizer.inner).from_str(self._tokenizer.inner.to_str())
        inner.encode_special_tokens = True
        return inner

    def _reader(
        self, tokenizer: Any, prompt: str, request: EncodingOptions, caller: Caller
    ) -> EncoderInput:
        return EncoderInput(
            tokenizer, self._pooling, self._template, prompt, request.side, caller.check
        )

    def _room(self, request: EncodingOptions) -> int:
        """For the tokens inside the frame."""
        wanted, limit = request.truncate_prompt_tokens, self._runner.max_context
        if wanted is None or wanted == TO_THE_LIMIT:
            return max(limit - self._frame.size, 0)
        if not self._frame.size < wanted <= limit:
            advice = f"use {self._frame.size + 1} to {limit}, or -1 for this model's limit"
            message = f"truncate_prompt_tokens is {wanted}: {advice}"
            raise RequestError(message, "truncate_prompt_tokens")
        return wanted - self._frame.size

    def _too_long(self, name: str, length: int, field: str) -> RequestError:
        message = (
            f"This model's maximum context length is {self._runner.max_context} tokens, and {name} has "
            f"{length + self._frame.size}. Split it, or send truncate_prompt_tokens: -1 to keep its start"
        )
        return RequestError(message, field, "context_length_exceeded")

    def _checked(self, texts: Iterable[Framed], field: str, first_index: int) -> list[Framed]:
        checked, total = [], 0
        for index, (tokens, types, truncated) in enumerate(texts, first_index):
            if not tokens:
                raise RequestError(f"{field}[{index}] has no tokens", field)
            if len(tokens) > self._runner.max_context:  # a context too small for the frame
                raise self._too_long(f"{field}[{index}]", len(tokens) - self._frame.size, field)
            if (total := total + len(tokens)) > MAX_TOKENS:
                raise RequestError(
                    f"{field} has over {MAX_TOKENS} tokens: send fewer at once", field
                )
            check_tokens([max(tokens)], field, self._runner.config.vocab)
            # A tenth of a list's memory.
            checked.append(Framed(array("i", tokens), bytes(types), truncated))
        return checked


def _check_prompt(reader: EncoderInput, room: int) -> None:
    """Or every text would be cut to the same tokens."""
    if (length := sum(map(len, reader.around))) and length >= room:
        message = f"the prompt takes {length} tokens, and there is room for {room} with the text"
        raise RequestError(message, "prompt", "context_length_exceeded")


def _cut_longest(query: int, document: int, room: int) -> tuple[int, int]:
    """The lengths that fit, cut as transformers does: the shorter keeps up to half, and the longer has the rest."""
    shorter = min(query, document, room // 2)
    return (room - shorter, shorter) if query > document else (shorter, room - shorter)
