"""Questions whose answers are the two words after a cue, and files of them in each layout."""

import json
import random

from tests.support.workspace import WORDS

CUE, FILLERS = WORDS[0], WORDS[1:]


def make_questions(articles=12, seed=0, unanswerable=False, longest=50):
    """Each article has three contexts, and each of those two questions. The answer has capitals and odd spacing."""
    rng, rows = random.Random(seed), []
    for number in range(3 * articles):
        before, after = (" ".join(rng.choices(FILLERS[10:], k=rng.randint(1, longest // 2))) for _ in range(2))
        answer = f"{rng.choice(FILLERS[:5]).title()}  {rng.choice(FILLERS[5:10])}"
        context = f" {before}\r\n{CUE} {answer} {after} ."
        answers = {"text": [answer], "answer_start": [context.index(answer)]}
        if unanswerable and number % 3 == 0:
            context, answers = f"{before} {after} .", {"text": [], "answer_start": []}
        for turn in range(2):
            question = " ".join(rng.choices(FILLERS[10:], k=rng.randint(2, 4)))
            rows.append({"id": f"q{number}-{turn}", "title": f"article {number // 3}", "question": question})
            rows[-1] |= {"context": context, "answers": answers}
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_squad(path, rows, **style):
    articles = {}
    for row in rows:
        answers = [{"text": t, "answer_start": s} for t, s in zip(*row["answers"].values(), strict=True)]
        question = {"id": row["id"], "question": row["question"], "answers": answers, "is_impossible": not answers}
        question |= {} if answers else {"plausible_answers": [{"text": row["context"][:3], "answer_start": 0}]}
        articles.setdefault(row["title"], {}).setdefault(row["context"], []).append(question)
    data = [
        {"title": title, "paragraphs": [{"qas": questions, "context": context} for context, questions in own.items()]}
        for title, own in articles.items()
    ]
    path.write_text(json.dumps({"version": "v2.0", "data": data}, **style))
    return path
