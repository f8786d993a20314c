import os
import sys

import pytest
import torch
from published import EMBEDDER, GRANITE, MODEL, RERANKER

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Conversions and tuning tables stay out of the user's cache, while downloads stay in it."""
    with pytest.MonkeyPatch.context() as patch:
        usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or os.path.join(usual, "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def fast_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if "TRITON_INTERPRET" in os.environ and "triton" in sys.modules:
            from interpreter import speed_up

            speed_up(patch)
        yield


@pytest.fixture(scope="session")
def model_folder():
    from llamita.model.sources.hub import locate

    return locate(MODEL)


@pytest.fixture(scope="session")
def granite_folder():
    from llamita.model.sources.hub import locate

    return locate(GRANITE)


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    """A tiny checkpoint with random weights."""
    from checkpoints import random_llama, save_sentencepiece

    folder = tmp_path_factory.mktemp("checkpoint")
    random_llama().save_pretrained(folder)
    save_sentencepiece(folder)
    return folder


@pytest.fixture(scope="session")
def server(model_folder):
    """The default model with default settings, shared by every test that needs nothing special."""
    from servers import serving

    with serving() as running:
        yield running


@pytest.fixture(scope="session")
def granite(granite_folder):
    """A published model that calls tools by itself."""
    from servers import serving

    with serving(model=GRANITE) as running:
        yield running


@pytest.fixture(scope="session")
def rag(model_folder):
    """The three models of a RAG application, in one process."""
    from servers import serving

    with serving(model=f"embedder={EMBEDDER},reranker={RERANKER},chat={MODEL}") as running:
        yield running
