"""The Python API on long lists, and on the values that data tools give."""

from dataclasses import dataclass
from enum import Enum
from itertools import count, islice
from typing import Literal

import numpy as np
import pandas as pd
import pytest
from servers import wait_until

from llamita import LLM
from llamita.server.engine import RequestError

BRIEF = {"max_tokens": 3, "seed": 1}
LONG = "the " * 300


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model, progress=False, threads=1, max_context=256, max_batch=4)


def texts(replies):
    return [each.text for each in replies]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (LONG, "maximum context"),
        (None, "not None"),
        (pd.NA, "<NA>"),
        (np.nan, "not nan"),
        ("\ud800", "surrogate"),
    ],
    ids=repr,
)
def test_an_error_names_its_row(llm, bad, words):
    rows = ["a"] * 299 + [bad]
    for method in (llm.generate, llm.chat):
        with pytest.raises(RequestError, match=f"^row 299: .*{words}"):
            method(rows, **BRIEF)


def test_replies_as_they_finish_with_errors_in_place(llm):
    rows = [f"row {number}" for number in range(30)]
    for whole, each in ((llm.generate, llm.iter_generate), (llm.chat, llm.iter_chat)):
        found = dict(each(iter([*rows, LONG, None]), **BRIEF))
        assert texts(found[index] for index in range(30)) == texts(whole(rows, **BRIEF))
        assert found[30].code == "context_length_exceeded" and str(found[31]).startswith("row 31:")
        with pytest.raises(RequestError, match=r"^temperature"):
            next(each(rows, temperature=-1))


def test_an_endless_generator_is_read_as_needed(llm):
    numbers = count()
    assert len(list(islice(llm.iter_generate(map(str, numbers), **BRIEF), 20))) == 20
    assert next(numbers) < 40
    wait_until(lambda: not llm.engine.busy)


def test_an_interruption_keeps_what_was_done(llm, monkeypatch):
    def update(bar, calls=count(1)):  # noqa: B008
        if next(calls) == 5:
            raise KeyboardInterrupt

    rows = list(map(str, range(40)))
    expected = texts(llm.generate(rows, **BRIEF))
    monkeypatch.setattr("llamita.model.utils.progress.Progress.update", update)
    with pytest.raises(KeyboardInterrupt) as caught:
        llm.generate(rows, **BRIEF)
    finished = caught.value.finished
    assert (
        texts(finished.values()) == [expected[index] for index in finished] and len(finished) == 5
    )


def test_numpy_pandas_and_generators(llm):
    rows, ids = ["one", "two"], [[1, 5, 9], [1, 6, 8]]
    expected = texts(llm.generate(rows, temperature=0.5, **BRIEF))
    options = {"max_tokens": np.int64(3), "seed": np.int32(1), "temperature": np.float32(0.5)}
    for given in (
        np.array(rows),
        pd.Series(rows, index=[7, 3]),
        iter(rows),
        dict.fromkeys(rows).keys(),
    ):
        assert texts(llm.generate(given, **options)) == expected
    expected = texts(llm.generate(ids, **BRIEF))
    assert texts(llm.generate(np.array(ids), **BRIEF)) == expected
    assert llm.generate(np.array(ids[0]), **BRIEF).text == expected[0]
    assert llm.score(np.array(ids)) == llm.score(ids) and llm.score(iter(rows)) == llm.score(rows)
    with pytest.raises(RequestError, match="pass one of its columns"):
        llm.generate(pd.DataFrame({"text": rows}))


class Colour(Enum):
    RED = "red"


@dataclass
class Verdict:
    good: Literal[True]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (Literal["yes"], "yes"),
        (Colour, Colour.RED),
        (Verdict, Verdict(True)),
        (tuple[Colour, None], (Colour.RED, None)),
    ],
)
def test_any_type_that_pydantic_describes_is_a_schema(llm, schema, value):
    assert llm.chat("Hello", schema=schema).parsed == value
