"""Labelled files whose labels follow from the text."""

import json
import random

from tests.support.workspace import WORDS

TAGS = {"ban": "B-X", "bat": "I-X", "ben": "B-Y"}


def records(count, seed):
    rng = random.Random(seed)
    return [[rng.choices(WORDS[:6], k=rng.randint(2, 7)) for _ in "ab"] for _ in range(count)]


def write_labelled(path, task, count=64, seed=0):
    """Gives the file's rows."""
    rows = []
    for first, second in records(count, seed):
        texts = {"text": " ".join(first)} | ({"text_pair": " ".join(second)} if task == "pairs" else {})
        if task == "tagging":
            rows.append({"tokens": first, "tags": [TAGS.get(word, "O") for word in first]})
        elif task == "regression":
            rows.append(texts | {"label": first.count("ban") - 0.25 * first.count("bat")})
        else:
            rows.append(texts | {"label": "yes" if "ban" in (second if task == "pairs" else first) else "no"})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows
