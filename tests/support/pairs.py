"""Minimal pairs in the words of a workspace."""

import json
import random

from tests.support.workspace import WORDS


def write_pairs(path, count, more=()):
    """`count` random pairs of uneven length that differ in their last word, and then `more`."""
    rng, rows = random.Random(0), []
    for _ in range(count):
        start = rng.choices(WORDS, k=rng.randint(0, 8))
        rows.append([" ".join([*start, last]) for last in rng.sample(WORDS, 2)])
    path.write_text("".join(json.dumps({"good": good, "bad": bad}) + "\n" for good, bad in [*rows, *more]))
    return path
