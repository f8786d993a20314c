"""OpenAI's embeddings, and the form of reranking that Cohere, Jina and vLLM share."""

import base64

from llamita.model.pooling import Floats
from llamita.server.engine.encoder_engine import Encoding
from llamita.server.http.body import EmbeddingsBody, RerankBody
from llamita.server.http.protocols.base import dump
from llamita.server.requests.fields import Json

ID_PREFIXES = {EmbeddingsBody: "embd-", RerankBody: "rerank-"}


def spell(body: EmbeddingsBody | RerankBody, encoding: Encoding, common: Json) -> str:
    """`common` has the id, the model and the figures."""
    reply = common | {"usage": dict.fromkeys(("prompt_tokens", "total_tokens"), encoding.computed)}
    if count := sum(encoding.truncated):
        reply["truncated"] = {"documents" if isinstance(body, RerankBody) else "inputs": count}
    if isinstance(body, RerankBody):
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": body.document(index)} if body.return_documents else {})
            | ({"truncated": True} if encoding.truncated[index] else {})
            for index, score in body.ranking(encoding.vectors)
        ]
        return dump(reply | {"results": results})
    # One at a time, so that other threads run between them.
    items = ",".join(
        dump({"object": "embedding", "index": index, "embedding": _values(vector, body)})
        for index, vector in enumerate(encoding.vectors)
    )
    return f'{{"object":"list","data":[{items}],{dump(reply)[1:]}'


def _values(vector: Floats, body: EmbeddingsBody) -> object:
    if body.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()
