"""Filling in the middle: `suffix`, and llama.cpp's /infill."""

import json

import pytest

from api.calls import both_ways, complete, post, say
from llamita.model.prompts.infill import InfillPrompt
from llamita.model.replies.suffix import SUFFIX_BEGINS, SuffixWatch, repeat_pattern

PREFIX, SUFFIX = 'def area(radius):\n    """Of a circle."""\n    result = ', "\n    return result\n"
AS_LLAMA_VIM = {
    "id_slot": 0,
    "model": "",
    "input_prefix": PREFIX.rpartition("    ")[0],
    "input_suffix": SUFFIX,
    "input_extra": [{"text": "import math\n", "time": [1, 2], "filename": "shapes.py"}],
    "prompt": "    result = ",
    "n_predict": 32,
    "stop": [],
    "n_indent": 4,
    "top_k": 1,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
}


def infill(server, **body):
    response = server.http.post("/infill", json=AS_LLAMA_VIM | body)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_suffix_gives_what_the_written_out_prompt_gives(granite):
    options = {"max_tokens": 24, "temperature": 0}
    written = f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}<|fim_middle|>"
    text = say(granite, prompt=PREFIX, suffix=SUFFIX, **options)
    assert "radius" in text and say(granite, prompt=written, **options).startswith(text)
    both_ways(granite, prompt=[PREFIX, "x = "], suffix=SUFFIX, **options)


def test_a_reply_ends_where_the_suffix_begins(granite):
    prefix = "def double(x):\n    result = "
    options = {"max_tokens": 24, "temperature": 0}
    written = f"<|fim_prefix|>{prefix}<|fim_suffix|>{SUFFIX}<|fim_middle|>"
    middle, repeat, _ = say(granite, prompt=written, **options).partition(SUFFIX.rstrip())
    (choice,), _ = both_ways(granite, prompt=prefix, suffix=SUFFIX, logprobs=0, **options)
    assert repeat and (choice["text"], choice["finish_reason"]) == (middle, "stop")
    reply = infill(granite, input_prefix=prefix, prompt="", input_extra=[])
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == (middle, "eos", "")


@pytest.mark.parametrize(
    ("prefix", "suffix", "middle", "repeat"),
    [
        ("a = ", "\n    return a\n", "2", "\n    return a"),
        ("a = ", "\n    return a\n\nb = 1\n", "2", "\n    return a\n\n\nc = 3"),
        ("a = ", "\r\n\r\nb = 1\r\n", "2", "\r\n\r\nb = 1\r\n"),
        ("a = ", "\n    return a\n", "2\n    return ab", ""),
        ("a = ", "\n    return a\n", "2\n    if b:\n        return a\n", ""),
        ("def f():\n", "    return a\n", "    if b:\n        return a\n", "    return a\n"),
        ("def f():\n    ", "return a\n", "a = 1\n    ", "return a"),
        ("def f():\n", "    return a\n", "", "    return a\n"),
        ("print(", ")\n", "len(a)", ""),
        ("print(", ")\n", "len(a)", ")\nb = 1"),
        ("f({", "\n}", "a: {\n}\n, b", "\n}"),
        ("a = ", "\n" + "b" * 2000, "2", "\n" + "b" * 300),
    ],
)
def test_only_a_repeat_of_the_suffix_is_cut(prefix, suffix, middle, repeat):
    for pieces in ([middle + repeat], middle + repeat):
        watch, sent = SuffixWatch(repeat_pattern(prefix, suffix), 0), ""
        for count, piece in enumerate(pieces, 1):
            sent += "" if SUFFIX_BEGINS in sent else watch.split(piece, count == len(pieces))[1]
        assert sent == middle + SUFFIX_BEGINS * bool(repeat)


def test_a_marker_in_the_code_is_text(granite):
    def length(suffix):
        return complete(granite, prompt="a", suffix=suffix, max_tokens=0)["usage"]["prompt_tokens"]

    assert length("b") == 5 and length("<|fim_middle|>") > 7


def test_what_llama_vim_sends(granite):
    reply = infill(granite)
    assert "radius" in reply["content"] and reply["truncated"] is False
    fields = [
        "content",
        "timings/prompt_n",
        "timings/predicted_per_token_ms",
        "truncated",
        "tokens_cached",
    ]
    assert list(infill(granite, response_fields=fields)) == fields
    response = granite.http.post("/infill", json=AS_LLAMA_VIM | {"stream": True})
    chunks = [json.loads(line[6:]) for line in response.text.split("\n\n")[:-1]]
    assert "".join(each["content"] for each in chunks) == reply["content"] and chunks[-1]["stop"]


def test_other_files_can_be_computed_ahead(granite):
    files = [{"filename": "numbers.py", "text": "".join(f"n{n} = {n}\n" for n in range(40))}]
    empty = dict.fromkeys(("input_prefix", "input_suffix", "prompt"), "")
    assert infill(granite, input_extra=files, n_predict=0, response_fields=[""], **empty) == {}
    assert infill(granite, input_extra=files)["timings"]["cache_n"] >= 192


def test_it_ends_at_a_line_with_less_indentation_or_when_the_time_is_up(granite):
    body = {
        "input_prefix": "",
        "prompt": "def one():\n    return",
        "input_suffix": "",
        "n_predict": 40,
        "min_tokens": 30,
    }
    whole = infill(granite, **body, n_indent=0)["content"]
    first_line = whole[: whole.index("\n") + 1]
    for limit in ({"n_indent": 40}, {"n_indent": 0, "t_max_predict_ms": 0.001}):
        reply = infill(granite, **body | limit)
        assert whole.startswith(reply["content"]) and reply["content"].rstrip(" ") == first_line
        assert reply["stop_type"] == "limit" and reply["tokens_predicted"] < 30


def test_too_much_context_is_cut_far_from_the_gap(granite):
    room = granite.http.get("/v1/models").json()["data"][0]["max_model_len"] - 100
    far = {
        "input_prefix": "# far\n" * 200 + PREFIX,
        "input_suffix": SUFFIX + "# far\n" * 200,
        "prompt": "",
    }
    reply = infill(granite, **far, n_predict=room, stop=["\n"])
    assert (reply["truncated"], reply["tokens_evaluated"]) == (True, 100)
    prompt = InfillPrompt([], [1, 2, 3], [10, *range(11, 20)], [20, *range(21, 26)], [30])
    assert prompt.cut_to(18).tokens == [3, *range(10, 26), 30]
    assert prompt.cut_to(9).tokens == [10, 15, 16, 17, 18, 19, 20, 21, 30]


@pytest.mark.parametrize("body", [{"prompt": [1]}, {"prompt": "a", "echo": True}])
def test_a_suffix_needs_plain_text(granite, body):
    assert post(granite, suffix="b", **body).json()["error"]["param"] == "suffix"


def test_a_model_without_the_tokens_says_so(server):
    for response in (
        post(server, prompt="a", suffix="b"),
        server.http.post("/infill", json=AS_LLAMA_VIM),
    ):
        assert response.status_code == 400 and "its vocabulary has no tokens" in response.text
