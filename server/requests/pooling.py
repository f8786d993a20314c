"""A request to embed, to rerank or to classify, which HTTP and `LLM` come down to."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, model_validator

from llamita.model.config import Pooling, Task
from llamita.model.pooling import Floats, probabilities
from llamita.model.tokenizer.encoder_input import Side
from llamita.server.core.params import RequestError
from llamita.server.requests.fields import UNSUPPORTED, Fields, Json, Texts, not_on_this_route
from llamita.server.settings import MAX_PROMPT_CHARACTERS

T = TypeVar("T")

TO_THE_LIMIT = -1  # as vLLM writes it
# What requests and models call the two sides of a search.
ROLES = (
    ("query", "search_query", "retrieval.query"),
    ("document", "passage", "corpus", "search_document", "retrieval.passage"),
)
COHERE_SIDES: dict[object, Side] = {"START": "left", "END": "right"}
MAX_TEXTS = 2048
MAX_RANK_FIELDS = 64


class PoolingOptions(Fields):
    """What the three share: the prompt and truncation, as each server names them."""

    # Other servers' fields that would change the result, with the values that ask for nothing.
    HARMLESS: ClassVar[dict[str, tuple[Any, ...]]] = {
        "add_special_tokens": (True,),
        "padding": ("do_not_pad", False),
        **dict.fromkeys(("chat_template_kwargs", "mm_processor_kwargs"), ({},)),
        **dict.fromkeys(("instruction", "instruct", "chat_template", "task_type"), ("",)),
    }
    INSTEAD: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("instruction", "instruct"), "prompt, in the model's own wording"),
        **dict.fromkeys(("output_dimension", "truncate_dim"), "dimensions"),
        "task_type": "prompt_name",
        "embd_normalize": "normalize",
    }
    TASK: ClassVar[Task]
    FIELD: ClassVar[str] = "input"  # that has the texts
    TRUNCATES: ClassVar[bool] = False  # unless it is told

    prompt: str | None = Field(None, max_length=MAX_PROMPT_CHARACTERS)
    prompt_name: str | None = None
    input_type: str | None = None
    task: str | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=TO_THE_LIMIT)
    truncate: Literal[True, False, "NONE", "START", "END"] | None = None
    truncation: bool | None = None
    truncation_side: Side | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None

    @classmethod
    def _screen(cls, raw: Json) -> Json:
        for name, harmless in cls.HARMLESS.items():
            if raw.get(name) is not None and raw[name] not in harmless:
                raise not_on_this_route(name, cls.INSTEAD)
        match raw.get("input"):
            case [int(), *_] | [[int(), *_], *_] if cls.TASK != "rerank":
                message = "input has token ids, which may be another tokenizer's: send text"
                if cls.TASK == "embed":
                    message += (
                        ". In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False"
                    )
                raise RequestError(message, "input")
        return raw

    def truncates(self, default: bool | None) -> bool:
        asked = {
            "truncate_prompt_tokens": None if self.truncate_prompt_tokens is None else True,
            "truncate": None if self.truncate is None else self.truncate not in (False, "NONE"),
            "truncation": self.truncation,
        }
        return agreed(asked, self.TRUNCATES if default is None else default)

    def side(self, default: str) -> Side:
        asked = {
            "truncation_side": self.truncation_side,
            "truncation_direction": self.truncation_direction and self.truncation_direction.lower(),
            "truncate": COHERE_SIDES.get(self.truncate),
        }
        return "left" if agreed(asked, default) == "left" else "right"

    def prompt_for(self, pooling: Pooling) -> str:
        names = {"prompt_name": self.prompt_name, "input_type": self.input_type, "task": self.task}
        asked = {"prompt": self.prompt} | {
            field: _named_prompt(pooling.prompts, field, name)
            for field, name in names.items()
            if name is not None
        }
        for field, prompt in asked.items():
            if prompt and not pooling.include_prompt:
                problem = (
                    "this model has include_prompt false, which is not supported with a prompt"
                )
                raise RequestError(f"{field}: {problem}", field, UNSUPPORTED)
        return agreed(asked, pooling.prompt)


class EmbedRequest(PoolingOptions):
    TASK = "embed"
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

    def normalizes(self, default: bool) -> bool:
        names = "normalize", "normalized", "normalize_embeddings", "use_activation"
        return agreed({name: getattr(self, name) for name in names}, default)


class RerankRequest(PoolingOptions):
    TASK = "rerank"
    HARMLESS: ClassVar[dict[str, tuple[Any, ...]]] = PoolingOptions.HARMLESS | {
        "max_chunks_per_doc": (1,),
        "score_threshold": (),
        **dict.fromkeys(("raw_scores", "normalize"), (False,)),
        **dict.fromkeys(("use_activation", "activation"), (True,)),
    }
    FIELD = "documents"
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
    TASK = "classify"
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

    @property
    def activates(self) -> bool:
        asked = {name: getattr(self, name) for name in ("use_activation", "activation", "softmax")}
        opposite = None if self.raw_scores is None else not self.raw_scores
        return agreed(asked | {"raw_scores": opposite}, True)

    def result(self, pooling: Pooling, logits: Floats, truncated: bool) -> Classification:
        probs = probabilities(pooling, logits) if self.activates else logits
        label = pooling.labels[logits.argmax()]
        return Classification(label, probs.tolist(), list(pooling.labels), truncated)


def agreed(asked: Mapping[str, T | None], default: T) -> T:
    """The value of several fields that mean the same."""
    given = [(field, value) for field, value in asked.items() if value is not None]
    for field, value in given[1:]:
        if value != given[0][1]:
            raise RequestError(f"{given[0][0]} and {field} disagree: send one of them", field)
    return given[0][1] if given else default


def _named_prompt(prompts: Mapping[str, str], field: str, name: str) -> str:
    """A `prompt_name` is exact. The other fields name a use, which models write in several ways."""
    aliases = [name]
    if field != "prompt_name":
        role = next((each for each in ROLES if name.lower() in each), ())
        aliases += [each for each in prompts if each.lower() in (name.lower(), *role)]
        # A model with a prompt for queries alone reads documents as they are.
        if role == ROLES[1] and prompts.keys() & ROLES[0]:
            prompts = {name: "", **prompts}
    if found := [prompts[each] for each in aliases if each in prompts]:
        return next(filter(None, found), "")
    has = f"its prompts are {', '.join(prompts)}" if prompts else "it states none"
    message = (
        f"{field} is {name!r:.64}, and this model has no such prompt: {has}. "
        f"Leave {field} out, and send any prefix that the model wants as prompt"
    )
    raise RequestError(message, field, UNSUPPORTED)
