"""Many calls to a store at once, since each spends its time waiting."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def map_ahead[A, B](action: Callable[[A], B], items: Iterable[A], ahead: int = 16) -> Iterator[B]:
    """As `map`, with up to `ahead` calls running before their results are asked for."""
    running: deque[Future[B]] = deque()
    with ThreadPoolExecutor(ahead) as threads:
        for item in items:
            running.append(threads.submit(action, item))
            if len(running) == ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def for_each[A](action: Callable[[A], object], items: Iterable[A], ahead: int = 16) -> None:
    deque(map_ahead(action, items, ahead), maxlen=0)
