"""Chats with Gemma 3, LFM2 and Qwen3.5, on random weights."""

import json
from itertools import takewhile

import pytest
from other_families import CONFIGS, save_with_tokenizer
from servers import serving

from llamita import LLM
from llamita.kernels.layouts.paged import BLOCK
from llamita.server.engine import Engine

# Like Qwen3.5's, it opens a block of reasoning, and keeps only those after the last question.
TEMPLATE = """\
{%- set last = namespace(question=0) %}
{%- for message in messages %}{% if message.role == "user" %}{% set last.question = loop.index %}{% endif %}{% endfor %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if loop.first and tools %}{{ tools | tojson }}{% endif %}
{%- if message.role == "assistant" and loop.index > last.question %}<think>
{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
<think>
"""
SYSTEM = {
    "role": "system",
    "content": "You keep the log of a lighthouse, and answer briefly. " * 14,
}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": json.dumps({})}}


def shared(first, second):
    return sum(takewhile(bool, map(int.__eq__, first, second)))


def save(folder, family, model_folder):
    save_with_tokenizer(folder, family, model_folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.mark.parametrize(("family", "megabytes"), [("gemma", 16), ("lfm2", 16), ("qwen", 6)])
def test_each_turn_computes_only_what_follows_the_first_changed_token(
    tmp_path, model_folder, monkeypatch, family, megabytes
):
    sequences, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda self, each: (sequences.append(each), add(self, each)))
    llm = LLM(
        save(tmp_path, family, model_folder), progress=False, kv_cache_mb=megabytes, threads=1
    )

    def ask(messages):
        reply = llm.chat(messages, tools=TOOLS, max_tokens=70, seed=len(sequences))
        *earlier, last = sequences
        same = max((shared(each.tokens, last.prompt) for each in earlier), default=0)
        assert last.costs.cached_tokens >= same - BLOCK
        return {"role": "assistant", "content": "Ships.", "reasoning_content": reply.reasoning}

    messages = [SYSTEM]
    for turn in range(10):
        messages.append(
            {"role": "user", "content": f"What passed at {turn} o'clock? " * (turn + 1)}
        )
        if turn in (2, 6):
            messages.append(ask(messages) | {"tool_calls": [CALL]})
            messages.append({"role": "tool", "tool_call_id": "1", "content": "A ferry. " * 20})
        messages.append(ask(messages))
    ask([SYSTEM, {"role": "user", "content": "What is new?"}])
    assert sequences[-1].costs.cached_tokens > 4 * BLOCK
    if family == "qwen":  # with as few slots as the published model has, which ran out
        slots = llm._models.find(None).engine.scheduler.state_pool
        assert slots.total <= 26 and slots.cached >= slots.total - 2


def test_one_server_runs_all_three_and_shows_their_states(tmp_path, model_folder):
    models = ",".join(f"{each}={save(tmp_path / each, each, model_folder)}" for each in CONFIGS)
    request = {"messages": [SYSTEM, {"role": "user", "content": "Hi"}], "max_tokens": 9, "n": 2}
    with serving(model=models, kv_cache_mb=30) as server:
        for name in CONFIGS:
            reply = server.http.post("/v1/chat/completions", json=request | {"model": name}).json()
            stats = server.http.get("/stats", params={"model": name}).json()
            memory = stats["memory"]
            assert reply["timings"]["cache_n"] >= 5 * BLOCK
            assert memory["kv_pool_bytes"] + memory.get("state_pool_bytes", 0) <= 10 * 2**20
            if name == "gemma":
                assert "state" not in stats and "state_bytes" not in reply["memory"]
                continue
            state = stats["state"]
            assert reply["memory"]["state_bytes"] >= 2 * state["slot_bytes"]
            assert memory["snapshot_bytes"] == state["snapshots"] * state["slot_bytes"] > 0
            assert memory["state_bytes"] == state["slots_in_use"] == 0

        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        body = {"model": "qwen", "messages": [{"role": "user", "content": [image]}]}
        refused = server.http.post("/v1/chat/completions", json=body)
        assert refused.status_code == 400 and "image_url" in refused.json()["error"]["message"]
