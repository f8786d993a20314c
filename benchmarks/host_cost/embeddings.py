"""The host's CPU time for each text that is embedded, on a model so small that its kernels cost next to nothing."""

import asyncio
import json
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

from benchmarks.embeddings import passages
from benchmarks.servers import llamita
from llamita import LLM
from llamita.model.sources.hub import locate

TOKENIZER_OF = "sentence-transformers/all-MiniLM-L6-v2"
HIDDEN, DIMENSIONS = 32, 384
CLIENTS, ROUNDS = 64, 3


def embedding_costs(prose: str | None = None) -> Iterator[tuple[str, float]]:
    """Each case's name, and its microseconds for a text. The texts are passages of 4 to 160 words of `prose`."""
    words = (prose or (Path(__file__).parents[2] / "docs/architecture.md").read_text()).split()
    texts = [text for seed in range(4) for text in passages(words, seed)]
    with TemporaryDirectory() as temporary:
        model = save_checkpoint(Path(temporary))
        with llamita(1, model=model, max_batch=256, cache_dir="off") as server:
            process = psutil.Process(server.pid)
            for name, inputs in (("in one request", [texts]), ("a request each", texts)):
                for format in ("float", "base64"):
                    bodies = [{"input": each, "encoding_format": format} for each in inputs]
                    run = partial(post, str(server.http.base_url), bodies)
                    seconds = least(run, lambda: sum(process.cpu_times()[:2]))
                    yield f"embeddings, {name}, {format}", seconds / len(texts) * 1e6
        llm = LLM(model, progress=False, device="cpu", threads=1, max_batch=256, cache_dir="off")
        yield "LLM.embed", least(partial(llm.embed, texts), time.process_time) / len(texts) * 1e6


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


def least(run: Callable[[], object], clock: Callable[[], float]) -> float:
    spent = []
    for _ in range(ROUNDS):
        before = clock()
        run()
        spent.append(clock() - before)
    return min(spent)


def post(url: str, bodies: list[dict[str, Any]]) -> None:
    async def send(session: aiohttp.ClientSession, body: dict[str, Any]) -> None:
        async with session.post("/v1/embeddings", data=json.dumps(body)) as reply:
            assert reply.status == 200, await reply.text()
            await reply.read()

    async def send_all() -> None:
        connector = aiohttp.TCPConnector(limit=CLIENTS)
        async with aiohttp.ClientSession(url, connector=connector) as session:
            await asyncio.gather(*(send(session, body) for body in bodies))

    asyncio.run(send_all())
