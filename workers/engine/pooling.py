"""Embeddings and reranking as a simulated server speaks them. Each input is read, and that is all."""

from zlib import crc32

import msgspec
from msgspec import Struct

from workers.model.target import Json

ROUTES = ("/v1/embeddings", "/v1/rerank")
_DIMENSIONS, _MOST_INPUTS = 8, 10_000


class _Body(Struct):
    input: str | list[str] = []
    query: str | None = None
    documents: list[str] = []
    top_n: int | None = None


def read_request(data: bytes) -> tuple[list[int], bytes]:
    """The tokens of each input, and the answer. Raises ValueError if it is not valid."""
    body = msgspec.json.decode(data, type=_Body)
    if body.query is None:
        texts = [body.input] if isinstance(body.input, str) else body.input
    else:
        texts = [f"{body.query} {document}" for document in body.documents]
    if not 0 < len(texts) <= _MOST_INPUTS:
        raise ValueError(f"a request must have from 1 to {_MOST_INPUTS:,} inputs or documents")
    tokens = [len(text.split()) or 1 for text in texts]
    scores = [crc32(text.encode()) / 2**32 for text in texts]
    answer: Json = {"usage": {"prompt_tokens": sum(tokens), "total_tokens": sum(tokens)}}
    if body.query is None:
        answer["data"] = [
            {"index": n, "embedding": [x] * _DIMENSIONS} for n, x in enumerate(scores)
        ]
    else:
        best = sorted(range(len(texts)), key=lambda n: -scores[n])[: body.top_n]
        answer["results"] = [{"index": n, "relevance_score": scores[n]} for n in best]
    return tokens, msgspec.json.encode(answer)
