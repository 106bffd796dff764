"""Batch files of known shapes, made from seeded word problems."""

import json
import random
from pathlib import Path

NAMES = ["Ana", "Bilal", "Chen", "Dora", "Emeka", "Freya", "Goran", "Hana", "Ivo", "June"]
THINGS = ["apples", "bricks", "candles", "maps", "nails", "pencils", "ropes", "stamps", "tiles"]
PLACES = ["market", "harbour", "school", "workshop", "fair", "library", "station"]
JOBS = 64


def problem(pick: random.Random) -> tuple[str, str]:
    """A question of about 60 tokens and its worked answer."""
    name, friend = pick.sample(NAMES, 2)
    things, place = pick.choice(THINGS), pick.choice(PLACES)
    boxes, each, given, price = (pick.randint(*r) for r in [(3, 12), (8, 40), (2, 20), (2, 9)])
    left = boxes * each - given
    question = (
        f"{name} brings {boxes} boxes of {things} to the {place}, with {each} {things} in each "
        f"box. On the way, {name} gives {given} of them to {friend}, and then sells all the rest "
        f"for ${price} each. How much money does {name} take home at the end of the day?"
    )
    answer = (
        f"{name} starts with {boxes} * {each} = {boxes * each} {things}.\n"
        f"After the gift to {friend}, {boxes * each} - {given} = {left} are left.\n"
        f"They sell for {left} * {price} = ${left * price}.\n#### {left * price}"
    )
    return question, answer


def distinct(pick: random.Random) -> list[dict]:
    """Unrelated prompts."""
    return [
        {"messages": [{"role": "user", "content": problem(pick)[0]}], "max_tokens": 128}
        for _ in range(JOBS)
    ]


def fewshot(pick: random.Random) -> list[dict]:
    """Four long prefixes, shuffled."""
    prefixes = [
        "Solve the problem like these examples.\n\n"
        + "\n\n".join("Q: {}\nA: {}".format(*problem(pick)) for _ in range(8))
        for _ in range(4)
    ]
    return [
        {
            "messages": [
                {"role": "system", "content": prefix},
                {"role": "user", "content": problem(pick)[0]},
            ],
            "max_tokens": 32,
        }
        for prefix in pick.sample(prefixes * (JOBS // 4), JOBS)
    ]


SHAPES = {"distinct": distinct, "fewshot": fewshot}


def write(shape: str, folder: Path) -> Path:
    path = folder / f"{shape}.jsonl"
    with path.open("w") as file:
        for body in SHAPES[shape](random.Random(0)):
            line = {"url": "/v1/chat/completions", "body": {**body, "temperature": 0}}
            print(json.dumps(line), file=file)
    return path
