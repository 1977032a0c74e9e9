"""Who holds which KV block. Blocks that nobody holds double as the prefix cache."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._empty = list(reversed(range(size)))  # a stack, so warm memory is used again first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def find(self, key: bytes) -> int | None:
        return self._block_by_key.get(key)

    def take(self, cached: list[int], fresh: int) -> list[int] | None:
        """Hold the `cached` blocks and `fresh` more; or, if there is no room, none at all."""
        if fresh + sum(block in self._evictable for block in cached) > self.free:
            return None
        for block in cached:
            self._evictable.pop(block, None)
        blocks = cached + [
            self._empty.pop() if self._empty else self._evict() for _ in range(fresh)
        ]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def release(self, blocks: list[int]) -> None:
        """Give back a sequence's blocks. Its tail will be evicted before its head."""
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._key_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Let others find a held, full block. The first block published under a key keeps it."""
        if self._block_by_key.setdefault(key, block) == block:
            self._key_by_block[block] = key

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._empty += self._evictable
        self._evictable.clear()
        self._block_by_key.clear()
        self._key_by_block.clear()

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_by_key[self._key_by_block.pop(block)]
        return block
