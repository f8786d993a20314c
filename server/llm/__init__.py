"""The Python API, and the types that it takes and gives."""

from llamita.server.llm.llm import LLM
from llamita.server.llm.results import Chunk, Ranked, Reply, Score, Token, ToolCall
from llamita.server.requests.pooling import Classification

__all__ = ["LLM", "Chunk", "Classification", "Ranked", "Reply", "Score", "Token", "ToolCall"]
