"""The host's CPU time for each text that is embedded, on a model so small that its kernels cost next to nothing."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import psutil
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer, BertConfig, BertModel

from benchmarks.servers import llamita
from benchmarks.texts import passages
from llamita import LLM
from llamita.model.sources.hub import locate

TOKENIZER_OF = "sentence-transformers/all-MiniLM-L6-v2"
HIDDEN, DIMENSIONS = 32, 384
CLIENTS, ROUNDS = 64, 3


def embedding_costs(words: list[str] | None = None) -> Iterator[tuple[str, float]]:
    """Each case's name, and its microseconds for a text. The texts are passages of 4 to 160 of these words."""
    words, seeds = words or zipf_words(), itertools.count()

    def least(run: Callable[[list[str]], object], clock: Callable[[], float]) -> float:
        """Each round has new texts, since words are cached."""
        spent = []
        for _ in range(ROUNDS):
            texts = [text for _ in range(4) for text in passages(words, next(seeds))]
            before = clock()
            run(texts)
            spent.append((clock() - before) / len(texts) * 1e6)
        return min(spent)

    with TemporaryDirectory() as temporary:
        model = save_checkpoint(Path(temporary))
        with llamita(1, model=model, max_batch=256, cache_dir="off") as server:
            process = psutil.Process(server.pid)
            for together, name in ((True, "in one request"), (False, "a request each")):
                for format in ("float", "base64"):
                    run = partial(post, str(server.http.base_url), together, format)
                    cost = least(run, lambda: sum(process.cpu_times()[:2]))
                    yield f"embeddings, {name}, {format}", cost
        llm = LLM(model, progress=False, device="cpu", threads=1, max_batch=256, cache_dir="off")
        yield "LLM.embed", least(llm.embed, time.process_time)


def zipf_words() -> list[str]:
    """As frequent as in prose. The vocabulary lists the commonest first, and rarer ones have an ending."""
    vocab = AutoTokenizer.from_pretrained(locate(TOKENIZER_OF)).get_vocab()
    stems = [word for word in sorted(vocab, key=vocab.get) if word.isalpha() and len(word) > 1]
    words = [stem + ending for ending in ("", ",", ".", "'s", "ish") for stem in stems]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    return random.Random(0).choices(words, weights, k=2_000_000)


def save_checkpoint(folder: Path) -> Path:
    """One narrow layer, with a real WordPiece vocabulary and vectors of a real width."""
    tokenizer = AutoTokenizer.from_pretrained(locate(TOKENIZER_OF), model_max_length=1024)
    shape = {"hidden_size": HIDDEN, "intermediate_size": HIDDEN, "max_position_embeddings": 1024}
    torch.manual_seed(0)
    config = BertConfig(num_hidden_layers=1, num_attention_heads=1, **shape)
    BertModel(config).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    parts = [
        modules.Transformer(str(folder / "base")),
        modules.Pooling(HIDDEN, "mean"),
        modules.Dense(HIDDEN, DIMENSIONS, False, torch.nn.Identity()),
        modules.Normalize(),
    ]
    SentenceTransformer(modules=parts, device="cpu").save(str(folder), create_model_card=False)
    return folder


def post(url: str, together: bool, format: str, texts: list[str]) -> None:
    bodies = [
        {"input": each, "encoding_format": format} for each in ([texts] if together else texts)
    ]

    async def send(session: aiohttp.ClientSession, body: dict[str, Any]) -> None:
        async with session.post("/v1/embeddings", data=json.dumps(body)) as reply:
            assert reply.status == 200, await reply.text()
            await reply.read()

    async def send_all() -> None:
        connector = aiohttp.TCPConnector(limit=CLIENTS)
        async with aiohttp.ClientSession(url, connector=connector) as session:
            await asyncio.gather(*(send(session, body) for body in bodies))

    asyncio.run(send_all())
