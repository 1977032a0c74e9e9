"""Real photos to try lensq on: the public-domain and CC0 samples that scikit-image installs."""

from importlib.resources import files
from pathlib import Path

NAMES = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "hubble_deep_field.jpg"]


def photo_paths() -> list[Path]:
    return [Path(str(files("skimage") / "data" / name)) for name in NAMES]
