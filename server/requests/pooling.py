"""A request to embed, to rerank or to classify, which HTTP and `LLM` come down to."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from llamita.model.config import Pooling
from llamita.model.pooling import Floats, probabilities
from llamita.server.core.params import RequestError
from llamita.server.requests.fields import Json, Texts
from llamita.server.requests.pooling_options import PoolingOptions, agreed

MAX_TEXTS = 2048
MAX_RANK_FIELDS = 64


class EmbedRequest(PoolingOptions):
    HARMLESS: ClassVar[dict[str, tuple[Any, ...]]] = PoolingOptions.HARMLESS | {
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
        advice = ". In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False"
        return _without_token_ids(raw, advice)

    def normalizes(self, default: bool) -> bool:
        names = "normalize", "normalized", "normalize_embeddings", "use_activation"
        return agreed({name: getattr(self, name) for name in names}, default)


class RerankRequest(PoolingOptions):
    HARMLESS: ClassVar[dict[str, tuple[Any, ...]]] = PoolingOptions.HARMLESS | {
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
    def _merge_top_k(self) -> Self:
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


@dataclass(frozen=True)
class Classification:
    label: str  # the likeliest
    probs: list[float]
    labels: list[str]  # in the order of `probs`
    truncated: bool = False


class ClassifyRequest(PoolingOptions):
    HARMLESS: ClassVar[dict[str, tuple[Any, ...]]] = PoolingOptions.HARMLESS | {
        "encoding_format": ("float",),
        **dict.fromkeys(("messages", "normalize", "dimensions", "top_k", "function_to_apply"), ()),
        **dict.fromkeys(("labels", "candidate_labels", "examples", "text_pair"), ()),
    }
    INSTEAD: ClassVar[dict[str, str]] = PoolingOptions.INSTEAD | {
        **dict.fromkeys(("normalize", "function_to_apply"), "use_activation"),
        "messages": "input",
        "text_pair": "input, as [[first, second]]",
    }

    input: (
        str
        | Annotated[list[str | Texts], Field(fail_fast=True, min_length=1, max_length=MAX_TEXTS)]
    )
    use_activation: bool | None = None
    # The same, as vLLM once wrote it, and its opposite, as TEI does.
    activation: bool | None = None
    softmax: bool | None = None
    raw_scores: bool | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _refuse_token_ids(cls, raw: Any) -> Any:
        return _without_token_ids(raw)

    @property
    def activates(self) -> bool:
        asked = {name: getattr(self, name) for name in ("use_activation", "activation", "softmax")}
        opposite = None if self.raw_scores is None else not self.raw_scores
        return agreed(asked | {"raw_scores": opposite}, True)

    def result(self, pooling: Pooling, logits: Floats, truncated: bool) -> Classification:
        probs = probabilities(pooling, logits) if self.activates else logits
        label = pooling.labels[logits.argmax()]
        return Classification(label, probs.tolist(), list(pooling.labels), truncated)


def _without_token_ids(raw: Any, advice: str = "") -> Any:
    match raw:
        case [int(), *_] | [[int(), *_], *_]:
            message = f"input has token ids, which may be another tokenizer's: send text{advice}"
            raise RequestError(message, "input")
    return raw
