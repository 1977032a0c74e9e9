"""Seeded pictures whose content is known: crops of scikit-image's photos, shapes and documents."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from random import Random

from PIL import Image, ImageDraw, ImageFont, ImageOps

SIDE = 512
PHOTOS = {
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "rocket": "rocket.jpg",
    "astronaut": "astronaut.png",
    "motorcycle": "motorcycle_left.png",
    "coins": "coins.png",
    "horse": "horse.png",
    "brick wall": "brick.png",
}
GROUPS = {
    "animal": ("cat", "horse"),
    "vehicle": ("rocket", "motorcycle"),
    "drink": ("coffee",),
    "person": ("astronaut",),
    "money": ("coins",),
    "building": ("brick wall",),
}
CLASSES = {"animal": "pets and farm animals", "vehicle": "transport and machinery"}
SHAPES = ("circle", "square", "triangle", "star")
COLOURS = ("red", "green", "blue", "yellow", "purple", "black")
DOCUMENTS = ("invoice", "letter", "bar chart", "menu")
TOPICS = ("billing", "personal", "statistics", "food")  # of each document
PURPOSES = ("asks for payment", "thanks a guest for a visit", "shows a trend", "food")
FIRMS = ("Acme Tools", "Blue Harbor", "Nordic Paper", "Green Valley", "Atlas Print", "Sunrise Farm")
PEOPLE = ("Anna Berg", "Omar Khan", "Lucy Chen", "Peter Novak", "Maria Silva", "John Miller")
CITIES = ("Boston", "Denver", "Madrid", "Oslo", "Lyon", "Dublin")
DISHES = ("Tomato soup", "Caesar salad", "Grilled salmon", "Cheese pizza", "Apple pie", "Ice cream")


@dataclass(frozen=True)
class Picture:
    png: bytes
    facts: dict[str, str]


Painter = Callable[[int, Random], tuple[Image.Image, dict[str, str]]]


def paint(painter: Painter, count: int, seed: int | str) -> list[Picture]:
    """A painter takes each of its classes in turn, so the classes are balanced."""
    pictures = []
    for number in range(count):
        image, facts = painter(number, Random(f"{painter.__name__} {seed} {number}"))
        image.save(png := io.BytesIO(), "PNG", compress_level=1)
        pictures.append(Picture(png.getvalue(), facts))
    return pictures


def photo(number: int, dice: Random) -> tuple[Image.Image, dict[str, str]]:
    subject = list(PHOTOS)[number % len(PHOTOS)]
    image = Image.open(str(files("skimage") / "data" / PHOTOS[subject])).convert("RGB")
    width, height = (int(side * dice.uniform(0.7, 1)) for side in image.size)
    left, top = dice.randint(0, image.width - width), dice.randint(0, image.height - height)
    image = image.crop((left, top, left + width, top + height))
    group = next(name for name, subjects in GROUPS.items() if subject in subjects)
    facts = {"subject": subject, "group": group, "class": CLASSES.get(group, "other")}
    facts |= {**_guess(subject, [*PHOTOS, "dog"], dice)}
    return ImageOps.mirror(image) if dice.random() < 0.5 else image, facts


def shapes(number: int, dice: Random) -> tuple[Image.Image, dict[str, str]]:
    """One to four copies of a shape."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    shape, colour, count = SHAPES[number % 4], dice.choice(COLOURS), number // 4 % 4 + 1
    for cell in dice.sample(range(4), count):
        x, y = (128 + 256 * side + dice.randint(-30, 30) for side in divmod(cell, 2))
        radius, corners = dice.randint(55, 90), {"circle": 90, "square": 4, "triangle": 3}
        points = corners.get(shape, 10)
        outline = []
        for n in range(points):
            angle = 2 * math.pi * (n + (shape == "square") / 2) / points
            reach = radius * (0.4 if shape == "star" and n % 2 else 1)
            outline.append((x + reach * math.sin(angle), y - reach * math.cos(angle)))
        ImageDraw.Draw(image).polygon(outline, colour)
    facts = {"shape": shape, "colour": colour, "count": str(count)}
    return image, facts | _guess(colour, list(COLOURS), dice)


def document(number: int, dice: Random) -> tuple[Image.Image, dict[str, str]]:
    kind, firm, (writer, reader) = DOCUMENTS[number % 4], dice.choice(FIRMS), dice.sample(PEOPLE, 2)
    if kind == "invoice":
        image = invoice(number, dice)[0]
    elif kind == "letter":
        body = ["Thank you for your kind visit last week.", f"We hope to see you in {CITIES[0]}."]
        image = _page(firm, [f"Dear {reader},", "", *body, "", "Yours sincerely,", writer], dice)
    elif kind == "menu":
        lines = [f"{dish} ..... ${dice.randint(4, 25)}" for dish in dice.sample(DISHES, 5)]
        image = _page(f"Cafe {dice.choice(CITIES)}", lines, dice)
    else:
        image = _page(f"{firm} sales", [], dice)
        draw, colour = ImageDraw.Draw(image), dice.choice(COLOURS)
        draw.line([(50, 100), (50, 450), (480, 450)], "black", 2)
        for n in range(5):
            draw.rectangle((70 + 82 * n, dice.randint(120, 400), 125 + 82 * n, 450), colour)
            draw.text((75 + 82 * n, 458), str(2020 + n), "black", ImageFont.load_default(18))
    facts = {"kind": kind, "topic": TOPICS[number % 4], "purpose": PURPOSES[number % 4]}
    return image, {**facts, **_guess(kind, list(DOCUMENTS), dice)}


def invoice(_: int, dice: Random) -> tuple[Image.Image, dict[str, str]]:
    net, tax = dice.randint(100, 900), dice.randint(10, 90)
    facts = {
        "seller": dice.choice(FIRMS),
        "buyer": dice.choice(PEOPLE),
        "number": str(dice.randint(10000, 99999)),
        "issued": f"2026-03-{dice.randint(10, 28)}",
        "due": f"2026-05-{dice.randint(10, 28)}",
        "total": str(net + tax),
    }
    lines = [
        *(f"Invoice no: {facts['number']}", f"Date: {facts['issued']}"),
        *(f"Due date: {facts['due']}", f"Bill to: {facts['buyer']}", ""),
        *(f"Subtotal: ${net}", f"Tax: ${tax}", f"Total: ${facts['total']}"),
    ]
    return _page(facts["seller"], lines, dice), facts


def parcel(_: int, dice: Random) -> tuple[Image.Image, dict[str, str]]:
    (sender, recipient), (origin, city) = dice.sample(PEOPLE, 2), dice.sample(CITIES, 2)
    weight, tracking = str(dice.randint(2, 40)), str(dice.randint(100000, 999999))
    lines = [f"From: {sender}", origin, "", f"To: {recipient}", city, ""]
    lines += [f"Weight: {weight} kg", f"Tracking: {tracking}"]
    facts = {"sender": sender, "recipient": recipient, "city": city}
    return _page("Express Parcel", lines, dice), facts | {"weight": weight, "tracking": tracking}


def _guess(truth: str, others: list[str], dice: Random) -> dict[str, str]:
    """Something to ask about, which is right half of the time."""
    guess = truth if dice.random() < 0.5 else dice.choice([x for x in others if x != truth])
    return {"guess": guess, "right": "yes" if guess == truth else "no"}


def _page(title: str, lines: list[str], dice: Random) -> Image.Image:
    image, left = Image.new("RGB", (SIDE, SIDE), "white"), dice.randint(20, 45)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(dice.randint(21, 24))
    draw.text((left, 30), title, "black", ImageFont.load_default(34))
    for n, line in enumerate(lines):
        draw.text((left, 110 + 42 * n), line, "black", font)
    return image
