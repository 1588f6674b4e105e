"""Writes synthetic images of leaves in three classes, with different class directories per site."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"healthy": (60, 160, 60), "rust": (170, 80, 30), "yellowed": (210, 200, 60)}
CLASSES_BY_SITE = {
    "validation": ["healthy", "rust", "yellowed"],
    "north": ["healthy", "rust", "yellowed"],
    "south": ["RUST", "YELLOWED"],
}

random.seed(0)
for site, classes in CLASSES_BY_SITE.items():
    for name in classes:
        directory = Path("photos", site, name)
        directory.mkdir(parents=True)
        for index in range(64):
            width, height = random.randint(40, 80), random.randint(40, 80)
            image = Image.new("RGB", (width, height), (random.randint(0, 80),) * 3)
            colour = tuple(value + random.randint(-25, 25) for value in COLOURS[name.lower()])
            ImageDraw.Draw(image).ellipse((4, 4, width - 4, height - 4), colour)
            image.save(directory / f"{index}.{random.choice(['jpg', 'png'])}")
