"""OpenAI's embeddings, vLLM's classification, and the reranking that Cohere, Jina and vLLM share."""

import base64
import time
from collections.abc import Sequence

from pydantic_core import to_json

from llamita.server.core.encoder_engine import PoolingJob
from llamita.server.http.body import ClassifyBody, EmbeddingsBody, PoolingBody, RerankBody
from llamita.server.requests.fields import Json

ID_PREFIXES = {EmbeddingsBody: "embd-", RerankBody: "rerank-", ClassifyBody: "classify-"}


def serialize(
    body: PoolingBody, job: PoolingJob, common: Json, written: Sequence[bytes] = ()
) -> bytes:
    """`common` has the id, the model and the metrics. `written` has the first items."""
    reply = common | {"usage": dict.fromkeys(("prompt_tokens", "total_tokens"), job.computed)}
    if count := sum(job.truncated):
        reply["truncated"] = {"documents" if isinstance(body, RerankBody) else "inputs": count}
    if isinstance(body, RerankBody):
        return to_json(reply | {"results": _ranking(body, job)})
    if isinstance(body, ClassifyBody):
        reply |= {"created": int(time.time()), "labels": job.pooling.labels}
        reply["usage"]["completion_tokens"] = 0
    rest = (item(body, job, index) for index in range(len(written), job.count))
    return b'{"object":"list","data":[%b],%b' % (b",".join([*written, *rest]), to_json(reply)[1:])


def item(body: EmbeddingsBody | ClassifyBody, job: PoolingJob, index: int) -> bytes:
    """Of `data`. One at a time, so that other threads run between them."""
    vector = job.vectors[index]
    if isinstance(body, ClassifyBody):
        result = body.result(job.pooling, vector, job.truncated[index])
        found = {"label": result.label, "probs": result.probs, "num_classes": len(result.probs)}
        return to_json({"index": index} | found | ({"truncated": True} if result.truncated else {}))
    if body.encoding_format == "base64":
        values = b'"%b"' % base64.b64encode(vector.astype("<f4").tobytes())
    else:
        values = to_json(vector.tolist())  # seven times as fast as json's
    return b'{"object":"embedding","index":%d,"embedding":%b}' % (index, values)


def _ranking(body: RerankBody, job: PoolingJob) -> list[Json]:
    return [
        {"index": index, "relevance_score": score}
        | ({"document": body.document(index)} if body.return_documents else {})
        | ({"truncated": True} if job.truncated[index] else {})
        for index, score in body.ranking(job.vectors)
    ]
