"""What a request may ask of the engine. Every number is checked here, before it can reach a kernel."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TypeVar, get_args

from llamita.kernels.errors import LlamitaError
from llamita.kernels.sampling import MAX_TOP_LOGPROBS

T = TypeVar("T")

MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_BIAS_ENTRIES = 4096
MAX_SALT_LENGTH = 1024


class RequestError(LlamitaError):
    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def within(default: T, low: float, high: float) -> T:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = within(16, 0, 2**63 - 1)  # None takes all the room that there is
    min_tokens: int = within(0, 0, 2**63 - 1)
    temperature: float = within(1.0, 0, 100)
    top_k: int = within(0, -1, 2**31)  # 0 and -1 keep all
    top_p: float = within(1.0, 0, 1)
    min_p: float = within(0.0, 0, 1)
    seed: int | None = within(None, -(2**63), 2**64 - 1)
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = within(0.0, -2, 2)
    frequency_penalty: float = within(0.0, -2, 2)
    repetition_penalty: float = within(1.0, 0.01, 100)
    logprobs: int | None = within(None, 0, MAX_TOP_LOGPROBS)  # how many alternatives to list
    score_prompt: bool = False  # logprobs for the prompt too
    cache_salt: str = ""
    skip_special_tokens: bool = True  # an end token is never part of the text
    # Special tokens that stay in the text, such as the marker of a tool call.
    kept_tokens: Collection[int] = ()
    adapter: str | None = None  # the name of one that is applied at run time

    def __post_init__(self) -> None:
        for name, (low, high), whole, optional in RANGES:
            if (value := getattr(self, name)) is None and optional:
                continue
            if not isinstance(value, int if whole else (int, float)) or not low <= value <= high:
                noun = "a whole number" if whole else "a number"
                raise RequestError(
                    f"{name} must be {noun} from {low} to {high}, not {value!r}", name
                )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens is {self.min_tokens}, above max_tokens of {self.max_tokens}",
                "min_tokens",
            )
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        if len(self.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stop):
            raise RequestError(
                f"stop takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters",
                "stop",
            )
        if len(self.stop_token_ids) > MAX_STOPS:
            raise RequestError(f"stop_token_ids takes up to {MAX_STOPS} tokens", "stop_token_ids")
        if len(self.cache_salt) > MAX_SALT_LENGTH:
            raise RequestError(f"cache_salt takes up to {MAX_SALT_LENGTH} characters", "cache_salt")
        if len(self.logit_bias) > MAX_BIAS_ENTRIES or not all(
            -100 <= bias <= 100 for bias in self.logit_bias.values()
        ):
            raise RequestError(
                f"logit_bias takes up to {MAX_BIAS_ENTRIES} entries, each from -100 to 100",
                "logit_bias",
            )


# Each number's name and range, whether it is whole, and whether it may be None.
RANGES = [
    (each.name, each.metadata["range"], each.type is not float, type(None) in get_args(each.type))
    for each in fields(SamplingParams)
    if "range" in each.metadata
]
