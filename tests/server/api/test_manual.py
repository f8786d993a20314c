"""The manual's examples give the right answers."""

import json
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"
CURL = re.compile(r"curl http://127.0.0.1:8000(\S+) [^{]*-d '(.*?)'\n```", re.DOTALL)


@pytest.mark.parametrize(
    ("page", "model", "answers"),
    [
        ("api.md", "server", ["Paris", "Paris"]),
        ("constrained-output.md", "server", ['"positive"']),
        ("tool-calls.md", "granite", ['{"city": "Paris"}']),
    ],
)
def test_requests(request, page, model, answers):
    server = request.getfixturevalue(model)
    for (route, body), answer in zip(CURL.findall((DOCS / page).read_text()), answers, strict=True):
        reply = server.http.post(route, content=body).json()
        assert json.dumps(answer)[1:-1] in json.dumps(reply.get("choices") or reply["output"])


def test_embeddings_and_reranking(rag):
    examples = CURL.findall((DOCS / "embeddings.md").read_text())
    replies = (rag.http.post(route, content=body).json() for route, body in examples)
    vectors, ranking, labels = replies
    assert [each["num_classes"] for each in labels["data"]] == [1, 1]  # the reranker's
    assert len(vectors["data"]) == 2 and [each["index"] for each in ranking["results"]] == [1]


@pytest.mark.parametrize("index", [0, 1], ids=["LLM", "Engine"])
def test_python(capsys, index):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)
    assert len(examples) == 2
    exec(examples[index], {"__name__": __name__})  # the first has its own assertions
    assert capsys.readouterr().out
