from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import edit_json, random_llama, save_sentencepiece

from api.calls import wait_until_idle
from api.faults import serving_with_faults

WRITES_BOS = "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Random weights, which are fast and obey no schema unless forced, with a tokenizer like Llama 2's."""
    folder = tmp_path_factory.mktemp("tiny")
    random_llama(max_position_embeddings=8192).save_pretrained(folder)
    save_sentencepiece(folder)
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", chat_template=WRITES_BOS, **names)
    edit_json(folder / "generation_config.json", do_sample=True, top_k=2)
    return folder


@pytest.fixture(scope="session")
def _tiny(tiny_model, tmp_path_factory):
    limits = {"max_batch": 2, "max_queue": 2, "kv_cache_mb": 2}  # the pool holds 4,096 tokens
    guards = {"api_key": "sesame", "cors_origins": "http://localhost:3000"}
    with serving_with_faults(tmp_path_factory.mktemp("orders"), model=tiny_model, threads=1, **limits, **guards) as it:
        yield it


@pytest.fixture
def tiny(_tiny):
    """A server with tight limits, guards and injectable faults. No test may leave it holding a block."""
    yield _tiny
    wait_until_idle(_tiny)


@pytest.fixture
def background():
    with ThreadPoolExecutor(40) as pool:
        yield pool.submit
