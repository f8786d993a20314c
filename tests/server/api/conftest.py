import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import edit_json, random_llama, save_sentencepiece
from servers import serving

from api.calls import wait_until_idle
from api.faults import serving_with_faults
from api.templates import TEMPLATES

WRITES_BOS = "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Random weights, which are fast and obey no schema unless forced, with a tokenizer like Llama 2's."""
    folder = tmp_path_factory.mktemp("tiny")
    random_llama(max_position_embeddings=8192).save_pretrained(folder)
    save_sentencepiece(folder)
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="LlamaTokenizer",
        chat_template=WRITES_BOS,
        **names,
    )
    edit_json(folder / "generation_config.json", do_sample=True, top_k=2)
    return folder


@pytest.fixture(scope="session")
def _tiny(tiny_model, tmp_path_factory):
    limits = {"max_batch": 2, "max_queue": 2, "kv_cache_mb": 1.125}  # the pool holds 4,096 tokens
    guards = {"api_key": "sesame", "cors_origins": "http://localhost:3000"}
    with serving_with_faults(
        tmp_path_factory.mktemp("orders"), model=tiny_model, threads=1, **limits, **guards
    ) as it:
        yield it


@pytest.fixture
def tiny(_tiny):
    """A server with tight limits, guards and injectable faults. No test may leave it holding a block."""
    yield _tiny
    wait_until_idle(_tiny)


@pytest.fixture(scope="session")
def thinker(tiny_model, tmp_path_factory):
    """The tiny model with reasoning on, Granite's calls, markers that are special tokens, and two end tokens."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("thinker") / "model")
    markers = {
        398: {"content": "<|tool_call|>", "special": True},
        399: {"content": "</think>", "special": True},
    }
    edit_json(
        folder / "tokenizer_config.json",
        chat_template=TEMPLATES["granite"],
        added_tokens_decoder=markers,
    )
    edit_json(folder / "generation_config.json", eos_token_id=[2, 1])
    with serving(model=folder, threads=1, reasoning="true", model_names="small, gpt-4o") as server:
        yield server


@pytest.fixture
def background():
    with ThreadPoolExecutor(40) as pool:
        yield pool.submit
