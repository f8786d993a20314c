"""Responses and their items, kept in memory so that a later request can go on from them."""

import json
import threading

from cachetools import TTLCache

from llamita.server.core.params import RequestError

OVERHEAD_BYTES = 512  # of an entry's key and bookkeeping


class ResponseStore:
    """Any thread may use it. When it is full, what was used longest ago goes."""

    def __init__(self, megabytes: float, seconds: float) -> None:
        self._megabytes, self._seconds = megabytes, seconds
        self._entries: TTLCache[tuple[str, str], bytes] = TTLCache(
            megabytes * 2**20, seconds, getsizeof=_size
        )
        self._lock = threading.Lock()

    def has_room_for(self, value: bytes) -> bool:
        return self._seconds > 0 and _size(value) <= self._entries.maxsize

    def put(self, kind: str, id: str, value: bytes) -> None:
        if self.has_room_for(value):
            with self._lock:
                self._entries[kind, id] = value

    def get(self, kind: str, id: str, param: str | None, code: str) -> bytes:
        with self._lock:
            self._entries.expire()
            if (value := self._entries.get((kind, id))) is not None:
                self._entries[kind, id] = value  # a chat that goes on keeps its early items
        if value is None:
            limits = f"{self._seconds:g} s after their last use, within {self._megabytes:g} MiB"
            message = (
                f"{id!r:.100} has expired, or was not stored by this process. Responses stay in "
                f"memory for {limits}: send the whole conversation as input"
            )
            raise RequestError(message, param, code)
        return value

    def forget(self, id: str) -> None:
        """A response, with its history and its own items."""
        with self._lock:
            self._entries.pop(("history", id), None)
        response = json.loads(self.get("response", id, None, "response_not_found"))
        with self._lock:
            for key in (("response", id), *(("item", item["id"]) for item in response["output"])):
                self._entries.pop(key, None)


def _size(value: bytes) -> int:
    return len(value) + OVERHEAD_BYTES
