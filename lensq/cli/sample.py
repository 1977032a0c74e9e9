"""`lensq run --sample`: which inputs to try, and what they say of the whole."""

import random
from collections.abc import Iterable, Iterator
from pathlib import Path

from lensq.cli.progress import Progress, duration


def sample_of[T](items: Iterable[T], total: int, size: int) -> Iterator[T]:
    """One from each of `size` equal stretches, and the same ones every time.

    Not every n-th, which would see only the fronts in a folder of fronts and backs.
    """
    size, dice = min(size, total), random.Random(0)
    places = {dice.randrange(n * total // size, (n + 1) * total // size) for n in range(size)}
    return (item for place, item in enumerate(items) if place in places)


def sample_path(output: Path) -> Path:
    return output.with_name(f"{output.stem}.sample{output.suffix}")


def estimate(seen: Progress, tried: int, total: int) -> str:
    """`tried` and `total` count inputs, each of which may have many pages."""
    scale, answered = total / tried, seen.done - seen.failed
    if not answered:
        return "No estimate: nothing in the sample was answered"
    parts = [f"{_rough(seen.done * scale)} rows"] if seen.done > tried else []
    parts += [f"{_rough(seen.prompt_tokens * scale)} prompt tokens"]
    parts += [f"{_rough(seen.answer_tokens * scale)} answer tokens"]
    parts += [f"{_rough(seen.failed * scale)} failed"] if seen.failed else []
    if rate := seen.rate():
        time = f"Time: about {duration(answered * scale / rate)}, besides loading the model"
    else:
        time = "Time: unknown, since an earlier run had answered these; try a larger --sample"
    return (
        f"All {total:,}, going by these {tried:,}: about {', '.join(parts)}\n{time}\n"
        "Run it without --sample for the whole; these answers will be used again"
    )


def _rough(number: float) -> str:
    return f"{round(float(f'{number:.2g}')):,}"
