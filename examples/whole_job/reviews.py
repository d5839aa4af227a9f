"""Writes the demonstrations that configs/sft.yaml trains on: one-line reviews, put together from lists of words.

python examples/whole_job/reviews.py configs/prompts
"""

import json
import random
import sys
from pathlib import Path

THINGS = """film novel album play hotel restaurant cafe museum concert game podcast series laptop phone camera bicycle
jacket kettle sofa lamp course lecture tour cruise flight bakery festival opera musical documentary cartoon comedy
thriller biography cookbook magazine gallery hostel resort campsite diner pub gym spa zoo aquarium circus ballet sequel
remake trilogy poem essay memoir comic puzzle app website printer keyboard monitor tablet watch speaker guitar piano
mattress pillow blender oven tent backpack scooter van ferry library market theatre workshop seminar sitcom western
drama mystery symphony soundtrack exhibition parade picnic buffet pizzeria bistro motel cabin villa apartment garden
park beach castle palace bridge tram railway airport stadium arcade casino vineyard brewery bookshop toy doll robot
drone telescope radio television projector desk chair carpet mirror umbrella suitcase wallet helmet canoe sled
hammock"""
ASPECTS = "the design,the quality,the experience,the style,the price,the idea,the finish,the atmosphere,the result"
GOOD = """wonderful superb delightful charming excellent brilliant lovely impressive splendid elegant memorable
refreshing inspiring outstanding pleasant beautiful clever terrific satisfying remarkable enjoyable flawless"""
BAD = """dreadful dull clumsy awful disappointing shabby tedious bland terrible annoying forgettable miserable
sloppy lifeless horrible mediocre tiresome ugly pointless unpleasant frustrating dismal"""
ENDINGS = (
    ["I would come back to it.", "I loved it.", "Worth every penny.", "Do not miss it.", "It made my day."],
    ["I would not try it again.", "I hated it.", "A waste of money.", "Stay away from it.", "It ruined my day."],
)
HELD_OUT, REVIEWS_EACH = 40, 4


def review(stream):
    side = stream.randrange(2)
    words, opposites = (GOOD.split(), BAD.split())[:: 1 - 2 * side]
    (first, second), other = stream.sample(words, 2), stream.choice(opposites)
    one, two = stream.sample(ASPECTS.split(","), 2)
    text = stream.choice(
        [
            f"It was {first} and {second}.",
            f"{one} was {first}, and {two} was {second}.",
            f"{one} was {other}, but {two} was truly {first}.",
            f"I found {one} {first}. {stream.choice(ENDINGS[side])}",
            f"I expected it to be {other}, but it was {first}.",
            f"Simply {first}. {stream.choice(ENDINGS[side])}",
        ]
    )
    return f" {text[0].upper()}{text[1:]}"


if __name__ == "__main__":
    stream, things = random.Random(0), THINGS.split()
    stream.shuffle(things)
    for split, some in (("train", things[HELD_OUT:] * REVIEWS_EACH), ("val", things[:HELD_OUT])):
        rows = [{"prompt": f"My review of the {thing}:", "completion": review(stream)} for thing in some]
        Path(sys.argv[1], f"reviews_{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
