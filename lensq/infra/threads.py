"""Many calls to a store at once, since each spends its time waiting."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def map_ahead[A, B](action: Callable[[A], B], items: Iterable[A], ahead: int = 16) -> Iterator[B]:
    """As `map`, with up to `ahead` calls running before their results are asked for."""
    with ThreadPoolExecutor(ahead) as threads:  # the buffer leaves out the call that is awaited
        yield from threads.map(action, items, buffersize=ahead - 1)


def for_each[A](action: Callable[[A], object], items: Iterable[A], ahead: int = 16) -> None:
    deque(map_ahead(action, items, ahead), maxlen=0)
