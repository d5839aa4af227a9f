"""Draws pictures of one to four circles to count, and grades the answers.

    python examples/shapes/shapes.py shapes

It writes train.jsonl and val.jsonl into that folder, and a `_shuffled` twin of each, in which every row has another
row's picture. A model that gains on those has learnt something else than counting.
"""

import json
import random
import re
import sys
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "Count the circles. Answer with a single digit."
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
COLOURS = ["red", "blue", "green", "orange", "purple"]
ROWS = {"train": 120, "val": 120}


def is_right(response, ground_truth):
    """The first number counts, in digits or as a word."""
    found = re.search(rf"\d+|\b({'|'.join(NUMBERS)})\b", response.lower())
    return float(bool(found) and found[0] in (str(ground_truth), NUMBERS[ground_truth]))


def picture(count, dice):
    image = Image.new("RGB", (256, 256), "white")
    pen, colour = ImageDraw.Draw(image), dice.choice(COLOURS)
    for cell in dice.sample(range(9), count):
        size = dice.randint(50, 60)
        left, top = (85 * place + dice.randint(5, 80 - size) for place in divmod(cell, 3))
        pen.ellipse((left, top, left + size, top + size), fill=colour)
    return image


def write(folder):
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    dice = random.Random(0)
    for split, size in ROWS.items():
        counts, names = [1 + row % 4 for row in range(size)], [f"pictures/{split}{row}.png" for row in range(size)]
        for count, name in zip(counts, names, strict=True):
            picture(count, dice).save(folder / name)
        for file, images in {split: names, f"{split}_shuffled": dice.sample(names, size)}.items():
            rows = ({"prompt": QUESTION, "image": image, "answer": n} for image, n in zip(images, counts, strict=True))
            (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
