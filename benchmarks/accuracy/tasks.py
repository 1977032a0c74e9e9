"""What is asked of the pictures: as a new user would ask, and as one who tunes a prompt would."""

import json
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

from benchmarks.accuracy import pictures
from benchmarks.accuracy.pictures import Painter

Call = dict[str, Any]  # a recipe


@dataclass(frozen=True)
class LabelTask:
    painter: Painter
    question: str  # may name a picture's facts in braces
    fact: str
    labels: tuple[str, ...] = ("yes", "no")

    @property
    def kind(self) -> str:
        return "yes/no" if "yes" in self.labels else "classification"

    def natural(self, facts: dict[str, str]) -> Call:
        return {"prompt": self.question.format(**facts), "labels": list(self.labels)}

    def respelled(self, facts: dict[str, str]) -> list[Call]:
        return [self.natural(facts) | {"labels": [f"{x.capitalize()}." for x in self.labels]}]

    def tuned(self, facts: dict[str, str]) -> list[Call]:
        """The first is the bare question."""
        *most, last = self.labels
        if self.kind == "yes/no":
            endings = ["\nAnswer yes or no.", " Answer Yes or No.", "\nGive a very brief answer."]
        else:
            endings = [
                f" Is it {', '.join(most)} or {last}?",
                "\nGive a very brief answer.",
            ]
        natural = self.natural(facts) | {"format_hint": False}
        calls = [natural | {"prompt": f"{natural['prompt']}{x}"} for x in ["", *endings]]
        if self.kind == "classification":
            letters = list(ascii_uppercase[: len(self.labels)])
            choices = "".join(f"\n{x}. {y}" for x, y in zip(letters, self.labels, strict=True))
            prompt = f"Question: {self.question}\nChoices:{choices}\nAnswer with the letter."
            calls.append(natural | {"prompt": prompt, "labels": letters})
        return calls

    def score(self, text: str, call: Call, facts: dict[str, str]) -> float:
        return float(self.labels[call["labels"].index(text)] == facts[self.fact])


@dataclass(frozen=True)
class FieldTask:
    painter: Painter
    question: str
    fields: dict[str, tuple[str, str, str]] = field(hash=False)  # a fact, a type and a description
    kind = "extraction"

    def natural(self, _: dict[str, str]) -> Call:
        fields = {x: {"type": kind, "description": y} for x, (_, kind, y) in self.fields.items()}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        return {"prompt": self.question, "schema": schema, "max_tokens": 128}

    def respelled(self, _: dict[str, str]) -> list[Call]:
        return []

    def tuned(self, facts: dict[str, str]) -> list[Call]:
        natural = self.natural(facts) | {"format_hint": False}
        meanings = {name: meaning for name, (_, _, meaning) in self.fields.items()}
        endings = [
            "".join(f"\n- {name}: {meaning}" for name, meaning in meanings.items()),
            f" Give JSON with {', '.join(f'{x} ({y})' for x, y in meanings.items())}.",
            f"\nFollow this JSON schema: {json.dumps(natural['schema'])}",
        ]
        return [natural | {"prompt": self.question + ending} for ending in ["", *endings]]

    def score(self, text: str, _: Call, facts: dict[str, str]) -> float:
        """The share of fields that are exactly right. Unfinished JSON has none."""
        try:
            found = json.loads(text)
        except ValueError:
            return 0
        right = [str(found[name]).strip() == facts[x] for name, (x, _, _) in self.fields.items()]
        return sum(right) / len(right)


Task = LabelTask | FieldTask

TASKS: dict[str, Task] = {
    "subject": LabelTask(pictures.photo, "What is in this image?", "subject", (*pictures.PHOTOS,)),
    "shape": LabelTask(pictures.shapes, "What shape is shown?", "shape", pictures.SHAPES),
    "colour": LabelTask(pictures.shapes, "What colour is used?", "colour", pictures.COLOURS),
    "count": LabelTask(pictures.shapes, "How many shapes are there?", "count", (*"1234",)),
    "document": LabelTask(
        pictures.document, "What kind of document is this?", "kind", pictures.DOCUMENTS
    ),
    "group": LabelTask(pictures.photo, "Classify this image.", "group", (*pictures.GROUPS,)),
    "topic": LabelTask(pictures.document, "Which category fits best?", "topic", pictures.TOPICS),
    "purpose": LabelTask(pictures.document, "What is this page for?", "purpose", pictures.PURPOSES),
    "class": LabelTask(
        pictures.photo,
        "Where does this photo belong?",
        "class",
        (*pictures.CLASSES.values(), "other"),
    ),
    "is it there": LabelTask(pictures.photo, "Is there a {guess} in this picture?", "right"),
    "is it that colour": LabelTask(pictures.shapes, "Is anything here {guess}?", "right"),
    "is it that kind": LabelTask(pictures.document, "Is this a {guess}?", "right"),
    "invoice": FieldTask(
        pictures.invoice,
        "Extract the data from this invoice.",
        {
            "ref": ("number", "string", "The invoice number"),
            "party": ("buyer", "string", "The name of the person who is billed"),
            "deadline": ("due", "string", "The due date"),
            "amount": ("total", "integer", "The total, with tax"),
        },
    ),
    "parcel": FieldTask(
        pictures.parcel,
        "Read this shipping label.",
        {
            "name": ("recipient", "string", "Who the parcel is sent to"),
            "city": ("city", "string", "The city that it is sent to"),
            "kg": ("weight", "integer", "The weight"),
            "code": ("tracking", "string", "The tracking number"),
        },
    ),
}
