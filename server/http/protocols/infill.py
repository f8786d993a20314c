"""`POST /infill`, as llama.cpp's server has it and llama.vim sends it."""

import re
from typing import Any, ClassVar

from pydantic import Field

from llamita.model.replies.suffix import SUFFIX_BEGINS
from llamita.server.core.detokenizer import Output
from llamita.server.core.sequence import Sequence
from llamita.server.http.body import GenerationBody
from llamita.server.http.protocols.base import Formatter, data_event, dump
from llamita.server.requests.events import Event, Summary
from llamita.server.requests.fields import Fields, Json, Texts
from llamita.server.requests.job import Job
from llamita.server.requests.request import NO_LIMIT, Completion, Limit, Sampling

MAX_FILES = 1024


class File(Fields):
    text: str
    filename: str = "file"


class InfillCompletion(Completion):
    PROMPT_FIELD: ClassVar[str] = "input_prefix"
    CUTS_TO_FIT: ClassVar[bool] = True

    files: list[File]

    @property
    def other_files(self) -> list[tuple[str, str]]:
        return [(each.filename, each.text) for each in self.files]


class InfillRequest(Sampling, GenerationBody):
    input_prefix: str
    input_suffix: str
    input_extra: list[File] = Field([], max_length=MAX_FILES, fail_fast=True)
    prompt: str = ""  # the current line, up to the cursor
    n_predict: Limit | None = NO_LIMIT
    n_indent: int = Field(0, ge=0, le=1024)
    t_max_predict_ms: float = 0
    response_fields: Texts = Field([], max_length=256)

    def as_request(self) -> Completion:
        shared = {name: value for name, value in self if name in Sampling.model_fields}
        gap = {"prompt": self.input_prefix + self.prompt, "suffix": self.input_suffix}
        return InfillCompletion.read(shared | gap | {"files": self.input_extra})


class InfillFormatter(Formatter[InfillRequest]):
    BODY = InfillRequest
    ID_PREFIX = "infill-"

    def __init__(self, body: InfillRequest, job: Job, model: str) -> None:
        super().__init__(body, job, model)
        (self._sequence,) = job.sequences
        self._sent = 0  # characters
        if body.n_indent or body.t_max_predict_ms > 0:
            self._sequence.on_token = self._end_early

    def _end_early(self, sequence: Sequence) -> None:
        if self._early_end(sequence.outputs) is not None:
            sequence.max_tokens = min(sequence.max_tokens, sequence.generated + 1)

    def whole(self, summary: Summary) -> str:
        reply = self._final(summary)
        if paths := self.body.response_fields:
            found = ((path, _at(reply, path)) for path in paths)
            reply = {path: value for path, value in found if value is not None}
        return dump(reply)

    def stream(self, events: list[Event]) -> str:
        if events and isinstance(summary := events[-1], Summary):
            return data_event(self._final(summary))
        content = self._unsent()
        return data_event({"content": content, "stop": False}) if content else ""

    def fail(self, error: Json) -> str:
        return data_event(error)

    def _unsent(self) -> str:
        outputs = self._sequence.outputs[:]
        text = "".join(each.text for each in outputs)[self._sent : self._early_end(outputs)]
        self._sent += len(text)
        return text

    def _early_end(self, outputs: list[Output]) -> int | None:
        """At a line with too little indentation, or at the first line's end after the time is up."""
        indent, milliseconds = self.body.n_indent, self.body.t_max_predict_ms
        if not outputs or not (indent or milliseconds > 0):
            return None
        text, ends = "".join(each.text for each in outputs), []
        if indent and (found := re.search(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])", text)):
            ends.append(found.end())
        if milliseconds > 0:
            deadline = outputs[0].time + milliseconds / 1000
            in_time = sum(len(each.text) for each in outputs if each.time <= deadline)
            ends.append(text.find("\n", in_time) + 1)
        return min(filter(None, ends), default=None)

    def _final(self, summary: Summary) -> Json:
        sequence, usage, timings = self._sequence, summary.usage, dict(summary.metrics["timings"])
        for phase in ("prompt", "predicted"):
            timings[f"{phase}_per_token_ms"] = timings[f"{phase}_ms"] / (timings[f"{phase}_n"] or 1)
        word = None if sequence.stop_string == SUFFIX_BEGINS else sequence.stop_string
        stop_type = "word" if word else "eos"
        if sequence.finish_reason == "length" or self._early_end(sequence.outputs):
            stop_type = "limit"
        return {
            "id": self.id,
            "model": self.model,
            "content": self._unsent(),
            "stop": True,
            "stop_type": stop_type,
            "stopping_word": word or "",
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_predicted": usage.completion_tokens,
            "tokens_cached": len(sequence.tokens),
            **summary.metrics,
            "timings": timings,
            "truncated": bool(self.job.truncated),
        }


def _at(reply: Any, path: str) -> Any:
    for key in path.split("/"):
        reply = reply.get(key) if isinstance(reply, dict) else None
    return reply
