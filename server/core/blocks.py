"""Who holds which block of the KV pool, and which full blocks can serve a later prompt. Slots for states too."""

import time
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from hashlib import sha256

PEAK_SECONDS = 1


def root_hash(salt: str, adapter: int = 0) -> bytes:
    return sha256(b"salt%d:" % adapter + salt.encode(errors="surrogatepass")).digest()


def chain_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by its tokens and all before them. A collision would serve one user another's context."""
    return sha256(parent + array("I", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        # A stack, so that light use keeps to the same pages.
        self._empty = list(reversed(range(total)))
        # Cached but unheld, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        # The time and the use at each recent release.
        self._peaks: deque[tuple[float, int]] = deque()

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def in_use(self) -> int:
        return self.total - self.available

    @property
    def recent_peak(self) -> int:
        """The most in use in the last second, so that polling misses no short request. Safe on any thread."""
        since = time.monotonic() - PEAK_SECONDS
        return max([self.in_use, *(used for moment, used in self._peaks.copy() if moment > since)])

    @property
    def cached(self) -> int:
        return len(self._hash_of)

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks of the longest prefix."""
        blocks = []
        for name in hashes:
            if name not in self._block_of:
                break
            blocks.append(self._block_of[name])
        return blocks

    def claim(self, shared: Sequence[int], fresh: int, spare: int = 0) -> list[int] | None:
        """Holds the shared blocks and `fresh` new ones, if that leaves `spare` available. Else changes nothing."""
        if fresh + spare + sum(block in self._idle for block in shared) > self.available:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._take() for _ in range(fresh))]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def publish(self, block: int, name: bytes) -> None:
        if name not in self._block_of:
            self._block_of[name], self._hash_of[block] = block, name

    def forget(self, block: int) -> None:
        if block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]

    def release(self, blocks: Sequence[int]) -> None:
        self._peaks.append((now := time.monotonic(), self.in_use))
        while self._peaks[0][0] < now - PEAK_SECONDS:
            self._peaks.popleft()
        # A prefix is worth more than its continuation, so it is evicted later.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._idle.popitem(last=False)
        self.forget(block)
        return block
