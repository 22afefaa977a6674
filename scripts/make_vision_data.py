"""Draws the data of configs/vision.yaml: coloured shapes on a grid of 3 by 3, with three questions about each picture.

python3 scripts/make_vision_data.py [FOLDER]
"""

import json
import random
import struct
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

PICTURES = {"training": 120, "validation": 8, "test": 40}
CELL = 64  # pixels
ROWS, COLUMNS = ["top", "middle", "bottom"], ["left", "centre", "right"]
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 160, 60),
    "blue": (40, 80, 220),
    "yellow": (240, 200, 20),
    "purple": (140, 50, 180),
    "black": (20, 20, 20),
}
# Whether a shape covers a point, where the shape spans -1 to 1 on both axes.
SHAPES: dict[str, Callable[[float, float], bool]] = {
    "circle": lambda x, y: x * x + y * y <= 1,
    "square": lambda x, y: max(abs(x), abs(y)) <= 0.9,
    "triangle": lambda x, y: 2 * abs(x) - 1 <= y <= 1,
}

Scene = dict[tuple[int, int], tuple[str, str]]  # the colour and the shape in each filled cell, by row and column


def make_scene(chance: random.Random) -> Scene:
    """No colour occurs twice, so a colour names one shape."""
    colours = chance.sample(list(COLOURS), chance.randint(4, len(COLOURS)))
    cells = chance.sample([(row, column) for row in range(3) for column in range(3)], len(colours))
    return {cell: (colour, chance.choice(list(SHAPES))) for cell, colour in zip(cells, colours, strict=True)}


def draw(scene: Scene, chance: random.Random) -> bytes:
    """A PNG file."""
    side = 3 * CELL
    lines = [bytearray(b"\xff" * 3 * side) for _ in range(side)]
    for (row, column), (colour, shape) in scene.items():
        radius = chance.randint(17, 25)
        top, left = (CELL * index + CELL // 2 + chance.randint(-5, 5) for index in (row, column))
        for y in range(-radius, radius + 1):
            for x in range(-radius, radius + 1):
                if SHAPES[shape](x / radius, y / radius):
                    lines[top + y][3 * (left + x) : 3 * (left + x + 1)] = bytes(COLOURS[colour])
    chunks = [
        b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + line for line in lines)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def ask(scene: Scene, chance: random.Random) -> dict[str, str]:
    """Questions, with their answers."""
    (row, column), (high, _), (_, across) = cells = chance.sample(list(scene), 3)
    colours = [scene[cell][0] for cell in cells]
    return {
        f"What colour is the shape in the {ROWS[row]} row and the {COLUMNS[column]} column?": colours[0],
        f"Is the {colours[1]} shape in the top, middle or bottom row?": ROWS[high],
        f"Is the {colours[2]} shape in the left, centre or right column?": COLUMNS[across],
    }


def write_rows(folder: Path, split: str, pictures: int) -> list[dict[str, str]]:
    """Writes the pictures, and returns their rows."""
    (folder / split).mkdir(parents=True, exist_ok=True)
    chance, rows = random.Random(split), []
    for index in range(pictures):
        scene, name = make_scene(chance), f"{split}/{index:03}.png"
        (folder / name).write_bytes(draw(scene, chance))
        # The base model capitalises its one-word answers too.
        answers = {question: word.capitalize() for question, word in ask(scene, chance).items()}
        rows += [{"picture": name, "question": question, "answer": answer} for question, answer in answers.items()]
    return rows


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "configs" / "shapes"
    for split, pictures in PICTURES.items():
        rows = write_rows(folder, split, pictures)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"Drew {sum(PICTURES.values())} pictures in {folder}")
