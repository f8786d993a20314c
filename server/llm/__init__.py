"""The Python API, and the types that it takes and gives."""

from llamita.server.llm.encodings import Ranked
from llamita.server.llm.llm import LLM
from llamita.server.llm.results import Chunk, Reply, Score, Token, ToolCall

__all__ = ["LLM", "Chunk", "Ranked", "Reply", "Score", "Token", "ToolCall"]
