"""The KV pool's blocks: a reference count for each, and a hash for each full one that a later prompt may reuse."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256

from llamita.server.core.costs import RecentPeak


def root_hash(salt: str, adapter: int = 0) -> bytes:
    return sha256(b"salt%d:" % adapter + salt.encode(errors="surrogatepass")).digest()


def chain_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by its tokens and all before them. A collision would serve one user another's context."""
    return sha256(parent + array("I", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._ref_counts = [0] * total
        # A stack, so that light use keeps to the same pages.
        self._empty = list(reversed(range(total)))
        # Cached but not in use, least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self.peak = RecentPeak()  # for /stats

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def evictable(self) -> int:
        return len(self._evictable)

    @property
    def in_use(self) -> int:
        return self.total - self.available

    @property
    def cached(self) -> int:
        return len(self._hash_of)

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks of the longest prefix."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._block_of:
                break
            blocks.append(self._block_of[block_hash])
        return blocks

    def allocate(self, shared: Sequence[int], fresh: int, spare: int = 0) -> list[int] | None:
        """Takes the shared blocks and `fresh` new ones, if that leaves `spare` available. Else changes nothing."""
        if fresh + spare + sum(block in self._evictable for block in shared) > self.available:
            return None
        for block in shared:
            self._evictable.pop(block, None)
        blocks = [*shared, *(self._take() for _ in range(fresh))]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def cache(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_of:
            self._block_of[block_hash], self._hash_of[block] = block, block_hash

    def evict(self, block: int) -> None:
        if block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]

    def free(self, blocks: Sequence[int]) -> None:
        self.peak.note(self.in_use)
        # A prefix is worth more than its continuation, so it is evicted later.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._evictable.popitem(last=False)
        self.evict(block)
        return block
