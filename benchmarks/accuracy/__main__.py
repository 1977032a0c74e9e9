"""How often the natural call is right, beside the best of several tuned prompts for each task."""

import argparse
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from benchmarks.accuracy.asking import Asker
from benchmarks.accuracy.pictures import Picture, paint
from benchmarks.accuracy.tasks import TASKS, Task

MODELS = ["HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"]
TOGETHER = 8  # pictures whose calls run at once, so that their blocks stay cached
ROW = "{:20}" + "{:>12}" * 4


class Scores(NamedTuple):
    """In points."""

    natural: float
    tuned: float  # of the prompt that did best on these very pictures
    bare: float  # with no hint
    spelling: float  # between labels such as "cat" and labels such as "Cat."


def measure(asker: Asker, task: Task, pictures: list[Picture]) -> Scores:
    marks = defaultdict[tuple[str, int], list[float]](list)
    for first in range(0, len(pictures), TOGETHER):
        asked = [
            (kind, number, picture, call)
            for picture in pictures[first : first + TOGETHER]
            for kind, calls in (
                ("natural", [task.natural(picture.facts), *task.respelled(picture.facts)]),
                ("tuned", task.tuned(picture.facts)),
            )
            for number, call in enumerate(calls)
        ]
        answers = asker.ask([(picture.png, call) for *_, picture, call in asked])
        for (kind, number, picture, call), answer in zip(asked, answers, strict=True):
            marks[kind, number].append(100 * task.score(answer.text, call, picture.facts))
    natural, tuned = (
        [fmean(own) for (kind, _), own in marks.items() if kind == wanted]
        for wanted in ("natural", "tuned")
    )
    return Scores(natural[0], max(tuned), tuned[0], max(natural) - min(natural))


def show(name: str, scores: list[Scores]) -> None:
    print(ROW.format(name, *(f"{fmean(x):.1f}" for x in zip(*scores, strict=True))), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--detail", choices=["low", "auto"], default="low")
    parser.add_argument("--pictures", type=int, default=16, help="for each task")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for model in options.models:
        print(model, ROW.format("", *Scores._fields), sep="\n")
        asker, kinds = Asker(model, options.detail), defaultdict[str, list[Scores]](list)
        for name in options.tasks:
            task = TASKS[name]
            pictures = paint(task.painter, options.pictures, f"{options.seed} {name}")
            kinds[task.kind].append(measure(asker, task, pictures))
            show(f"  {name}", kinds[task.kind][-1:])
        for kind, scores in kinds.items():
            show(kind, scores)
        show("all", [x for scores in kinds.values() for x in scores])


if __name__ == "__main__":
    main()
