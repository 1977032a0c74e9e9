"""Call something again after a failure that may pass."""

import random
import time
from collections.abc import Callable, Iterable, Iterator


def retry[T, E: Exception](
    action: Callable[[], T],
    on: type[E],
    pauses: Iterable[float],
    adjust: Callable[[E, float], float | None] = lambda _, pause: pause,
) -> T:
    """Try once, and again after each of `pauses`, in seconds. The last error is raised.

    `adjust` gets the error and the planned pause. It returns the pause to take, or None to give up.
    """
    for planned in pauses:
        try:
            return action()
        except on as error:
            if (pause := adjust(error, planned)) is None:
                raise
        time.sleep(pause)
    return action()


def backoff(first: float, longest: float) -> Iterator[float]:
    """Endless pauses that double up to `longest`, each shortened at random by up to half."""
    while True:
        yield first * random.uniform(0.5, 1)
        first = min(2 * first, longest)
